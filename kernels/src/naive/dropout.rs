use crate::{Dropout, Samples};

pub fn kept(dropout: Dropout, counters: &[f64], sample: usize, line: usize, at: usize) -> f64 {
    let counter = [0, 1].map(|part| counters[2 * sample + part] as i64);
    dropout.factors(counter, line, at / 4)[at % 4].into()
}

pub fn drop_out(dropout: Dropout, samples: &Samples, inputs: &[&[f64]], y: &mut [f64]) {
    for (at, y) in y.iter_mut().enumerate() {
        let width = inputs[0].len() / samples.total();
        let [sample, position] = samples.locate(at / width);
        *y = inputs[0][at] * kept(dropout, inputs[1], sample, 0, position * width + at % width);
    }
}
