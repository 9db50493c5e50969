//! Rotary position embeddings.

use super::{Buffer, Cuda, Result};
use crate::Rotary;
use std::f64::consts::TAU;

pub fn run(cuda: &mut Cuda, rotary: &Rotary, x: Buffer, y: Buffer) -> Result {
    let (pairs, mut turns) = (rotary.frequencies.len(), [0.0; Rotary::MAX_PAIRS]);
    turns[..pairs]
        .iter_mut()
        .zip(&*rotary.frequencies)
        .for_each(|(turns, radians)| *turns = radians / TAU);
    let (rows, operands) =
        (y.len / (rotary.heads * 2 * pairs), [x, y].map(|buffer| buffer.floats(y.len)));
    let sizes = [rows, rotary.sequence, rotary.heads, pairs];
    cuda.run(c"rotate", cuda.thread_each(rows * pairs), &[&operands, &sizes, &turns])
}
