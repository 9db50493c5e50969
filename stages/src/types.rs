//! The types of values, with symbolic batch and sequence axes.

use std::fmt;
use sternwheel_kernels::{DType, Shape};

/// The length of an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub enum Dim {
    /// The samples of a microbatch.
    Batch,
    /// The positions of a sequence, whose number may change from one microbatch to the next.
    Sequence,
    /// A length that is known when the program is built. Never zero.
    Fixed(usize),
}

/// What the symbolic axes stand for in one microbatch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize)]
pub struct Dims {
    /// The value of [`Dim::Batch`].
    pub batch: usize,
    /// The value of [`Dim::Sequence`].
    pub sequence: usize,
}

impl Dims {
    /// The size at which costs are compared when no other is known, so that a cut does not depend on the data.
    pub const TYPICAL: Self = Self { batch: 32, sequence: 128 };

    /// The length of one axis.
    pub fn len(self, dim: Dim) -> usize {
        match dim {
            Dim::Batch => self.batch,
            Dim::Sequence => self.sequence,
            Dim::Fixed(len) => len,
        }
    }

    /// The lengths of several.
    pub fn shape(self, dims: &[Dim]) -> Shape {
        dims.iter().map(|&dim| self.len(dim)).collect()
    }

    /// The elements that these axes hold.
    pub fn count(self, dims: &[Dim]) -> usize {
        dims.iter().fold(1, |count, &dim| count.saturating_mul(self.len(dim)))
    }
}

/// An element type and a shape.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Type {
    /// The element type.
    pub dtype: DType,
    /// The axes, outermost first.
    pub dims: Vec<Dim>,
}

impl Type {
    /// A type of these axes.
    pub fn new(dtype: DType, dims: impl IntoIterator<Item = Dim>) -> Self {
        Self { dtype, dims: dims.into_iter().collect() }
    }

    /// A type with no symbolic axis.
    pub fn fixed(dtype: DType, shape: &[usize]) -> Self {
        Self::new(dtype, shape.iter().copied().map(Dim::Fixed))
    }

    /// Whether the value differs from sample to sample.
    pub fn is_batched(&self) -> bool {
        self.dims.contains(&Dim::Batch)
    }

    /// The shape of a type with no symbolic axis.
    pub fn fixed_shape(&self) -> Shape {
        Dims::default().shape(&self.dims)
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Batch => f.write_str("batch"),
            Self::Sequence => f.write_str("sequence"),
            Self::Fixed(len) => write!(f, "{len}"),
        }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dims: Vec<_> = self.dims.iter().map(Dim::to_string).collect();
        write!(f, "{}[{}]", self.dtype, dims.join(", "))
    }
}
