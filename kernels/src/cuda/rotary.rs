//! Rotary position embeddings.

use super::{Buffer, Cuda, Result};
use crate::{DType, Rotary};
use std::f64::consts::TAU;

pub fn run(
    cuda: &mut Cuda,
    rotary: &Rotary,
    x: Buffer,
    positions: Option<Buffer>,
    y: Buffer,
) -> Result {
    let (pairs, mut turns) = (rotary.frequencies.len(), [0.0; Rotary::MAX_PAIRS]);
    turns[..pairs]
        .iter_mut()
        .zip(&*rotary.frequencies)
        .for_each(|(turns, radians)| *turns = radians / TAU);
    let (rows, operands) =
        (y.len / (rotary.heads * rotary.width), [x, y].map(|buffer| buffer.floats(y.len)));
    let sizes = [rows, rotary.sequence, rotary.heads, rotary.width, pairs];
    let positions = positions.map_or(0, |positions| positions.pointer(DType::I64, rows));
    cuda.run(
        c"rotate",
        cuda.thread_each(rows * pairs),
        &[&operands, &positions, &sizes, &rotary.factor, &turns],
    )
}
