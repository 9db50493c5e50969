//! What a job's evaluations have found so far. Its checkpoints carry it.

use crate::job::spec::Spec;
use crate::{Checkpoint, Checkpoints, Result};
use serde::{Deserialize, Serialize};
use std::num::NonZeroU64;

const FILE: &str = "held-out.json";
/// The evaluations of a job that needs them, and does not say how often.
const USUAL_EVALUATIONS: u64 = 10;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Record {
    /// What tells the held-out samples from others. None if the job keeps no record.
    samples: Option<String>,
    /// Before step 1.
    pub first_loss: Option<f32>,
    /// The step with the lowest loss so far, and that loss.
    pub best: Option<(u64, f32)>,
    /// The evaluations since then.
    stale: u64,
    /// The step of the latest.
    pub latest: Option<u64>,
    /// A step that competes for the best although it is off the interval, as a job's last does.
    #[serde(default)]
    pub contender: Option<u64>,
}

fn is_pretrained(job: &Spec) -> bool {
    job.model.language().is_some_and(|model| model.pretrained.is_some())
}

fn compares(job: &Spec) -> bool {
    job.checkpoint.keeps_best || job.train.patience.is_some()
}

/// The steps between evaluations, if there are any before the last.
pub fn eval_every(job: &Spec, total: u64) -> Option<NonZeroU64> {
    job.train
        .eval_every
        .or(NonZeroU64::new(total.div_ceil(USUAL_EVALUATIONS)).filter(|_| compares(job)))
}

impl Record {
    /// That of the checkpoint that the job resumes, unless its losses are of other samples.
    pub fn new(
        job: &Spec,
        samples: impl FnOnce() -> Result<Option<String>>,
        resumed: Option<&Checkpoint>,
    ) -> Result<Self> {
        let samples = if compares(job) || is_pretrained(job) { samples()? } else { None };
        // Nor can losses be compared across a change of quantization.
        let samples =
            samples.map(|own| own + &job.settings.text("model.quantize").unwrap_or_default());
        let saved = resumed.map(|checkpoint| checkpoint.attachment(FILE)).transpose()?.flatten();
        let saved = saved.and_then(|bytes| serde_json::from_slice::<Self>(&bytes).ok());
        let mut this = saved
            .filter(|saved| saved.samples == samples)
            .unwrap_or(Self { samples, ..Self::default() });
        if let Some((resumed, dir)) = resumed.zip(job.checkpoint.dir.as_ref())
            && let Some((step, _)) = this.best.filter(|_| job.checkpoint.keeps_best)
            && Checkpoint::of_step(dir, step).is_err()
        {
            tracing::warn!(
                "step {step} was the best, but it was not kept, so the search starts again"
            );
            (this.best, this.stale, this.latest) = (None, 0, None);
            this.contender = Some(resumed.step());
        }
        Ok(this)
    }

    pub fn attach_to(&self, folder: Checkpoints) -> Checkpoints {
        match self.samples {
            Some(_) => folder.attach(FILE, serde_json::to_vec(self).expect("it is plain data")),
            None => folder,
        }
    }

    /// Whether an evaluation is owed before the next step. A checkpoint is saved before its step's evaluation.
    pub fn is_due(&self, job: &Spec, step: u64, every: Option<NonZeroU64>) -> bool {
        let is_wanted = match step {
            0 => is_pretrained(job),
            _ if job.checkpoint.keeps_best && self.contender == Some(step) => true,
            _ => compares(job) && every.is_some_and(|every| step % every == 0),
        };
        self.samples.is_some() && is_wanted && self.latest != Some(step)
    }

    /// Returns whether the loss is the lowest so far.
    pub fn note(&mut self, job: &Spec, step: u64, loss: f32) -> bool {
        if self.latest.replace(step) == Some(step) {
            return false;
        }
        if step == 0 {
            self.first_loss = Some(loss);
        }
        let is_best = step > 0 && compares(job) && self.best.is_none_or(|best| loss < best.1);
        self.best = is_best.then_some((step, loss)).or(self.best);
        self.stale = if is_best || self.best.is_none() { 0 } else { self.stale + 1 };
        is_best
    }

    pub fn is_out_of_patience(&self, job: &Spec) -> bool {
        job.train.patience.is_some_and(|patience| self.stale >= patience.get())
    }
}
