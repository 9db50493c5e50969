//! Causal attention in one launch, and its gradient in two, for the usual heads in 16 bits.

use super::stream::launch::{Grid, groups};
use super::{Buffer, Cuda, Result, Unit, dropout};
use crate::{Attention, DType};
use std::ffi::CStr;

/// The positions that a block owns, at 16 for each warp.
const POSITIONS: usize = 64;

/// Whether these kernels can do the work. The first operand's type is that of all.
pub fn takes(cuda: &Cuda, sizes: &Attention, operands: &[Buffer]) -> bool {
    let fits =
        |buffer: &Buffer| buffer.dtype == operands[0].dtype && buffer.address.is_multiple_of(16);
    cuda.gpu.model().architecture >= 80
        && matches!(sizes.width, 64 | 128)
        && sizes.scoring.cap.is_none()
        && sizes.scoring.window.is_none_or(|window| window >= sizes.longest())
        && operands[0].dtype != DType::F32
        && operands.iter().all(fits)
}

/// The rows that the notes have. Each sample's start at a whole block, and may take one more than it fills.
fn noted(sizes: &Attention) -> usize {
    (sizes.samples.total() / POSITIONS + sizes.samples.count()) * POSITIONS
}

/// A block takes one of `units` heads. The operands are those of a `Fused`.
fn run(
    cuda: &mut Cuda,
    name: &'static CStr,
    units: usize,
    sizes: &Attention,
    [x, operands @ ..]: [Buffer; 5],
    counters: Option<Buffer>,
) -> Result {
    let &Attention { ref samples, heads, width, scoring, dropout, .. } = sizes;
    let (addresses, dropout) = (
        operands.map(|buffer| buffer.address),
        dropout::describe(dropout.zip(counters), samples.count()),
    );
    groups(samples).try_for_each(|group| {
        let grid = Grid {
            blocks: group.count * units * group.longest.div_ceil(POSITIONS),
            threads: 2 * POSITIONS,
        };
        let unit = (Unit::FusedAttention(x.dtype, width), name);
        cuda.run_from(
            unit,
            grid,
            &[
                &x,
                &addresses,
                &[noted(sizes), heads, sizes.groups],
                &scoring.scale,
                &dropout,
                &group.words,
            ],
        )
    })
}

/// The elements of the input, and of the result.
fn lens(sizes: &Attention) -> [usize; 2] {
    sizes.pitches().map(|pitch| sizes.samples.total() * pitch)
}

pub fn forward(
    cuda: &mut Cuda,
    sizes: &Attention,
    x: Buffer,
    counters: Option<Buffer>,
    y: Buffer,
) -> Result {
    let ([long, short], none) = (lens(sizes), Buffer::NULL);
    let operands = [x.floats(long), none, none, y.floats(short), none];
    run(cuda, c"attend", sizes.heads, sizes, operands, counters)
}

pub fn gradient(
    cuda: &mut Cuda,
    sizes: &Attention,
    [x, gradient, result]: [Buffer; 3],
    counters: Option<Buffer>,
    y: Buffer,
) -> Result {
    let [long, short] = lens(sizes);
    let [notes] = cuda.workspace([(DType::F32, sizes.heads * 2 * noted(sizes))])?;
    let operands =
        [x.floats(long), gradient.floats(short), result.floats(short), y.floats(long), notes];
    run(cuda, c"queries_gradient", sizes.heads, sizes, operands, counters)?;
    run(cuda, c"keys_gradient", sizes.groups, sizes, operands, counters)
}
