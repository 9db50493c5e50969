//! GELU and SiLU, each `x · s(x)`, and with a second factor their gated forms.

use super::math::{exp_of_negative, sigmoid};
use super::threads::{ELEMENT_COST, Team};
use crate::Gate;
use crate::tensor::simd::vectorized;

/// `s(x)` and its slope. The tail is Abramowitz and Stegun's 26.2.17, within 7.5e-8.
#[inline(always)]
fn normal(x: f32) -> (f32, f32) {
    let (density, t) =
        (0.398_942_3 * exp_of_negative(-0.5 * x * x), 1.0 / (1.0 + 0.231_641_9 * x.abs()));
    let series = 0.319_381_53
        + t * (-0.356_563_78 + t * (1.781_477_9 + t * (-1.821_255_9 + t * 1.330_274_5)));
    let tail = density * t * series;
    (if x < 0.0 { tail } else { 1.0 - tail }, density)
}

/// `(1 + tanh u) / 2` is the sigmoid of `2u`, which does not cancel for negative `u`.
#[inline(always)]
fn nearly_normal(x: f32) -> (f32, f32) {
    const TWICE_ROOT: f32 = 1.595_769_2;
    let share = sigmoid(TWICE_ROOT * x * (1.0 + 0.044715 * x * x));
    (share, share * (1.0 - share) * TWICE_ROOT * (1.0 + 0.134145 * x * x))
}

#[inline(always)]
fn logistic(x: f32) -> (f32, f32) {
    let share = sigmoid(x);
    (share, share * (1.0 - share))
}

/// Writes `combine(x, s(x), slope)` times the factors.
fn run(
    team: &mut Team,
    gate: Gate,
    x: &[f32],
    factors: [Option<&[f32]>; 2],
    y: &mut [f32],
    combine: impl Fn(f32, (f32, f32)) -> f32 + Sync,
) {
    let arch = team.arch();
    team.run_rows(y, 1, 4 * ELEMENT_COST, |range, y, _| {
        vectorized!(arch, {
            macro_rules! with {
                ($curve:ident) => {
                    for (y, &x) in y.iter_mut().zip(&x[range.clone()]) {
                        *y = combine(x, $curve(x));
                    }
                };
            }
            match gate {
                Gate::Gelu => with!(normal),
                Gate::GeluTanh => with!(nearly_normal),
                Gate::Silu => with!(logistic),
            }
            for factor in factors.into_iter().flatten() {
                y.iter_mut().zip(&factor[range.clone()]).for_each(|(y, factor)| *y *= factor);
            }
        });
    });
}

pub fn forward(team: &mut Team, gate: Gate, x: &[f32], factor: Option<&[f32]>, y: &mut [f32]) {
    run(team, gate, x, [factor, None], y, |x, (share, _)| x * share);
}

pub fn gradient(
    team: &mut Team,
    gate: Gate,
    x: &[f32],
    gradient: &[f32],
    factor: Option<&[f32]>,
    y: &mut [f32],
) {
    run(team, gate, x, [Some(gradient), factor], y, |x, (share, rise)| share + x * rise);
}
