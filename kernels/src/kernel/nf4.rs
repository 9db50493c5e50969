//! Weights in four bits: the NormalFloat of Dettmers and others, "QLoRA" (2023), with the values that
//! bitsandbytes gives it.
//!
//! Each block of 64 elements has a scale, its largest magnitude. A tensor of `I64` words holds all the
//! blocks' codes, two to a byte with the first in the high half, and then their scales in `f32`.

use crate::{DType, Tensor, TensorError};
use bytemuck::{cast_slice, cast_slice_mut};

/// The elements that share a scale.
pub const BLOCK: usize = 64;

/// What each code stands for, as a share of the scale.
#[rustfmt::skip]
pub const LEVELS: [f32; 16] = [
    -1.0, -0.696_192_8, -0.525_073_05, -0.394_917_5, -0.284_441_38, -0.184_773_43, -0.091_050_036, 0.0,
    0.079_580_3, 0.160_930_2, 0.246_112_3, 0.337_915_24, 0.440_709_83, 0.562_617, 0.722_956_84, 1.0,
];

/// What each byte stands for.
static PAIRS: [[f32; 2]; 256] = {
    let (mut pairs, mut byte) = ([[0.0; 2]; 256], 0);
    while byte < 256 {
        pairs[byte] = [LEVELS[byte >> 4], LEVELS[byte & 15]];
        byte += 1;
    }
    pairs
};

/// The words that hold so many elements.
pub fn words(len: usize) -> usize {
    (len.div_ceil(BLOCK) * (BLOCK / 2 + size_of::<f32>())).div_ceil(DType::I64.size())
}

/// Where the scales start, among so many bytes.
pub(crate) fn scales_start(bytes: usize) -> usize {
    bytes / (BLOCK / 2 + size_of::<f32>()) * (BLOCK / 2)
}

/// Gives each of some finite values the nearest level.
pub fn quantize(values: &[f32]) -> Result<Tensor, TensorError> {
    let mut tensor = Tensor::try_zeros(DType::I64, &[words(values.len())])?;
    let start = scales_start(tensor.as_bytes().len());
    let (codes, scales) = tensor.as_mut_bytes().split_at_mut(start);
    let borders: [f32; 15] = std::array::from_fn(|code| (LEVELS[code] + LEVELS[code + 1]) / 2.0);
    let blocks = values.chunks(BLOCK).zip(codes.chunks_mut(BLOCK / 2));
    for ((block, codes), scale) in blocks.zip(cast_slice_mut::<_, f32>(scales)) {
        *scale = block.iter().fold(0.0, |top, value| value.abs().max(top));
        let (inverse, mut own) = (scale.max(1e-38).recip(), [0u8; BLOCK]);
        for border in borders {
            own.iter_mut().zip(block).for_each(|(code, x)| *code += u8::from(border < x * inverse));
        }
        codes
            .iter_mut()
            .zip(own.as_chunks().0)
            .for_each(|(byte, [high, low])| *byte = high << 4 | low);
    }
    Ok(tensor)
}

/// Fills `values` with the elements from `first` on.
#[inline(always)]
pub fn decode(bytes: &[u8], mut first: usize, mut values: &mut [f32]) {
    let (codes, scales) = bytes.split_at(scales_start(bytes.len()));
    while !values.is_empty() {
        let len = if first % 2 == 1 { 1 } else { values.len().min(BLOCK - first % BLOCK) };
        let run = values.split_off_mut(..len).expect("it is no longer");
        let (pairs, last) = run.as_chunks_mut();
        pairs
            .iter_mut()
            .zip(&codes[first / 2..])
            .for_each(|(pair, &byte)| *pair = PAIRS[usize::from(byte)]);
        first += len;
        if let [last] = last {
            *last = PAIRS[usize::from(codes[(first - 1) / 2])][(first - 1) % 2];
        }
        let scale = cast_slice::<_, f32>(scales)[(first - 1) / BLOCK];
        run.iter_mut().for_each(|value| *value *= scale);
    }
}
