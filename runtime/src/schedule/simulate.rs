//! Predicts when each action of a table runs. All times are in seconds.
//!
//! An action starts when its stage is free, its input has arrived, and it has a buffer to send in.
//! As in the check, each section is taken to need its neighbours.

use super::{Action, Checked, Pass};

/// What one section takes for one microbatch.
#[derive(Clone, Copy, Debug, Default)]
pub struct SectionCosts {
    /// What its first F takes more than the others.
    pub prepare: f64,
    /// F.
    pub forward: f64,
    /// I. B is this and W.
    pub input_gradient: f64,
    /// W.
    pub weight_gradient: f64,
    /// For a value to reach the next section, or its gradient to come back.
    pub transfer: f64,
}

/// What one stage takes after its last action.
#[derive(Clone, Copy, Debug, Default)]
pub struct StageCosts {
    /// What is left by then of the reduction among replicas.
    pub reduction: f64,
    /// The optimizer.
    pub update: f64,
}

/// A weight that one stage owns and another reads too.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "described above")]
pub struct Tie {
    pub owner: usize,
    pub borrower: usize,
    /// For its gradient to go one way, or itself the other.
    pub transfer: f64,
    /// The part of the owner's reduction and update that waits for that gradient.
    pub update: f64,
}

/// All that a simulation needs beside the table.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs, reason = "the types say it")]
pub struct Costs {
    pub sections: Vec<SectionCosts>,
    pub stages: Vec<StageCosts>,
    pub ties: Vec<Tie>,
    /// Whether every update waits for all gradients, as with clipping.
    pub has_barrier: bool,
}

/// What a simulation found.
#[derive(Clone, Debug)]
pub struct Play {
    /// From a lone step's first action to its last.
    pub lone: f64,
    /// From one step's end to the next one's. It can be shorter, because a stage that has
    /// finished one step starts on the next.
    pub period: f64,
    /// For each stage, when its last action ends in a step that follows another, and when its update does.
    pub endings: Vec<[f64; 2]>,
}

/// Plays two steps.
pub fn simulate(table: &Checked, costs: &Costs, microbatches: usize) -> Play {
    simulate_each(table, costs, microbatches, |_, _, _| ())
}

/// The same, and `on_action` is told the stage, start and end of each action of the second step.
pub fn simulate_each(
    table: &Checked,
    costs: &Costs,
    microbatches: usize,
    on_action: impl FnMut(usize, Action, [f64; 2]),
) -> Play {
    let first = play(table, costs, microbatches, vec![0.0; costs.stages.len()], |_, _, _| ());
    let free = finish(costs, &first);
    let second = play(table, costs, microbatches, free.clone(), on_action);
    let ends = finish(costs, &second);
    Play {
        lone: first.into_iter().fold(0.0, f64::max),
        period: ends.iter().zip(free).map(|(end, before)| end - before).fold(0.0, f64::max),
        endings: second.into_iter().zip(ends).map(Into::into).collect(),
    }
}

/// From when each stage is free, to when it has run its row.
fn play(
    table: &Checked,
    costs: &Costs,
    microbatches: usize,
    mut free: Vec<f64>,
    mut on_action: impl FnMut(usize, Action, [f64; 2]),
) -> Vec<f64> {
    const SENT: [usize; 2] = [0, 1];
    const FINISHED: usize = 2;
    let sections = costs.sections.len();
    // By section and microbatch: when it sent forward, when it sent back, and when it was finished.
    let mut times = vec![[0.0f64; 3]; sections * microbatches];
    for (stage, action @ Action { section, pass, microbatch }) in table.in_order() {
        let (own, at) = (&costs.sections[section], |section| section * microbatches + microbatch);
        let (before, after) =
            (section.checked_sub(1), Some(section + 1).filter(|&next| next < sections));
        let (way, source, target, duration) = match pass {
            Pass::Forward if microbatch == 0 => (0, before, after, own.forward + own.prepare),
            Pass::Forward => (0, before, after, own.forward),
            Pass::Backward => (1, after, before, own.input_gradient + own.weight_gradient),
            Pass::InputGradient => (1, after, before, own.input_gradient),
            Pass::WeightGradient => (1, None, None, own.weight_gradient),
        };
        let arrival = source.map_or(0.0, |source| {
            times[at(source)][SENT[way]] + costs.sections[source.min(section)].transfer
        });
        let buffer = target.map_or(0.0, |target| match table.buffers(section, target) {
            count if count <= microbatch => times[at(target) - count][FINISHED],
            _ => 0.0,
        });
        let start = free[stage].max(arrival).max(buffer);
        free[stage] = start + duration;
        if pass != Pass::WeightGradient {
            times[at(section)][SENT[way]] = free[stage];
        }
        times[at(section)][FINISHED] = free[stage];
        on_action(stage, action, [start, free[stage]]);
    }
    free
}

/// From when each stage has run its row, to when its weights are updated.
fn finish(costs: &Costs, done: &[f64]) -> Vec<f64> {
    let reduced = || done.iter().zip(&costs.stages).map(|(done, stage)| done + stage.reduction);
    let barrier = if costs.has_barrier { reduced().fold(0.0, f64::max) } else { 0.0 };
    let updated = reduced().zip(&costs.stages).map(|(at, stage)| at.max(barrier) + stage.update);
    let mut ends = Vec::from_iter(updated);
    for tie in &costs.ties {
        ends[tie.owner] = ends[tie.owner].max(done[tie.borrower] + tie.transfer + tie.update);
        ends[tie.borrower] = ends[tie.borrower].max(ends[tie.owner] + tie.transfer);
    }
    ends
}

#[cfg(test)]
mod tests {
    use super::super::Schedule::{self, *};
    use super::*;

    /// Every pass takes a stage 2 in all. Returns the play, and the most activations on any stage.
    fn run(
        schedule: Schedule,
        stages: usize,
        microbatches: usize,
        edit: fn(&mut Costs),
    ) -> (Play, f64) {
        let placement = schedule.placement(stages);
        let table = schedule.table(stages, microbatches);
        let table = Checked::new(table, &placement, microbatches, true).unwrap();
        let share = stages as f64 / placement.len() as f64;
        let [forward, input_gradient, weight_gradient] = [2.0 * share; 3];
        let each = SectionCosts { forward, input_gradient, weight_gradient, ..Default::default() };
        let mut costs = Costs {
            sections: vec![each; placement.len()],
            stages: vec![StageCosts::default(); stages],
            ..Costs::default()
        };
        edit(&mut costs);
        let (mut held, mut peak) = (vec![0.0; stages], 0.0f64);
        let play = simulate_each(&table, &costs, microbatches, |stage, action, _| {
            match action.pass {
                Pass::Forward => held[stage] += share,
                Pass::Backward | Pass::WeightGradient => held[stage] -= share,
                Pass::InputGradient => {}
            }
            peak = peak.max(held[stage]);
        });
        (play, peak)
    }

    #[test]
    fn four_stages_and_eight_microbatches_give_the_worked_values() {
        let found = [GPipe, OneFOneB, Interleaved(2), ZbH1, ZbV, DualPipeV]
            .map(|schedule| run(schedule, 4, 8, |_| ()))
            .map(|(play, peak)| (play.lone, peak));
        assert_eq!(
            found,
            [(66.0, 8.0), (66.0, 4.0), (57.0, 5.5), (54.0, 4.0), (51.0, 4.0), (51.0, 4.5)]
        );
    }

    #[test]
    fn bubbles_follow_the_papers_formulas() {
        for (stages, groups) in (1..=8).flat_map(|p| (2..=4).map(move |groups| (p, groups))) {
            let bubble = |schedule, edit| {
                run(schedule, stages, groups * stages, edit).0.period - (6 * groups * stages) as f64
            };
            let fill = (stages - 1) as f64;
            assert_eq!(bubble(GPipe, |_| ()), 6.0 * fill);
            assert_eq!(bubble(OneFOneB, |_| ()), 6.0 * fill);
            assert_eq!(bubble(Interleaved(2), |_| ()), 3.0 * fill);
            assert_eq!(bubble(ZbH1, |_| ()), 2.0 * fill);
            assert_eq!(bubble(ZbV, |_| ()), 0.0);
            assert_eq!(bubble(ZbV, |costs| costs.has_barrier = true), fill);
        }
    }

    #[test]
    fn transfers_updates_and_ties_lengthen_a_step() {
        let period = |edit| run(GPipe, 2, 2, edit).0.period;
        assert_eq!(period(|_| ()), 18.0);
        assert_eq!(period(|costs| costs.sections[0].transfer = 0.5), 19.0);
        // Stage 1 ends 4 sooner, and starts 2 later.
        assert_eq!(period(|costs| costs.stages[1].update = 4.0), 18.0);
        assert_eq!(period(|costs| costs.stages[0].update = 4.0), 22.0);
        let tie = |costs: &mut Costs| {
            costs.ties.push(Tie { owner: 0, borrower: 1, transfer: 5.0, update: 1.0 })
        };
        assert_eq!(period(tie), 23.0);
    }
}
