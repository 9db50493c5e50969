//! Conversion between element types, on the host.

use super::simd::vectorized;
use super::span::{Input, Output};
use crate::DType::{BF16, F16, F32, I64};
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use pulp::Arch;

pub fn convert(arch: Arch, x: Input, y: &mut Output) {
    assert_eq!(x.bytes.len() / x.dtype.size(), y.bytes.len() / y.dtype.size());
    match (x.dtype, y.dtype) {
        (F32, F32) | (F16, F16) | (BF16, BF16) | (I64, I64) => y.bytes.copy_from_slice(x.bytes),
        (F32, F16 | BF16) => vectorized!(arch, narrow(cast_slice(x.bytes), y, 0)),
        (F16 | BF16, F32) => vectorized!(arch, widen(x, 0, cast_slice_mut(y.bytes))),
        (F16, BF16) => each(x, y, |x: f16| bf16::from_f32(x.to_f32())),
        (BF16, F16) => each(x, y, |x: bf16| f16::from_f32(x.to_f32())),
        (I64, F32) => each(x, y, |x: i64| x as f32),
        (I64, F16) => each(x, y, |x: i64| f16::from_f32(x as f32)),
        (I64, BF16) => each(x, y, |x: i64| bf16::from_f32(x as f32)),
        (F32, I64) => each(x, y, |x: f32| x as i64),
        (F16, I64) => each(x, y, |x: f16| x.to_f32() as i64),
        (BF16, I64) => each(x, y, |x: bf16| x.to_f32() as i64),
    }
}

/// Fills `y` with some floats' elements from `start` on. It is vectorised as its caller is.
#[inline(always)]
pub fn widen(x: Input, start: usize, y: &mut [f32]) {
    let own = start..start + y.len();
    match x.dtype {
        F32 => y.copy_from_slice(&cast_slice(x.bytes)[own]),
        F16 => cast_slice::<_, f16>(x.bytes)[own].convert_to_f32_slice(y),
        _ => {
            for (y, &bits) in y.iter_mut().zip(&cast_slice::<_, u16>(x.bytes)[own]) {
                *y = f32::from_bits(u32::from(bits) << 16);
            }
        }
    }
}

/// The other way.
#[inline(always)]
pub fn narrow(x: &[f32], y: &mut Output, start: usize) {
    let own = start..start + x.len();
    match y.dtype {
        F32 => cast_slice_mut(y.bytes)[own].copy_from_slice(x),
        F16 => cast_slice_mut::<_, f16>(y.bytes)[own].convert_from_f32_slice(x),
        _ => {
            for (y, &x) in cast_slice_mut(y.bytes)[own].iter_mut().zip(x) {
                *y = round_to_bf16(x);
            }
        }
    }
}

#[inline(always)]
fn each<X: Pod, Y: Pod>(x: Input, y: &mut Output, function: impl Fn(X) -> Y) {
    for (y, &x) in cast_slice_mut(y.bytes).iter_mut().zip(cast_slice(x.bytes)) {
        *y = function(x);
    }
}

/// Nearest, ties to even. `half` does this with branches, which do not vectorise.
#[inline(always)]
pub fn round_to_bf16(x: f32) -> u16 {
    let bits = x.to_bits();
    let rounded = bits.wrapping_add(0x7fff + ((bits >> 16) & 1));
    ((if x.is_nan() { bits | 0x0040_0000 } else { rounded }) >> 16) as u16
}
