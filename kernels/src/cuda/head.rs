//! A language model's last layer with its loss and both gradients, a run of rows at a time.

use super::product::multiply;
use super::stream::launch::Grid;
use super::{Buffer, Cuda, Result};
use crate::{DType, Head, Product, RightLayout, Store};

pub fn run(
    cuda: &mut Cuda,
    Head { width, classes, cap, .. }: Head,
    [x, weight, labels]: [Buffer; 3],
    seed: Option<Buffer>,
    sum: Buffer,
    [of_x, of_weight]: [Option<Buffer>; 2],
) -> Result {
    // Tensor cores want aligned rows, and vocabularies such as GPT-2's are odd.
    let (rows, pitch) = (labels.len, classes.next_multiple_of(64));
    let runs = (rows * pitch * x.dtype.size()).div_ceil(Head::GPU_LOGIT_BYTES).max(1);
    let run = rows.div_ceil(runs).next_multiple_of(128).min(rows).max(1);
    let [logits, losses] = cuda.workspace([(x.dtype, run * pitch), (DType::F32, rows)])?;
    let (labels, alarm) = (labels.pointer(DType::I64, rows), cuda.alarm(Some(classes))?);
    let seed = seed.map_or(0, |seed| seed.pointer(DType::F32, 1));
    let (weight, matrix) = ((weight.floats(classes * width), width), (logits, pitch));
    for first in (0..rows).step_by(run) {
        let count = run.min(rows - first);
        let part = |whole: Buffer| {
            (whole.floats(rows * width).slice(first * width..(first + count) * width), width)
        };
        let sizes = Product {
            right: RightLayout::Transposed,
            ..Product::plain(1, [count, width, classes])
        };
        multiply(cuda, &sizes, [part(x), weight, matrix])?;

        let threads = classes.div_ceil(32).next_power_of_two().clamp(32, 1024);
        let (grid, sizes) =
            (Grid { threads, ..cuda.block_each(count) }, [first, count, classes, pitch]);
        cuda.run(
            c"head_losses",
            grid,
            &[&logits, &labels, &seed, &losses.address, &sizes, &cap.unwrap_or(0.0), &alarm],
        )?;

        if let Some(of_x) = of_x {
            multiply(
                cuda,
                &Product::plain(1, [count, classes, width]),
                [matrix, weight, part(of_x)],
            )?;
        }
        if let Some(of_weight) = of_weight {
            let sizes = Product {
                left_transposed: true,
                store: Store::Add,
                ..Product::plain(1, [classes, count, width])
            };
            multiply(cuda, &sizes, [matrix, part(x), (of_weight.floats(classes * width), width)])?;
        }
    }
    cuda.run(c"head_sum", Grid::blocks(1), &[&losses.address, &rows, &sum.pointer(DType::F32, 1)])
}
