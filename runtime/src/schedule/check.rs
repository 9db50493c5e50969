//! Proves a table complete, in microbatch order and free of deadlock, by playing it through with
//! every action taking one tick.
//!
//! The play assumes that each section needs its neighbours, so it holds for any graph whose values
//! flow one way. It also shows how many buffers suffice: the actors are deterministic and block
//! only on messages, so if one order of events can finish with that many, every order does.

use super::{Action, Pass, Table, TableError};

/// The tick at which a section did each thing, by microbatch.
#[derive(Clone, Debug, Default)]
struct Ticks {
    forward: Vec<usize>,
    /// B or I: the gradients are sent.
    backward: Vec<usize>,
    /// B or W, or F when evaluating: the microbatch is let go.
    finished: Vec<usize>,
}

/// A sound table.
#[derive(Debug)]
pub struct Checked {
    table: Table,
    ticks: Vec<Ticks>,
    /// The stage of each action, in the order of the play.
    turns: Vec<usize>,
    /// These are asked for at every action.
    in_flight: Vec<usize>,
    /// To and from each section's next.
    neighbour_buffers: Vec<[usize; 2]>,
}

impl Checked {
    /// Checks a table for sections that are on these stages. Without `training` it has only F.
    pub fn new(
        table: Table,
        placement: &[usize],
        microbatches: usize,
        training: bool,
    ) -> Result<Self, TableError> {
        check_rows(&table, placement, microbatches, training)?;
        let mut ticks = vec![Ticks::default(); placement.len()];
        let mut rows: Vec<&[Action]> = table.0.iter().map(Vec::as_slice).collect();
        let mut turns = Vec::new();
        for tick in 0.. {
            let happened = |at: Option<&usize>| at.is_some_and(|&at| at < tick);
            let so_far = turns.len();
            for (stage, row) in rows.iter_mut().enumerate() {
                let Some(&Action { section, pass, microbatch }) = row.first() else { continue };
                let ready = match pass {
                    Pass::Forward => {
                        section == 0 || happened(ticks[section - 1].forward.get(microbatch))
                    }
                    Pass::Backward | Pass::InputGradient => ticks
                        .get(section + 1)
                        .is_none_or(|next| happened(next.backward.get(microbatch))),
                    Pass::WeightGradient => true,
                };
                if ready {
                    ticks[section].record(pass, training, tick);
                    turns.push(stage);
                    *row = &row[1..];
                }
            }
            if turns.len() == so_far {
                break;
            }
        }
        let wait = |&action @ Action { section, pass, microbatch }: &Action| {
            let (other, what) = match pass {
                Pass::Forward => (section - 1, "forward"),
                _ => (section + 1, "backward"),
            };
            let (stage, theirs) = (placement[section], placement[other]);
            format!(
                "stage {stage} waits at {action} for the {what} pass of section {other} on microbatch {microbatch}, from stage {theirs}"
            )
        };
        let stuck = Vec::from_iter(rows.iter().filter_map(|row| row.first()).map(wait));
        if !stuck.is_empty() {
            return Err(TableError::Deadlock(stuck.join("; ")));
        }
        let in_flight = ticks.iter().map(|times| peak(&times.forward, &times.finished)).collect();
        let this = Self { table, ticks, turns, in_flight, neighbour_buffers: Vec::new() };
        let both = |next| [this.count_buffers(next - 1, next), this.count_buffers(next, next - 1)];
        Ok(Self { neighbour_buffers: (1..placement.len()).map(both).collect(), ..this })
    }

    /// Every action with its stage, each after all that it can wait for.
    pub fn in_order(&self) -> impl Iterator<Item = (usize, Action)> {
        let mut rows = Vec::from_iter(self.table.0.iter().map(|row| row.iter().copied()));
        self.turns.iter().filter_map(move |&stage| Some((stage, rows[stage].next()?)))
    }

    /// The most microbatches that a section has between their I and their W.
    pub fn postponed(&self, section: usize) -> usize {
        let Ticks { backward, finished, .. } = &self.ticks[section];
        let split = backward.iter().zip(finished).filter(|(sent, done)| sent != done);
        let (taken, released): (Vec<usize>, Vec<usize>) = split.unzip();
        peak(&taken, &released)
    }

    /// One stage's actions.
    pub fn row(&self, stage: usize) -> &[Action] {
        &self.table.0[stage]
    }

    /// The most microbatches that a section holds at once.
    pub fn in_flight(&self, section: usize) -> usize {
        self.in_flight[section]
    }

    /// The tick at which one section sends each microbatch's values to another.
    pub fn sent(&self, from: usize, to: usize) -> &[usize] {
        if from < to { &self.ticks[from].forward } else { &self.ticks[from].backward }
    }

    /// How many buffers one section needs for a value that it sends to another.
    pub fn buffers(&self, from: usize, to: usize) -> usize {
        match from.abs_diff(to) {
            1 => self.neighbour_buffers[from.min(to)][usize::from(from > to)],
            _ => self.count_buffers(from, to),
        }
    }

    fn count_buffers(&self, from: usize, to: usize) -> usize {
        let sent = self.sent(from, to);
        // One spare, because real actions do not take equal times.
        (peak(sent, &self.ticks[to].finished) + 1).min(sent.len())
    }
}

/// The most things held at once, given when each is taken and when it is let go.
fn peak(taken: &[usize], released: &[usize]) -> usize {
    let held =
        |(index, tick): (usize, &usize)| index + 1 - released.partition_point(|at| at < tick);
    taken.iter().enumerate().map(held).max().unwrap_or(0)
}

impl Ticks {
    fn record(&mut self, pass: Pass, training: bool, tick: usize) {
        match pass {
            Pass::Forward => self.forward.push(tick),
            Pass::Backward | Pass::InputGradient => self.backward.push(tick),
            Pass::WeightGradient => {}
        }
        if !training || matches!(pass, Pass::Backward | Pass::WeightGradient) {
            self.finished.push(tick);
        }
    }
}

/// Checks each section's own actions: all there, on its stage, and in order.
fn check_rows(
    table: &Table,
    placement: &[usize],
    microbatches: usize,
    training: bool,
) -> Result<(), TableError> {
    let mut sections = vec![Ticks::default(); placement.len()];
    for (stage, row) in table.0.iter().enumerate() {
        for &action @ Action { section, pass, microbatch } in row {
            let belongs = placement.get(section) == Some(&stage) && microbatch < microbatches;
            if !belongs || !(training || pass == Pass::Forward) {
                return Err(TableError::Stray { action, stage });
            }
            let done = &mut sections[section];
            let (forward, backward) = (done.forward.len(), done.backward.len());
            let finished = done.finished.len();
            let next = match pass {
                Pass::Forward => forward,
                Pass::InputGradient | Pass::Backward => backward,
                Pass::WeightGradient => finished,
            };
            let after = match pass {
                _ if microbatch < next => return Err(TableError::Repeated { action, stage }),
                _ if microbatch > next => Some(pass.of(section, next)),
                Pass::Forward => None,
                _ if microbatch >= forward => Some(Pass::Forward.of(section, microbatch)),
                Pass::WeightGradient if microbatch >= backward => {
                    Some(Pass::InputGradient.of(section, microbatch))
                }
                Pass::Backward if microbatch > finished => {
                    Some(Pass::WeightGradient.of(section, finished))
                }
                _ => None,
            };
            if let Some(after) = after {
                return Err(TableError::OutOfOrder { action, stage, after });
            }
            done.record(pass, training, 0);
        }
    }
    for (section, done) in sections.iter().enumerate() {
        let next = done.finished.len();
        let pass = match next {
            _ if next == microbatches => continue,
            _ if next == done.forward.len() => Pass::Forward,
            _ if next == done.backward.len() => Pass::Backward,
            _ => Pass::WeightGradient,
        };
        return Err(TableError::Missing(pass.of(section, next)));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::super::Schedule::{self, *};
    use super::super::evaluation;
    use super::*;

    #[test]
    fn named_schedules_are_sound_and_hold_what_their_papers_say() {
        for (stages, microbatches) in (1..=8).flat_map(|p| (0..=32).map(move |m| (p, m))) {
            let in_flight = |schedule: Schedule| {
                let (table, placement) =
                    (schedule.table(stages, microbatches), schedule.placement(stages));
                let plain = evaluation(stages, &placement, microbatches);
                let plain = Checked::new(plain, &placement, microbatches, false).unwrap();
                let checked = Checked::new(table, &placement, microbatches, true).unwrap();
                assert!(
                    (0..placement.len())
                        .all(|section| plain.in_flight(section) == microbatches.min(1))
                );
                Vec::from_iter((0..placement.len()).map(|section| checked.in_flight(section)))
            };
            let falling = Vec::from_iter((0..stages).map(|stage| microbatches.min(stages - stage)));
            assert_eq!(in_flight(GPipe), vec![microbatches; stages]);
            assert_eq!(in_flight(OneFOneB), falling);
            assert_eq!(in_flight(ZbH1), vec![microbatches.min(stages); stages]);
            for (schedule, depth) in [
                (Interleaved(1), 1),
                (Interleaved(2), 2),
                (Interleaved(3), 3),
                (ZbV, 2),
                (DualPipeV, 2),
            ] {
                let held = in_flight(schedule);
                assert!(
                    held.len() == depth * stages && held.iter().all(|&count| count <= 3 * stages)
                );
            }
        }
    }

    #[test]
    fn unsound_tables_are_refused_with_the_action_at_fault() {
        let fault = |edit: fn(&mut Vec<Vec<Action>>)| {
            let mut table = GPipe.table(2, 2);
            edit(&mut table.0);
            Checked::new(table, &[0, 1], 2, true).unwrap_err().to_string()
        };
        assert_eq!(fault(|rows| rows[1].truncate(3)), "1B1 is missing");
        assert_eq!(fault(|rows| rows[1][3].pass = Pass::InputGradient), "1W1 is missing");
        assert_eq!(
            fault(|rows| rows[0].swap(2, 3)),
            "0B1 in the row of stage 0 must come after 0B0"
        );
        assert_eq!(
            fault(|rows| rows[1][1].microbatch = 0),
            "1F0 in the row of stage 1 is repeated"
        );
        assert!(fault(|rows| rows[0][2].pass = Pass::InputGradient).ends_with("come after 0W0"));
        assert!(fault(|rows| rows[0][2].pass = Pass::WeightGradient).ends_with("come after 0I0"));
        assert!(fault(|rows| rows[0].swap(0, 2)).ends_with("come after 0F0"));
        assert_eq!(fault(|rows| rows[0][0].section = 1), "1F0 has no place in the row of stage 0");
        assert_eq!(
            fault(|rows| rows[0].swap(1, 2)),
            "it deadlocks: stage 0 waits at 0B0 for the backward pass of section 1 on microbatch 0, from stage 1; \
             stage 1 waits at 1F1 for the forward pass of section 0 on microbatch 1, from stage 0"
        );
    }
}
