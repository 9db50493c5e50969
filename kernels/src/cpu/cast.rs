//! Conversion between element types.

pub use crate::tensor::convert::convert;

use super::threads::{ELEMENT_COST, Team, floats};
use crate::DType::F32;
use crate::Tensor;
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

/// The same as [`convert`], on all threads.
pub fn run(team: &mut Team, x: Input, y: &mut Output) {
    let (arch, dtype) = (team.arch(), y.dtype);
    assert_eq!(x.bytes.len() / x.dtype.size(), y.bytes.len() / dtype.size());
    team.run_rows(y.bytes, dtype.size(), ELEMENT_COST / 2, |own, bytes, _| {
        convert(arch, x.part(own), &mut Output { dtype, bytes });
    });
}

/// The elements as `f32`: themselves, or else a copy in `buffer`.
pub fn widened<'a>(team: &mut Team, x: Input<'a>, buffer: &'a mut Tensor) -> &'a [f32] {
    if x.dtype == F32 {
        return cast_slice(x.bytes);
    }
    let copy = floats(buffer, x.bytes.len() / x.dtype.size());
    run(team, x, &mut Output { dtype: F32, bytes: cast_slice_mut(copy) });
    copy
}
