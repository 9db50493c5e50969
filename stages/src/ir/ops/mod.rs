//! The ops. Each keeps its shape rule, gradient, cost and lowering together.
//!
//! It may import the program's types from `ir`, and the plain types.

mod attention;
mod backward;
mod conv;
mod custom;
mod dropout;
mod elementwise;
mod embedding;
mod gate;
mod head;
mod layout;
mod normalize;
mod pool;
mod product;
mod reduce;
mod scores;
mod site;

pub use attention::{Attention, CachedAttention, Rotate};
pub use conv::Conv2d;
pub use custom::{Custom, CustomOp};
pub use dropout::Dropout;
pub use elementwise::{Activate, Binary, Cast, Detach, Scale};
pub use embedding::Embedding;
pub use gate::Gate;
pub(crate) use head::HeadBlock;
pub use head::LinearCrossEntropy;
pub use layout::{Concat, Expand, Reshape, Slice, Transpose};
pub use normalize::Normalize;
pub use pool::Pool2d;
pub use product::{HeldLinear, Linear, Matmul, broadcast_stacks};
pub use reduce::{MeanOver, SumTo};
pub use scores::{Accuracy, CrossEntropy, Softmax};
pub use site::Site;

use crate::{Dim, Dims, Type, ValueId};
use backward::Backward;
use std::any::Any;
use std::fmt::Debug;
use sternwheel_kernels::{Kernel, Samples, Shape, Store};

/// What touching one element costs, in the vectorised multiply-adds that costs are counted in.
const ELEMENT_COST: usize = 16;

/// An op's operands in one microbatch.
pub struct Operands {
    /// What the symbolic axes stand for.
    pub dims: Dims,
    /// The inputs' shapes.
    pub inputs: Vec<Shape>,
    /// The result's shape.
    pub output: Shape,
    /// [`Store::Add`] if the result is an accumulator.
    pub store: Store,
    /// The samples, if they lie end to end and the shapes show them as one.
    pub packed: Option<Samples>,
}

impl Operands {
    /// The operands of one of a program's ops.
    pub fn of(program: &crate::Program, node: &crate::Node, dims: Dims) -> Self {
        let shape = |&id: &ValueId| dims.shape(&program[id].ty.dims);
        let accumulates = matches!(program[node.result()].source, crate::Source::Accumulator(_));
        Self {
            dims,
            inputs: node.inputs.iter().map(shape).collect(),
            output: shape(&node.outputs[0]),
            store: if accumulates { Store::Add } else { Store::Set },
            packed: None,
        }
    }

    /// Those of an operand that has `count` of `len` positions.
    fn samples(&self, count: usize, len: usize) -> Samples {
        self.packed.clone().unwrap_or(Samples::Even { count, len })
    }
}

/// What mixed precision does to an op's float inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Autocast {
    /// Makes them 16-bit.
    Narrow,
    /// Makes them `f32`.
    Wide,
    /// Leaves them, unless they differ.
    Follow,
    /// Leaves them, and keeps the first in its own type even if it is a parameter.
    Table,
}

/// One kind of operation, with its attributes.
pub trait Op: Any + Debug + Send + Sync {
    /// The name in listings.
    fn name(&self) -> &str;

    /// The attributes in listings, where the types do not already show them.
    fn attributes(&self) -> String {
        String::new()
    }

    /// The result's type, or why these inputs will not do.
    fn infer(&self, inputs: &[&Type]) -> Result<Type, String>;

    /// The kernel, which takes the op's inputs in order.
    fn lower(&self, operands: &Operands) -> Kernel;

    /// Emits the ops for one input's gradient, and returns it. Ops that only occur in a backward
    /// pass have no rule.
    fn gradient(&self, _site: &mut Site) -> ValueId {
        unreachable!("{} is never differentiated", self.name())
    }

    /// Whether a gradient flows through the op.
    fn is_differentiable(&self) -> bool {
        true
    }

    /// The work, in multiply-adds.
    fn cost(&self, operands: &Operands) -> usize {
        element_cost(operands)
    }

    /// What mixed precision does to its inputs.
    fn autocast(&self) -> Autocast {
        Autocast::Follow
    }

    /// Whether the result has its input's bytes, so that no kernel need run.
    fn is_alias(&self) -> bool {
        false
    }

    /// Whether it is a layer whose second operand is a weight, which may take the result anywhere.
    fn is_unbounded(&self) -> bool {
        false
    }

    /// If its first operand must be probabilities, what a user who gives it logits should do.
    fn advice_for_logits(&self) -> Option<&'static str> {
        None
    }

    /// Whether it may mix a sequence's positions, with no regard for where a sample ends.
    fn may_mix_positions(&self) -> bool {
        false
    }

    /// Whether the kernel can add to its last output, as [`Store::Add`] asks.
    fn accumulates(&self) -> bool {
        false
    }

    /// Whether its last input is a parameter that it keeps state in, and so its kernel's last output.
    fn changes_last_input(&self) -> bool {
        false
    }

    /// Whether most of the result is zero, given a way to ask that about an input.
    fn is_mostly_zero(&self, _of_input: &dyn Fn(usize) -> bool) -> bool {
        false
    }

    /// An input of indices, and the number that they must stay below.
    fn index_limit(&self, _inputs: &[&Type]) -> Option<(usize, usize)> {
        None
    }
}

/// The cost of touching each element of the largest operand once.
fn element_cost(operands: &Operands) -> usize {
    let shapes = operands.inputs.iter().chain([&operands.output]);
    shapes.map(|shape| count(shape)).max().unwrap_or(0).saturating_mul(ELEMENT_COST)
}

fn count(shape: &[usize]) -> usize {
    shape.iter().fold(1, |count, &len| count.saturating_mul(len))
}

fn require(holds: bool, cause: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(cause.into()) }
}

fn require_same_floats(inputs: &[&Type]) -> Result<(), String> {
    require(inputs.iter().all(|ty| ty.dtype.is_float()), "it takes floats; cast integers first")?;
    require_same_dtype(inputs)
}

fn require_same_dtype(inputs: &[&Type]) -> Result<(), String> {
    require(inputs.iter().all(|ty| ty.dtype == inputs[0].dtype), "the element types differ")
}

/// The length of an axis that must exist and be known.
fn fixed_axis(ty: &Type, axis: usize) -> Result<usize, String> {
    match ty.dims.get(axis) {
        Some(&Dim::Fixed(len)) => Ok(len),
        Some(dim) => Err(format!("axis {axis} is the {dim}, whose length is not fixed")),
        None => Err(format!("there is no axis {axis}")),
    }
}

/// The lengths of `[batch, channels, height, width]` after the first.
fn image_sizes(ty: &Type) -> Result<[usize; 3], String> {
    match ty.dims[..] {
        [_, Dim::Fixed(channels), Dim::Fixed(height), Dim::Fixed(width)] => {
            Ok([channels, height, width])
        }
        _ => Err("it takes images of [batch, channels, height, width]".into()),
    }
}

/// How many places a window takes along each of an image's two axes.
fn window_places(
    image: [usize; 2],
    window: [usize; 2],
    stride: [usize; 2],
) -> Result<[Dim; 2], String> {
    require(!window.contains(&0) && !stride.contains(&0), "window and stride must be at least 1")?;
    if window[0] > image[0] || window[1] > image[1] {
        return Err(format!("a window of {window:?} does not fit in an image of {image:?}"));
    }
    Ok([0, 1].map(|axis| Dim::Fixed((image[axis] - window[axis]) / stride[axis] + 1)))
}

/// NumPy's rule: axes are aligned at the end, and one of length 1 repeats.
fn broadcast(left: &[Dim], right: &[Dim]) -> Result<Vec<Dim>, String> {
    let (long, short) = if left.len() >= right.len() { (left, right) } else { (right, left) };
    let mut dims = long.to_vec();
    for (dim, &other) in dims.iter_mut().rev().zip(short.iter().rev()) {
        if *dim == Dim::Fixed(1) {
            *dim = other;
        } else if other != Dim::Fixed(1) && other != *dim {
            return Err(format!("axes of {dim} and {other} do not broadcast"));
        }
    }
    Ok(dims)
}
