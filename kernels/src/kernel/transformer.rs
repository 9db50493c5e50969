//! The attributes of a transformer's kernels.

use crate::{Dropout, Samples};
use serde::Serialize;
use std::sync::Arc;

/// Scales each row of `width` to a mean square of 1.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Normalize {
    /// The elements of a row.
    pub width: usize,
    /// Whether the row's mean is taken away first, as in LayerNorm but not RMSNorm.
    pub centers: bool,
    /// Added to the mean square.
    pub epsilon: f32,
    /// Added to each element of the weight. Gemma's norms multiply by `1 + weight`.
    pub offset: f32,
}

/// A function `x · s(x)`, where `s` rises smoothly from 0 to 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Gate {
    /// `s` is the standard normal distribution.
    Gelu,
    /// `s` is GPT-2's approximation of it, `(1 + tanh(√(2/π) (x + 0.044715 x³))) / 2`.
    GeluTanh,
    /// `s` is the sigmoid.
    Silu,
}

/// Turns the start of each head of `[rows, heads, width]` by its row's position, and leaves the
/// rest. As in Llama, element `i` pairs with element `i + pairs`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[allow(missing_docs, reason = "the sizes are described above")]
pub struct Rotary {
    pub samples: Samples,
    pub heads: usize,
    pub width: usize,
    /// For each pair, the radians from one position to the next.
    pub frequencies: Arc<[f64]>,
    /// What the turned elements are also multiplied by.
    pub factor: f32,
}

impl Rotary {
    /// The most pairs, all of whose frequencies fit in a GPU launch's parameters.
    pub const MAX_PAIRS: usize = 256;
}

/// How attention makes scores of a query's products with the keys.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Scoring {
    /// What the products are multiplied by, above 0.
    pub scale: f32,
    /// A score `s` then becomes `cap · tanh(s / cap)`.
    pub cap: Option<f32>,
    /// How many of the latest positions a query sees, counting its own.
    pub window: Option<usize>,
}

impl Scoring {
    /// The usual, for heads of this width.
    pub fn plain(width: usize) -> Self {
        Self { scale: (width as f64).sqrt().recip() as f32, cap: None, window: None }
    }

    /// The first position that a query at this one sees.
    pub fn first_seen(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))
    }
}

/// Causal attention within each sample of `[rows, heads + 2 · groups, width]`: each position has its
/// queries, then its keys, then its values. Neighbouring heads share a group's keys and values.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[allow(missing_docs, reason = "the sizes are described above")]
pub struct Attention {
    pub samples: Samples,
    pub heads: usize,
    pub groups: usize,
    pub width: usize,
    pub scoring: Scoring,
    /// Of the attention weights. Its lines are `position · heads + head`.
    pub dropout: Option<Dropout>,
}

impl Attention {
    pub(crate) fn longest(&self) -> usize {
        self.samples.longest(0..self.samples.count())
    }

    /// The elements at one position: of the input, and of the result.
    pub fn pitches(&self) -> [usize; 2] {
        [(self.heads + 2 * self.groups) * self.width, self.heads * self.width]
    }

    /// Where a group's keys and its values start, within a position.
    pub fn keys_and_values(&self, group: usize) -> [usize; 2] {
        [self.heads, self.heads + self.groups].map(|before| (before + group) * self.width)
    }
}
