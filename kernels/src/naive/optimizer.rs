use crate::kernel::rule::{Descent, Formula, Number};
use crate::{SparseRows, Update};

impl Number for f64 {
    fn of(constant: f64) -> Self {
        constant
    }

    fn sqrt(self) -> Self {
        self.sqrt()
    }
}

/// A gradient that becomes a direction, the state, and the position in it.
struct Element<'a>(&'a mut f64, &'a mut [Vec<f64>], usize);

impl Descent<f64> for Element<'_> {
    fn along<const S: usize>(self, formula: impl Formula<f64, S>) {
        let Self(slope, state, at) = self;
        let (direction, next) = formula(*slope, std::array::from_fn(|n| state[n][at]));
        state.iter_mut().zip(next).for_each(|(state, next)| state[at] = next);
        *slope = direction;
    }
}

pub fn update(update: &Update, inputs: &[&[f64]], tensors: &mut [Vec<f64>]) {
    let (rule, l2, decay) = (update.rule, f64::from(update.l2), f64::from(update.decay));
    let (rate, gradient_factor, corrections) = (inputs[0][0], inputs[0][1], &inputs[0][2..]);
    let [weight, gradient, state @ ..] = tensors else { panic!("an update needs a gradient") };
    let mut dense = vec![0.0; weight.len()];
    for (at, gradient) in gradient.iter_mut().enumerate() {
        let place = update.sparse.map_or(at, |SparseRows { width, first }| {
            (inputs[1][at / width] as usize - first) * width + at % width
        });
        dense[place] = std::mem::take(gradient);
    }
    if gradient_factor.is_nan() {
        return;
    }
    for (at, weight) in weight.iter_mut().enumerate() {
        let mut direction = dense[at] * gradient_factor + l2 * *weight;
        rule.descend([corrections[0], corrections[1]], Element(&mut direction, state, at));
        *weight = *weight * (1.0 - rate * decay) - rate * direction;
    }
    if let Some(copy) = state.get_mut(rule.state().len()) {
        copy.clone_from(weight);
    }
}

pub fn gradient_factor(clip_norm: Option<f64>, norms: &[f64], loss_scale: f64) -> f64 {
    let norm = norms.iter().map(|norm| (norm / loss_scale).powi(2)).sum::<f64>().sqrt();
    match clip_norm {
        _ if !norm.is_finite() => f64::NAN,
        Some(limit) if norm > limit => limit / norm / loss_scale,
        _ => 1.0 / loss_scale,
    }
}
