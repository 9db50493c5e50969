//! Sums over axes, and norms. How a sum is divided follows from its sizes alone, not from the GPU.

use super::stream::launch::{Grid, THREADS, walk};
use super::{Buffer, Cuda, Result, cast, elementwise};
use crate::tensor::walk::broadcast_strides;
use crate::{Binary, DType, Shape, Store};

/// Enough blocks to fill any GPU.
const MAX_PARTS: usize = 1024;

/// The terms that a thread should have before more threads are worth a second launch.
const TERMS_PER_THREAD: usize = 32;

/// Fewer would leave most threads of [`sum_columns`] idle.
pub const FEWEST_COLUMNS: usize = 64;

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
        Store::Add if x.len == y.len => {
            return elementwise::binary(cuda, Binary::Add, from, [(y, from), (x, from)], y);
        }
        _ => {}
    }
    let kept = to.iter().skip_while(|&&len| len == 1).copied();
    if factor == 1.0 && y.len >= FEWEST_COLUMNS && from.ends_with(&kept.collect::<Shape>()) {
        let [totals] = cuda.workspace([column_totals(x.len / y.len, y.len)])?;
        return sum_columns(
            cuda,
            [x, Buffer::NULL, Buffer::NULL],
            [totals, Buffer::NULL],
            store,
            y,
            None,
        );
    }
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
    cuda.run(c"sum", grid, &[&x, &totals, &sizes, &is_columns, &1.0f32, &Store::Set, &walks])?;
    sum(cuda, &[parts, sums], &[sums], factor, store, totals, y)
}

/// The workspace that [`sum_columns`] needs.
pub fn column_totals(rows: usize, width: usize) -> (DType, usize) {
    let parts = (MAX_PARTS / width.div_ceil(128)).min(rows / 128).max(1);
    (DType::F32, parts * width)
}

/// Takes the terms and, for a norm's weight, that norm's input and its rows' moments. `of_bias` then gets the
/// plain sums in the same pass, and needs totals of its own.
pub fn sum_columns(
    cuda: &mut Cuda,
    [x, input, moments]: [Buffer; 3],
    [totals, plain]: [Buffer; 2],
    store: Store,
    y: Buffer,
    of_bias: Option<Buffer>,
) -> Result {
    let (width, parts, none) = (y.len, totals.len / y.len, Buffer::NULL);
    let mut pass =
        |terms: [Buffer; 2], moments: u64, y: [Buffer; 2], parts: usize, store: Store| {
            let (grid, sizes) =
                (Grid::blocks(parts * width.div_ceil(128)), [terms[0].len / width, width, parts]);
            cuda.run(c"sum_columns", grid, &[&terms, &moments, &y, &sizes, &store])
        };
    if parts == 1 {
        return pass([x, input], moments.address, [y, of_bias.unwrap_or(none)], 1, store);
    }
    pass(
        [x, input],
        moments.address,
        [totals, of_bias.map_or(none, |_| plain)],
        parts,
        Store::Set,
    )?;
    pass([totals, none], 0, [y, none], 1, store)?;
    of_bias.map_or(Ok(()), |y| pass([plain, none], 0, [y, none], 1, store))
}

pub fn norm(cuda: &mut Cuda, x: Buffer, y: Buffer) -> Result {
    let (x, y, count) = (x.floats(x.len), y.floats(1), parts(x.len));
    let [doubles] = cuda.workspace([(DType::I64, count)])?;
    cuda.run(c"norm_parts", Grid::blocks(count), &[&x, &x.len, &doubles.address, &y])?;
    cuda.run(
        c"norm_of_parts",
        Grid::blocks(usize::from(count > 1)),
        &[&doubles.address, &count, &y],
    )
}
