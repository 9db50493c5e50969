//! Dropout.

use super::stream::launch::{Words, groups, packed};
use super::{Buffer, Cuda, Result};
use crate::{DType, Dropout, Samples};

/// A `Dropout`, for this many samples.
pub fn describe(dropout: Option<(Dropout, Buffer)>, samples: usize) -> Words {
    let Some((dropout, counters)) = dropout else { return Words::from_elem(0, 4) };
    let counters = counters.pointer(DType::I64, 2 * samples);
    packed(&[&counters, &dropout.key, &u64::from(dropout.threshold()), &dropout.factor()])
}

pub fn run(
    cuda: &mut Cuda,
    dropout: Dropout,
    samples: &Samples,
    x: Buffer,
    counters: Buffer,
    y: Buffer,
) -> Result {
    let (width, dropout) =
        (y.len / samples.total().max(1), describe(Some((dropout, counters)), samples.count()));
    let operands = [x, y].map(|buffer| buffer.floats(samples.total() * width));
    groups(samples).try_for_each(|group| {
        let grid = cuda.thread_each(group.count * (group.longest * width).div_ceil(4));
        cuda.run(c"drop_out", grid, &[&operands, &group.words, &width, &dropout])
    })
}
