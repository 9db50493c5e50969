use super::unravel;
use crate::Rotary;

pub fn rotate(rotary: &Rotary, x: &[f64], y: &mut [f64]) {
    let pairs = rotary.frequencies.len();
    for (at, y) in y.iter_mut().enumerate() {
        let index = unravel(at, &[rotary.sequence, rotary.heads, 2, pairs]);
        let (sin, cos) = (index[0] as f64 * rotary.frequencies[index[3]]).sin_cos();
        *y = x[at] * cos + if index[2] == 0 { -x[at + pairs] } else { x[at - pairs] } * sin;
    }
}
