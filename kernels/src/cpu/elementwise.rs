//! Functions of one or two elements, the latter with broadcasting.

use super::math;
use super::threads::{ELEMENT_COST, Team};
use crate::tensor::simd::vectorized;
use crate::tensor::walk::{Walk, broadcast_strides};
use crate::{Activation, Binary};

fn map(team: &mut Team, x: &[f32], y: &mut [f32], function: impl Fn(f32) -> f32 + Sync) {
    assert_eq!(x.len(), y.len());
    let arch = team.arch();
    team.run_rows(y, 1, ELEMENT_COST, |range, y, _| {
        vectorized!(arch, {
            for (y, &x) in y.iter_mut().zip(&x[range]) {
                *y = function(x);
            }
        });
    });
}

pub fn activate(team: &mut Team, activation: Activation, x: &[f32], y: &mut [f32]) {
    match activation {
        Activation::Relu => map(team, x, y, math::relu),
        Activation::Tanh => map(team, x, y, math::tanh),
        Activation::Sigmoid => map(team, x, y, math::sigmoid),
    }
}

pub fn scale(team: &mut Team, factor: f32, x: &[f32], y: &mut [f32]) {
    map(team, x, y, |x| x * factor);
}

/// An operand's elements and its shape.
type Operand<'a> = (&'a [f32], &'a [usize]);

fn combine(
    team: &mut Team,
    shape: &[usize],
    [(left, left_shape), (right, right_shape)]: [Operand; 2],
    y: &mut [f32],
    function: impl Fn(f32, f32) -> f32 + Sync,
) {
    let arch = team.arch();
    let strides = [left_shape, right_shape].map(|side| broadcast_strides(side, shape.len()));
    let walk = Walk::new(shape, [&strides[0], &strides[1]]);
    team.run_rows(y, 1, ELEMENT_COST, |elements, y, _| {
        vectorized!(arch, {
            for (range, [at_left, at_right]) in walk.pieces(elements) {
                let (y, left, right) = (&mut y[range], &left[at_left..], &right[at_right..]);
                match walk.run.strides {
                    [0, _] => {
                        for (y, &b) in y.iter_mut().zip(right) {
                            *y = function(left[0], b);
                        }
                    }
                    [_, 0] => {
                        for (y, &a) in y.iter_mut().zip(left) {
                            *y = function(a, right[0]);
                        }
                    }
                    _ => {
                        for ((y, &a), &b) in y.iter_mut().zip(left).zip(right) {
                            *y = function(a, b);
                        }
                    }
                }
            }
        });
    });
}

/// Unlike `max`, the comparison keeps the NaN of a probability outside 0..=1.
fn floored(logarithm: f32) -> f32 {
    if logarithm < -100.0 { -100.0 } else { logarithm }
}

pub fn binary(team: &mut Team, op: Binary, shape: &[usize], operands: [Operand; 2], y: &mut [f32]) {
    macro_rules! with {
        ($function:expr) => {
            combine(team, shape, operands, y, $function)
        };
    }
    match op {
        Binary::Add => with!(|a, b| a + b),
        Binary::Subtract => with!(|a, b| a - b),
        Binary::Multiply => with!(|a, b| a * b),
        Binary::SquaredError => with!(|a, b| (a - b) * (a - b)),
        Binary::BinaryCrossEntropy => {
            with!(|p, t| -t * floored(p.ln()) - (1.0 - t) * floored((-p).ln_1p()));
        }
        Binary::BinaryCrossEntropySlope => with!(|p, t| (p - t) / (p * (1.0 - p)).max(1e-12)),
        Binary::BinaryCrossEntropyTargetSlope => {
            with!(|p, _| floored((-p).ln_1p()) - floored(p.ln()));
        }
        Binary::ActivationGradient(Activation::Relu) => with!(|y, g| if y > 0.0 { g } else { 0.0 }),
        Binary::ActivationGradient(Activation::Tanh) => with!(|y, g| g * (1.0 - y * y)),
        Binary::ActivationGradient(Activation::Sigmoid) => with!(|y, g| g * (y * (1.0 - y))),
    }
}

#[inline(always)]
pub fn activate_in_place(activation: Activation, values: &mut [f32]) {
    macro_rules! apply {
        ($function:ident) => {
            for value in values {
                *value = math::$function(*value);
            }
        };
    }
    match activation {
        Activation::Relu => apply!(relu),
        Activation::Tanh => apply!(tanh),
        Activation::Sigmoid => apply!(sigmoid),
    }
}
