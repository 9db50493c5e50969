//! How gradients change weights.

use crate::error::{fraction, not_negative, positive, require};
use crate::{Error, LossScaling, Result};
use std::collections::{HashMap, HashSet};
use sternwheel_kernels::{Rule, Update};
use sternwheel_stages::{self as stages, Curve, Decay, Rate};
use wildmatch::WildMatch;

/// As job files name them.
#[derive(Clone, Copy, Debug, PartialEq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Kind {
    Sgd,
    Momentum,
    Adagrad,
    Adam,
    AdamW,
}

impl Kind {
    pub fn is_adam(self) -> bool {
        matches!(self, Self::Adam | Self::AdamW)
    }

    pub fn usual_epsilon(self) -> f64 {
        if self == Self::Adagrad { 1e-6 } else { 1e-8 }
    }

    pub fn usual_decay(self) -> f64 {
        if self == Self::AdamW { 0.01 } else { 0.0 }
    }
}

pub(crate) const USUAL_MOMENTUM: f64 = 0.9;
pub(crate) const USUAL_BETAS: [f64; 2] = [0.9, 0.999];

/// An optimizer, with Paddle's rules and defaults.
///
/// A step unscales the gradient, clips it, adds L2 decay, and then applies the rule. A setting that
/// is out of range, or that the rule does not have, is refused when the trainer starts.
///
/// ```
/// use sternwheel::Optimizer;
///
/// let optimizer = Optimizer::adamw(1e-3).no_decay(["bias"]).warm_up(100).cosine(5000, 1e-5);
/// ```
///
/// A *pattern* picks parameters by any run of the dot-separated parts of their names, in which `*`
/// and `?` are wildcards: `bias`, `layers.0` and `layers.*.bias` all pick `layers.0.bias`. One that
/// picks nothing is refused.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Optimizer {
    kind: Kind,
    rate: Rate,
    pub(crate) momentum: f64,
    nesterov: bool,
    betas: Option<[f64; 2]>,
    epsilon: Option<f64>,
    initial_accumulator: Option<f64>,
    weight_decay: Option<f64>,
    no_decay: Vec<String>,
    frozen: Vec<String>,
    clip_norm: Option<f64>,
    /// The outer `None` leaves it to the precision.
    loss_scaling: Option<Option<LossScaling>>,
    multi_precision: bool,
}

impl Optimizer {
    pub(crate) fn new(kind: Kind, rate: f64) -> Self {
        Self {
            kind,
            rate: Rate::constant(rate),
            momentum: USUAL_MOMENTUM,
            nesterov: false,
            betas: None,
            epsilon: None,
            initial_accumulator: None,
            weight_decay: None,
            no_decay: Vec::new(),
            frozen: Vec::new(),
            clip_norm: None,
            loss_scaling: None,
            multi_precision: true,
        }
    }

    /// `p -= rate · g`
    pub fn sgd(rate: f64) -> Self {
        Self::new(Kind::Sgd, rate)
    }

    /// `v = momentum · v + g`, then `p -= rate · v`.
    pub fn momentum(rate: f64, momentum: f64) -> Self {
        Self { momentum, ..Self::new(Kind::Momentum, rate) }
    }

    /// `h += g²`, then `p -= rate · g / (√h + epsilon)`, with an epsilon of 1e-6.
    pub fn adagrad(rate: f64) -> Self {
        Self::new(Kind::Adagrad, rate)
    }

    /// Adam, with betas of 0.9 and 0.999 and an epsilon of 1e-8.
    pub fn adam(rate: f64) -> Self {
        Self::new(Kind::Adam, rate)
    }

    /// Adam with decoupled weight decay, 0.01 unless set.
    pub fn adamw(rate: f64) -> Self {
        Self::new(Kind::AdamW, rate)
    }

    /// Makes momentum Nesterov's.
    pub fn nesterov(self) -> Self {
        Self { nesterov: true, ..self }
    }

    /// How much of each of Adam's two moments is kept from step to step.
    pub fn betas(self, first: f64, second: f64) -> Self {
        Self { betas: Some([first, second]), ..self }
    }

    /// What Adagrad or Adam adds to its denominator; Adam does so after bias correction.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon: Some(epsilon), ..self }
    }

    /// What Adagrad's sum of squares starts from, instead of 0.
    pub fn initial_accumulator(self, value: f64) -> Self {
        Self { initial_accumulator: Some(value), ..self }
    }

    /// Weight decay: decoupled for AdamW, and L2 for the rest.
    pub fn weight_decay(self, decay: f64) -> Self {
        Self { weight_decay: Some(decay), ..self }
    }

    /// Exempts the parameters that these patterns pick from weight decay, besides any exempted before.
    pub fn no_decay(mut self, patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.no_decay.extend(patterns.into_iter().map(Into::into));
        self
    }

    /// Keeps the parameters that these patterns pick as they are, besides any frozen before. They get
    /// no gradient or state.
    pub fn freeze(mut self, patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.frozen.extend(patterns.into_iter().map(Into::into));
        self
    }

    /// Scales the gradients down whenever their norm, over the whole model, exceeds `limit`.
    pub fn clip_norm(self, limit: f64) -> Self {
        Self { clip_norm: Some(limit), ..self }
    }

    /// Scales the loss by this rule, or with `None` not at all. Unless this is called, the loss is
    /// scaled by the default rule under the two `f16` [`Precision`](crate::Precision)s only.
    pub fn loss_scaling(self, scaling: impl Into<Option<LossScaling>>) -> Self {
        Self { loss_scaling: Some(scaling.into()), ..self }
    }

    /// Whether each 16-bit weight has an `f32` master copy that takes its updates. It does unless
    /// this turns it off; an update smaller than the weight's precision is then lost.
    pub fn multi_precision(self, on: bool) -> Self {
        Self { multi_precision: on, ..self }
    }

    /// Raises the rate in a straight line from zero over the first `steps`.
    pub fn warm_up(mut self, steps: u64) -> Self {
        self.rate.warm_up = steps;
        self
    }

    /// Changes the rate in steps: each pair is a number of steps done, and the rate from then on.
    pub fn piecewise(self, changes: impl IntoIterator<Item = (u64, f64)>) -> Self {
        self.along(Curve::Piecewise(changes.into_iter().collect()))
    }

    /// After the warm-up, follows half a cosine wave to reach `last` when `steps` are done in all.
    pub fn cosine(self, steps: u64, last: f64) -> Self {
        self.along(Curve::Cosine(steps, last))
    }

    /// After the warm-up, follows a straight line to reach `last` when `steps` are done in all.
    pub fn linear(self, steps: u64, last: f64) -> Self {
        self.along(Curve::Linear(steps, last))
    }

    fn along(mut self, curve: Curve) -> Self {
        self.rate.curve = curve;
        self
    }

    /// Those of these parameters that are frozen.
    pub(crate) fn frozen(&self, names: &[&str]) -> Result<HashSet<String>> {
        pick("freeze", &self.frozen, names)
    }

    /// `scales_by_default` says whether the precision needs loss scaling.
    pub(crate) fn settings(
        &self,
        names: &[&str],
        scales_by_default: bool,
    ) -> Result<stages::Optimizer> {
        let rule = self.rule()?;
        self.check_rate()?;
        let is_decoupled = self.kind == Kind::AdamW;
        let decay = self.weight_decay.unwrap_or(self.kind.usual_decay());
        not_negative("weight_decay", decay)?;
        self.clip_norm.map_or(Ok(()), |limit| positive("clip_norm", limit))?;
        let scaling = self.loss_scaling.unwrap_or(scales_by_default.then(LossScaling::default));
        Ok(stages::Optimizer {
            rule,
            rate: self.rate.clone(),
            decay: if is_decoupled {
                Decay::Decoupled(decay as f32)
            } else {
                Decay::L2(decay as f32)
            },
            exempt: pick("no_decay", &self.no_decay, names)?,
            clip_norm: self.clip_norm,
            loss_scaling: scaling.map(LossScaling::settings).transpose()?,
            keeps_masters: self.multi_precision,
        })
    }

    /// Its rate, rule and decay, if it has nothing that a group of parameters cannot have.
    pub(crate) fn as_group(&self) -> Result<(f64, Update)> {
        let plain = Self::new(self.kind, self.rate.initial);
        let Self { momentum, nesterov, betas, epsilon, initial_accumulator, weight_decay, .. } =
            *self;
        if *self
            != (Self {
                momentum,
                nesterov,
                betas,
                epsilon,
                initial_accumulator,
                weight_decay,
                ..plain
            })
        {
            let cause = "a group has only a constant rate, the rule's numbers and a weight decay";
            return Err(Error::setting("groups", cause));
        }
        let settings = self.settings(&[], false)?;
        Ok((self.rate.initial, settings.decay.with(settings.rule)))
    }

    fn check_rate(&self) -> Result<()> {
        not_negative("lr", self.rate.initial)?;
        match &self.rate.curve {
            &(Curve::Cosine(steps, last) | Curve::Linear(steps, last)) => {
                let rule = format!(
                    "more than the {} steps of warm-up, which it includes",
                    self.rate.warm_up
                );
                require("decay_steps", steps, steps > self.rate.warm_up, &rule)?;
                not_negative("final_lr", last)
            }
            Curve::Piecewise(changes)
                if !changes.is_sorted_by(|earlier, later| earlier.0 < later.0) =>
            {
                Err(Error::setting("boundaries", "each must be greater than the one before"))
            }
            Curve::Piecewise(changes) => {
                changes.iter().try_for_each(|change| not_negative("rates", change.1))
            }
        }
    }

    pub(crate) fn rule(&self) -> Result<Rule> {
        let (is_adam, is_adagrad) = (self.kind.is_adam(), self.kind == Kind::Adagrad);
        let misplaced = [
            ("nesterov", self.nesterov && self.kind != Kind::Momentum, "momentum has"),
            ("betas", self.betas.is_some() && !is_adam, "adam and adamw have"),
            (
                "epsilon",
                self.epsilon.is_some() && !is_adam && !is_adagrad,
                "adagrad, adam and adamw have",
            ),
            (
                "initial_accumulator",
                self.initial_accumulator.is_some() && !is_adagrad,
                "adagrad has",
            ),
        ];
        if let Some((name, _, owners)) = misplaced.into_iter().find(|setting| setting.1) {
            return Err(Error::setting(name, format!("only {owners} this setting")));
        }
        let epsilon = self.epsilon.unwrap_or(self.kind.usual_epsilon());
        positive("epsilon", epsilon)?;
        Ok(match self.kind {
            Kind::Sgd => Rule::Sgd,
            Kind::Momentum => {
                fraction("momentum", self.momentum)?;
                Rule::Momentum { momentum: self.momentum as f32, nesterov: self.nesterov }
            }
            Kind::Adagrad => {
                let initial = self.initial_accumulator.unwrap_or(0.0);
                not_negative("initial_accumulator", initial)?;
                Rule::Adagrad { epsilon: epsilon as f32, initial: initial as f32 }
            }
            Kind::Adam | Kind::AdamW => {
                let betas = self.betas.unwrap_or(USUAL_BETAS);
                betas.iter().try_for_each(|&beta| fraction("betas", beta))?;
                Rule::Adam { betas, epsilon: epsilon as f32 }
            }
        })
    }
}

fn pick(setting: &'static str, patterns: &[String], names: &[&str]) -> Result<HashSet<String>> {
    // A job may name thousands of parameters one by one, so those are looked up and not matched.
    let mut by_run = HashMap::<_, Vec<_>>::new();
    for &name in names.iter().filter(|_| !patterns.is_empty()) {
        let dots = || name.match_indices('.').map(|(at, _)| at);
        for start in dots().map(|at| at + 1).chain([0]) {
            for end in dots().filter(|&at| at >= start).chain([name.len()]) {
                by_run.entry(&name[start..end]).or_default().push(name);
            }
        }
    }
    let mut picked = HashSet::new();
    for pattern in patterns {
        let matching = if pattern.contains(['*', '?']) {
            // With a dot at both ends of each, a match is a run of whole parts.
            let matcher = WildMatch::new(&format!("*.{pattern}.*"));
            names.iter().copied().filter(|name| matcher.matches(&format!(".{name}."))).collect()
        } else {
            by_run.get(pattern.as_str()).cloned().unwrap_or_default()
        };
        if matching.is_empty() {
            let some = names[..names.len().min(6)].join(", ");
            return Err(Error::setting(
                setting,
                format!("`{pattern}` picks no parameter; the first are {some}"),
            ));
        }
        picked.extend(matching.into_iter().map(String::from));
    }
    Ok(picked)
}
