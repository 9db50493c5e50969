//! Kernels over rows of class scores: softmax, cross-entropy and accuracy.

use super::math::{exp_of_negative, sum_of};
use super::threads::{ELEMENT_COST, Team};
use crate::tensor::simd::vectorized;
use crate::{Scores, Stray};

/// An exponential costs about as much as touching a few elements.
const SCORE_COST: usize = 4 * ELEMENT_COST;

pub fn checked_labels(labels: &[i64], classes: usize) -> Result<&[i64], Stray> {
    match labels.iter().position(|label| !(0..classes as i64).contains(label)) {
        Some(position) => Err(Stray::Label { position, label: labels[position], classes }),
        None => Ok(labels),
    }
}

#[inline(always)]
pub fn highest(row: &[f32]) -> f32 {
    let (groups, rest) = row.as_chunks::<16>();
    let mut lanes = [f32::NEG_INFINITY; 16];
    for group in groups {
        for (best, &score) in lanes.iter_mut().zip(group) {
            *best = if score > *best { score } else { *best };
        }
    }
    lanes.iter().chain(rest).fold(f32::NEG_INFINITY, |best, &score| best.max(score))
}

/// Writes `factor` times the softmax of a row.
#[inline(always)]
fn scaled_softmax(logits: &[f32], factor: f32, y: &mut [f32]) {
    let top = highest(logits);
    for (y, &logit) in y.iter_mut().zip(logits) {
        *y = exp_of_negative(logit - top);
    }
    let factor = (f64::from(factor) / sum_of(y, f64::from)) as f32;
    for y in y {
        *y *= factor;
    }
}

/// Runs its body for the number of each row of `classes` scores, with that row's `width` outputs.
/// As a macro, it has the body compiled for each instruction set.
macro_rules! each_row {
    ($team:ident, $classes:ident, $all:ident, $width:expr, |$row:ident, $y:ident| $body:block) => {{
        let arch = $team.arch();
        $team.run_rows($all, $width, $classes * SCORE_COST, |rows, y, _| {
            vectorized!(arch, {
                for ($row, $y) in rows.zip(y.chunks_exact_mut($width)) $body
            });
        })
    }};
}

pub fn softmax(team: &mut Team, classes: usize, logits: &[f32], y: &mut [f32]) {
    each_row!(team, classes, y, classes, |row, y| {
        scaled_softmax(&logits[row * classes..][..classes], 1.0, y);
    });
}

pub fn softmax_gradient(
    team: &mut Team,
    classes: usize,
    probabilities: &[f32],
    gradient: &[f32],
    y: &mut [f32],
) {
    each_row!(team, classes, y, classes, |row, y| {
        let pairs = probabilities[row * classes..].iter().zip(&gradient[row * classes..]);
        for (y, (p, g)) in y.iter_mut().zip(pairs.clone()) {
            *y = p * g;
        }
        let mean = sum_of(y, f64::from) as f32;
        for (y, (p, g)) in y.iter_mut().zip(pairs) {
            *y = p * (g - mean);
        }
    });
}

pub fn cross_entropy(
    team: &mut Team,
    classes: usize,
    kind: Scores,
    scores: &[f32],
    labels: &[i64],
    y: &mut [f32],
) {
    each_row!(team, classes, y, 1, |row, y| {
        let scores = &scores[row * classes..][..classes];
        let chosen = scores[labels[row] as usize];
        y[0] = match kind {
            Scores::Probabilities => -chosen.ln(),
            Scores::Logits => {
                let top = highest(scores);
                let total = sum_of(
                    scores,
                    #[inline(always)]
                    |logit| exp_of_negative(logit - top).into(),
                );
                (total.ln() + (f64::from(top) - f64::from(chosen))) as f32
            }
        };
    });
}

pub fn cross_entropy_gradient(
    team: &mut Team,
    classes: usize,
    kind: Scores,
    scores: &[f32],
    labels: &[i64],
    gradient: &[f32],
    y: &mut [f32],
) {
    each_row!(team, classes, y, classes, |row, y| {
        let (scores, label) = (&scores[row * classes..][..classes], labels[row] as usize);
        match kind {
            Scores::Probabilities => {
                y.fill(0.0);
                y[label] = -gradient[row] / scores[label];
            }
            Scores::Logits => {
                scaled_softmax(scores, gradient[row], y);
                y[label] -= gradient[row];
            }
        }
    });
}

pub fn accuracy(classes: usize, scores: &[f32], labels: &[i64], y: &mut [f32]) {
    for ((y, row), &label) in y.iter_mut().zip(scores.chunks_exact(classes)).zip(labels) {
        let top = highest(row);
        *y = f32::from(row.iter().position(|&score| score == top) == Some(label as usize));
    }
}
