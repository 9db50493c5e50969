//! Sums over axes, and norms. How a sum is divided follows from its sizes alone, not from the GPU.

use super::stream::launch::{Grid, THREADS, walk};
use super::{Buffer, Cuda, Result, cast, columns, elementwise};
use crate::tensor::walk::broadcast_strides;
use crate::{DType, Shape, Store};

/// Enough blocks to fill any GPU.
const MAX_PARTS: usize = 1024;

/// The terms that a thread should have before more threads are worth a second launch.
const TERMS_PER_THREAD: usize = 32;

/// The blocks that share a reduction to one number.
pub fn parts(len: usize) -> usize {
    len.div_ceil(THREADS * TERMS_PER_THREAD).clamp(1, MAX_PARTS)
}

pub fn sum(
    cuda: &mut Cuda,
    from: &[usize],
    to: &[usize],
    factor: f32,
    store: Store,
    x: Buffer,
    y: Buffer,
) -> Result {
    let (x, y) = (x.floats(from.iter().product()), y.floats(to.iter().product()));
    match store {
        Store::Set if x.len == 0 => return cast::zero(cuda, y),
        Store::Add if x.len == 0 => return Ok(()),
        Store::Add if x.len == y.len => return elementwise::add_to(cuda, x, y),
        _ => {}
    }
    let kept = to.iter().skip_while(|&&len| len == 1).copied();
    if factor == 1.0 && y.len >= columns::FEWEST && from.ends_with(&kept.collect::<Shape>()) {
        return columns::sum(cuda, store, x, y);
    }
    any_axes(cuda, [from, to], factor, store, x, y)
}

/// Its second launch reads the workspace, so it must not need that for anything else.
fn any_axes(
    cuda: &mut Cuda,
    [from, to]: [&[usize]; 2],
    factor: f32,
    store: Store,
    x: Buffer,
    y: Buffer,
) -> Result {
    let (strides, targets) =
        (broadcast_strides(from, from.len()), broadcast_strides(to, from.len()));
    let axes = |is_kept: bool| {
        let axes = (0..from.len()).filter(|&axis| (targets[axis] != 0) == is_kept);
        let (shape, strides): (Shape, Shape) = axes.map(|axis| (from[axis], strides[axis])).unzip();
        walk(&shape, [&strides])
    };
    let walks = [axes(true)?, axes(false)?];
    let is_columns =
        (0..from.len()).rfind(|&axis| from[axis] > 1).is_some_and(|at| targets[at] != 0);

    let (sums, terms) = (y.len, x.len / y.len);
    let neighbours = if is_columns { sums.next_power_of_two().min(32) } else { 1 };
    let lanes = terms.next_power_of_two().min(THREADS / neighbours);
    let tiles = sums.div_ceil(THREADS / lanes);
    // The second launch has no more terms than a thread should, so it needs no third.
    let most = (MAX_PARTS / tiles).clamp(1, TERMS_PER_THREAD * THREADS / 32);
    let parts = terms.div_ceil(lanes * TERMS_PER_THREAD).min(most);
    let (sizes, grid) = ([sums, terms, parts, lanes], cuda.block_each(tiles * parts));
    if parts == 1 {
        return cuda.run(c"sum", grid, &[&x, &y, &sizes, &is_columns, &factor, &store, &walks]);
    }
    let [totals] = cuda.workspace([(DType::F32, parts * sums)])?;
    assert_ne!(totals.address, x.address, "a sum takes at most two launches");
    cuda.run(c"sum", grid, &[&x, &totals, &sizes, &is_columns, &1.0f32, &Store::Set, &walks])?;
    any_axes(cuda, [&[parts, sums], &[sums]], factor, store, totals, y)
}

pub fn norm(cuda: &mut Cuda, x: Buffer, y: Buffer) -> Result {
    let (x, y, count) = (x.floats(x.len), y.floats(1), parts(x.len));
    let [doubles] = cuda.workspace([(DType::I64, count)])?;
    let room = [doubles.address, cuda.tickets(1)?];
    cuda.run(c"euclidean_norm", Grid::blocks(count), &[&x, &x.len, &room, &y])
}
