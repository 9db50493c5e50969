//! A language model's last layer with its loss, whole or a part of its classes at a time.

use serde::Serialize;
use std::ops::Range;

/// The label of a row that is not scored, as in PyTorch.
pub const MASKED: i64 = -100;

/// A dense layer with no bias, and the summed softmax cross-entropy of its results. It finds its
/// gradients in the same pass, so that a few rows' logits at a time are enough.
///
/// Several launches may share the classes. A tally of each row's softmax then goes forward through them. The
/// last one finds the sum and its own part of the gradients, and the others add theirs on the way back, from
/// the final tally. On a CPU that changes no bit.
///
/// | Launch | Inputs after `x, weight, labels` | Outputs |
/// |---|---|---|
/// | Whole | `[seed]` | `sum, [x's gradient], [weight's]` |
/// | Earlier, forward | `[tally]` | `tally` |
/// | Last | `tally, [seed]` | `sum, [x's gradient], [tally], [weight's]` |
/// | Earlier, back | `tally, seed, [x's gradient]` | `[x's gradient], [weight's]` |
///
/// The seed is the sum's gradient. The sum and the tally are `f32`, and so is the weight's gradient, which is
/// added to. `x`'s gradient is `f32` while it is on its way. The weight may be held in another type than `x`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Head {
    /// The elements of an input row.
    pub width: usize,
    /// The rows of the weight.
    pub classes: usize,
    /// Those that this launch takes, from a multiple of [`BLOCK`](Self::BLOCK) on.
    pub own: Range<usize>,
    /// Whether it finds the input's gradient, and the weight's.
    pub gradients: [bool; 2],
    /// A logit `z` becomes `cap · tanh(z / cap)`.
    pub cap: Option<f32>,
}

pub(crate) struct HeadOperands<I, O> {
    pub x: I,
    pub weight: I,
    pub labels: I,
    pub tally: Option<I>,
    pub seed: Option<I>,
    /// The later classes' part of `x`'s gradient.
    pub so_far: Option<I>,
    pub sum: Option<O>,
    pub of_x: Option<O>,
    pub new_tally: Option<O>,
    pub of_weight: Option<O>,
}

impl Head {
    /// The classes that a CPU sums together, before it merges them with the others in a fixed order. In one
    /// long sum, the many unlikely classes would each be rounded away.
    pub const BLOCK: usize = 1024;

    /// The numbers in a row's tally: the highest logit, the sum of the powers below that as a high and a low
    /// part, and the label's logit.
    pub const TALLY: usize = 4;

    /// The most rows whose logits a CPU holds at once. Each run of rows reads the whole weight three
    /// times, so it must not be short.
    pub const CPU_RUN: usize = 256;

    /// The most logits that a GPU holds at once. Each run reads and writes the weight's whole gradient.
    pub const GPU_LOGIT_BYTES: usize = 1 << 30;

    /// Whether it is given the final tally.
    pub fn goes_back(&self) -> bool {
        self.own.end < self.classes && self.gradients.contains(&true)
    }

    pub(crate) fn sort<I, O>(
        &self,
        inputs: impl IntoIterator<Item = I>,
        outputs: impl IntoIterator<Item = O>,
    ) -> HeadOperands<I, O> {
        let (mut inputs, mut outputs) = (inputs.into_iter(), outputs.into_iter());
        let mut input = || inputs.next().expect("an input is missing");
        let mut output = || outputs.next().expect("an output is missing");
        let (is_last, trains) = (self.own.end == self.classes, self.gradients.contains(&true));
        let tallies = if is_last { trains && self.own.start > 0 } else { !trains };
        HeadOperands {
            x: input(),
            weight: input(),
            labels: input(),
            tally: (self.own.start > 0 || self.goes_back()).then(&mut input),
            seed: trains.then(&mut input),
            so_far: (self.goes_back() && self.gradients[0]).then(&mut input),
            sum: is_last.then(&mut output),
            of_x: self.gradients[0].then(&mut output),
            new_tally: tallies.then(&mut output),
            of_weight: self.gradients[1].then(&mut output),
        }
    }
}
