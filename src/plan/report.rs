//! A plan as users read it.

use super::forecast::Forecaster;
use super::search::Candidate;
use crate::device::counted;
use crate::observe::timeline::{Bar, Kind, Timeline, amount, duration};
use crate::strategy::MAX_DEVICES;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::time::Duration;
use sternwheel_runtime::schedule::simulate_each;
use sternwheel_stages::layer_names;

/// What a job will run, and the time and memory that it is predicted to take.
///
/// It prints as a report with a timeline, which `{:#}` colours for a terminal.
#[derive(Clone, Debug)]
pub struct Plan(pub(super) Report);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Report {
    facts: Facts,
    /// What its times rest on, in words.
    basis: String,
    timeline: Timeline,
}

/// What `json` prints.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Facts {
    schedule: String,
    cut: Vec<String>,
    step_ms: f64,
    bubble: f64,
    peak_bytes: Vec<usize>,
    microbatches: usize,
    replicas: usize,
    stages: Vec<Stage>,
    runners_up: Vec<Rival>,
    advice: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Stage {
    sections: Vec<Section>,
    busy_ms: f64,
    peak_bytes: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Section {
    first: String,
    last: String,
    recomputed_ops: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Rival {
    schedule: String,
    cut: Vec<String>,
    step_ms: f64,
    bubble: f64,
    most_bytes: usize,
    fits: bool,
}

fn heading(Forecaster { compiled, machine, division, profile, .. }: &Forecaster) -> [String; 2] {
    let layout = compiled.layout;
    let job = format!(
        "{} x {}, {} microbatch{} of {}",
        counted(layout.stages, "stage"),
        counted(layout.replicas, "replica"),
        division.count,
        if division.count == 1 { "" } else { "es" },
        counted(division.dims.batch, "sample")
    );
    let kind = if machine.timer.is_cpu { "CPU" } else { "GPU" };
    let mut basis = match compiled.strategy.planning.device_rates {
        Some([tflops, memory]) => {
            format!("For a {kind} of {tflops} TFLOP/s with memory of {memory} GB/s")
        }
        None => format!(
            "Ops that take {:.0}% of the time were timed on this {kind}",
            100.0 * profile.measured_share
        ),
    };
    if layout.stages * layout.replicas > 1 {
        let (rate, latency) =
            (machine.link.bytes_per_second / 1e9, duration(machine.link.latency_seconds));
        basis += &format!("; the link carries {rate:.2} GB/s after {latency}");
    }
    if machine.crowding(layout) > 1.0 {
        basis += "; the devices take turns on too few processors";
    }
    [job, basis]
}

fn timeline(forecaster: &Forecaster, best: &Candidate, title: String) -> Timeline {
    let (Candidate { frame, timing, .. }, stages) = (best, best.bytes.len());
    let mut rows = vec![Vec::new(); stages];
    let play = simulate_each(
        &frame.table,
        &timing.costs,
        forecaster.division.count,
        |stage, action, span| {
            rows[stage].push(Bar { kind: Kind::Action(action), span });
        },
    );
    for ((row, [done, end]), costs) in rows.iter_mut().zip(play.endings).zip(&timing.costs.stages) {
        row.push(Bar { kind: Kind::Reduce, span: [done, done + costs.reduction] });
        row.push(Bar { kind: Kind::Update, span: [end - costs.update, end] });
    }
    Timeline::new(
        title,
        rows.into_iter().enumerate().map(|(stage, bars)| (format!("stage {stage}"), bars)),
    )
}

impl Report {
    pub fn new(forecaster: &Forecaster, best: &Candidate, rivals: &[Candidate]) -> Self {
        let (program, replicas) =
            (&forecaster.compiled.program, forecaster.compiled.layout.replicas);
        let (Candidate { arrangement, frame, timing, .. }, names) = (best, layer_names(program));
        let stage = |(busy, &bytes): (&f64, &f64)| Stage {
            sections: Vec::new(),
            busy_ms: busy * 1e3,
            peak_bytes: bytes as usize,
        };
        let mut stages = Vec::from_iter(timing.busy.iter().zip(&best.bytes).map(stage));
        for (section, recomputed_ops) in
            arrangement.recomputed_layers(program).into_iter().enumerate()
        {
            let layers = forecaster.layers(&arrangement.starts, section);
            let [first, last] = [layers.start, layers.end - 1].map(|layer| names[layer].to_owned());
            stages[frame.placement[section]].sections.push(Section { first, last, recomputed_ops });
        }
        let rival = |option: &Candidate| Rival {
            schedule: option.arrangement.schedule.to_string(),
            cut: option.arrangement.cut(program),
            step_ms: option.timing.step * 1e3,
            bubble: option.timing.bubble(),
            most_bytes: option.peak() as usize,
            fits: option.fits,
        };
        let Rival { schedule, cut, step_ms, bubble, .. } = rival(best);
        let ([job, basis], count) = (heading(forecaster), stages.len() * replicas);
        let title = format!(
            "{schedule} on {job}: {} a step, {:.1}% idle",
            duration(timing.step),
            100.0 * bubble
        );
        let too_many =
            format!("This is for planning only: a job runs on at most {MAX_DEVICES} devices.");
        let facts = Facts {
            schedule,
            cut,
            step_ms,
            bubble,
            peak_bytes: stages.iter().map(|stage| stage.peak_bytes).cycle().take(count).collect(),
            microbatches: forecaster.division.count,
            replicas,
            stages,
            runners_up: rivals.iter().map(rival).collect(),
            advice: Vec::from_iter((count > MAX_DEVICES).then_some(too_many)),
        };
        Self { facts, basis, timeline: timeline(forecaster, best, title) }
    }

    pub fn advised(mut self, advice: Vec<String>) -> Self {
        self.facts.advice.splice(..0, advice);
        self
    }
}

impl Plan {
    /// From the end of one step to the end of the next.
    pub fn step_time(&self) -> Duration {
        Duration::try_from_secs_f64(self.0.facts.step_ms / 1e3).unwrap_or(Duration::MAX)
    }

    /// The share of a step for which the stages are idle.
    pub fn bubble(&self) -> f64 {
        self.0.facts.bubble
    }

    /// The tensor memory of each device, by replica and then stage.
    pub fn peak_bytes(&self) -> &[usize] {
        &self.0.facts.peak_bytes
    }

    /// All of it but the timeline, as `sternwheel plan --json` prints it.
    pub fn json(&self) -> String {
        serde_json::to_string(&self.0.facts).expect("they are plain data")
    }

    /// The timeline as an SVG picture.
    pub fn svg(&self) -> String {
        self.0.timeline.svg()
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Facts { stages, runners_up, advice, .. } = &self.0.facts;
        writeln!(f, "{}\n{}.\n", self.0.timeline.title, self.0.basis)?;
        writeln!(f, "Stage       Busy      Memory  Layers")?;
        for (index, Stage { sections, busy_ms, peak_bytes }) in stages.iter().enumerate() {
            let words = sections.iter().map(|Section { first, last, recomputed_ops }| {
                let span = if first == last { first.clone() } else { format!("{first} to {last}") };
                if *recomputed_ops == 0 {
                    span
                } else {
                    format!("{span} ({recomputed_ops} ops recomputed)")
                }
            });
            let (busy, bytes) = (duration(busy_ms / 1e3), amount(*peak_bytes as f64));
            writeln!(f, "{index:5} {busy:>10} {bytes:>11}  {}", Vec::from_iter(words).join("; "))?;
        }
        writeln!(f)?;
        self.0.timeline.fmt(f)?;
        if !runners_up.is_empty() {
            writeln!(f, "\nOthers            Step    Idle      Memory  Cut")?;
        }
        for Rival { schedule, cut, step_ms, bubble, most_bytes, fits } in runners_up {
            let (step, bytes) = (duration(step_ms / 1e3), amount(*most_bytes as f64));
            let note = match cut.len() {
                _ if !fits => "does not fit".into(),
                0 => "none".into(),
                1..=3 => cut.join(", "),
                more => format!("{}, {} and {} more", cut[0], cut[1], more - 2),
            };
            writeln!(f, "{schedule:11} {step:>10} {:6.1}% {bytes:>11}  {note}", 100.0 * bubble)?;
        }
        if !advice.is_empty() {
            writeln!(f, "\n{}", advice.join("\n"))?;
        }
        Ok(())
    }
}
