//! Rotary position embeddings.

use super::stream::launch::groups;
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
    let sizes = [rotary.heads, rotary.width, pairs];
    let positions = positions.map_or(0, |positions| positions.pointer(DType::I64, rows));
    assert_eq!(rows, rotary.samples.total());
    groups(&rotary.samples).try_for_each(|group| {
        let grid = cuda.thread_each(group.count * group.longest * pairs);
        cuda.run(
            c"rotate",
            grid,
            &[&operands, &positions, &group.words, &sizes, &rotary.factor, &turns],
        )
    })
}
