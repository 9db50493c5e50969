//! The ops that have no parameters of their own.

use super::{Builder, Mean};
use crate::{CustomOp, DType};
use std::fmt;
use std::ops::{Add, Mul, Range, Sub};
use std::sync::Arc;
use sternwheel_kernels::{Activation, Binary, PoolKind, Scores};
use sternwheel_stages::ops::{self, Op};
use sternwheel_stages::{Dim, Type, ValueId};

/// A tensor in a program being built. Its methods add ops.
///
/// Axes count from 0, which for anything made from an input is the batch. No op may move, cut or
/// sum over that axis except the final [`mean`](Self::mean), so samples stay independent.
/// `+`, `-` and `*` broadcast as in NumPy, and `* f32` scales.
#[derive(Clone, Copy)]
#[must_use]
pub struct Value<'a> {
    pub(super) builder: &'a Builder,
    pub(super) id: ValueId,
}

impl<'a> Value<'a> {
    /// Adds an op on this value and some others.
    #[track_caller]
    pub(crate) fn apply(self, op: impl Op + 'static, others: &[Self]) -> Self {
        let mut inputs = vec![self.id];
        for other in others {
            self.builder.check_owns(other.builder);
            inputs.push(other.id);
        }
        self.builder.value(|program| program.push(op, &inputs, self.builder.guard.get()))
    }

    /// The type; a scalar's after a mistake.
    pub(super) fn ty(self) -> Type {
        let program = self.builder.program.borrow();
        program.as_ref().map_or(Type::fixed(DType::F32, &[]), |program| program[self.id].ty.clone())
    }

    /// The axes, outermost first. After a mistake, which [`Builder::finish`] reports, there are none.
    ///
    /// ```
    /// use sternwheel::{Builder, Dim};
    ///
    /// let net = Builder::new();
    /// let hidden = net.input("x", &[8]).linear("hidden", 3);
    /// assert_eq!(hidden.shape(), [Dim::Batch, Dim::Fixed(3)]);
    /// assert_eq!(format!("{hidden:?}"), "hidden: f32[batch, 3]");
    /// ```
    pub fn shape(self) -> Vec<Dim> {
        self.ty().dims
    }

    /// The ops that it needs and the builder's seed, or the first mistake made in building them.
    #[track_caller]
    pub(crate) fn program(self) -> crate::Result<(sternwheel_stages::Program, u64)> {
        match self.builder.program.borrow().clone()?.ending_at(self.id) {
            Ok(program) => Ok((program, self.builder.seed)),
            Err(cause) => Err(super::at_caller(cause)),
        }
    }

    /// Names an op's result, for listings, [`Strategy::cut`](crate::Strategy::cut) and
    /// [`Trainer::predict`](crate::Trainer::predict).
    #[track_caller]
    pub fn named(self, name: &str) -> Self {
        self.builder.record(|program| program.rename(self.id, name));
        self
    }

    /// Applies an op of your own to this value and then the others.
    #[track_caller]
    pub fn custom(self, op: impl CustomOp, others: &[Self]) -> Self {
        self.apply(ops::Custom(Arc::new(op)), others)
    }

    /// `max(x, 0)`
    #[track_caller]
    pub fn relu(self) -> Self {
        self.apply(ops::Activate(Activation::Relu), &[])
    }

    /// The same values, through which no gradient flows.
    #[track_caller]
    pub fn detach(self) -> Self {
        self.apply(ops::Detach, &[])
    }

    /// The hyperbolic tangent.
    #[track_caller]
    pub fn tanh(self) -> Self {
        self.apply(ops::Activate(Activation::Tanh), &[])
    }

    /// `1 / (1 + e⁻ˣ)`
    #[track_caller]
    pub fn sigmoid(self) -> Self {
        self.apply(ops::Activate(Activation::Sigmoid), &[])
    }

    /// The softmax along the last axis.
    #[track_caller]
    pub fn softmax(self) -> Self {
        self.apply(ops::Softmax, &[])
    }

    /// Converts the elements. 16-bit values are stored as such and computed in `f32`.
    #[track_caller]
    pub fn cast(self, dtype: DType) -> Self {
        self.apply(ops::Cast(dtype), &[])
    }

    /// The matrix product over the last two axes. The others broadcast.
    #[track_caller]
    pub fn matmul(self, right: Self) -> Self {
        self.builder.check_owns(right.builder);
        let guard = self.builder.guard.get();
        self.builder.value(|program| {
            let mut factors = [self.id, right.id];
            let stacks = ops::broadcast_stacks(&program[self.id].ty, &program[right.id].ty);
            let stacks = stacks.map_err(|cause| program.refuse("matmul", &factors, cause))?;
            for (factor, dims) in factors.iter_mut().zip(stacks) {
                if program[*factor].ty.dims != dims {
                    *factor = program.push(ops::Expand(dims), &[*factor], guard)?;
                }
            }
            program.push(ops::Matmul::PLAIN, &factors, guard)
        })
    }

    /// The maximum of each square window of `[batch, channels, height, width]`.
    #[track_caller]
    pub fn max_pool2d(self, window: usize, stride: usize) -> Self {
        self.apply(square_pool(PoolKind::Max, window, stride), &[])
    }

    /// The mean of each square window of `[batch, channels, height, width]`.
    #[track_caller]
    pub fn avg_pool2d(self, window: usize, stride: usize) -> Self {
        self.apply(square_pool(PoolKind::Average, window, stride), &[])
    }

    /// The axes up to the last symbolic one, and the number of elements in the rest.
    pub(super) fn split_fixed(self) -> (Vec<Dim>, usize) {
        let (mut dims, mut count) = (self.ty().dims, 1);
        while let Some(&Dim::Fixed(len)) = dims.last() {
            count *= len;
            dims.pop();
        }
        (dims, count)
    }

    /// Replaces the axes after the batch and the sequence with `shape`.
    #[track_caller]
    pub fn reshape(self, shape: &[usize]) -> Self {
        let (mut dims, _) = self.split_fixed();
        dims.extend(shape.iter().copied().map(Dim::Fixed));
        self.apply(ops::Reshape(dims), &[])
    }

    /// Joins the axes after the batch and the sequence into one.
    #[track_caller]
    pub fn flatten(self) -> Self {
        self.reshape(&[self.split_fixed().1])
    }

    /// Swaps two axes.
    #[track_caller]
    pub fn transpose(self, first: usize, second: usize) -> Self {
        self.apply(ops::Transpose(first, second), &[])
    }

    /// A range along one axis.
    #[track_caller]
    pub fn slice(self, axis: usize, range: Range<usize>) -> Self {
        self.apply(ops::Slice { axis, range }, &[])
    }

    /// This value followed by others, along one axis.
    #[track_caller]
    pub fn concat(self, axis: usize, others: &[Self]) -> Self {
        self.apply(ops::Concat(axis), others)
    }

    /// The mean along one axis, which disappears.
    #[track_caller]
    pub fn mean_over(self, axis: usize) -> Self {
        self.apply(ops::MeanOver(axis), &[])
    }

    /// Each label's cross-entropy, from logits along the last axis.
    #[track_caller]
    pub fn softmax_cross_entropy(self, labels: Self) -> Self {
        self.apply(ops::CrossEntropy(Scores::Logits), &[labels])
    }

    /// Each label's `−ln p`, from probabilities along the last axis. PyTorch's `cross_entropy`, which
    /// takes logits, is [`softmax_cross_entropy`](Self::softmax_cross_entropy).
    ///
    /// The bare result of a dense layer or a convolution whose weight is a parameter is refused, as
    /// logits. If yours does hold probabilities, pass `value * 1.0`.
    #[track_caller]
    pub fn cross_entropy(self, labels: Self) -> Self {
        self.apply(ops::CrossEntropy(Scores::Probabilities), &[labels])
    }

    /// Each element's cross-entropy, from probabilities and targets of one shape. It refuses logits as
    /// [`cross_entropy`](Self::cross_entropy) does.
    #[track_caller]
    pub fn binary_cross_entropy(self, targets: Self) -> Self {
        self.apply(ops::Binary(Binary::BinaryCrossEntropy), &[targets])
    }

    /// Each element's squared distance from a target of the same shape.
    #[track_caller]
    pub fn squared_error(self, targets: Self) -> Self {
        self.apply(ops::Binary(Binary::SquaredError), &[targets])
    }

    /// For each label, 1 if it has the highest score along the last axis, and 0 if not.
    #[track_caller]
    pub fn accuracy(self, labels: Self) -> Self {
        self.apply(ops::Accuracy, &[labels])
    }

    /// The mean of every element over the whole batch, however that is divided.
    #[track_caller]
    pub fn mean(self) -> Mean<'a> {
        let score = self.builder.record(|program| program.mean(self.id, self.builder.guard.get()));
        Mean { builder: self.builder, score: score.unwrap_or_default() }
    }
}

fn square_pool(kind: PoolKind, window: usize, stride: usize) -> ops::Pool2d {
    ops::Pool2d { kind, window: [window; 2], stride: [stride; 2] }
}

impl fmt::Debug for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.builder.program.borrow() {
            Ok(program) => write!(f, "{}: {}", program[self.id].name, program[self.id].ty),
            Err(mistake) => write!(f, "no value, after {mistake}"),
        }
    }
}

macro_rules! broadcasting {
    ($($operator:ident :: $method:ident => $function:ident),*) => {$(
        impl $operator for Value<'_> {
            type Output = Self;
            #[track_caller]
            fn $method(self, other: Self) -> Self {
                self.apply(ops::Binary(Binary::$function), &[other])
            }
        }
    )*};
}
broadcasting!(Add::add => Add, Sub::sub => Subtract, Mul::mul => Multiply);

impl Mul<f32> for Value<'_> {
    type Output = Self;
    #[track_caller]
    fn mul(self, factor: f32) -> Self {
        self.apply(ops::Scale(factor), &[])
    }
}
