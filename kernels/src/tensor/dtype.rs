//! Element types.

use half::{bf16, f16};
use std::fmt;

/// The type of a tensor's elements.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize,
)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    #[default]
    F32,
    /// IEEE half precision.
    F16,
    /// Brain floating point: the range of `f32` with 8 bits of precision.
    BF16,
    /// Signed integers, for labels and ids.
    I64,
}

impl DType {
    /// Bytes per element.
    pub const fn size(self) -> usize {
        match self {
            Self::F16 | Self::BF16 => 2,
            Self::F32 => 4,
            Self::I64 => 8,
        }
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        !matches!(self, Self::I64)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::I64 => "i64",
        })
    }
}

mod sealed {
    pub trait Sealed: bytemuck::Pod {}
}

/// A Rust type that a tensor can hold: `f32` or `i64`. For 16-bit floats, use
/// [`Tensor::cast`](crate::Tensor::cast) or the bytes.
pub trait Element: sealed::Sealed {
    /// The matching element type.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($(#[$attribute:meta])? $rust:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $rust {}
        $(#[$attribute])?
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}
// `half`'s types are not part of the public API, which would then be tied to its version.
elements!(f32 => F32, i64 => I64, #[doc(hidden)] f16 => F16, #[doc(hidden)] bf16 => BF16);
