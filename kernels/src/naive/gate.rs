use crate::Gate;
use std::f64::consts::PI;

/// The gate, or its slope, times every other input.
pub fn gate(gate: Gate, is_slope: bool, inputs: &[&[f64]], y: &mut [f64]) {
    for (at, (y, &x)) in y.iter_mut().zip(inputs[0]).enumerate() {
        let (root, sigmoid) = ((2.0 / PI).sqrt(), 1.0 / (1.0 + (-x).exp()));
        let tanh = (root * (x + 0.044715 * x.powi(3))).tanh();
        let (share, rise) = match gate {
            Gate::Gelu => {
                (libm::erfc(-x / 2f64.sqrt()) / 2.0, (-x * x / 2.0).exp() / (2.0 * PI).sqrt())
            }
            Gate::GeluTanh => (
                (1.0 + tanh) / 2.0,
                (1.0 - tanh * tanh) / 2.0 * root * (1.0 + 3.0 * 0.044715 * x * x),
            ),
            Gate::Silu => (sigmoid, sigmoid * (1.0 - sigmoid)),
        };
        let others: f64 = inputs[1..].iter().map(|input| input[at]).product();
        *y = others * if is_slope { share + x * rise } else { x * share };
    }
}
