//! A trainer's figures, for whichever recorder of the `metrics` crate the program has installed.
//!
//! `docs/monitoring.md` lists them. Each is registered when it first has a value, and then kept.

use crate::{Evaluation, Step};
use metrics::{
    Counter, Gauge, Histogram, counter, describe_counter, describe_gauge, describe_histogram,
    gauge, histogram,
};
use std::collections::BTreeMap;
use sternwheel_runtime::Sent;

#[derive(Default)]
pub struct Telemetry {
    counters: BTreeMap<Key, Counter>,
    gauges: BTreeMap<Key, Gauge>,
    histograms: BTreeMap<Key, Histogram>,
}

/// A name, and numbers that stand for its labels.
type Key = (&'static str, [Option<usize>; 2]);
type Labels = Vec<(&'static str, String)>;

/// A metric's name and description, and which of its series is meant.
struct Series<F>(Key, &'static str, F);

fn plain(name: &'static str, help: &'static str) -> Series<impl FnOnce() -> Labels> {
    Series((name, [None; 2]), help, Vec::new)
}

fn of_stage(
    name: &'static str,
    help: &'static str,
    stage: usize,
) -> Series<impl FnOnce() -> Labels> {
    Series((name, [Some(stage), None]), help, move || vec![("stage", stage.to_string())])
}

impl Telemetry {
    fn add(&mut self, Series(key, help, labels): Series<impl FnOnce() -> Labels>, more: u64) {
        let register = || {
            describe_counter!(key.0, help);
            counter!(key.0, &labels())
        };
        self.counters.entry(key).or_insert_with(register).increment(more);
    }

    fn set(&mut self, Series(key, help, labels): Series<impl FnOnce() -> Labels>, value: f64) {
        let register = || {
            describe_gauge!(key.0, help);
            gauge!(key.0, &labels())
        };
        self.gauges.entry(key).or_insert_with(register).set(value);
    }

    fn record(&mut self, Series(key, help, labels): Series<impl FnOnce() -> Labels>, value: f64) {
        let register = || {
            describe_histogram!(key.0, help);
            histogram!(key.0, &labels())
        };
        self.histograms.entry(key).or_insert_with(register).record(value);
    }

    fn set_each(&mut self, name: &'static str, help: &'static str, metrics: &crate::Metrics) {
        for (index, (own, value)) in metrics.iter().enumerate() {
            self.set(
                Series((name, [Some(index), None]), help, || vec![("name", own.into())]),
                value,
            );
        }
    }

    pub fn step(&mut self, step: &Step) {
        let seconds = step.elapsed.as_secs_f64();
        self.set(
            plain("sternwheel_step", "The number of the last training step."),
            step.number as f64,
        );
        self.record(plain("sternwheel_step_seconds", "The wall time of a step."), seconds);
        self.set(plain("sternwheel_loss", "The last step's mean loss."), step.loss.into());
        self.set_each(
            "sternwheel_metric",
            "One of the model's own metrics, over the last step.",
            &step.metrics,
        );
        self.set(plain("sternwheel_learning_rate", "The last step's learning rate."), step.rate);
        self.add(plain("sternwheel_samples_total", "Samples trained on."), step.samples as u64);
        self.set(
            plain("sternwheel_samples_per_second", "The last step's throughput."),
            step.samples as f64 / seconds,
        );
        if let Some(tokens) = step.tokens {
            self.add(plain("sternwheel_tokens_total", "Tokens scored in training."), tokens);
            self.set(
                plain("sternwheel_tokens_per_second", "The last step's throughput."),
                tokens as f64 / seconds,
            );
        }
        if let Some(norm) = step.gradient_norm {
            self.set(
                plain(
                    "sternwheel_gradient_norm",
                    "The last step's gradient norm, before clipping.",
                ),
                norm,
            );
        }
        if let Some(scale) = step.loss_scale {
            self.set(plain("sternwheel_loss_scale", "The last step's loss scale."), scale.into());
        }
        self.add(
            plain("sternwheel_skipped_steps_total", "Steps skipped after an overflow."),
            step.skipped.into(),
        );
        for (stage, (busy, &peak)) in step.busy.iter().zip(&step.peak_bytes).enumerate() {
            let [busy, waiting] =
                [*busy, step.elapsed.saturating_sub(*busy)].map(|time| time.as_secs_f64());
            self.record(
                of_stage(
                    "sternwheel_stage_busy_seconds",
                    "A stage's time computing in a step.",
                    stage,
                ),
                busy,
            );
            self.record(
                of_stage("sternwheel_stage_waiting_seconds", "The rest of that step.", stage),
                waiting,
            );
            self.set(
                of_stage(
                    "sternwheel_stage_peak_memory_bytes",
                    "The most tensor memory on any of a stage's devices.",
                    stage,
                ),
                peak as f64,
            );
        }
    }

    pub fn sent(&mut self, sent: &[Sent]) {
        for &Sent { from, to, bytes } in sent {
            let labels = || {
                vec![
                    ("from", from.to_string()),
                    ("to", to.map_or("replicas".into(), |to| to.to_string())),
                ]
            };
            let help = "What a stage has sent to another, or to its own replicas.";
            self.add(
                Series(("sternwheel_link_sent_bytes_total", [Some(from), to]), help, labels),
                bytes,
            );
        }
    }

    pub fn evaluation(&mut self, evaluation: &Evaluation) {
        self.set(
            plain("sternwheel_evaluation_loss", "The last evaluation's mean loss."),
            evaluation.loss.into(),
        );
        let help = "One of the model's own metrics, over the last evaluation.";
        self.set_each("sternwheel_evaluation_metric", help, &evaluation.metrics);
    }
}
