//! Gradients in 16 bits for the wire. A power of two brings them into range, and rounds nothing.

use super::cast;
use crate::tensor::simd::vectorized;
use crate::tensor::span::{Input, Output};
use crate::{DType, Store};
use bytemuck::cast_slice;
use pulp::Arch;

/// Elements converted at a time, so that they stay in the first-level cache.
const STRETCH: usize = 1024;

pub fn largest(arch: Arch, x: &[f32]) -> f32 {
    // As integers, magnitudes keep their order and NaN is the largest.
    f32::from_bits(vectorized!(arch, x.iter().fold(0, |top, x| top.max(x.to_bits() & 0x7fff_ffff))))
}

/// The power of two that puts a magnitude in 2¹⁴..2¹⁵, near the top of `f16`'s range.
fn scale_for(bound: f32) -> f32 {
    let exponent = bound.abs().to_bits() >> 23;
    // Infinity and NaN must arrive as they are, to be seen by every replica.
    if exponent == 0xff {
        1.0
    } else {
        f32::from_bits((127 + 14 + 127 - exponent).min(127 + 126) << 23)
    }
}

/// Returns the scale.
pub fn compress(arch: Arch, x: &[f32], bound: Option<f32>, y: &mut Output) -> f32 {
    assert_eq!(x.len() * 2, y.bytes.len());
    let (scale, mut scaled) =
        (scale_for(bound.unwrap_or_else(|| largest(arch, x))), [0.0; STRETCH]);
    for (x, bytes) in x.chunks(STRETCH).zip(y.bytes.chunks_mut(2 * STRETCH)) {
        vectorized!(arch, scaled.iter_mut().zip(x).for_each(|(scaled, x)| *scaled = x * scale));
        let scaled = Input { dtype: DType::F32, bytes: cast_slice(&scaled[..x.len()]) };
        cast::convert(arch, scaled, &mut Output { dtype: y.dtype, bytes });
    }
    scale
}

pub fn decompress(arch: Arch, x: Input, scale: f32, store: Store, y: &mut [f32]) {
    assert_eq!(x.bytes.len(), y.len() * 2);
    let (factor, mut widened) = (scale.recip(), [0.0; STRETCH]);
    for (y, bytes) in y.chunks_mut(STRETCH).zip(x.bytes.chunks(2 * STRETCH)) {
        let pairs = y.iter_mut().zip(cast::as_f32(arch, Input { bytes, ..x }, &mut widened));
        vectorized!(
            arch,
            match store {
                Store::Set => pairs.for_each(|(y, x)| *y = x * factor),
                Store::Add => pairs.for_each(|(y, x)| *y += x * factor),
            }
        );
    }
}
