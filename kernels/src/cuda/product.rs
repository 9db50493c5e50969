//! Matrix products through cuBLASLt.
//!
//! Our matrices are row-major and its are column-major, so it sees each one transposed. It is asked
//! for `rightᵀ · leftᵀ`, which is the transposed result: ours, as we read it.

use super::vendor::cublas::{Blas, Matrix, Plan, Problem};
use super::{Buffer, Cuda, Result, cast, elementwise};
use crate::{DType, DeviceError, Product, RightLayout, Store};
use std::collections::HashMap;

/// What NVIDIA recommends for Hopper, and more than older GPUs need.
const WORKSPACE_BYTES: usize = 32 << 20;

/// This only bounds their memory under ever-changing shapes.
const MAX_PLANS: usize = 4096;

/// The most pairs in one call: a grid's third axis ends at 65535.
const MAX_PAIRS: usize = 1 << 15;

pub struct Products {
    plans: HashMap<Problem, Plan>,
    /// Made on first use, since gradient actors and feeders have none.
    blas: Option<Blas>,
    allows_tf32: bool,
}

impl Products {
    pub fn new(allows_tf32: bool) -> Self {
        Self { plans: HashMap::new(), blas: None, allows_tf32 }
    }
}

/// A row-major matrix whose rows are this many elements apart.
pub type Pitched = (Buffer, usize);

/// Such matrices, whose starts are `stride` elements apart.
#[derive(Clone, Copy)]
pub struct Stack {
    pub buffer: Buffer,
    pub pitch: usize,
    pub stride: usize,
}

/// Vector loads need no more than 16 bytes. Claiming no more makes the plan, and so the bits, the
/// same wherever a layout puts a value.
fn alignment(buffer: Buffer) -> u32 {
    1 << (buffer.address | 16).trailing_zeros()
}

pub fn run(
    cuda: &mut Cuda,
    product: &Product,
    [left, right]: [Buffer; 2],
    bias: Option<Buffer>,
    y: Buffer,
) -> Result {
    let &Product { count, rows, depth, columns, .. } = product;
    if right.dtype != left.dtype {
        // The library takes factors of one type.
        let [alike] = cuda.workspace([(left.dtype, count * depth * columns)])?;
        cast::widen(cuda, right, alike)?;
        return run(cuda, product, [left, alike], bias, y);
    }
    let sizes = [rows * depth, depth * columns, rows * columns];
    let operands = [(left, sizes[0]), (right, sizes[1]), (y, sizes[2])];
    if y.len == 0 || depth == 0 {
        // Only a gradient summed over no samples has no depth, and it has no bias or activation.
        return if product.store == Store::Set { cast::zero(cuda, y) } else { Ok(()) };
    }
    let left_pitch = if product.left_transposed { rows } else { depth };
    let right_pitch = if product.right == RightLayout::Plain { columns } else { depth };
    for first in (0..count).step_by(MAX_PAIRS) {
        let end = count.min(first + MAX_PAIRS);
        let [left, right, y] = operands
            .map(|(buffer, size)| buffer.floats(count * size).slice(first * size..end * size));
        let stacks = [(left, left_pitch), (right, right_pitch), (y, columns)]
            .map(|(buffer, pitch)| Stack { buffer, pitch, stride: buffer.len / (end - first) });
        multiply_stacks(cuda, &Product { count: end - first, ..*product }, stacks, bias)?;
    }
    Ok(())
}

/// One product. Takes the left factor, the right one and the result.
pub fn multiply(cuda: &mut Cuda, product: &Product, matrices: [Pitched; 3]) -> Result {
    multiply_stacks(
        cuda,
        product,
        matrices.map(|(buffer, pitch)| Stack { buffer, pitch, stride: 0 }),
        None,
    )
}

pub fn multiply_stacks(
    cuda: &mut Cuda,
    product: &Product,
    [left, right, y]: [Stack; 3],
    bias: Option<Buffer>,
) -> Result {
    let &Product { count, rows, depth, columns, activation, .. } = product;
    assert!(product.right != RightLayout::Packed && left.buffer.dtype == right.buffer.dtype);
    let matrix = |Stack { buffer, pitch, stride }, shape: [usize; 2], is_transposed: bool| {
        let [height, width] = if is_transposed { [shape[1], shape[0]] } else { shape };
        let (dtype, alignment) = (buffer.dtype, alignment(buffer));
        Matrix { dtype, rows: width, columns: height, pitch, stride, is_transposed, alignment }
    };
    let bare = Problem {
        matrices: [
            matrix(right, [depth, columns], product.right == RightLayout::Transposed),
            matrix(left, [rows, depth], product.left_transposed),
            matrix(y, [rows, columns], false),
        ],
        count,
        has_bias: false,
        allows_tf32: cuda.products.allows_tf32 && left.buffer.dtype == DType::F32,
    };
    let bias = bias.map(|bias| bias.floats(columns));
    let fused = Problem { has_bias: bias.is_some(), ..bare };
    let addresses = [right, left, y].map(|stack| stack.buffer.address);
    let adds = product.store == Store::Add;

    // What the library does not fuse, a kernel of ours does afterwards. That includes ReLU: the
    // library's turns NaN into 0, and would make the plan depend on where the program is cut.
    // It may also read a bias in whole vectors, whatever it is told of its alignment.
    let is_fusable = bias.is_none_or(|bias| bias.dtype == y.buffer.dtype && alignment(bias) == 16);
    let bias = if is_fusable && attempt(cuda, &fused, addresses, bias, adds)? {
        None
    } else if attempt(cuda, &bare, addresses, None, adds)? {
        bias
    } else {
        return Err(DeviceError::Unsupported(format!(
            "cuBLASLt has no {} product of {rows} x {depth} by {depth} x {columns} for {}; bf16 \
             needs compute capability 8.0",
            left.buffer.dtype, cuda.gpu
        )));
    };
    let elements = [depth * columns, rows * depth, rows * columns * (1 + usize::from(adds))];
    let bytes = bare.matrices.iter().zip(elements).map(|(matrix, len)| len * matrix.dtype.size());
    cuda.log.count(count * bytes.sum::<usize>(), 2 * count * rows * depth * columns);
    cuda.log.note(format_args!("product_{}", left.buffer.dtype))?;
    match (bias, activation) {
        (None, None) => Ok(()),
        _ => elementwise::activate(cuda, activation, y.buffer, bias, y.buffer),
    }
}

/// Launches a problem, if the library has an algorithm for it.
fn attempt(
    cuda: &mut Cuda,
    problem: &Problem,
    addresses: [u64; 3],
    bias: Option<Buffer>,
    adds: bool,
) -> Result<bool> {
    let Cuda { products: Products { plans, blas, .. }, gpu, stream, .. } = cuda;
    let mut launch = || {
        let blas = match blas {
            Some(blas) => blas,
            None => blas.insert(Blas::new(gpu.cublas(), gpu.allocate(WORKSPACE_BYTES)?)?),
        };
        if !plans.contains_key(problem) {
            if plans.len() == MAX_PLANS {
                plans.clear();
            }
            plans.insert(*problem, blas.plan(problem)?);
        }
        let plan = plans.get_mut(problem).expect("it was just made");
        blas.multiply(stream, plan, addresses, bias.map(|bias| bias.address), adds)
    };
    launch().map_err(|error| gpu.advise(error))
}
