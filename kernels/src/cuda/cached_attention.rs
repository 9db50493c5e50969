//! Attention of a few new positions to the keys and values of all so far.

use super::attention::describe;
use super::stream::launch::{Grid, packed};
use super::{Buffer, Cuda, Result};
use crate::{Attention, DType};

/// Each block needs a weight for every position.
const MOST_BLOCKS: usize = 256;

pub fn run(
    cuda: &mut Cuda,
    sizes: &Attention,
    [x, positions]: [Buffer; 2],
    [y, cache]: [Buffer; 2],
) -> Result {
    let (&Attention { heads, groups, width, .. }, rows, [pitch, queries]) =
        (sizes, sizes.samples.total(), sizes.pitches());
    let (capacity, blocks) = (cache.len / (pitch - queries), MOST_BLOCKS.min(rows * heads));
    let operands = [
        x.pointer(DType::F32, rows * pitch),
        positions.pointer(DType::I64, rows),
        cache.pointer(DType::F32, cache.len),
    ];
    let call = packed(&[&operands, &[rows, capacity, heads, groups, width]]);
    cuda.run(c"fill_cache", cuda.thread_each(rows * (pitch - queries)), &[&call])?;
    let [weights] = cuda.workspace([(DType::F32, blocks * capacity)])?;
    let y = y.pointer(DType::F32, rows * queries);
    cuda.run(
        c"attend_cached",
        Grid::blocks(blocks),
        &[&call, &describe(sizes.scoring), &weights.address, &y],
    )
}
