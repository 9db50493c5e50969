use super::layout::broadcast_source;

pub fn sum(from: &[usize], to: &[usize], factor: f32, x: &[f64], y: &mut [f64]) {
    for (at, x) in x.iter().enumerate() {
        y[broadcast_source(at, from, to)] += f64::from(factor) * x;
    }
}

pub fn norm(x: &[f64]) -> f64 {
    x.iter().map(|x| x * x).sum::<f64>().sqrt()
}
