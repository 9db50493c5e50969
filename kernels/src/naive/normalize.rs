use crate::Normalize;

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
            y[at] = unit * inputs.get(1).map_or(1.0, |weight| weight[at] + f64::from(sizes.offset))
                + inputs.get(2).map_or(0.0, |bias| bias[at]);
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
            let weight =
                inputs.get(2).map_or(1.0, |weight| weight[other] + f64::from(sizes.offset));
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
