//! Computes a value, and trains nothing.

use super::initial::with_initial_values;
use super::prediction;
use crate::{Batch, BoxError, Device, Error, Result, Strategy, Tensor, Value};
use std::fmt;
use std::sync::Arc;
use sternwheel_runtime::Inference;
use sternwheel_stages as stages;

/// The forward pass of one value, on one device and the caller's thread. It holds no gradients.
///
/// ```
/// use sternwheel::{Batch, Builder, Device, Predictor, Tensor, Weights};
///
/// let net = Builder::new();
/// let y = net.input("x", &[2]).linear("sum", 1);
/// let weights = Weights::from_iter([
///     ("sum.weight", Tensor::new(&[1, 2], &[1.0f32; 2])?),
///     ("sum.bias", Tensor::new(&[1], &[0.0f32])?),
/// ]);
/// let mut predictor = Predictor::new(y, Device::Cpu, |name| Ok(weights.get(name).cloned()))?;
/// let batch = Batch::new().with("x", Tensor::new(&[1, 2], &[3.0f32, 4.0])?);
/// assert_eq!(predictor.predict(&batch)?.to_f32(), [7.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Predictor(Inference);

impl Predictor {
    /// Takes the ops that a value needs, and asks for their weights by name. One that gets `None` is an
    /// [`Error::Mismatch`].
    #[track_caller]
    pub fn new(
        value: Value,
        device: Device,
        weights: impl Fn(&str) -> Result<Option<Tensor>, BoxError>,
    ) -> Result<Self> {
        let (program, seed) = value.program()?;
        let (program, alone) = (Arc::new(program), Strategy::new().single_process());
        let world = alone.world()?;
        let chosen = device.choose(alone.resolve(1, &world, 1)?.0, &world, false)?;
        let (section, objective) = (stages::sections(&program).remove(0), program.objective());
        let required = |name: &str| match weights(name)? {
            None => Err(format!("`{name}` is missing").into()),
            given => Ok(given),
        };
        with_initial_values(&program, seed, required, |initial| {
            Inference::new(section, objective, initial, &chosen.hardware, chosen.layout.threads)
                .map(Self)
        })
    }

    /// The value for a batch, of which it reads only the inputs that it depends on. Floats come as `f32`, and
    /// dropout drops nothing. If an op or a GPU fails, that is an [`Error::Failed`] of step 0.
    pub fn predict(&mut self, batch: &Batch) -> Result<Tensor> {
        let value = self.0.run(batch).map_err(Error::mismatch)?;
        let failed =
            |cause: BoxError| Error::Failed { step: 0, stage: 0, message: cause.to_string() };
        value.map(prediction::widen).map_err(failed)
    }
}

impl fmt::Debug for Predictor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Predictor").finish_non_exhaustive()
    }
}
