//! Training in 16 bits.

use crate::error::{positive, require};
use crate::{DType, Result};
use sternwheel_stages::{self as stages, Level};

/// The types that a program computes and stores in. Gradients always accumulate in `f32`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// The types that the program declares.
    #[default]
    F32,
    /// Paddle's O1: products in `f16`, weights as declared, and loss scaling.
    #[serde(rename = "fp16-mixed")]
    F16Mixed,
    /// O1 in `bf16`, which needs no loss scaling.
    #[serde(rename = "bf16-mixed")]
    BF16Mixed,
    /// Paddle's O2: weights in `f16` too, with `f32` masters, and loss scaling.
    #[serde(rename = "fp16")]
    F16,
    /// O2 in `bf16`.
    BF16,
}

impl Precision {
    pub(crate) fn narrowing(self) -> Option<(DType, Level)> {
        match self {
            Self::F32 => None,
            Self::F16Mixed => Some((DType::F16, Level::Products)),
            Self::BF16Mixed => Some((DType::BF16, Level::Products)),
            Self::F16 => Some((DType::F16, Level::Weights)),
            Self::BF16 => Some((DType::BF16, Level::Weights)),
        }
    }
}

/// Dynamic loss scaling, which keeps small `f16` gradients from rounding to zero.
///
/// A step with any infinite or NaN gradient is skipped on every stage and replica. Ten in a row at
/// a scale that cannot be lowered end the run.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct LossScaling(stages::LossScaling);

/// From 65536.
impl Default for LossScaling {
    fn default() -> Self {
        Self::new(65536.0)
    }
}

impl LossScaling {
    /// From this scale, doubling after 2000 finite steps and halving after each overflow, to 1.
    pub fn new(initial: f32) -> Self {
        Self(stages::LossScaling {
            initial,
            minimum: initial.min(1.0),
            growth: (2.0, 2000),
            backoff: (0.5, 1),
        })
    }

    /// Multiplies the scale by `factor` after this many finite steps in a row.
    pub fn growth(self, factor: f32, steps: u32) -> Self {
        Self(stages::LossScaling { growth: (factor, steps), ..self.0 })
    }

    /// Multiplies the scale by `factor` after this many overflows in a row.
    pub fn backoff(self, factor: f32, steps: u32) -> Self {
        Self(stages::LossScaling { backoff: (factor, steps), ..self.0 })
    }

    /// Never lowers the scale below this.
    pub fn minimum(self, minimum: f32) -> Self {
        Self(stages::LossScaling { minimum, ..self.0 })
    }

    pub(crate) fn settings(self) -> Result<stages::LossScaling> {
        let stages::LossScaling { initial, minimum, growth, backoff } = self.0;
        positive("loss_scale", initial.into())?;
        let checks = [
            (
                minimum,
                (f32::MIN_POSITIVE..=initial).contains(&minimum),
                "given a minimum above 0 and at most its start",
            ),
            (
                growth.0,
                (1.0..=f32::MAX).contains(&growth.0),
                "grown by a finite factor of at least 1",
            ),
            (
                backoff.0,
                backoff.0 > 0.0 && backoff.0 <= 1.0,
                "lowered by a factor above 0 and at most 1",
            ),
            (0.0, growth.1 > 0 && backoff.1 > 0, "changed after at least 1 step"),
        ];
        checks
            .into_iter()
            .try_for_each(|(value, holds, rule)| require("loss_scale", value, holds, rule))?;
        Ok(self.0)
    }
}
