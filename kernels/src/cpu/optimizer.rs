//! Optimizer updates. One pass over memory clips, decays, updates and clears the gradient.

use super::lookahead::{ROWS_AHEAD, prefetch_row};
use super::simd::vectorized;
use super::team::{ELEMENT_COST, Team, blocks, floats};
use crate::{Rule, SparseRows, Update, UpdateScalars};

pub fn gradient_factor(clip_norm: Option<f64>, norms: &[f32], loss_scale: f32) -> f32 {
    let (scale, squares) =
        (f64::from(loss_scale), norms.iter().map(|&norm| f64::from(norm).powi(2)));
    let norm = squares.sum::<f64>().sqrt() / scale;
    let clipping = clip_norm.map_or(1.0, |limit| limit / limit.max(norm));
    if norm.is_finite() { (clipping / scale) as f32 } else { f32::NAN }
}

/// `others` are the gradient and then the rule's state. `rows` are a sparse gradient's.
pub fn update<'a>(
    team: &mut Team,
    update: Update,
    scalars: UpdateScalars,
    rows: &[i64],
    weight: &mut [f32],
    mut others: impl Iterator<Item = &'a mut [f32]>,
) {
    let common = Common { update, scalars, rows };
    let mut next = || others.next().expect("an update needs a gradient and the rule's state");
    let gradient = next();
    if scalars.gradient_factor.is_nan() {
        return gradient.fill(0.0);
    }
    match update.rule {
        Rule::Sgd => common.apply(team, weight, gradient, [], |g, []| (g, [])),
        Rule::Momentum { momentum, nesterov } => {
            common.apply(team, weight, gradient, [next()], |g, [velocity]| {
                let velocity = momentum * velocity + g;
                (if nesterov { g + momentum * velocity } else { velocity }, [velocity])
            });
        }
        Rule::Adagrad { epsilon, .. } => {
            common.apply(team, weight, gradient, [next()], |g, [squares]| {
                let squares = squares + g * g;
                (g / (squares.sqrt() + epsilon), [squares])
            });
        }
        Rule::Adam { betas, epsilon } => {
            let (old, new) = (betas.map(|beta| beta as f32), betas.map(|beta| (1.0 - beta) as f32));
            common.apply(team, weight, gradient, [next(), next()], |g, [mean, square]| {
                let mean = old[0] * mean + new[0] * g;
                let square = old[1] * square + new[1] * (g * g);
                let spread = (square * scalars.corrections[1]).sqrt() + epsilon;
                (mean * scalars.corrections[0] / spread, [mean, square])
            });
        }
    }
}

/// Maps a gradient and the old state to the direction of descent and the new state.
trait Direction<const N: usize>: Fn(f32, [f32; N]) -> (f32, [f32; N]) + Sync + Copy {}
impl<const N: usize, F: Fn(f32, [f32; N]) -> (f32, [f32; N]) + Sync + Copy> Direction<N> for F {}

/// What every rule does around its own direction.
#[derive(Clone, Copy)]
struct Common<'a> {
    update: Update,
    scalars: UpdateScalars,
    rows: &'a [i64],
}

impl Common<'_> {
    fn apply<const N: usize>(
        self,
        team: &mut Team,
        weight: &mut [f32],
        mut gradient: &mut [f32],
        state: [&mut [f32]; N],
        direction: impl Direction<N>,
    ) {
        let (arch, sparse) = (team.arch(), self.update.sparse);
        let SparseRows { width, first } = sparse.unwrap_or(SparseRows { width: 1, first: 0 });
        let touched = if self.update.keeps_idle_rows() { gradient.len() } else { weight.len() };
        let (height, threads) =
            (weight.len() / width, team.threads_for(touched * (N + 2) * ELEMENT_COST));
        let share = height.div_ceil(threads).max(1);
        let mut state = state.map(|state| state.chunks_mut(share * width));
        let parts =
            blocks(height, share).zip(weight.chunks_mut(share * width)).map(|(own, weight)| {
                let listed =
                    |row: usize| self.rows.partition_point(|&id| id < (first + row) as i64);
                let rows = &self.rows[listed(own.start)..listed(own.end)];
                let len = if sparse.is_some() { rows.len() * width } else { weight.len() };
                let gradient = gradient.split_off_mut(..len).expect("a gradient for each row");
                let state = state
                    .each_mut()
                    .map(|chunks| chunks.next().expect("state as long as the weight"));
                (first + own.start, rows, weight, gradient, state)
            });
        team.run(parts, |(first, rows, weight, gradient, mut state), workspace| {
            if sparse.is_none() {
                return vectorized!(arch, self.descend(weight, gradient, state, direction));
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
                vectorized!(arch, self.descend(weight, gradient, state, direction));
            };
            let rows = rows.iter().map(|&id| id as usize - first);
            let mut listed = rows.zip(gradient.chunks_exact_mut(width)).peekable();
            if skips {
                return listed.for_each(|(row, gradient)| descend(row, gradient));
            }
            for row in 0..height {
                descend(row, listed.next_if(|own| own.0 == row).map_or(&mut *zeros, |own| own.1));
            }
        });
    }

    #[inline(always)]
    fn descend<const N: usize>(
        self,
        weight: &mut [f32],
        gradient: &mut [f32],
        state: [&mut [f32]; N],
        direction: impl Direction<N>,
    ) {
        let UpdateScalars { rate, gradient_factor, .. } = self.scalars;
        let (len, kept) = (weight.len(), 1.0 - rate * self.update.decay);
        let (gradient, mut state) = (&mut gradient[..len], state.map(|state| &mut state[..len]));
        for at in 0..len {
            let slope = gradient[at] * gradient_factor + self.update.l2 * weight[at];
            let (step, next) = direction(slope, std::array::from_fn(|n| state[n][at]));
            for (state, next) in state.iter_mut().zip(next) {
                state[at] = next;
            }
            weight[at] = weight[at] * kept - rate * step;
            gradient[at] = 0.0;
        }
    }
}
