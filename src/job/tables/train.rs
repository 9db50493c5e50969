//! A job's `train` table.

use crate::job::settings::Settings;
use crate::{Batches, Result};
use std::num::NonZeroU64;

pub const KEYS: &str = "train.steps train.epochs train.seed train.eval_every train.patience";

pub struct TrainSpec {
    epochs: u64,
    steps: Option<u64>,
    pub seed: u64,
    pub eval_every: Option<NonZeroU64>,
    pub patience: Option<NonZeroU64>,
}

impl TrainSpec {
    pub fn read(settings: &mut Settings) -> Result<Self> {
        Ok(Self {
            epochs: settings.get("train.epochs")?.unwrap_or(1),
            steps: settings.get("train.steps")?,
            seed: settings.get("train.seed")?.unwrap_or(0),
            eval_every: settings.get("train.eval_every")?,
            patience: settings.get("train.patience")?,
        })
    }

    /// How many steps the job takes on these batches.
    pub fn steps(&self, batches: Batches) -> u64 {
        self.steps.unwrap_or_else(|| batches.epochs(self.epochs).count())
    }
}
