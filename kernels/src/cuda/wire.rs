//! Gradients in 16 bits for the wire.

use super::stream::launch::Grid;
use super::{Buffer, Cuda, Result, reduce};
use crate::{DType, Store};

/// The largest magnitude in each of some parts of `x`.
fn largest_parts(cuda: &mut Cuda, x: Buffer) -> Result<Buffer> {
    let count = reduce::parts(x.len);
    let [tops] = cuda.workspace([(DType::F32, count)])?;
    cuda.run(c"largest_parts", Grid::blocks(count), &[&x.floats(x.len), &x.len, &tops.address])?;
    Ok(tops)
}

pub fn largest(cuda: &mut Cuda, x: Buffer, y: Buffer) -> Result {
    let tops = largest_parts(cuda, x)?;
    cuda.run(c"largest_parts", Grid::blocks(1), &[&tops, &tops.len, &y.pointer(DType::F32, 1)])
}

pub fn compress(
    cuda: &mut Cuda,
    x: Buffer,
    bound: Option<Buffer>,
    y: Buffer,
    scale: Buffer,
) -> Result {
    let (len, scale) = (x.len, scale.pointer(DType::F32, 1));
    let tops = bound.map_or_else(|| largest_parts(cuda, x), Ok)?;
    cuda.run(
        c"compress",
        Grid::blocks(reduce::parts(len)),
        &[
            &x.floats(len),
            &len,
            &tops.pointer(DType::F32, tops.len),
            &tops.len,
            &y.floats(len),
            &scale,
        ],
    )
}

pub fn decompress(cuda: &mut Cuda, x: Buffer, scale: Buffer, store: Store, y: Buffer) -> Result {
    let (len, scale) = (y.len, scale.pointer(DType::F32, 1));
    let grid = cuda.thread_per_quad(len);
    cuda.run(c"decompress", grid, &[&x.floats(len), &scale, &y.floats(len), &len, &store])
}
