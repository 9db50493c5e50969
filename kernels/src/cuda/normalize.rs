//! LayerNorm and RMSNorm.

use super::columns::Columns;
use super::stream::launch::{Grid, Words, form, packed};
use super::{Buffer, Cuda, Result};
use crate::{Normalize, Store};

/// The kernels' launch bound.
const MOST_THREADS: usize = 512;

fn describe(sizes: Normalize) -> Words {
    packed(&[&sizes.width, &sizes.centers, &sizes.epsilon, &sizes.offset])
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
    let (width, rows) = (sizes.width, y.len / sizes.width);
    let [weight, bias] = parameters.map(|given| Buffer::floats_or_null(given, width));
    let [left, right] =
        terms.map_or([Buffer::NULL; 2], |terms| terms.map(|term| term.floats(y.len)));
    let operands = [left, right, x.floats(y.len), weight, bias, y.floats(y.len)];
    // A thread takes two octets, so that fewer warps must agree on a sum.
    let threads = width.div_ceil(16).next_multiple_of(32).min(MOST_THREADS);
    let grid = Grid { threads, ..cuda.block_each(rows) };
    cuda.run(c"normalize", grid, &[&operands, &form(&operands, width), &rows, &describe(sizes)])
}

/// What one pass over a norm's input and its result's gradient is to find.
#[derive(Default)]
pub struct Gradients {
    pub of_input: Option<Buffer>,
    /// What is added to that.
    pub addend: Option<Buffer>,
    /// The weight's gradient, the bias's, and the sums over the rows of `of_input`.
    pub sums: [Option<Buffer>; 3],
}

/// Takes the input, the result's gradient, and any weight. `store` is for the sums.
pub fn gradient(
    cuda: &mut Cuda,
    sizes: Normalize,
    inputs: &[Buffer],
    store: Store,
    Gradients { of_input, addend, sums }: Gradients,
) -> Result {
    let (len, width) = (inputs[0].len, sizes.width);
    let [addend, y] = [addend, of_input].map(|given| Buffer::floats_or_null(given, len));
    let weight = Buffer::floats_or_null(inputs.get(2).copied(), width);
    let operands = [inputs[0].floats(len), inputs[1].floats(len), weight, addend, y];
    let (grid, sums) =
        Columns { targets: sums, rows: len / width, width, store }.arrange(cuda, MOST_THREADS)?;
    let form = form(&operands, width);
    cuda.run(c"normalize_gradient", grid, &[&operands, &form, &describe(sizes), &sums])
}
