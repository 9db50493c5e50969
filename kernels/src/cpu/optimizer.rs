//! Optimizer updates. One pass over memory clips, decays, updates and clears the gradient.

use super::threads::lookahead::{ROWS_AHEAD, prefetch_row};
use super::threads::{ELEMENT_COST, Team, blocks, floats};
use crate::kernel::rule::{Descent, Formula, Number};
use crate::tensor::simd::vectorized;
use crate::{SparseRows, Update, UpdateScalars};

pub fn gradient_factor(clip_norm: Option<f64>, norms: &[f32], loss_scale: f32) -> f32 {
    let (scale, squares) =
        (f64::from(loss_scale), norms.iter().map(|&norm| f64::from(norm).powi(2)));
    let norm = squares.sum::<f64>().sqrt() / scale;
    let clipping = clip_norm.map_or(1.0, |limit| limit / limit.max(norm));
    if norm.is_finite() { (clipping / scale) as f32 } else { f32::NAN }
}

impl Number for f32 {
    fn of(constant: f64) -> Self {
        constant as f32
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        self.sqrt()
    }
}

/// `others` are the gradient and then the rule's state. `rows` are a sparse gradient's.
pub fn update<'a>(
    team: &'a mut Team,
    update: Update,
    scalars: UpdateScalars,
    rows: &'a [i64],
    weight: &'a mut [f32],
    mut others: impl Iterator<Item = &'a mut [f32]>,
) {
    let gradient = others.next().expect("an update needs a gradient");
    if scalars.gradient_factor.is_nan() {
        return gradient.fill(0.0);
    }
    let common = Common { update, scalars, rows };
    update
        .rule
        .descend(scalars.corrections, Operands { common, team, weight, gradient, state: others });
}

/// What every rule does around its own formula.
#[derive(Clone, Copy)]
struct Common<'a> {
    update: Update,
    scalars: UpdateScalars,
    rows: &'a [i64],
}

struct Operands<'a, State> {
    common: Common<'a>,
    team: &'a mut Team,
    weight: &'a mut [f32],
    gradient: &'a mut [f32],
    state: State,
}

impl<'a, State: Iterator<Item = &'a mut [f32]>> Descent<f32> for Operands<'a, State> {
    fn along<const N: usize>(mut self, formula: impl Formula<f32, N>) {
        let state =
            std::array::from_fn(|_| self.state.next().expect("the rule's state is missing"));
        self.common.apply(self.team, self.weight, self.gradient, state, formula);
    }
}

impl Common<'_> {
    fn apply<const N: usize>(
        self,
        team: &mut Team,
        weight: &mut [f32],
        mut gradient: &mut [f32],
        state: [&mut [f32]; N],
        formula: impl Formula<f32, N>,
    ) {
        let (arch, sparse) = (team.arch(), self.update.sparse);
        let SparseRows { width, first } = sparse.unwrap_or(SparseRows { width: 1, first: 0 });
        let touched = if self.update.keeps_idle_rows() { gradient.len() } else { weight.len() };
        let (height, threads) =
            (weight.len() / width, team.threads_for(touched * (N + 2) * ELEMENT_COST));
        let share = height.div_ceil(threads).max(1);
        let mut state = state.map(|state| state.chunks_mut(share * width));
        let parts =
            blocks(height, share).zip(weight.chunks_mut(share * width)).map(|(part, weight)| {
                let listed =
                    |row: usize| self.rows.partition_point(|&id| id < (first + row) as i64);
                let rows = &self.rows[listed(part.start)..listed(part.end)];
                let len = if sparse.is_some() { rows.len() * width } else { weight.len() };
                let gradient = gradient.split_off_mut(..len).expect("a gradient for each row");
                let state = state
                    .each_mut()
                    .map(|chunks| chunks.next().expect("state as long as the weight"));
                (first + part.start, rows, weight, gradient, state)
            });
        team.run(parts, |(first, rows, weight, gradient, mut state), workspace| {
            if sparse.is_none() {
                return vectorized!(arch, self.descend(weight, gradient, state, formula));
            }
            let (height, zeros) = (weight.len() / width, floats(&mut workspace.packed, width));
            zeros.fill(0.0);
            let skips = self.update.keeps_idle_rows();
            let mut ahead = rows.iter().skip(ROWS_AHEAD).map(|&id| id as usize - first);
            let mut descend = |row: usize, gradient: &mut [f32]| {
                if skips && let Some(row) = ahead.next() {
                    prefetch_row(&weight[row * width..][..width]);
                    state.iter().for_each(|state| prefetch_row(&state[row * width..][..width]));
                }
                let (weight, state) = (&mut weight[row * width..][..width], state.each_mut());
                let state = state.map(|state| &mut state[row * width..]);
                vectorized!(arch, self.descend(weight, gradient, state, formula));
            };
            let rows = rows.iter().map(|&id| id as usize - first);
            let mut listed = rows.zip(gradient.chunks_exact_mut(width)).peekable();
            if skips {
                return listed.for_each(|(row, gradient)| descend(row, gradient));
            }
            for row in 0..height {
                descend(
                    row,
                    listed.next_if(|pair| pair.0 == row).map_or(&mut *zeros, |pair| pair.1),
                );
            }
        });
    }

    #[inline(always)]
    fn descend<const N: usize>(
        self,
        weight: &mut [f32],
        gradient: &mut [f32],
        state: [&mut [f32]; N],
        formula: impl Formula<f32, N>,
    ) {
        let UpdateScalars { rate, gradient_factor, .. } = self.scalars;
        let (len, kept) = (weight.len(), 1.0 - rate * self.update.decay);
        let (gradient, mut state) = (&mut gradient[..len], state.map(|state| &mut state[..len]));
        for at in 0..len {
            let slope = gradient[at] * gradient_factor + self.update.l2 * weight[at];
            let (step, next) = formula(slope, std::array::from_fn(|n| state[n][at]));
            for (state, next) in state.iter_mut().zip(next) {
                state[at] = next;
            }
            weight[at] = weight[at] * kept - rate * step;
            gradient[at] = 0.0;
        }
    }
}
