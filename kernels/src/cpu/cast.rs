//! Conversion between element types.

pub use crate::tensor::convert::convert;

use crate::DType::F32;
use crate::tensor::span::{Input, Output};
use bytemuck::{cast_slice, cast_slice_mut};
use pulp::Arch;

/// The elements as `f32`: themselves, or else a copy at the start of `buffer`.
pub fn as_f32<'a>(arch: Arch, x: Input<'a>, buffer: &'a mut [f32]) -> &'a [f32] {
    if x.dtype == F32 {
        return cast_slice(x.bytes);
    }
    let copy = &mut buffer[..x.bytes.len() / x.dtype.size()];
    convert(arch, x, &mut Output { dtype: F32, bytes: cast_slice_mut(copy) });
    copy
}
