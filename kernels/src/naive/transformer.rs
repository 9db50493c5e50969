use super::scores::softmax;
use super::unravel;
use crate::{Attention, Dropout, Gate, Head, Normalize, Rotary};
use std::f64::consts::PI;

/// The normalized row, and what it was divided by.
fn normalized(sizes: Normalize, row: &[f64]) -> (Vec<f64>, f64) {
    let count = row.len() as f64;
    let mean = if sizes.centers { row.iter().sum::<f64>() / count } else { 0.0 };
    let square = row.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / count;
    let spread = (square + f64::from(sizes.epsilon)).sqrt();
    (row.iter().map(|x| (x - mean) / spread).collect(), spread)
}

pub fn normalize(sizes: Normalize, inputs: &[&[f64]], y: &mut [f64]) {
    for (y, row) in y.chunks_mut(sizes.width).zip(inputs[0].chunks(sizes.width)) {
        for (at, unit) in normalized(sizes, row).0.into_iter().enumerate() {
            y[at] = unit * inputs.get(1).map_or(1.0, |own| own[at])
                + inputs.get(2).map_or(0.0, |own| own[at]);
        }
    }
}

pub fn normalize_gradient(sizes: Normalize, inputs: &[&[f64]], y: &mut [f64]) {
    let width = sizes.width;
    for (row, y) in y.chunks_mut(width).enumerate() {
        let (unit, spread) = normalized(sizes, &inputs[0][row * width..][..width]);
        for (at, other) in (0..width * width).map(|pair| (pair / width, pair % width)) {
            let shared = (f64::from(sizes.centers) + unit[at] * unit[other]) / width as f64;
            let slope = (f64::from(at == other) - shared) / spread;
            let weight = inputs.get(2).map_or(1.0, |own| own[other]);
            y[at] += inputs[1][row * width + other] * weight * slope;
        }
    }
}

pub fn normalize_weight_gradient(sizes: Normalize, inputs: &[&[f64]], y: &mut [f64]) {
    for (row, gradient) in inputs[0].chunks(sizes.width).zip(inputs[1].chunks(sizes.width)) {
        for (at, unit) in normalized(sizes, row).0.into_iter().enumerate() {
            y[at] += unit * gradient[at];
        }
    }
}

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

pub fn rotate(rotary: &Rotary, x: &[f64], y: &mut [f64]) {
    let pairs = rotary.frequencies.len();
    for (at, y) in y.iter_mut().enumerate() {
        let index = unravel(at, &[rotary.sequence, rotary.heads, 2, pairs]);
        let (sin, cos) = (index[0] as f64 * rotary.frequencies[index[3]]).sin_cos();
        *y = x[at] * cos + if index[2] == 0 { -x[at + pairs] } else { x[at - pairs] } * sin;
    }
}

fn kept(dropout: Dropout, counters: &[f64], sample: usize, line: usize, at: usize) -> f64 {
    let counter = [0, 1].map(|part| counters[2 * sample + part] as i64);
    dropout.factors(counter, line, at / 4)[at % 4].into()
}

pub fn drop_out(dropout: Dropout, inputs: &[&[f64]], y: &mut [f64]) {
    for (at, y) in y.iter_mut().enumerate() {
        let len = inputs[0].len() / (inputs[1].len() / 2);
        *y = inputs[0][at] * kept(dropout, inputs[1], at / len, 0, at % len);
    }
}

/// The result or, given its gradient, the input's.
pub fn attend(
    sizes: &Attention,
    x: &[f64],
    gradient: Option<&[f64]>,
    counters: Option<&[f64]>,
    y: &mut [f64],
) {
    let &Attention { samples, sequence, heads, groups, width, dropout } = sizes;
    let (pitch, scale) = (sizes.pitches()[0], (width as f64).sqrt().recip());
    let dot = |a: &[f64], b: &[f64]| (0..width).map(|at| a[at] * b[at]).sum::<f64>();
    for job in 0..samples * sequence * heads {
        let [sample, position, head] = unravel(job, &[samples, sequence, heads])[..] else {
            unreachable!()
        };
        let at = |position: usize, column: usize| (sample * sequence + position) * pitch + column;
        let (query, [keys, values]) =
            (at(position, head * width), sizes.keys_and_values(head / (heads / groups)));
        let scores: Vec<_> =
            (0..=position).map(|seen| scale * dot(&x[query..], &x[at(seen, keys)..])).collect();
        let (shares, line) = (softmax(&scores), position * heads + head);
        let kept = |seen| {
            dropout
                .zip(counters)
                .map_or(1.0, |(own, counters)| kept(own, counters, sample, line, seen))
        };
        let Some(upstream) = gradient.map(|gradient| &gradient[job * width..]) else {
            for (seen, lane) in (0..shares.len() * width).map(|term| (term / width, term % width)) {
                y[job * width + lane] += shares[seen] * kept(seen) * x[at(seen, values) + lane];
            }
            continue;
        };
        let pulls: Vec<_> =
            (0..=position).map(|seen| kept(seen) * dot(upstream, &x[at(seen, values)..])).collect();
        let mean: f64 = shares.iter().zip(&pulls).map(|(share, pull)| share * pull).sum();
        for (seen, lane) in (0..shares.len() * width).map(|term| (term / width, term % width)) {
            let slope = scale * shares[seen] * (pulls[seen] - mean);
            y[query + lane] += slope * x[at(seen, keys) + lane];
            y[at(seen, keys) + lane] += slope * x[query + lane];
            y[at(seen, values) + lane] += shares[seen] * kept(seen) * upstream[lane];
        }
    }
}

pub fn head(head: Head, inputs: &[&[f64]], outputs: &mut [Vec<f64>]) {
    let (&[x, weight, labels, ..], width) = (inputs, head.width) else { unreachable!() };
    let (sum, gradients) = outputs.split_first_mut().expect("there is a sum");
    let [mut of_x, mut of_weight] = head.gradients_among(gradients);
    sum[0] = 0.0;
    of_x.iter_mut().for_each(|of_x| of_x.fill(0.0));
    for (row, &label) in labels.iter().enumerate().filter(|own| *own.1 != Head::MASKED as f64) {
        let logit = |class: &[f64]| class.iter().zip(&x[row * width..]).map(|(a, b)| a * b).sum();
        let shares = softmax(&Vec::from_iter(weight.chunks(width).map(logit)));
        sum[0] -= shares[label as usize].ln();
        for (class, at) in (0..weight.len()).map(|pair| (pair / width, pair % width)) {
            let slope = || inputs[3][0] * (shares[class] - f64::from(class == label as usize));
            if let Some(of_x) = &mut of_x {
                of_x[row * width + at] += slope() * weight[class * width + at];
            }
            if let Some(of_weight) = &mut of_weight {
                of_weight[class * width + at] += slope() * x[row * width + at];
            }
        }
    }
}
