//! The lines of the log. A number that is not finite is written as `null`.

use crate::{Evaluation, Saved, Step};
use serde::Serialize;

#[derive(Serialize)]
#[serde(tag = "event", rename_all = "lowercase")]
pub enum Event {
    Step {
        step: u64,
        loss: f32,
        lr: f64,
        step_ms: f64,
        samples: usize,
        #[serde(skip_serializing_if = "Option::is_none")]
        tokens: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        grad_norm: Option<f64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        loss_scale: Option<f32>,
        #[serde(skip_serializing_if = "Option::is_none")]
        skipped: Option<bool>,
    },
    Eval {
        #[serde(skip_serializing_if = "Option::is_none")]
        step: Option<u64>,
        loss: f32,
        #[serde(skip_serializing_if = "Option::is_none")]
        accuracy: Option<f64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        perplexity: Option<f64>,
        samples: usize,
        #[serde(skip_serializing_if = "Option::is_none")]
        tokens: Option<u64>,
    },
    Resume {
        step: u64,
    },
    Checkpoint {
        step: u64,
        pause_ms: f64,
        write_ms: f64,
    },
}

impl Event {
    pub fn step(step: &Step) -> Self {
        Self::Step {
            step: step.number,
            loss: step.loss,
            lr: step.rate,
            step_ms: step.elapsed.as_nanos() as f64 / 1e6,
            samples: step.samples,
            tokens: step.tokens,
            grad_norm: step.gradient_norm,
            loss_scale: step.loss_scale,
            skipped: step.loss_scale.map(|_| step.skipped),
        }
    }

    pub fn eval(step: Option<u64>, evaluation: &Evaluation) -> Self {
        let accuracy = evaluation.metrics.get("accuracy");
        let &Evaluation { loss, samples, tokens, .. } = evaluation;
        Self::Eval { step, loss, accuracy, perplexity: evaluation.perplexity(), samples, tokens }
    }

    pub fn checkpoint(saved: &Saved) -> Self {
        let [pause_ms, write_ms] =
            [saved.pause, saved.write].map(|time| time.as_nanos() as f64 / 1e6);
        Self::Checkpoint { step: saved.step, pause_ms, write_ms }
    }

    pub fn line(&self) -> String {
        serde_json::to_string(self).expect("an event is plain data") + "\n"
    }
}
