use crate::Dropout;

pub fn kept(dropout: Dropout, counters: &[f64], sample: usize, line: usize, at: usize) -> f64 {
    let counter = [0, 1].map(|part| counters[2 * sample + part] as i64);
    dropout.factors(counter, line, at / 4)[at % 4].into()
}

pub fn drop_out(dropout: Dropout, inputs: &[&[f64]], y: &mut [f64]) {
    for (at, y) in y.iter_mut().enumerate() {
        let len = inputs[0].len() / (inputs[1].len() / 2);
        *y = inputs[0][at] * kept(dropout, inputs[1], at / len, 0, at % len);
    }
}
