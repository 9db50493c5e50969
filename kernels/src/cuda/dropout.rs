//! Dropout.

use super::stream::launch::{Words, packed};
use super::{Buffer, Cuda, Result};
use crate::{DType, Dropout};

/// A `Dropout`, for this many samples.
pub fn describe(dropout: Option<(Dropout, Buffer)>, samples: usize) -> Words {
    let Some((dropout, counters)) = dropout else { return Words::from_elem(0, 4) };
    let counters = counters.pointer(DType::I64, 2 * samples);
    packed(&[&counters, &dropout.key, &u64::from(dropout.threshold()), &dropout.factor()])
}

pub fn run(cuda: &mut Cuda, dropout: Dropout, x: Buffer, counters: Buffer, y: Buffer) -> Result {
    let samples = counters.len / 2;
    let (len, dropout) = (y.len / samples.max(1), describe(Some((dropout, counters)), samples));
    let operands = [x, y].map(|buffer| buffer.floats(samples * len));
    cuda.run(
        c"drop_out",
        cuda.thread_each(samples * len.div_ceil(4)),
        &[&operands, &samples, &len, &dropout],
    )
}
