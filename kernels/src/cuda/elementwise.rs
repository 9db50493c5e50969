//! Functions of one or two elements, the latter with broadcasting.

use super::stream::launch::{form, walk};
use super::{Buffer, Cuda, Result};
use crate::tensor::walk::broadcast_strides;
use crate::{Activation, Binary};

/// The bias, if there is one, is added to each row first.
pub fn activate(
    cuda: &mut Cuda,
    activation: Option<Activation>,
    x: Buffer,
    bias: Option<Buffer>,
    y: Buffer,
) -> Result {
    let ([x, y], bias) = ([x, y].map(|buffer| buffer.floats(y.len)), bias.unwrap_or(Buffer::NULL));
    let (grid, form) = (cuda.thread_per_octet(y.len), form(&[x, y], y.len));
    cuda.run(c"activate", grid, &[&x, &y, &form, &bias, &y.len, &bias.len, &activation])
}

pub fn scale(cuda: &mut Cuda, factor: f32, x: Buffer, y: Buffer) -> Result {
    let operands = [x, y].map(|buffer| buffer.floats(y.len));
    let (grid, form) = (cuda.thread_per_octet(y.len), form(&operands, y.len));
    cuda.run(c"scale", grid, &[&operands, &form, &y.len, &factor])
}

/// `y += x`
pub fn add_to(cuda: &mut Cuda, x: Buffer, y: Buffer) -> Result {
    let shape = &[y.len][..];
    binary(cuda, Binary::Add, shape, [(y, shape), (x, shape)], y)
}

pub fn binary(
    cuda: &mut Cuda,
    op: Binary,
    shape: &[usize],
    operands: [(Buffer, &[usize]); 2],
    y: Buffer,
) -> Result {
    let op: usize = match op {
        Binary::Add => 0,
        Binary::Subtract => 1,
        Binary::Multiply => 2,
        Binary::SquaredError => 3,
        Binary::BinaryCrossEntropy => 4,
        Binary::BinaryCrossEntropySlope => 5,
        Binary::BinaryCrossEntropyTargetSlope => 6,
        Binary::ActivationGradient(activation) => 7 + activation as usize,
    };
    let sides = operands.map(|(buffer, lens)| buffer.floats(lens.iter().product()));
    let (y, len) = (y.floats(shape.iter().product()), y.len);
    if sides.iter().all(|side| side.len == len) {
        let (grid, form) = (cuda.thread_per_octet(len), form(&[sides[0], sides[1], y], len));
        return cuda.run(c"binary", grid, &[&sides, &y, &form, &len, &op]);
    }
    let [left, right] = operands.map(|(_, lens)| broadcast_strides(lens, shape.len()));
    let walk = walk(shape, [&left, &right])?;
    cuda.run(c"binary_broadcast", cuda.thread_each(len), &[&sides, &y, &len, &op, &walk])
}
