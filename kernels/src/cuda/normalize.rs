//! LayerNorm and RMSNorm.

use super::stream::launch::{Argument, packed};
use super::{Buffer, Cuda, Result, reduce};
use crate::{DType, Normalize, Store};
use std::ffi::CStr;

/// A thread takes up to four quads, so that fewer warps must agree on a sum.
fn run(
    cuda: &mut Cuda,
    name: &'static CStr,
    sizes: Normalize,
    len: usize,
    operands: &dyn Argument,
) -> Result {
    let (rows, attributes) =
        (len / sizes.width, packed(&[&sizes.width, &sizes.centers, &sizes.epsilon, &sizes.offset]));
    cuda.run(name, cuda.block_per_row(rows, sizes.width / 4), &[operands, &rows, &attributes])
}

/// With `terms`, it first makes `x` their sum.
pub fn forward(
    cuda: &mut Cuda,
    sizes: Normalize,
    terms: Option<[Buffer; 2]>,
    x: Buffer,
    parameters: [Option<Buffer>; 2],
    y: Buffer,
) -> Result {
    let [weight, bias] =
        parameters.map(|given| given.map_or(Buffer::NULL, |buffer| buffer.floats(sizes.width)));
    let [left, right] =
        terms.map_or([Buffer::NULL; 2], |terms| terms.map(|term| term.floats(y.len)));
    run(
        cuda,
        c"normalize",
        sizes,
        y.len,
        &[left, right, x.floats(y.len), weight, bias, y.floats(y.len)],
    )
}

pub fn gradient(
    cuda: &mut Cuda,
    sizes: Normalize,
    [x, gradient]: [Buffer; 2],
    [weight, addend]: [Option<Buffer>; 2],
    y: Buffer,
) -> Result {
    let [x, gradient, y] = [x, gradient, y].map(|buffer| buffer.floats(y.len));
    let weight = weight.map_or(Buffer::NULL, |buffer| buffer.floats(sizes.width));
    run(
        cuda,
        c"normalize_gradient",
        sizes,
        y.len,
        &[x, weight, gradient, addend.map_or(Buffer::NULL, |addend| addend.floats(y.len)), y],
    )
}

pub fn weight_gradient(
    cuda: &mut Cuda,
    sizes: Normalize,
    [x, gradient]: [Buffer; 2],
    store: Store,
    y: Buffer,
    of_bias: Option<Buffer>,
) -> Result {
    let (rows, [x, gradient]) =
        (x.len / sizes.width, [x, gradient].map(|buffer| buffer.floats(x.len)));
    let room = reduce::column_totals(rows, sizes.width);
    let [moments, totals, plain] = cuda.workspace([(DType::F32, 2 * rows), room, room])?;
    run(cuda, c"row_moments", sizes, x.len, &packed(&[&x, &moments.address]))?;
    reduce::sum_columns(
        cuda,
        [gradient, x, moments],
        [totals, plain],
        store,
        y.floats(sizes.width),
        of_bias,
    )
}
