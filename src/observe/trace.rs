//! What the actors did, for Perfetto or as a picture.

use super::timeline::{Bar, Kind, Timeline, duration};
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::fmt;
use std::io::{self, BufWriter, Write};
use std::time::Duration;
use sternwheel_runtime::schedule::Action;
use sternwheel_runtime::{Activity, Actor, Purpose, Record, Role};

/// Of training and of evaluation. Together they make a file of about 60 MB.
const MAX_RECORDS: [usize; 2] = [225_000, 25_000];

/// The latest things that a job's actors did, on all its ranks: 225,000 in training and 25,000 in
/// evaluation.
///
/// Times on a GPU are those of its events. Across machines, they are as close as the machines' clocks.
pub struct Trace {
    /// Apart, so that a long evaluation does not push the training out.
    rings: [VecDeque<Record>; 2],
    /// How many older ones there were.
    dropped: usize,
}

/// Its category, its name, and what Perfetto shows beside the step.
fn describe(activity: &Activity) -> (&'static str, String, Value) {
    let (category, name, details) = match activity {
        Activity::Run(Action { section, pass, microbatch }, count) => (
            "compute",
            // Perfetto colours by name, and ignores its digits.
            &*format!("{section}{}{microbatch}", pass.letter()),
            json!({"section": section, "microbatch": microbatch, "microbatches": count}),
        ),
        Activity::Send { value, peer, bytes } => {
            ("transfer", "send", json!({"value": value, "to": peer.to_string(), "bytes": bytes}))
        }
        Activity::Receive { value, peer } => {
            ("transfer", "receive", json!({"value": value, "from": peer.to_string()}))
        }
        Activity::Reduce { bucket } => ("reduction", "allreduce", json!({"bucket": bucket})),
        Activity::Gather { bucket } => ("reduction", "allgather", json!({"bucket": bucket})),
        Activity::Update { bucket } => ("compute", "update", json!({"bucket": bucket})),
        Activity::Transfer { tensors } => {
            ("transfer", "nccl transfer", json!({"tensors": tensors}))
        }
        Activity::Collective => ("reduction", "nccl collective", json!({})),
    };
    (category, name.into(), details)
}

impl Trace {
    pub(crate) fn new() -> Self {
        Self { rings: Default::default(), dropped: 0 }
    }

    pub(crate) fn extend(&mut self, purpose: Purpose, records: Vec<Record>) {
        let ring = usize::from(purpose == Purpose::Evaluate);
        for record in records {
            if self.rings[ring].len() == MAX_RECORDS[ring] {
                self.rings[ring].pop_front();
                self.dropped += 1;
            }
            self.rings[ring].push_back(record);
        }
    }

    fn records(&self) -> impl Iterator<Item = &Record> {
        self.rings.iter().flatten()
    }

    /// Each send with its receive. A link keeps its order, so they pair off within a round.
    fn transfers(&self) -> impl Iterator<Item = [&Record; 2]> {
        let mut ends = HashMap::<_, [Vec<&Record>; 2]>::new();
        for record in self.records() {
            let (end, value, actors) = match &record.activity {
                Activity::Send { value, peer, .. } => (0, value, [record.actor, *peer]),
                Activity::Receive { value, peer } => (1, value, [*peer, record.actor]),
                _ => continue,
            };
            ends.entry((record.round, value, actors)).or_default()[end].push(record);
        }
        let whole = ends.into_values().filter(|[sends, receives]| sends.len() == receives.len());
        whole.flat_map(|[sends, receives]| sends.into_iter().zip(receives).map(Into::into))
    }

    /// Writes it in Chrome's JSON format, which Perfetto opens: a track for each actor, and an arrow
    /// for each tensor that was sent.
    pub fn write_perfetto(&self, out: impl Write) -> io::Result<()> {
        let (mut out, mut separator) = (BufWriter::new(out), "");
        write!(out, r#"{{"otherData":{{"dropped_records":{}}},"traceEvents":["#, self.dropped)?;
        let actors = BTreeSet::from_iter(self.records().map(|record| record.actor));
        let stages = actors.last().map_or(1, |last| last.stage + 1);
        let mut emit = |actor: Actor, mut event: Value| {
            // Perfetto gives process 0 a meaning of its own.
            let process = 1 + actor.replica.unwrap_or(0) * stages + actor.stage;
            (event["pid"], event["tid"]) =
                (process.into(), (4 * process + actor.role as usize).into());
            writeln!(out, "{}", std::mem::replace(&mut separator, ","))?;
            Ok::<_, io::Error>(serde_json::to_writer(&mut out, &event)?)
        };
        for &actor in &actors {
            let (device, track) = (
                Actor { role: Role::Stage, ..actor },
                ["stage", "gradients", "link"][actor.role as usize],
            );
            emit(
                actor,
                json!({"ph": "M", "name": "process_name", "args": {"name": device.to_string()}}),
            )?;
            emit(actor, json!({"ph": "M", "name": "thread_name", "args": {"name": track}}))?;
        }
        let origin = self.records().map(|record| record.start).min().unwrap_or_default();
        let micros = |time: Duration| time.as_nanos() as f64 / 1e3;
        for record in self.records() {
            let (category, name, mut args) = describe(&record.activity);
            args["step"] = record.step.into();
            let start = micros(record.start - origin);
            emit(
                record.actor,
                json!({"ph": "X", "cat": category, "name": name, "ts": start, "dur": micros(record.duration), "args": args}),
            )?;
        }
        for (id, [send, receive]) in self.transfers().enumerate() {
            // An arrow's ends must lie inside their slices.
            let last = receive.start + receive.duration.saturating_sub(Duration::from_nanos(1));
            for (actor, phase, time) in [(send.actor, "s", send.start), (receive.actor, "f", last)]
            {
                emit(
                    actor,
                    json!({"ph": phase, "bp": "e", "cat": "transfer", "name": "tensor", "id": id, "ts": micros(time - origin)}),
                )?;
            }
        }
        out.write_all(b"\n]}\n").and_then(|()| out.flush())
    }

    /// The first replica's latest training step as an SVG picture, drawn as a [`Plan`](crate::Plan) is.
    pub fn svg(&self) -> String {
        let updates =
            self.records().filter(|record| matches!(record.activity, Activity::Update { .. }));
        let last = updates.max_by_key(|record| record.round);
        let is_shown = |record: &&Record| {
            record.actor.replica.unwrap_or(0) == 0
                && last.is_some_and(|last| record.round == last.round)
        };
        let origin =
            self.records().filter(is_shown).map(|record| record.start).min().unwrap_or_default();
        let mut rows = BTreeMap::<_, Vec<_>>::new();
        for record in self.records().filter(is_shown) {
            let (start, length) =
                ((record.start - origin).as_secs_f64(), record.duration.as_secs_f64());
            let (kinds, row) = match record.activity {
                Activity::Run(first, count) => {
                    let each = (0..count)
                        .map(|later| Action { microbatch: first.microbatch + later, ..first });
                    (each.map(Kind::Action).collect(), rows.entry(record.actor))
                }
                Activity::Reduce { .. } | Activity::Gather { .. } => {
                    (vec![Kind::Reduce], rows.entry(record.actor))
                }
                Activity::Update { .. } => (vec![Kind::Update], rows.entry(record.actor)),
                _ => continue,
            };
            let at = |index: usize| start + length * index as f64 / kinds.len() as f64;
            row.or_default().extend(
                kinds
                    .iter()
                    .enumerate()
                    .map(|(index, &kind)| Bar { kind, span: [at(index), at(index + 1)] }),
            );
        }
        let length = rows.values().flatten().map(|bar| bar.span[1]).fold(0.0, f64::max);
        let title = last.map_or("No training step was traced".into(), |last| {
            format!("Step {} as it ran, in {}", last.step, duration(length))
        });
        let named = |(actor, bars): (Actor, _)| match actor.role {
            Role::Stage => (format!("stage {}", actor.stage), bars),
            _ => ("gradients".into(), bars),
        };
        Timeline::new(title, rows.into_iter().map(named)).svg()
    }
}

impl fmt::Debug for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Trace({} records)", self.records().count())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_bounded_and_a_long_evaluation_leaves_the_training_in_it() {
        let (actor, time) =
            (Actor { role: Role::Stage, stage: 0, replica: None }, Duration::from_secs(1));
        let record = |step, activity| Record {
            actor,
            round: step,
            step,
            activity,
            start: time,
            duration: time,
        };
        let mut trace = Trace::new();
        trace.extend(
            Purpose::Train,
            (1..=300_000).map(|step| record(step, Activity::Update { bucket: 0 })).collect(),
        );
        trace.extend(Purpose::Evaluate, vec![record(300_001, Activity::Collective); 300_000]);
        assert_eq!([trace.records().count(), trace.dropped], [250_000, 350_000]);
        assert!(trace.svg().contains("Step 300000 as it ran"));
    }
}
