//! The settings from which updates are built.

use std::collections::HashSet;
use sternwheel_kernels::{Rule, Update};

/// How the learning rate moves after its warm-up.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub enum Curve {
    /// `(steps done, rate from then on)`, ascending.
    Piecewise(Vec<(u64, f64)>),
    /// Half a cosine wave to this rate, which it reaches after this many steps in all.
    Cosine(u64, f64),
    /// A straight line to the same.
    Linear(u64, f64),
}

/// The learning rate at each step.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct Rate {
    /// The rate at the end of the warm-up.
    pub initial: f64,
    /// The steps over which the rate first rises from zero.
    pub warm_up: u64,
    /// What it does from then on.
    pub curve: Curve,
}

impl Rate {
    /// A rate that never changes.
    pub fn constant(rate: f64) -> Self {
        Self { initial: rate, warm_up: 0, curve: Curve::Piecewise(Vec::new()) }
    }

    /// The rate of the step that follows `done` others.
    pub fn after(&self, done: u64) -> f64 {
        if done < self.warm_up {
            return self.initial * done as f64 / self.warm_up as f64;
        }
        let progress = |steps: u64| match done < steps {
            true => (done - self.warm_up) as f64 / (steps - self.warm_up) as f64,
            false => 1.0,
        };
        let between = |last: f64, share: f64| self.initial * (1.0 - share) + last * share;
        match self.curve {
            Curve::Piecewise(ref changes) => changes
                .iter()
                .rfind(|change| change.0 <= done)
                .map_or(self.initial, |change| change.1),
            Curve::Linear(steps, last) => between(last, progress(steps)),
            Curve::Cosine(steps, last) => {
                between(last, (1.0 - (std::f64::consts::PI * progress(steps)).cos()) / 2.0)
            }
        }
    }
}

/// How weights are pulled toward zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Decay {
    /// The gradient gains this much of the weight, after clipping.
    L2(f32),
    /// The weight loses this much of itself, times the rate, as in AdamW.
    Decoupled(f32),
}

impl Decay {
    /// A dense update by a rule, with this decay.
    pub fn with(self, rule: Rule) -> Update {
        match self {
            Self::L2(l2) => Update { rule, l2, decay: 0.0, sparse: None },
            Self::Decoupled(decay) => Update { rule, l2: 0.0, decay, sparse: None },
        }
    }
}

/// The rule of dynamic loss scaling.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[allow(missing_docs, reason = "the names say it")]
pub struct LossScaling {
    pub initial: f32,
    pub minimum: f32,
    /// The factor, and after how many finite steps in a row it applies.
    pub growth: (f32, u32),
    /// The factor, and after how many overflows in a row it applies.
    pub backoff: (f32, u32),
}

/// Everything about how gradients change weights.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "the types say it")]
pub struct Optimizer {
    pub rule: Rule,
    pub rate: Rate,
    pub decay: Decay,
    /// The names of the parameters that do not decay.
    pub exempt: HashSet<String>,
    /// The norm, over all gradients together, beyond which they are scaled down.
    pub clip_norm: Option<f64>,
    pub loss_scaling: Option<LossScaling>,
    /// Whether a 16-bit parameter has an `f32` copy that takes its updates.
    pub keeps_masters: bool,
}

impl Optimizer {
    /// A rule at a constant rate, with masters and nothing else.
    pub fn new(rule: Rule, rate: f64) -> Self {
        let (exempt, clip_norm, loss_scaling) = Default::default();
        Self {
            rule,
            rate: Rate::constant(rate),
            decay: Decay::L2(0.0),
            exempt,
            clip_norm,
            loss_scaling,
            keeps_masters: true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_warm_up_and_then_follow_their_curves() {
        let rates = |curve| {
            let rate = Rate { initial: 1.0, warm_up: 2, curve };
            [0, 1, 2, 3, 4, 6, 9].map(|done| (rate.after(done) * 1e6).round() / 1e6)
        };
        assert_eq!(rates(Curve::Linear(6, 0.2)), [0.0, 0.5, 1.0, 0.8, 0.6, 0.2, 0.2]);
        assert_eq!(rates(Curve::Cosine(6, 0.0)), [0.0, 0.5, 1.0, 0.853553, 0.5, 0.0, 0.0]);
        assert_eq!(rates(Curve::Piecewise(vec![(4, 0.1)])), [0.0, 0.5, 1.0, 1.0, 0.1, 0.1, 0.1]);
        assert_eq!(rates(Curve::Linear(1, 0.2)), [0.0, 0.5, 0.2, 0.2, 0.2, 0.2, 0.2]);
    }
}
