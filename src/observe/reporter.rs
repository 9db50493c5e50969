//! Turns the pipeline's outcomes into reports, metrics and a trace.

use super::report::{Evaluation, Metrics, Step};
use super::telemetry;
use super::trace::Trace;
use std::sync::Once;
use std::time::Instant;
use sternwheel_runtime::{Outcome, Purpose};
use sternwheel_stages::Objective;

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

pub(crate) struct Reporter {
    pub objective: Objective,
    pub trace: Trace,
    last_end: Option<Instant>,
    /// Not before the first batch, since a recorder may be installed until then.
    descriptions: Once,
}

impl Reporter {
    pub fn new(objective: Objective) -> Self {
        Self { objective, trace: Trace::new(), last_end: None, descriptions: Once::new() }
    }

    /// The first step's time counts from when it is asked for.
    pub fn start_clock(&mut self) {
        self.last_end.get_or_insert_with(Instant::now);
    }

    /// Takes what the actors did for a batch of any purpose.
    pub fn observe(&mut self, purpose: Purpose, outcome: &mut Outcome) {
        self.descriptions.call_once(telemetry::describe);
        self.trace.extend(purpose, std::mem::take(&mut outcome.records));
        telemetry::sent(&outcome.sent);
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
        telemetry::evaluation(&evaluation);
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
            abandoned: decision.is_abandoned,
            replica_traffic: to_replicas.map(|sent| sent.bytes).sum(),
            elapsed: finished - self.last_end.replace(finished).unwrap_or(finished),
            busy: outcome.busy,
            peak_bytes: outcome.peak_bytes,
        };
        telemetry::step(&step);
        step
    }
}
