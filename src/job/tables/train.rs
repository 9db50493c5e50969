//! A job's `train` table.

use crate::job::settings::Settings;
use crate::{Batches, Result};
use std::num::NonZeroU64;

pub const KEYS: &str = "train.steps train.epochs train.seed train.eval_every train.patience";

/// `auto` takes this many epochs, or more if they would make too few steps to learn from.
const USUAL_EPOCHS: u64 = 3;
const FEWEST_STEPS: u64 = 40;

pub struct TrainSpec {
    /// None for `auto`.
    epochs: Option<u64>,
    steps: Option<u64>,
    pub seed: u64,
    pub eval_every: Option<NonZeroU64>,
    pub patience: Option<NonZeroU64>,
}

impl TrainSpec {
    pub fn read(settings: &mut Settings) -> Result<Self> {
        Ok(Self {
            epochs: match settings.text("train.epochs").as_deref() {
                Some("auto") => settings.get::<String>("train.epochs").map(|_| None)?,
                _ => settings.get("train.epochs")?.or(Some(1)),
            },
            steps: settings.get("train.steps")?,
            seed: settings.get("train.seed")?.unwrap_or(0),
            eval_every: settings.get("train.eval_every")?,
            patience: settings.get("train.patience")?,
        })
    }

    /// How many steps the job takes on these batches.
    pub fn steps(&self, batches: Batches) -> u64 {
        let enough = || USUAL_EPOCHS.max(FEWEST_STEPS.div_ceil(batches.count().max(1)));
        let epochs = self.epochs.unwrap_or_else(enough);
        self.steps.unwrap_or_else(|| batches.epochs(epochs).count())
    }
}
