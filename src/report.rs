//! What steps and evaluations report.

use crate::Trace;
use crate::telemetry::Telemetry;
use std::time::{Duration, Instant};
use sternwheel_runtime::{Outcome, Purpose};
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
    /// Whether a gradient overflowed, so that no weight or optimizer state changed.
    pub skipped: bool,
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

/// The values of the means that [`Builder::metric`](crate::Builder::metric) named.
#[derive(Clone, Debug, PartialEq)]
pub struct Metrics(Vec<(String, f64)>);

impl Metrics {
    fn new(objective: &Objective, sums: &[f64], counts: &[u64]) -> Self {
        let metrics = objective.metrics.iter();
        Self(metrics.map(|(name, score)| (name.clone(), score.value(sums, counts))).collect())
    }

    /// One metric.
    pub fn get(&self, name: &str) -> Option<f64> {
        self.iter().find(|(own, _)| *own == name).map(|(_, value)| value)
    }

    /// Each metric with its name, in the order of their declaration.
    pub fn iter(&self) -> impl Iterator<Item = (&str, f64)> {
        self.0.iter().map(|(name, value)| (name.as_str(), *value))
    }
}

/// An evaluation so far.
#[derive(Default)]
pub(crate) struct Tally {
    /// Each term's sum and count.
    terms: Vec<(f64, u64)>,
    samples: usize,
}

impl Tally {
    pub fn add(&mut self, outcome: &Outcome) {
        self.terms.resize(outcome.sums.len(), (0.0, 0));
        for ((total, sum), count) in self.terms.iter_mut().zip(&outcome.sums).zip(&outcome.counts) {
            *total = (total.0 + sum, total.1 + count);
        }
        self.samples += outcome.samples;
    }
}

/// Turns the pipeline's outcomes into reports, metrics and a trace.
pub(crate) struct Reporter {
    pub objective: Objective,
    pub trace: Trace,
    telemetry: Telemetry,
    last_end: Option<Instant>,
}

impl Reporter {
    pub fn new(objective: Objective) -> Self {
        Self { objective, trace: Trace::new(), telemetry: Telemetry::default(), last_end: None }
    }

    /// The first step's time counts from when it is asked for.
    pub fn start_clock(&mut self) {
        self.last_end.get_or_insert_with(Instant::now);
    }

    /// Takes what the actors did for a batch of any purpose.
    pub fn observe(&mut self, purpose: Purpose, outcome: &mut Outcome) {
        self.trace.extend(purpose, std::mem::take(&mut outcome.records));
        self.telemetry.sent(&outcome.sent);
    }

    pub fn evaluation(&mut self, Tally { mut terms, samples }: Tally) -> Evaluation {
        let objective = &self.objective;
        terms.resize(objective.terms.len(), (0.0, 0));
        let (sums, counts): (Vec<_>, Vec<_>) = terms.into_iter().unzip();
        let evaluation = Evaluation {
            loss: objective.loss.value(&sums, &counts) as f32,
            metrics: Metrics::new(objective, &sums, &counts),
            samples,
            tokens: objective.scored_labels(&counts),
        };
        self.telemetry.evaluation(&evaluation);
        evaluation
    }

    pub fn step(&mut self, mut outcome: Outcome) -> Step {
        self.observe(Purpose::Train, &mut outcome);
        let Outcome { sums, counts, decision, finished, .. } = outcome;
        let to_replicas = outcome.sent.iter().filter(|sent| sent.to.is_none());
        let step = Step {
            number: outcome.step,
            loss: self.objective.loss.value(&sums, &counts) as f32,
            metrics: Metrics::new(&self.objective, &sums, &counts),
            rate: outcome.rate,
            samples: outcome.samples,
            tokens: self.objective.scored_labels(&counts),
            gradient_norm: decision.gradient_norm,
            loss_scale: decision.loss_scale,
            skipped: decision.skipped,
            replica_traffic: to_replicas.map(|sent| sent.bytes).sum(),
            elapsed: finished - self.last_end.replace(finished).unwrap_or(finished),
            busy: outcome.busy,
            peak_bytes: outcome.peak_bytes,
        };
        self.telemetry.step(&step);
        step
    }
}
