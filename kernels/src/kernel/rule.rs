//! The optimizers' rules. Each is declared here and nowhere else: its formula is written once, over any
//! [`Number`], and serves the CPU in `f32`, the oracle in `f64`, and a GPU as source text.

use serde::Serialize;
use std::ops::{Add, Div, Mul};

/// An optimizer's rule, as Paddle defines it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[allow(missing_docs, reason = "the fields have their usual meanings")]
pub enum Rule {
    Sgd,
    Momentum { momentum: f32, nesterov: bool },
    Adagrad { epsilon: f32, initial: f32 },
    Adam { betas: [f64; 2], epsilon: f32 },
}

/// What a formula computes with.
pub trait Number:
    Copy + Sync + Add<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    fn of(constant: f64) -> Self;
    fn sqrt(self) -> Self;
}

/// Maps a gradient and the old state to the direction of descent and the new state.
pub trait Formula<N, const S: usize>: Fn(N, [N; S]) -> (N, [N; S]) + Sync + Copy {}

impl<N, const S: usize, F: Fn(N, [N; S]) -> (N, [N; S]) + Sync + Copy> Formula<N, S> for F {}

/// A back end's loop around a formula.
pub trait Descent<N> {
    fn along<const S: usize>(self, formula: impl Formula<N, S>);
}

impl Rule {
    /// One for each formula. A GPU compiles these, and the tests check them.
    pub const EXAMPLES: &[Self] = &[
        Self::Sgd,
        Self::Momentum { momentum: 0.9, nesterov: false },
        Self::Momentum { momentum: 0.9, nesterov: true },
        Self::Adagrad { epsilon: 1e-6, initial: 0.0 },
        Self::Adam { betas: [0.9, 0.999], epsilon: 1e-8 },
    ];

    /// Its name in listings and checkpoints.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sgd => "sgd",
            Self::Momentum { .. } => "momentum",
            Self::Adagrad { .. } => "adagrad",
            Self::Adam { .. } => "adam",
        }
    }

    /// Each of a weight's tensors of state, at most two: its name in checkpoints, and its first value.
    pub fn state(self) -> Vec<(&'static str, f32)> {
        match self {
            Self::Sgd => vec![],
            Self::Momentum { .. } => vec![("velocity", 0.0)],
            Self::Adagrad { initial, .. } => vec![("squares", initial)],
            Self::Adam { .. } => vec![("moment1", 0.0), ("moment2", 0.0)],
        }
    }

    /// Whether a zero gradient changes neither the weight nor the state.
    pub(crate) fn rests_at_zero(self) -> bool {
        matches!(self, Self::Sgd | Self::Adagrad { .. })
    }

    /// The formula's numbers that depend on the update's count, from 1.
    pub(crate) fn corrections(self, count: u64) -> [f32; 2] {
        let Self::Adam { betas, .. } = self else { return [1.0; 2] };
        betas.map(|beta| (1.0 - beta.powf(count as f64)).recip() as f32)
    }

    pub(crate) fn descend<N: Number>(self, corrections: [N; 2], descent: impl Descent<N>) {
        match self {
            Self::Sgd => descent.along(|g, []| (g, [])),
            Self::Momentum { momentum, nesterov } => {
                let momentum = N::of(momentum.into());
                descent.along(move |g, [velocity]: [N; 1]| {
                    let velocity = momentum * velocity + g;
                    (if nesterov { g + momentum * velocity } else { velocity }, [velocity])
                })
            }
            Self::Adagrad { epsilon, .. } => {
                let epsilon = N::of(epsilon.into());
                descent.along(move |g: N, [squares]: [N; 1]| {
                    let squares = squares + g * g;
                    (g / (squares.sqrt() + epsilon), [squares])
                })
            }
            Self::Adam { betas, epsilon } => {
                let (old, new) = (betas.map(N::of), betas.map(|beta| N::of(1.0 - beta)));
                let epsilon = N::of(epsilon.into());
                descent.along(move |g: N, [mean, square]: [N; 2]| {
                    let mean = old[0] * mean + new[0] * g;
                    let square = old[1] * square + new[1] * (g * g);
                    let spread = (square * corrections[1]).sqrt() + epsilon;
                    (mean * corrections[0] / spread, [mean, square])
                })
            }
        }
    }
}
