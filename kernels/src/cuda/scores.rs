//! Kernels over rows of class scores: softmax, cross-entropy and accuracy.

use super::stream::launch::{Argument, packed};
use super::{Buffer, Cuda, Result};
use crate::{DType, Scores};
use std::ffi::CStr;

fn each_row(
    cuda: &mut Cuda,
    name: &'static CStr,
    operands: &[&dyn Argument],
    sizes @ [rows, classes]: [usize; 2],
    rest: &[&dyn Argument],
) -> Result {
    let grid = cuda.block_per_row(rows, classes);
    cuda.run(name, grid, &[&packed(operands), &sizes, &packed(rest)])
}

/// The softmax or its gradient, whose operands all have one shape.
pub fn per_class<const N: usize>(
    cuda: &mut Cuda,
    name: &'static CStr,
    classes: usize,
    operands: [Buffer; N],
) -> Result {
    let len = operands[N - 1].len;
    let operands = operands.map(|buffer| buffer.floats(len));
    each_row(cuda, name, &[&operands], [len / classes, classes], &[])
}

/// The cross-entropy of scores of this kind or, with `None`, the accuracy.
pub fn per_label(
    cuda: &mut Cuda,
    classes: usize,
    kind: Option<Scores>,
    [scores, labels]: [Buffer; 2],
    y: Buffer,
) -> Result {
    let (rows, alarm) = (labels.len, cuda.alarm(Some(classes))?);
    let (scores, labels) = (scores.floats(rows * classes), labels.pointer(DType::I64, rows));
    let (name, rest) = match kind {
        Some(kind) => (c"cross_entropy", packed(&[&(kind == Scores::Logits), &alarm])),
        None => (c"accuracy", packed(&[&alarm])),
    };
    each_row(cuda, name, &[&scores, &labels, &y.floats(rows)], [rows, classes], &[&rest])
}

pub fn cross_entropy_gradient(
    cuda: &mut Cuda,
    classes: usize,
    kind: Scores,
    [scores, labels, gradient]: [Buffer; 3],
    y: Buffer,
) -> Result {
    let (rows, alarm) = (labels.len, cuda.alarm(Some(classes))?);
    let [scores, y] = [scores, y].map(|buffer| buffer.floats(rows * classes));
    let operands: [&dyn Argument; 4] =
        [&scores, &labels.pointer(DType::I64, rows), &gradient.floats(rows), &y];
    let rest: [&dyn Argument; 2] = [&(kind == Scores::Logits), &alarm];
    each_row(cuda, c"cross_entropy_gradient", &operands, [rows, classes], &rest)
}
