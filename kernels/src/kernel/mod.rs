//! Descriptions of work, the same for every device.
//!
//! It may import `tensor`.

mod fusion;
mod head;
mod host;
pub mod nf4;
mod random;
pub(crate) mod rule;
mod samples;
mod transfer;
mod transformer;

#[cfg(feature = "cuda")]
pub(crate) use fusion::Sum;
pub use fusion::{Body, Fusion, Named};
pub(crate) use head::HeadOperands;
pub use head::{Head, MASKED};
pub use host::{HostFunction, OnHost};
pub use random::Dropout;
pub use rule::Rule;
pub use samples::Samples;
pub use transfer::Transfer;
pub use transformer::{Attention, Gate, Normalize, Rotary, Scoring};

use crate::tensor::span::Operands;
use crate::{Shape, Span};
use serde::Serialize;

/// One launch. Each variant lists `inputs → outputs`.
///
/// Arithmetic is in `f32`; 16-bit operands are widened on the way in and rounded once on the way
/// out. Outputs are overwritten unless a [`Store`] says otherwise.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum Kernel {
    /// `left, right, [bias] → product`. `right` may be held in another type than `left`, or in the words
    /// of [`nf4`], which a device may round to `left`'s type.
    Product(Product),
    /// `weight [columns, depth] → packed`, for [`RightLayout::Packed`]. Only a CPU has it.
    Pack { depth: usize, columns: usize },
    /// `image, weight, [bias] → features`
    Conv(Conv, Option<Activation>),
    /// `features' gradient, weight → image's gradient`
    ConvInputGradient(Conv),
    /// `features' gradient, image → weight's gradient`
    ConvWeightGradient(Conv, Store),
    /// `image → pooled`
    Pool(Pool),
    /// `pooled gradient, [image, for a maximum] → image's gradient`
    PoolGradient(Pool),
    /// `x → f(x)`
    Activate(Activation),
    /// `x → factor · x`
    Scale(f32),
    /// `left, right → result`, with both broadcast to `shape`.
    Binary { op: Binary, left: Shape, right: Shape, shape: Shape },
    /// `x → factor · sum` over the axes that broadcasting `to` up to `from` would repeat.
    /// With [`Store::Add`] the factor must be 1.
    Sum { from: Shape, to: Shape, factor: f32, store: Store },
    /// `x → y`, where `y[index] = x[offset + index · strides]`. Any element type.
    Gather { shape: Shape, strides: Shape, offset: usize },
    /// `parts… → whole`: each row of the whole is one row of each part. Any element type.
    Concat { widths: Shape },
    /// `x → y`: rows of `width`, with zeros put before and after. Any element type.
    Pad { before: usize, width: usize, after: usize },
    /// `x → x`, converted to the output's type: floats to nearest even, integers toward zero.
    Cast,
    /// `→ zeros`
    Zero,
    /// `logits → probabilities`, along rows of `classes`.
    Softmax { classes: usize },
    /// `probabilities, their gradient → logits' gradient`
    SoftmaxGradient { classes: usize },
    /// `scores, labels → each row's loss`
    CrossEntropy { classes: usize, scores: Scores },
    /// `scores, labels, losses' gradient → scores' gradient`
    CrossEntropyGradient { classes: usize, scores: Scores },
    /// `scores, labels → 1 where the first highest score is the label's, else 0`
    Accuracy { classes: usize },
    /// `x, [weight], [bias] → normalized · weight + bias`
    Normalize(Normalize),
    /// `x, result's gradient, [weight] → x's gradient`
    NormalizeGradient(Normalize),
    /// `x, result's gradient → weight's gradient`
    NormalizeWeightGradient(Normalize, Store),
    /// `x, [factor] → gate(x) · factor`
    Gate(Gate),
    /// `x, result's gradient, [factor] → x's gradient`
    GateGradient(Gate),
    /// `x, [positions] → x, turned`. Without positions, each sample's count from 0. Its gradient is the same
    /// with the frequencies negated.
    Rotate(Rotary),
    /// `queries, keys and values, [counters] → attended values`. For its tensor cores, a GPU rounds
    /// the attention weights, and their gradient, to the operands' type.
    Attention(Attention),
    /// `queries, keys and values, result's gradient, result, [counters] → their gradient`
    AttentionGradient(Attention),
    /// `queries, keys and values, their positions → attended values, cache`, in `f32` and for one sample.
    /// The cache has a position's keys and values in each row. It gains these, and is what the queries see.
    /// A position past its end counts as its last.
    CachedAttention(Attention),
    /// [`Head`] lists its operands. A device may round the logits, and their gradient, to `x`'s type.
    Head(Head),
    /// `x, counters → x, thinned`. A sample is one line. It is its own gradient.
    Dropout(Dropout, Samples),
    /// `x → its Euclidean norm`
    Norm,
    /// `source, ids, [listed ids] → target`: one row for each id, converted to the target's type.
    /// The target's other rows stay as they are.
    Rows(RowMove),
    /// `rows, ids → table`: zeros, plus each row at its id.
    ScatterRows { height: usize, width: usize },
    /// `x → its largest magnitude` in `f32`, which is NaN if an element is.
    Largest,
    /// `x, [a bound on its magnitudes] → scale · x in 16 bits, scale`, where the scale is the power of
    /// two that brings the bound, or else the largest element, into 2¹⁴..2¹⁵, or as near as an `f32` allows.
    Compress,
    /// `compressed, scale → x`
    Decompress(Store),
    /// `scaled gradients' norms, loss scale → what to multiply the gradients by`: the factor that
    /// unscales and clips them, or NaN if a norm is not finite.
    GradientFactor { clip_norm: Option<f64> },
    /// [`UpdateScalars`]`, [a sparse gradient's ids] → weight, gradient, state…`, all `f32` and in
    /// place. The gradient is left zero. With a dense one, a last output may take a 16-bit copy of
    /// the weight.
    Update(Update),
    /// `inputs… → f32 result`. A GPU waits for its inputs, and sends them to the host and back.
    Host(OnHost),
}

impl Kernel {
    /// The input that holds labels or ids, of which one may be a [`Stray`](crate::Stray).
    pub fn indices(&self) -> Option<usize> {
        match self {
            Self::CrossEntropy { .. }
            | Self::CrossEntropyGradient { .. }
            | Self::Accuracy { .. }
            | Self::Rows(_)
            | Self::ScatterRows { .. } => Some(1),
            Self::Head(_) => Some(2),
            _ => None,
        }
    }

    /// This kernel with an activation applied to its result, if it can take one.
    /// For `f32` results the bits are those of the two separate kernels.
    pub fn fused_with(&self, activation: Activation) -> Option<Self> {
        match *self {
            Self::Product(product @ Product { activation: None, store: Store::Set, .. }) => {
                Some(Self::Product(Product { activation: Some(activation), ..product }))
            }
            Self::Conv(conv, None) => Some(Self::Conv(conv, Some(activation))),
            _ => None,
        }
    }
}

/// What happens to an output's old contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Store {
    /// They are overwritten.
    Set,
    /// Each sum continues from them. The output must be `f32`.
    Add,
}

/// Columns in one panel of a packed matrix.
pub const PANEL: usize = 16;

/// How the right factor of a product lies in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum RightLayout {
    /// `[depth, columns]`
    Plain,
    /// `[columns, depth]`
    Transposed,
    /// `[columns / PANEL rounded up, depth, PANEL]` in `f32`, as [`Kernel::Pack`] writes it.
    Packed,
}

/// `count` independent products of `[rows, depth]` by `[depth, columns]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[allow(missing_docs, reason = "the sizes are described above")]
pub struct Product {
    pub count: usize,
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
    /// The left factor lies as `[depth, rows]`.
    pub left_transposed: bool,
    pub right: RightLayout,
    pub activation: Option<Activation>,
    pub store: Store,
}

impl Product {
    /// This many pairs of `[rows, depth, columns]`, with nothing transposed or added.
    pub fn plain(count: usize, [rows, depth, columns]: [usize; 3]) -> Self {
        let (left_transposed, right, store) = (false, RightLayout::Plain, Store::Set);
        Self { count, rows, depth, columns, left_transposed, right, activation: None, store }
    }
}

/// A cross-correlation of `[samples, channels, height, width]` with
/// `[filters, channels, window height, window width]`. Pairs are (height, width).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[allow(missing_docs, reason = "the sizes are described above")]
pub struct Conv {
    pub samples: usize,
    pub channels: usize,
    pub filters: usize,
    pub image: [usize; 2],
    pub window: [usize; 2],
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    /// Whether most of the result's gradient is zero, which a CPU may then skip. It changes only rounding.
    pub has_sparse_gradient: bool,
}

impl Conv {
    /// Height and width of the image with its padding.
    pub fn padded(&self) -> [usize; 2] {
        [0, 1].map(|axis| self.image[axis] + 2 * self.padding[axis])
    }

    /// Height and width of the result.
    pub fn output(&self) -> [usize; 2] {
        [0, 1].map(|axis| (self.padded()[axis] - self.window[axis]) / self.stride[axis] + 1)
    }
}

/// What a pool keeps of each window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum PoolKind {
    /// The largest element. Of several, the first gets the gradient.
    Max,
    /// The mean.
    Average,
}

/// Pooling over `[planes, height, width]`. Pairs are (height, width).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[allow(missing_docs, reason = "the sizes are described above")]
pub struct Pool {
    pub kind: PoolKind,
    pub planes: usize,
    pub image: [usize; 2],
    pub window: [usize; 2],
    pub stride: [usize; 2],
}

impl Pool {
    /// Height and width of the result.
    pub fn output(&self) -> [usize; 2] {
        [0, 1].map(|axis| (self.image[axis] - self.window[axis]) / self.stride[axis] + 1)
    }
}

/// A function of one element whose slope follows from its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Activation {
    /// `max(x, 0)`, with slope 0 at 0.
    Relu,
    /// The hyperbolic tangent.
    Tanh,
    /// `1 / (1 + e⁻ˣ)`
    Sigmoid,
}

impl Activation {
    /// Each of them, for the tests.
    pub const ALL: &[Self] = &[Self::Relu, Self::Tanh, Self::Sigmoid];

    /// Its name in listings, and its gradient's.
    pub fn names(self) -> [&'static str; 2] {
        match self {
            Self::Relu => ["relu", "relu_grad"],
            Self::Tanh => ["tanh", "tanh_grad"],
            Self::Sigmoid => ["sigmoid", "sigmoid_grad"],
        }
    }
}

/// A function of two elements, `a` and `b`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Binary {
    /// `a + b`
    Add,
    /// `a − b`
    Subtract,
    /// `a · b`
    Multiply,
    /// `(a − b)²`
    SquaredError,
    /// `−b ln a − (1 − b) ln(1 − a)`, each logarithm at least −100 as in Paddle and PyTorch.
    BinaryCrossEntropy,
    /// Its slope in `a`.
    BinaryCrossEntropySlope,
    /// Its slope in `b`.
    BinaryCrossEntropyTargetSlope,
    /// `b` times the activation's slope where its result is `a`.
    ActivationGradient(Activation),
}

/// What the scores given to a cross-entropy are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Scores {
    /// Logarithms of unnormalised probabilities; the softmax is part of the kernel.
    Logits,
    /// Probabilities, taken as they are.
    Probabilities,
}

/// Which row of an operand goes with each id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum Rows {
    /// The first with the first id, and so on.
    InOrder,
    /// The row of that number, in a part of a table that starts at row `first`.
    Table { first: usize },
    /// The id's position among the listed ids, which ascend.
    Listed,
}

/// A move of rows of `width` elements, in the order of their ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[allow(missing_docs, reason = "described above")]
pub struct RowMove {
    pub width: usize,
    pub from: Rows,
    pub to: Rows,
    pub store: Store,
}

impl RowMove {
    /// Adds each row to the row of a whole table that its id names.
    pub fn scatter(width: usize) -> Self {
        Self { width, from: Rows::InOrder, to: Rows::Table { first: 0 }, store: Store::Add }
    }
}

/// A weight that is rows of `width` from row `first` of a table on. Its gradient has a row for each
/// of some distinct, ascending ids, and is zero elsewhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[allow(missing_docs, reason = "described above")]
pub struct SparseRows {
    pub width: usize,
    pub first: usize,
}

/// One optimizer step on one weight.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Update {
    /// The rule.
    pub rule: Rule,
    /// The gradient gains this much of the weight.
    pub l2: f32,
    /// The weight loses this much of itself, times the rate.
    pub decay: f32,
    /// How a sparse gradient lies. The result is that of the equal dense one.
    pub sparse: Option<SparseRows>,
}

impl Update {
    /// Whether a zero gradient changes nothing, so that a sparse one need visit only its own rows.
    pub fn keeps_idle_rows(&self) -> bool {
        self.rule.rests_at_zero() && self.l2 == 0.0 && self.decay == 0.0
    }
}

/// The numbers of an update that change with each step. They travel in a tensor, so that the
/// kernel's description stays the same.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct UpdateScalars {
    /// The learning rate.
    pub rate: f32,
    /// What the gradient is multiplied by first, to unscale and clip it. NaN skips the update: the
    /// gradient is cleared, and nothing else changes.
    pub gradient_factor: f32,
    /// Adam's `1 / (1 − βᵗ)` for each moment.
    pub corrections: [f32; 2],
}

impl UpdateScalars {
    /// The tensor's length.
    pub const LEN: usize = 4;

    /// Where [`gradient_factor`](Self::gradient_factor) is in it.
    pub const FACTOR: usize = std::mem::offset_of!(Self, gradient_factor) / size_of::<f32>();

    /// The numbers for update number `count`, from 1.
    pub fn new(rule: Rule, count: u64, rate: f32, gradient_factor: f32) -> Self {
        Self { rate, gradient_factor, corrections: rule.corrections(count) }
    }

    /// The tensor's elements.
    pub fn to_array(self) -> [f32; Self::LEN] {
        bytemuck::cast(self)
    }
}

/// A kernel with its operands.
pub struct Launch<'a> {
    pub(crate) kernel: Kernel,
    pub(crate) inputs: Operands<Span<'a>>,
    pub(crate) outputs: Operands<Span<'a>>,
}

impl<'a> Launch<'a> {
    /// Takes what [`Device::launch`](crate::Device::launch) does.
    pub fn new(kernel: Kernel, inputs: &[Span<'a>], outputs: &[Span<'a>]) -> Self {
        Self { kernel, inputs: inputs.into(), outputs: outputs.into() }
    }
}
