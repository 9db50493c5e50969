//! Causal attention in one launch, and its gradient in two, for the usual heads in 16 bits.

use super::stream::launch::{Grid, groups, packed};
use super::stream::tiling::Tiling;
use super::{Buffer, Cuda, Result, Unit, dropout};
use crate::{Attention, DType};

/// Each sample's notes start at a multiple of this, and may take that many more than they fill.
const NOTES: usize = 64;

/// Longer than any sample, and still a C `int`.
const WIDEST_WINDOW: usize = 1 << 30;

/// In the order of their tilings.
#[derive(Clone, Copy)]
enum Pass {
    Attend,
    Queries,
    Keys,
}

/// Whether these kernels can do the work. The first operand's type is that of all.
pub fn takes(cuda: &Cuda, sizes: &Attention, operands: &[Buffer]) -> bool {
    let fits =
        |buffer: &Buffer| buffer.dtype == operands[0].dtype && buffer.address.is_multiple_of(16);
    cuda.gpu.model().architecture >= 80
        && Tiling::of(sizes.width).is_some()
        && operands[0].dtype != DType::F32
        && operands.iter().all(fits)
}

/// The rows that the notes have.
fn noted(sizes: &Attention) -> usize {
    (sizes.samples.total() / NOTES + sizes.samples.count()) * NOTES
}

/// The operands are those of a `Fused`.
fn run(
    cuda: &mut Cuda,
    pass: Pass,
    sizes: &Attention,
    operands: [Buffer; 5],
    counters: Option<Buffer>,
) -> Result {
    let &Attention { ref samples, heads, width, scoring, dropout, .. } = sizes;
    let tiling = Tiling::of(width).expect("it was taken")[pass as usize];
    let slices = width / tiling.slice;
    let (name, units, products) = match pass {
        Pass::Attend => (c"attend", heads, slices + 1),
        Pass::Queries => (c"queries_gradient", heads, 2 * slices + 1),
        Pass::Keys => (c"keys_gradient", sizes.groups, 2 * slices + 2),
    };
    let window = scoring.window.unwrap_or(usize::MAX).min(WIDEST_WINDOW);
    let pairs = (0..samples.count()).map(|sample| {
        let len = samples.rows(sample).len();
        let seen = window.min(len);
        seen * (seen + 1) / 2 + (len - seen) * seen
    });
    let bytes = operands.iter().map(|buffer| buffer.bytes()).sum();
    cuda.log.count(bytes, 2 * products * heads * width * pairs.sum::<usize>());

    let shared = packed(&[
        &operands.map(|buffer| buffer.address),
        &[noted(sizes), heads, sizes.groups],
        &[scoring.scale, scoring.cap.unwrap_or(0.0)],
        &window,
        &dropout::describe(dropout.zip(counters), samples.count()),
    ]);
    groups(samples).try_for_each(|group| {
        let blocks = group.count * units * group.longest.div_ceil(tiling.positions()) * slices;
        let unit = Unit::FusedAttention(operands[0].dtype, width);
        let grid = Grid { blocks, threads: Tiling::THREADS };
        cuda.run_from((unit, name), grid, &[&shared, &group.words])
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
    run(cuda, Pass::Attend, sizes, operands, counters)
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
    run(cuda, Pass::Queries, sizes, operands, counters)?;
    run(cuda, Pass::Keys, sizes, operands, counters)
}
