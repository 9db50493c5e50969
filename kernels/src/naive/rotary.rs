use super::unravel;
use crate::Rotary;

pub fn rotate(rotary: &Rotary, x: &[f64], positions: Option<&[f64]>, y: &mut [f64]) {
    let (pairs, pitch) = (rotary.frequencies.len(), rotary.heads * rotary.width);
    for (at, y) in y.iter_mut().enumerate() {
        let index = unravel(at, &[rotary.samples.total(), rotary.heads, rotary.width]);
        let position = positions
            .map_or(rotary.samples.locate(index[0])[1] as f64, |positions| positions[at / pitch]);
        let (sin, cos) = (position * rotary.frequencies[index[2] % pairs]).sin_cos();
        *y = match index[2] / pairs {
            0 => f64::from(rotary.factor) * (x[at] * cos - x[at + pairs] * sin),
            1 => f64::from(rotary.factor) * (x[at] * cos + x[at - pairs] * sin),
            _ => x[at],
        };
    }
}
