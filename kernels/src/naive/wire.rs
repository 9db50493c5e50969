pub fn largest(x: &[f64]) -> f64 {
    x.iter().map(|x| x.abs()).max_by(f64::total_cmp).unwrap_or(0.0)
}

pub fn compress(inputs: &[&[f64]], outputs: &mut [Vec<f64>]) {
    let top = inputs.get(1).map_or_else(|| largest(inputs[0]), |bound| bound[0]);
    let scale = (14.0 - top.log2().floor()).min(126.0).exp2();
    outputs[0] = inputs[0].iter().map(|x| x * scale).collect();
    outputs[1][0] = scale;
}
