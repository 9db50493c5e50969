//! The layers of a transformer.

use super::layers::fixed_len;
use super::{Linear, Mean, Value};
use crate::Init;
use sternwheel_kernels::{Dropout, Gate, Scoring};
use sternwheel_stages::ops;

/// The settings of [`Value::causal_attention`]. A number of heads converts into one.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Attention {
    heads: usize,
    groups: usize,
    dropout: f32,
}

impl Attention {
    /// This many heads, each with keys and values of its own, and no dropout.
    pub fn new(heads: usize) -> Self {
        Self { heads, groups: heads, dropout: 0.0 }
    }

    /// Fewer heads of keys and values, each shared by a run of the queries' heads.
    pub fn key_value_heads(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// The share of the attention weights to drop, as [`Value::dropout`] does.
    pub fn dropout(self, dropout: f32) -> Self {
        Self { dropout, ..self }
    }
}

impl From<usize> for Attention {
    fn from(heads: usize) -> Self {
        Self::new(heads)
    }
}

impl<'a> Value<'a> {
    #[track_caller]
    fn normalize(self, name: &str, centers: bool, epsilon: f32) -> Self {
        let layer = Linear::new(fixed_len(self.ty().dims.last())).init(Init::Constant(1.0));
        let layer = layer.bias(centers.then_some(Init::Constant(0.0)));
        self.apply(
            ops::Normalize { centers, epsilon, offset: 0.0 },
            &self.layer_parameters(name, layer, &[]),
        )
        .named(name)
    }

    /// Brings the last axis to mean 0 and variance 1, then applies `NAME.weight` and `NAME.bias`,
    /// which start as ones and zeros. `epsilon` is added to the variance.
    #[track_caller]
    pub fn layer_norm(self, name: &str, epsilon: f32) -> Self {
        self.normalize(name, true, epsilon)
    }

    /// Brings the last axis to a mean square of 1, then applies `NAME.weight`.
    #[track_caller]
    pub fn rms_norm(self, name: &str, epsilon: f32) -> Self {
        self.normalize(name, false, epsilon)
    }

    /// `x · Φ(x)`, with the standard normal distribution.
    #[track_caller]
    pub fn gelu(self) -> Self {
        self.apply(ops::Gate { function: Gate::Gelu, is_gated: false }, &[])
    }

    /// GPT-2's approximation of [`gelu`](Self::gelu) by a hyperbolic tangent.
    #[track_caller]
    pub fn gelu_tanh(self) -> Self {
        self.apply(ops::Gate { function: Gate::GeluTanh, is_gated: false }, &[])
    }

    /// `self · sigmoid(self) · up`, for two values of one shape.
    #[track_caller]
    pub fn swiglu(self, up: Self) -> Self {
        self.apply(ops::Gate { function: Gate::Silu, is_gated: true }, &[up])
    }

    /// Turns each head of `[batch, positions, heads · width]` by its position, from 0.
    ///
    /// As in Llama, element `i` of a head pairs with element `i + width / 2`. There is a frequency
    /// for each pair, in radians a position, and usually that is `base^(−2i / width)`.
    #[track_caller]
    pub fn rotary(self, frequencies: &[f64]) -> Self {
        self.apply(ops::Rotate::new(frequencies), &[])
    }

    /// Scaled dot-product attention in which a position sees only itself and those before it.
    ///
    /// The last axis of `[batch, positions, features]` holds every head's queries, then the keys,
    /// then the values. The result has the heads side by side. Padding after a sample's end changes
    /// nothing before it.
    ///
    /// ```
    /// use sternwheel::{Builder, DType};
    ///
    /// let net = Builder::new();
    /// let x = net.sequence("x", DType::F32, &[64]);
    /// let attended = x.layer_norm("norm", 1e-5).linear("qkv", 3 * 64).causal_attention(4);
    /// let y = x + attended.linear("out", 64).dropout(0.1);
    /// net.finish(y.squared_error(net.sequence("next", DType::F32, &[64])).mean())?;
    /// # Ok::<(), sternwheel::Error>(())
    /// ```
    #[track_caller]
    pub fn causal_attention(self, settings: impl Into<Attention>) -> Self {
        self.attend(settings.into(), None)
    }

    #[track_caller]
    pub(crate) fn attend(
        self,
        Attention { heads, groups, dropout }: Attention,
        scoring: Option<Scoring>,
    ) -> Self {
        let (dropout, counters) = self.draw(dropout).unzip();
        self.apply(ops::Attention { heads, groups, scoring, dropout }, counters.as_slice())
    }

    /// The mean softmax cross-entropy of `self · weightᵀ`, over the whole batch's labels that are not
    /// [`Batch::MASKED`](crate::Batch::MASKED). The logits are made a few rows at a time, and not kept.
    ///
    /// The weight is a parameter of `[classes, width]`, such as the embedding's table, and the labels
    /// are an input.
    #[track_caller]
    pub fn linear_cross_entropy(self, weight: Self, labels: Self) -> Mean<'a> {
        self.capped_cross_entropy(weight, labels, None)
    }

    #[track_caller]
    pub(crate) fn capped_cross_entropy(
        self,
        weight: Self,
        labels: Self,
        cap: Option<f32>,
    ) -> Mean<'a> {
        let builder = self.builder;
        builder.check_owns(weight.builder);
        builder.check_owns(labels.builder);
        let score = builder.record(|program| {
            ops::LinearCrossEntropy::mean(
                program,
                [self.id, weight.id, labels.id],
                cap,
                builder.guard.get(),
            )
        });
        Mean { builder, score: score.unwrap_or_default() }
    }

    /// In training, zeroes this share of the elements and scales the rest up to keep the mean.
    ///
    /// Which ones depends only on the builder's seed, the op, the step, the sample's place in its
    /// batch and the element's in its sample. An evaluation drops none.
    #[track_caller]
    pub fn dropout(self, share: f32) -> Self {
        match self.draw(share) {
            Some((dropout, counters)) => self.apply(ops::Dropout(dropout), &[counters]),
            None => self,
        }
    }

    /// A key of its own for one op, with the counters, unless it drops nothing.
    #[track_caller]
    fn draw(self, share: f32) -> Option<(Dropout, Self)> {
        if share == 0.0 {
            return None;
        }
        let (id, number) = self.builder.record(|program| Ok(program.counters()))?;
        // An odd multiplier keeps seed 1's first op apart from seed 0's second.
        let key = self.builder.seed.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(number);
        Some((Dropout { share, key }, Self { id, ..self }))
    }
}
