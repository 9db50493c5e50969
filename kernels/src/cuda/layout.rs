//! Kernels that only move elements, of any type.

use super::stream::launch::walk;
use super::{Buffer, Cuda, Result, cast};

pub fn gather(
    cuda: &mut Cuda,
    shape: &[usize],
    strides: &[usize],
    offset: usize,
    x: Buffer,
    y: Buffer,
) -> Result {
    assert_eq!((x.dtype, shape.iter().product()), (y.dtype, y.len));
    if y.len == 0 {
        return Ok(());
    }
    let last: usize = shape.iter().zip(strides).map(|(len, stride)| (len - 1) * stride).sum();
    let (x, walk) = (x.slice(offset..offset + last + 1), walk(shape, [strides])?);
    cuda.run(c"gather", cuda.thread_each(y.len), &[&x, &y, &y.len, &walk])
}

pub fn concat(cuda: &mut Cuda, widths: &[usize], parts: &[Buffer], y: Buffer) -> Result {
    let (total, mut start) = (widths.iter().sum(), 0);
    for (&part, &width) in parts.iter().zip(widths) {
        place_rows(cuda, part, y, [width, start, total])?;
        start += width;
    }
    Ok(())
}

pub fn pad(cuda: &mut Cuda, [before, width, after]: [usize; 3], x: Buffer, y: Buffer) -> Result {
    cast::zero(cuda, y)?;
    place_rows(cuda, x, y, [width, before, before + width + after])
}

fn place_rows(cuda: &mut Cuda, x: Buffer, y: Buffer, sizes: [usize; 3]) -> Result {
    let [width, _, total] = sizes;
    assert_eq!((x.dtype, x.len * total), (y.dtype, y.len * width));
    cuda.run(c"place_rows", cuda.thread_each(x.len), &[&x, &y, &x.len, &sizes])
}
