//! What steps and evaluations report.

use std::time::Duration;
use sternwheel_stages::Objective;

/// One training step.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Step {
    /// Counts from 1. A batch of no samples changes nothing, and repeats the last number.
    pub number: u64,
    /// The whole batch's mean loss, before the update. If every label is masked it is NaN, and the
    /// step changes no weight.
    pub loss: f32,
    /// The program's metrics over the batch.
    pub metrics: Metrics,
    /// The learning rate that was used.
    pub rate: f64,
    /// The samples in the batch.
    pub samples: usize,
    /// The labels that a [`linear_cross_entropy`](crate::Value::linear_cross_entropy) scored, or that a
    /// section [counted](crate::Count::Labels).
    pub tokens: Option<u64>,
    /// The norm of all gradients, unscaled and before clipping, if they are clipped or scaled.
    pub gradient_norm: Option<f64>,
    /// What the loss was multiplied by for the backward pass, if it is scaled.
    pub loss_scale: Option<f32>,
    /// Whether no weight or optimizer state changed, as after a gradient's overflow.
    pub skipped: bool,
    /// Whether it was skipped because a section [called it off](crate::Forward::abandon_step).
    pub abandoned: bool,
    /// The bytes that all the replicas sent to each other.
    pub replica_traffic: u64,
    /// The wall time since the previous step ended.
    pub elapsed: Duration,
    /// The time that each stage spent computing, averaged over the replicas.
    pub busy: Vec<Duration>,
    /// For each stage, the most tensor memory that any of its devices has held so far.
    pub peak_bytes: Vec<usize>,
}

/// A pass over held-out data.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean loss over all of it.
    pub loss: f32,
    /// The program's metrics over all of it.
    pub metrics: Metrics,
    /// The samples in it.
    pub samples: usize,
    /// The labels that a [`linear_cross_entropy`](crate::Value::linear_cross_entropy) scored, or that a
    /// section [counted](crate::Count::Labels).
    pub tokens: Option<u64>,
}

impl Evaluation {
    /// `e` to the power of the loss, for a model that scores tokens.
    pub fn perplexity(&self) -> Option<f64> {
        self.tokens.map(|_| f64::from(self.loss).exp())
    }
}

/// The values of the means that [`Builder::metric`](crate::Builder::metric) named.
#[derive(Clone, Debug, PartialEq)]
pub struct Metrics(Vec<(String, f64)>);

impl Metrics {
    pub(super) fn new(objective: &Objective, sums: &[f64], counts: &[u64]) -> Self {
        let metrics = objective.metrics.iter();
        Self(metrics.map(|(name, score)| (name.clone(), score.value(sums, counts))).collect())
    }

    /// One metric.
    pub fn get(&self, name: &str) -> Option<f64> {
        self.iter().find(|(metric, _)| *metric == name).map(|(_, value)| value)
    }

    /// Each metric with its name, in the order of their declaration.
    pub fn iter(&self) -> impl Iterator<Item = (&str, f64)> {
        self.0.iter().map(|(name, value)| (name.as_str(), *value))
    }
}
