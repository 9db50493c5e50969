//! Proves a table complete, in microbatch order and free of deadlock, by playing it through with
//! every action taking one tick.
//!
//! The play assumes that each section needs its neighbours, so it holds for any graph whose values
//! flow one way. It also shows how many buffers suffice: the actors are deterministic and block
//! only on messages, so if one order of events can finish with that many, every order does.

use super::{Action, Pass, Table};

/// What is wrong with a table.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum TableError {
    #[error("{0} is missing")]
    Missing(Action),
    #[error("{action} has no place in the row of stage {stage}")]
    Stray { action: Action, stage: usize },
    #[error("{0} is repeated, or comes before an action of its section that must precede it")]
    OutOfOrder(Action),
    #[error("it deadlocks with the stages waiting to run {0}")]
    Deadlock(String),
}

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
        for tick in 0.. {
            let happened = |at: Option<&usize>| at.is_some_and(|&at| at < tick);
            let mut moved = false;
            for row in &mut rows {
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
                    (*row, moved) = (&row[1..], true);
                }
            }
            if !moved {
                break;
            }
        }
        let stuck: Vec<_> =
            rows.iter().filter_map(|row| row.first()).map(Action::to_string).collect();
        if stuck.is_empty() {
            Ok(Self { table, ticks })
        } else {
            Err(TableError::Deadlock(stuck.join(", ")))
        }
    }

    /// One stage's actions.
    pub fn row(&self, stage: usize) -> &[Action] {
        &self.table.0[stage]
    }

    /// The most microbatches that a section holds at once.
    pub fn in_flight(&self, section: usize) -> usize {
        peak(&self.ticks[section].forward, &self.ticks[section].finished)
    }

    /// The tick at which one section sends each microbatch's values to another.
    pub fn sent(&self, from: usize, to: usize) -> &[usize] {
        if from < to { &self.ticks[from].forward } else { &self.ticks[from].backward }
    }

    /// How many buffers one section needs for a value that it sends to another.
    pub fn buffers(&self, from: usize, to: usize) -> usize {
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
            let in_order = match pass {
                Pass::Forward => microbatch == forward,
                Pass::InputGradient => microbatch == backward && microbatch < forward,
                Pass::WeightGradient => microbatch == done.finished.len() && microbatch < backward,
                Pass::Backward => {
                    microbatch == backward
                        && microbatch == done.finished.len()
                        && microbatch < forward
                }
            };
            if !in_order {
                return Err(TableError::OutOfOrder(action));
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
    use super::super::{evaluation, gpipe, one_f_one_b};
    use super::*;

    #[test]
    fn named_schedules_are_sound_and_hold_what_their_papers_say() {
        for (stages, microbatches) in (1..=8).flat_map(|p| (0..=20).map(move |m| (p, m))) {
            let placement: Vec<_> = (0..stages).collect();
            let check =
                |table, training| Checked::new(table, &placement, microbatches, training).unwrap();
            let all = check(gpipe(stages, microbatches), true);
            let few = check(one_f_one_b(stages, microbatches), true);
            let none = check(evaluation(stages, &placement, microbatches), false);
            for stage in 0..stages {
                assert_eq!(all.in_flight(stage), microbatches);
                assert_eq!(few.in_flight(stage), microbatches.min(stages - stage));
                assert_eq!(none.in_flight(stage), microbatches.min(1));
            }
        }
    }

    #[test]
    fn unsound_tables_are_refused_with_the_action_at_fault() {
        let fault = |edit: fn(&mut Vec<Vec<Action>>)| {
            let mut table = gpipe(2, 2);
            edit(&mut table.0);
            Checked::new(table, &[0, 1], 2, true).unwrap_err().to_string()
        };
        assert_eq!(fault(|rows| rows[1].truncate(3)), "1B1 is missing");
        assert_eq!(fault(|rows| rows[1][3].pass = Pass::InputGradient), "1W1 is missing");
        assert!(fault(|rows| rows[0].swap(2, 3)).starts_with("0B1 is repeated, or comes before"));
        assert!(fault(|rows| rows[0][2].pass = Pass::InputGradient).starts_with("0B1 is repeated"));
        assert_eq!(fault(|rows| rows[0][0].section = 1), "1F0 has no place in the row of stage 0");
        assert_eq!(
            fault(|rows| rows[0].swap(1, 2)),
            "it deadlocks with the stages waiting to run 0B0, 1F1"
        );
    }
}
