//! A language model's last layer with its loss and both gradients, a run of rows at a time.
//!
//! The tensor cores want every dimension to be a multiple of 16 bytes, and vocabularies such as GPT-2's are odd. The
//! weight is then copied among zeros, and its gradient's last few rows are found apart.

use super::product::multiply;
use super::stream::launch::{Grid, packed};
use super::{Buffer, Cuda, Result, cast, elementwise};
use crate::{DType, Head, HeadOperands, Product, RightLayout, Store};

/// The 16-bit elements in 16 bytes.
const LANES: usize = 8;

pub fn run(cuda: &mut Cuda, head: &Head, operands: HeadOperands<Buffer, Buffer>) -> Result {
    let HeadOperands { x, weight, labels, tally, seed, so_far, sum, of_x, new_tally, of_weight } =
        operands;
    let (&Head { width, classes, cap, .. }, own) = (head, head.own.len());
    let own_rows = |all: Buffer| {
        all.floats(classes * width).slice(head.own.start * width..head.own.end * width)
    };
    let (even, is_odd) = (own / LANES * LANES, !own.is_multiple_of(LANES));
    let (rows, pitch) = (labels.len, own.next_multiple_of(64));
    let runs = (rows * pitch * x.dtype.size()).div_ceil(Head::GPU_LOGIT_BYTES).max(1);
    let run = rows.div_ceil(runs).next_multiple_of(128).min(rows).max(1);
    // The library takes factors of one type, and adds only to what is `f32` without rounding it first.
    let (differs, narrows) =
        (weight.dtype != x.dtype, so_far.is_some() && of_x.is_some_and(|y| y.dtype != DType::F32));
    let (copies, padded) = (differs || is_odd, if is_odd { pitch } else { own });
    let [logits, losses, alike, last, wide] = cuda.workspace([
        (x.dtype, run * pitch),
        (DType::F32, rows),
        (x.dtype, usize::from(copies) * padded * width),
        (DType::F32, usize::from(is_odd && of_weight.is_some()) * LANES * width),
        (DType::F32, usize::from(narrows) * x.len),
    ])?;
    if copies {
        cast::pad(cuda, own_rows(weight), alike)?;
    }
    let weight = if copies { alike } else { own_rows(weight) };
    let sums = of_x.map(|of_x| if narrows { wide } else { of_x });
    so_far.zip(sums).map_or(Ok(()), |(so_far, sums)| cast::convert(cuda, so_far, sums))?;

    let (labels, alarm) = (labels.pointer(DType::I64, rows), cuda.alarm(Some(classes))?);
    let seed = seed.map_or(0, |seed| seed.pointer(DType::F32, 1));
    let tallies = [tally, new_tally]
        .map(|all| all.map_or(0, |all| all.pointer(DType::F32, rows * Head::TALLY)));
    let share = packed(&[&[head.own.start, own, classes, pitch], &head.goes_back(), &tallies]);
    let (weight, matrix) = ((weight, width), (logits, pitch));
    for first in (0..rows).step_by(run) {
        let count = run.min(rows - first);
        let part = |whole: Buffer| {
            (whole.floats(rows * width).slice(first * width..(first + count) * width), width)
        };
        let sizes =
            Product { right: RightLayout::Transposed, ..Product::plain(1, [count, width, padded]) };
        multiply(cuda, &sizes, [part(x), weight, matrix])?;

        let grid = Grid {
            threads: own.div_ceil(32).next_power_of_two().clamp(32, 1024),
            ..cuda.block_each(count)
        };
        let sum = sum.filter(|_| first + count == rows).map_or(0, |sum| sum.pointer(DType::F32, 1));
        let ticket = cuda.tickets(1)?;
        // A row is read again from the cache, and its gradient written.
        cuda.log.count(usize::from(seed != 0) * logits.bytes(), 0);
        cuda.run(
            c"head_losses",
            grid,
            &[
                &logits,
                &labels,
                &seed,
                &[losses.address, sum, ticket],
                &[first, count],
                &share,
                &cap.unwrap_or(0.0),
                &alarm,
            ],
        )?;

        if let Some(sums) = sums {
            let store = if so_far.is_some() { Store::Add } else { Store::Set };
            multiply(
                cuda,
                &Product { store, ..Product::plain(1, [count, padded, width]) },
                [matrix, weight, part(sums)],
            )?;
        }
        let Some(of_weight) = of_weight else { continue };
        let whole = (0, own_rows(of_weight).slice(0..even * width), Store::Add);
        for (start, y, store) in
            [whole, (even, last, if first == 0 { Store::Set } else { Store::Add })]
        {
            let sizes = Product {
                left_transposed: true,
                store,
                ..Product::plain(1, [y.len / width, count, width])
            };
            if y.len > 0 {
                multiply(
                    cuda,
                    &sizes,
                    [(logits.slice(start..logits.len), pitch), part(x), (y, width)],
                )?;
            }
        }
    }
    if let Some(y) = of_weight
        .filter(|_| is_odd && rows > 0)
        .map(|all| own_rows(all).slice(even * width..own * width))
    {
        elementwise::add_to(cuda, last.slice(0..y.len), y)?;
    }
    of_x.filter(|_| narrows).map_or(Ok(()), |of_x| cast::convert(cuda, wide, of_x))?;
    sum.filter(|_| rows == 0).map_or(Ok(()), |sum| cast::zero(cuda, sum))
}
