use super::scores::{capped, softmax};
use crate::{Head, MASKED};

pub fn head(head: Head, inputs: &[&[f64]], outputs: &mut [Vec<f64>]) {
    let (&[x, weight, labels, ..], width) = (inputs, head.width) else { unreachable!() };
    let (sum, gradients) = outputs.split_first_mut().expect("there is a sum");
    let [mut of_x, mut of_weight] = head.gradients_among(gradients);
    sum[0] = 0.0;
    of_x.iter_mut().for_each(|of_x| of_x.fill(0.0));
    for (row, &label) in labels.iter().enumerate().filter(|pair| *pair.1 != MASKED as f64) {
        let logit = |class: &[f64]| class.iter().zip(&x[row * width..]).map(|(a, b)| a * b).sum();
        let (logits, bends): (Vec<_>, Vec<_>) =
            weight.chunks(width).map(|class| capped(logit(class), head.cap)).unzip();
        let shares = softmax(&logits);
        sum[0] -= shares[label as usize].ln();
        for (class, at) in (0..weight.len()).map(|pair| (pair / width, pair % width)) {
            let slope = || {
                inputs[3][0] * bends[class] * (shares[class] - f64::from(class == label as usize))
            };
            if let Some(of_x) = &mut of_x {
                of_x[row * width + at] += slope() * weight[class * width + at];
            }
            if let Some(of_weight) = &mut of_weight {
                of_weight[class * width + at] += slope() * x[row * width + at];
            }
        }
    }
}
