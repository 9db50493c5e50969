use super::scores::capped;
use crate::{Head, HeadOperands, MASKED};

pub fn head(head: &Head, inputs: &[&[f64]], outputs: &mut [Vec<f64>]) {
    let HeadOperands {
        x,
        weight,
        labels,
        tally,
        seed,
        so_far,
        mut sum,
        mut of_x,
        mut new_tally,
        mut of_weight,
    } = head.sort(inputs, outputs);
    let width = head.width;
    [&mut sum, &mut of_x, &mut new_tally].into_iter().flatten().for_each(|y| y.fill(0.0));
    for (row, &label) in labels.iter().enumerate().filter(|pair| *pair.1 != MASKED as f64) {
        let logit = |class: usize| {
            let terms = weight[class * width..][..width].iter().zip(&x[row * width..]);
            capped(terms.map(|(a, b)| a * b).sum(), head.cap)
        };
        let (mut top, mut total, mut chosen) = match tally.map(|all| &all[row * Head::TALLY..]) {
            Some(&[top, high, low, chosen, ..]) => (top, high + low, chosen),
            _ => (f64::NEG_INFINITY, 0.0, 0.0),
        };
        for class in head.own.clone().filter(|_| !head.goes_back()) {
            let (own, higher) = (logit(class).0, top.max(logit(class).0));
            (top, total) = (higher, total * (top - higher).exp() + (own - higher).exp());
            chosen += own * f64::from(class == label as usize);
        }
        sum.iter_mut().for_each(|sum| sum[0] += total.ln() + top - chosen);
        if let Some(all) = &mut new_tally {
            all[row * Head::TALLY..][..Head::TALLY].copy_from_slice(&[top, total, 0.0, chosen]);
        }
        let Some(seed) = seed else { continue };
        if let Some((of_x, so_far)) = of_x.as_mut().zip(so_far) {
            of_x[row * width..][..width].copy_from_slice(&so_far[row * width..][..width]);
        }
        for class in head.own.clone() {
            let (own, bend) = logit(class);
            let slope =
                seed[0] * bend * ((own - top).exp() / total - f64::from(class == label as usize));
            for at in 0..width {
                of_x.iter_mut()
                    .for_each(|y| y[row * width + at] += slope * weight[class * width + at]);
                of_weight
                    .iter_mut()
                    .for_each(|y| y[class * width + at] += slope * x[row * width + at]);
            }
        }
    }
}
