//! Causal attention in one launch, and its gradient in two, for the usual heads in 16 bits.

use super::columns::{self, Columns};
use super::stream::launch::{Grid, groups, packed};
use super::stream::tiling::Tiling;
use super::{Buffer, Cuda, Result, Unit, dropout};
use crate::{Attention, DType, Store};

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

/// The sums over the gradient's rows.
fn columns_of(sizes: &Attention, target: Option<Buffer>) -> Columns<1> {
    let (rows, width) = (sizes.samples.total(), sizes.pitches()[0]);
    Columns { targets: [target], rows, width, store: Store::Add }
}

/// Whether these kernels can find the gradient, and sum its rows too: no part of that sum may lie across two blocks.
pub fn can_sum(
    cuda: &Cuda,
    sizes: &Attention,
    [x, gradient, result]: [Buffer; 3],
    y: Buffer,
) -> bool {
    let (run, samples) = (columns_of(sizes, None).run(), &sizes.samples);
    takes(cuda, sizes, &[x, gradient, result, y])
        && y.len > 0
        && (0..samples.count()).all(|sample| samples.start(sample).is_multiple_of(run))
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
    operands: [Buffer; 6],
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
        &[noted(sizes), columns_of(sizes, None).run(), heads, sizes.groups],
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
    let operands = [x.floats(long), none, none, y.floats(short), none, none];
    run(cuda, Pass::Attend, sizes, operands, counters)
}

/// A target for `sums` gains those over the gradient's rows, and needs [`can_sum`].
pub fn gradient(
    cuda: &mut Cuda,
    sizes: &Attention,
    [x, gradient, result]: [Buffer; 3],
    counters: Option<Buffer>,
    y: Buffer,
    sums: Option<Buffer>,
) -> Result {
    let ([long, short], sums) = (lens(sizes), sums.map(|target| columns_of(sizes, Some(target))));
    let [notes, partials] = cuda.workspace([
        (DType::F32, sizes.heads * 2 * noted(sizes)),
        sums.as_ref().map_or((DType::F32, 0), Columns::partials),
    ])?;
    let partials = if sums.is_some() { partials } else { Buffer::NULL };
    let operands = [
        x.floats(long),
        gradient.floats(short),
        result.floats(short),
        y.floats(long),
        notes,
        partials,
    ];
    run(cuda, Pass::Queries, sizes, operands, counters)?;
    run(cuda, Pass::Keys, sizes, operands, counters)?;
    sums.map_or(Ok(()), |sums| columns::sum_parts(cuda, &sums, partials))
}
