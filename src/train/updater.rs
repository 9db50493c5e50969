//! An optimizer on bare tensors.

use crate::{DType, Error, Gradient, Optimizer, Result, Tensor, Weights};
use std::collections::BTreeMap;
use std::fmt;
use sternwheel_runtime::StandaloneOptimizer;

/// An [`Optimizer`] and its loss scaler at work on bare tensors, for callers with their own
/// autodiff. It is the same code that a [`Trainer`](crate::Trainer) runs, on the caller's thread.
///
/// ```
/// use sternwheel::{Gradient, Optimizer, Tensor, Updater, Weights};
///
/// let weights = Weights::from_iter([("table", Tensor::new(&[3, 1], &[1.0f32; 3])?)]);
/// let mut updater = Updater::new(&Optimizer::sgd(0.5), weights)?;
/// let values = Tensor::new(&[2, 1], &[1.0f32, 3.0])?;
/// updater.step(&[("table", Gradient::Rows(&[2, 2], &values))])?;
/// assert_eq!(updater.weight("table").unwrap().to_f32(), [1.0, 1.0, -1.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Updater {
    trained: StandaloneOptimizer,
    frozen: BTreeMap<String, Tensor>,
}

/// One step of an [`Updater`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Update {
    /// Counts from 1, skipped steps included.
    pub number: u64,
    /// The learning rate that was used.
    pub rate: f64,
    /// The norm of all gradients, unscaled and before clipping, if they are clipped or scaled.
    pub gradient_norm: Option<f64>,
    /// Whether a gradient overflowed, so that no weight or state changed.
    pub skipped: bool,
}

impl Updater {
    /// Takes over some weights, each of any floating-point type.
    pub fn new(optimizer: &Optimizer, weights: Weights) -> Result<Self> {
        let unfit = |(_, tensor): &(&str, &Tensor)| !tensor.dtype().is_float() || tensor.is_empty();
        if let Some((name, tensor)) = weights.iter().find(unfit) {
            let cause = format!("`{name}` is {}, but a weight holds floats", tensor.form());
            return Err(Error::mismatch(cause));
        }
        let names: Vec<_> = weights.iter().map(|(name, _)| name).collect();
        let (settings, frozen) = (optimizer.settings(&names, false)?, optimizer.frozen(&names)?);
        let (frozen, trained) = weights.0.into_iter().partition(|(name, _)| frozen.contains(name));
        Ok(Self {
            trained: StandaloneOptimizer::new(trained, &settings).map_err(Error::from_runtime)?,
            frozen,
        })
    }

    /// What to multiply the next loss by; 1 without [`Optimizer::loss_scaling`].
    pub fn loss_scale(&self) -> f32 {
        self.trained.loss_scale()
    }

    /// Updates the weights from the scaled loss's gradients: one for each that is not frozen.
    /// A step that is refused changes no weight.
    pub fn step(&mut self, gradients: &[(&str, Gradient)]) -> Result<Update> {
        let (number, rate, decision) = self.trained.step(gradients).map_err(Error::from_runtime)?;
        Ok(Update {
            number,
            rate,
            gradient_norm: decision.gradient_norm,
            skipped: decision.skipped,
        })
    }

    /// One weight in its own type, to compute with.
    pub fn weight(&self, name: &str) -> Option<&Tensor> {
        self.trained.weight(name).or(self.frozen.get(name))
    }

    /// A copy of every weight in `f32`, from its master if it has one.
    pub fn weights(&self) -> Weights {
        let frozen =
            self.frozen.iter().map(|(name, tensor)| (name.clone(), tensor.cast(DType::F32)));
        self.trained.weights().into_iter().chain(frozen).collect()
    }

    /// A weight's state, flat and in `f32`: Momentum's velocity, Adagrad's sum of squares, or
    /// Adam's two moments. A frozen or unknown weight has none.
    pub fn state(&self, name: &str) -> &[Tensor] {
        self.trained.state(name).unwrap_or_default()
    }
}

impl fmt::Debug for Updater {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Updater").field("loss_scale", &self.loss_scale()).finish_non_exhaustive()
    }
}
