//! A trainer's figures, for whichever recorder of the `metrics` crate the program has installed.
//!
//! `docs/monitoring.md` lists them.

use crate::{Evaluation, Step};
use metrics::{counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram};
use sternwheel_runtime::Sent;

pub fn describe() {
    describe_gauge!("sternwheel_step", "The number of the last training step.");
    describe_histogram!("sternwheel_step_seconds", "The wall time of a step.");
    describe_gauge!("sternwheel_loss", "The last step's mean loss.");
    describe_gauge!("sternwheel_metric", "One of the model's own metrics, over the last step.");
    describe_gauge!("sternwheel_learning_rate", "The last step's learning rate.");
    describe_counter!("sternwheel_samples_total", "Samples trained on.");
    describe_gauge!("sternwheel_samples_per_second", "The last step's throughput.");
    describe_counter!("sternwheel_tokens_total", "Tokens scored in training.");
    describe_gauge!("sternwheel_tokens_per_second", "The last step's throughput.");
    describe_gauge!("sternwheel_gradient_norm", "The last step's gradient norm, before clipping.");
    describe_gauge!("sternwheel_loss_scale", "The last step's loss scale.");
    describe_counter!("sternwheel_skipped_steps_total", "Steps skipped after an overflow.");
    describe_histogram!("sternwheel_stage_busy_seconds", "A stage's time computing in a step.");
    describe_histogram!("sternwheel_stage_waiting_seconds", "The rest of that step.");
    describe_gauge!(
        "sternwheel_stage_peak_memory_bytes",
        "The most tensor memory on any of a stage's devices."
    );
    describe_counter!(
        "sternwheel_link_sent_bytes_total",
        "What a stage has sent to another, or to its own replicas."
    );
    describe_gauge!("sternwheel_evaluation_loss", "The last evaluation's mean loss.");
    describe_gauge!(
        "sternwheel_evaluation_metric",
        "One of the model's own metrics, over the last evaluation."
    );
}

pub fn step(step: &Step) {
    let seconds = step.elapsed.as_secs_f64();
    gauge!("sternwheel_step").set(step.number as f64);
    histogram!("sternwheel_step_seconds").record(seconds);
    gauge!("sternwheel_loss").set(step.loss);
    for (name, value) in step.metrics.iter() {
        gauge!("sternwheel_metric", "name" => name.to_owned()).set(value);
    }
    gauge!("sternwheel_learning_rate").set(step.rate);
    counter!("sternwheel_samples_total").increment(step.samples as u64);
    gauge!("sternwheel_samples_per_second").set(step.samples as f64 / seconds);
    if let Some(tokens) = step.tokens {
        counter!("sternwheel_tokens_total").increment(tokens);
        gauge!("sternwheel_tokens_per_second").set(tokens as f64 / seconds);
    }
    if let Some(norm) = step.gradient_norm {
        gauge!("sternwheel_gradient_norm").set(norm);
    }
    if let Some(scale) = step.loss_scale {
        gauge!("sternwheel_loss_scale").set(scale);
    }
    counter!("sternwheel_skipped_steps_total").increment(step.skipped.into());
    for (stage, (&busy, &peak)) in step.busy.iter().zip(&step.peak_bytes).enumerate() {
        let (labels, waiting) = ([("stage", stage.to_string())], step.elapsed.saturating_sub(busy));
        histogram!("sternwheel_stage_busy_seconds", &labels).record(busy);
        histogram!("sternwheel_stage_waiting_seconds", &labels).record(waiting);
        gauge!("sternwheel_stage_peak_memory_bytes", &labels).set(peak as f64);
    }
}

pub fn sent(sent: &[Sent]) {
    for &Sent { from, to, bytes } in sent {
        let to = to.map_or("replicas".into(), |to| to.to_string());
        let labels = [("from", from.to_string()), ("to", to)];
        counter!("sternwheel_link_sent_bytes_total", &labels).increment(bytes);
    }
}

pub fn evaluation(evaluation: &Evaluation) {
    gauge!("sternwheel_evaluation_loss").set(evaluation.loss);
    for (name, value) in evaluation.metrics.iter() {
        gauge!("sternwheel_evaluation_metric", "name" => name.to_owned()).set(value);
    }
}
