//! The schedules that have names.

use super::Pass::{self, Backward as B, Forward as F, InputGradient as I, WeightGradient as W};
use super::{Action, Table};
use std::collections::VecDeque;

/// A stage's first and second section in a V: on the way down, and on the way back up.
const DOWN: usize = 0;
const UP: usize = 1;

/// A stage's row while it is being written. Each pass takes its section's next microbatch.
struct Row {
    sections: Vec<usize>,
    /// For each of those, how many forward passes there have been, and how many backward ones.
    done: Vec<[usize; 2]>,
    postponed: VecDeque<Action>,
    actions: Vec<Action>,
}

impl Row {
    fn new(sections: impl IntoIterator<Item = usize>) -> Self {
        let (sections, (postponed, actions)) = (Vec::from_iter(sections), Default::default());
        Self { done: vec![[0; 2]; sections.len()], sections, postponed, actions }
    }

    /// Adds passes of the stage's own sections, over and over. A W takes its section's oldest.
    fn repeat(&mut self, times: usize, passes: &[(Pass, usize)]) -> &mut Self {
        for &(pass, local) in std::iter::repeat_n(passes, times).flatten() {
            let section = self.sections[local];
            if pass == W {
                let oldest = self.postponed.iter().position(|action| action.section == section);
                self.actions.extend(oldest.and_then(|at| self.postponed.remove(at)));
                continue;
            }
            let count = &mut self.done[local][usize::from(pass != F)];
            self.actions.push(pass.of(section, *count));
            self.postponed.extend((pass == I).then(|| W.of(section, *count)));
            *count += 1;
        }
        self
    }

    /// Adds the oldest postponed weight pass, of whichever section.
    fn catch_up(&mut self) -> &mut Self {
        self.actions.extend(self.postponed.pop_front());
        self
    }

    /// Ends with the weight passes that are still owed.
    fn finish(&mut self) -> Vec<Action> {
        self.actions.drain(..).chain(self.postponed.drain(..)).collect()
    }
}

/// GPipe (Huang et al., 2019): all forwards, then all backwards. Every microbatch is in flight at once.
pub fn gpipe(stages: usize, microbatches: usize) -> Table {
    let row = |stage| {
        Row::new([stage])
            // Fill.
            .repeat(microbatches, &[(F, 0)])
            // Drain.
            .repeat(microbatches, &[(B, 0)])
            .finish()
    };
    Table((0..stages).map(row).collect())
}

/// PipeDream-Flush (Narayanan et al., 2021). Each stage runs ahead by one forward per later stage, so
/// few microbatches are in flight.
pub fn one_f_one_b(stages: usize, microbatches: usize) -> Table {
    let row = |stage| {
        let ahead = microbatches.min(stages - 1 - stage);
        Row::new([stage])
            // Warm-up.
            .repeat(ahead, &[(F, 0)])
            // Steady state: one forward, one backward.
            .repeat(microbatches - ahead, &[(F, 0), (B, 0)])
            // Cool-down.
            .repeat(ahead, &[(B, 0)])
            .finish()
    };
    Table((0..stages).map(row).collect())
}

/// Megatron's 1F1B over `depth` sections a stage (Narayanan et al., 2021). Groups of as many
/// microbatches as stages visit them in turn.
pub fn interleaved(stages: usize, depth: usize, microbatches: usize) -> Table {
    let forward = |turn| (F, turn / stages % depth);
    let backward = |turn| (B, depth - 1 - turn / stages % depth);
    let row = |stage| {
        let total = microbatches * depth;
        let ahead = total.min(2 * (stages - 1 - stage) + (depth - 1) * stages);
        let warm_up = (0..ahead).map(forward);
        let steady_state = (ahead..total).flat_map(|turn| [forward(turn), backward(turn - ahead)]);
        let cool_down = (total - ahead..total).map(backward);
        Row::new((0..depth).map(|local| local * stages + stage))
            .repeat(1, &Vec::from_iter(warm_up.chain(steady_state).chain(cool_down)))
            .finish()
    };
    Table((0..stages).map(row).collect())
}

/// ZB-H1 (Qi et al., 2024): 1F1B with the backward pass split. Later stages put more weight passes
/// off, to fill their last wait.
pub fn zb_h1(stages: usize, microbatches: usize) -> Table {
    let row = |stage| {
        let (mut row, ahead) = (Row::new([stage]), microbatches.min(stages - 1 - stage));
        // Warm-up.
        row.repeat(ahead, &[(F, 0)]);
        // Steady state, and cool-down once the forwards have run out. W lags by the stage's number.
        for turn in 0..microbatches {
            row.repeat((turn + ahead < microbatches).into(), &[(F, 0)])
                .repeat(1, &[(I, 0)])
                .repeat((turn >= stage).into(), &[(W, 0)]);
        }
        // The tail of weight passes.
        row.finish()
    };
    Table((0..stages).map(row).collect())
}

/// ZB-V (Qi et al., 2024): two sections a stage, in a V, with weight passes in every wait. It needs
/// `2 · stages − 1` microbatches.
pub fn zb_v(stages: usize, microbatches: usize) -> Table {
    let row = |stage| {
        let below = stages - stage;
        let (down, up) = ([(F, DOWN), (I, DOWN), (W, DOWN)], [(F, UP), (I, UP), (W, UP)]);
        Row::new([stage, 2 * stages - 1 - stage])
            // Warm-up: the first microbatch goes down the V, comes up, and starts back.
            .repeat(2 * below - 1, &[(F, DOWN)])
            .repeat(stage, &[(F, UP), (F, DOWN)])
            .repeat(below, &up)
            // Steady state: F, I and W of each section in turn, until the forwards run out.
            .repeat(microbatches + 1 - stages - below, &[down, up].concat())
            .repeat(below - 1, &[&down[1..], &up].concat())
            // Cool-down: input gradients go first, and weight passes fill the waits.
            .repeat(stage, &[(I, DOWN), (I, UP)])
            .repeat(below, &down[1..])
            .repeat(stage, &[(W, UP)])
            .finish()
    };
    Table((0..stages).map(row).collect())
}

/// DeepSeek's DualPipeV (2025): a V whose steady part keeps backward passes whole. It needs
/// `2 · stages` microbatches. The eight steps have its authors' names, in which 0 is the way down.
pub fn dualpipe_v(stages: usize, microbatches: usize) -> Table {
    let row = |stage| {
        let (mut row, later) = (Row::new([stage, 2 * stages - 1 - stage]), stages - 1 - stage);
        let steady = microbatches + stage + 1 - 2 * stages;
        // Warm-up: nF0, nF0F1 and nB1W1F1.
        row.repeat(2 * later, &[(F, DOWN)])
            .repeat(stage + 1, &[(F, DOWN), (F, UP)])
            .repeat(later, &[(I, UP), (W, UP), (F, UP)]);
        // The main step: nF0B1F1B0.
        row.repeat(steady, &[(F, DOWN), (B, UP), (F, UP), (B, DOWN)]);
        // Cool-down: nB1F1B0, and nB1B0, whose second half postpones its weight passes.
        row.repeat(later, &[(B, UP), (F, UP), (B, DOWN)]);
        for turn in 0..2 * (stage + 1) {
            row.repeat(1, &[(if turn <= stage { B } else { I }, [UP, DOWN][turn % 2])]);
        }
        // nWB0, and then nW.
        for _ in 0..later {
            row.catch_up().repeat(1, &[(I, DOWN)]);
        }
        row.finish()
    };
    Table((0..stages).map(row).collect())
}

/// Forwards only, for sections that are on these stages.
pub fn evaluation(stages: usize, placement: &[usize], microbatches: usize) -> Table {
    let mut rows = vec![Vec::new(); stages];
    // Along diagonals, so that a stage with several sections does not wait on its own later one.
    for diagonal in 0..microbatches + placement.len() {
        for (section, &stage) in placement.iter().enumerate().take(diagonal + 1) {
            if diagonal - section < microbatches {
                rows[stage].push(F.of(section, diagonal - section));
            }
        }
    }
    Table(rows)
}
