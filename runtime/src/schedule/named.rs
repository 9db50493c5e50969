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
        for &(pass, own) in std::iter::repeat_n(passes, times).flatten() {
            let section = self.sections[own];
            if pass == W {
                let oldest = self.postponed.iter().position(|action| action.section == section);
                self.actions.extend(oldest.and_then(|at| self.postponed.remove(at)));
                continue;
            }
            let count = &mut self.done[own][usize::from(pass != F)];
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

/// All forwards, then all backwards. Every microbatch is in flight at once.
pub fn gpipe(stages: usize, microbatches: usize) -> Table {
    let row = |stage| {
        Row::new([stage]).repeat(microbatches, &[(F, 0)]).repeat(microbatches, &[(B, 0)]).finish()
    };
    Table((0..stages).map(row).collect())
}

/// Each stage runs ahead by one forward per later stage, so few microbatches are in flight.
pub fn one_f_one_b(stages: usize, microbatches: usize) -> Table {
    let row = |stage| {
        let ahead = microbatches.min(stages - 1 - stage);
        Row::new([stage])
            .repeat(ahead, &[(F, 0)])
            .repeat(microbatches - ahead, &[(F, 0), (B, 0)])
            .repeat(ahead, &[(B, 0)])
            .finish()
    };
    Table((0..stages).map(row).collect())
}

/// 1F1B over `depth` sections a stage. Groups of as many microbatches as stages visit them in turn.
pub fn interleaved(stages: usize, depth: usize, microbatches: usize) -> Table {
    let row = |stage| {
        let (mut row, total) =
            (Row::new((0..depth).map(|own| own * stages + stage)), microbatches * depth);
        let ahead = total.min(2 * (stages - 1 - stage) + (depth - 1) * stages);
        for turn in 0..total + ahead {
            row.repeat((turn < total).into(), &[(F, turn / stages % depth)]);
            if let Some(turn) = turn.checked_sub(ahead) {
                row.repeat(1, &[(B, depth - 1 - turn / stages % depth)]);
            }
        }
        row.finish()
    };
    Table((0..stages).map(row).collect())
}

/// 1F1B with the backward pass split. Later stages put more weight passes off, to fill their last wait.
pub fn zb_h1(stages: usize, microbatches: usize) -> Table {
    let row = |stage| {
        let (mut row, ahead) = (Row::new([stage]), microbatches.min(stages - 1 - stage));
        row.repeat(ahead, &[(F, 0)]);
        for turn in 0..microbatches {
            row.repeat((turn + ahead < microbatches).into(), &[(F, 0)])
                .repeat(1, &[(I, 0)])
                .repeat((turn >= stage).into(), &[(W, 0)]);
        }
        row.finish()
    };
    Table((0..stages).map(row).collect())
}

/// Two sections a stage, in a V, with weight passes in every wait. It needs `2 · stages − 1` microbatches.
pub fn zb_v(stages: usize, microbatches: usize) -> Table {
    let row = |stage| {
        let below = stages - stage;
        let (down, up) = ([(F, DOWN), (I, DOWN), (W, DOWN)], [(F, UP), (I, UP), (W, UP)]);
        Row::new([stage, 2 * stages - 1 - stage])
            .repeat(2 * below - 1, &[(F, DOWN)])
            .repeat(stage, &[(F, UP), (F, DOWN)])
            .repeat(below, &up)
            .repeat(microbatches + 1 - stages - below, &[down, up].concat())
            .repeat(below - 1, &[&down[1..], &up].concat())
            .repeat(stage, &[(I, DOWN), (I, UP)])
            .repeat(below, &down[1..])
            .repeat(stage, &[(W, UP)])
            .finish()
    };
    Table((0..stages).map(row).collect())
}

/// A V whose steady part keeps backward passes whole. It needs `2 · stages` microbatches.
pub fn dualpipe_v(stages: usize, microbatches: usize) -> Table {
    let row = |stage| {
        let (mut row, later) = (Row::new([stage, 2 * stages - 1 - stage]), stages - 1 - stage);
        row.repeat(2 * later, &[(F, DOWN)])
            .repeat(stage + 1, &[(F, DOWN), (F, UP)])
            .repeat(later, &[(I, UP), (W, UP), (F, UP)])
            .repeat(
                microbatches + stage + 1 - 2 * stages,
                &[(F, DOWN), (B, UP), (F, UP), (B, DOWN)],
            )
            .repeat(later, &[(B, UP), (F, UP), (B, DOWN)]);
        for turn in 0..2 * (stage + 1) {
            row.repeat(1, &[(if turn <= stage { B } else { I }, [UP, DOWN][turn % 2])]);
        }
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
