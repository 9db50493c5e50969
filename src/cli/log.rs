//! The JSON Lines log. A number that is not finite is written as `null`.

use crate::failure::Failure;
use crate::signals;
use crate::tensorboard::Board;
use serde::Serialize;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use sternwheel::{Evaluation, Saved, Step};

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

/// For a model that scores tokens.
pub fn perplexity(evaluation: &Evaluation) -> Option<f64> {
    evaluation.tokens.map(|_| f64::from(evaluation.loss).exp())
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
        Self::Eval { step, loss, accuracy, perplexity: perplexity(evaluation), samples, tokens }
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

/// Where a job's events go: its log and its TensorBoard folder, if it has them.
#[derive(Default)]
pub struct Log {
    file: Option<(File, PathBuf)>,
    pub board: Option<Board>,
    /// The first, after which the job has to save and end.
    pub failure: Option<Failure>,
}

impl Log {
    pub fn create(path: &Path) -> std::io::Result<Self> {
        Ok(Self { file: Some((File::create(path)?, path.into())), ..Self::default() })
    }

    /// A line that a crash or a full disk cut short is ended first, so that it spoils no other.
    pub fn append(path: &Path) -> std::io::Result<Self> {
        let mut file = File::options().create(true).append(true).open(path)?;
        if file.metadata()?.len() > 0 {
            let (mut earlier, mut last) = (File::open(path)?, [0]);
            earlier.seek(SeekFrom::End(-1)).and_then(|_| earlier.read_exact(&mut last))?;
            file.write_all(if last == *b"\n" { b"" } else { b"\n" })?;
        }
        Ok(Self { file: Some((file, path.into())), ..Self::default() })
    }

    /// One write for each line, so that a reader never sees half of one.
    pub fn write(&mut self, event: &Event) {
        let drawn = self.board.iter_mut().try_for_each(|board| board.write(event));
        let written =
            self.file.iter_mut().filter(|own| signals::wait_for_room(&own.0)).try_for_each(
                |(file, path)| {
                    file.write_all(event.line().as_bytes())
                        .map_err(|cause| Failure::cannot_write(path, cause))
                },
            );
        self.failure = self.failure.take().or(drawn.and(written).err());
    }
}
