//! Computes a value, and trains nothing.

use crate::initial::with_initial_values;
use crate::{Batch, BoxError, Device, Error, Result, Strategy, Tensor, Value};
use std::fmt;
use std::sync::Arc;
use sternwheel_runtime::Inference;
use sternwheel_stages as stages;

/// The forward pass of one value, on one device and the caller's thread. It holds no gradients.
///
/// ```
/// use sternwheel::{Batch, Builder, Device, Predictor, Tensor};
///
/// let net = Builder::new();
/// let y = net.input("x", &[2]).linear("sum", 1);
/// let ones = Tensor::new(&[1, 2], &[1.0f32; 2])?;
/// let weights = |name: &str| Ok((name == "sum.weight").then(|| ones.clone()));
/// let mut predictor = Predictor::new(y, Device::Cpu, weights)?;
/// let batch = Batch::new().with("x", Tensor::new(&[1, 2], &[3.0f32, 4.0])?);
/// assert_eq!(predictor.predict(&batch)?.to_f32(), [7.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Predictor(Inference);

impl Predictor {
    /// Takes the ops that a value needs, and their weights as
    /// [`Trainer::from_weights`](crate::Trainer::from_weights) does.
    #[track_caller]
    pub fn new(
        value: Value,
        device: Device,
        weights: impl Fn(&str) -> Result<Option<Tensor>, BoxError>,
    ) -> Result<Self> {
        let (program, seed) = value.program()?;
        let (program, alone) = (Arc::new(program), Strategy::new().single_process());
        let chosen = device.choose(alone.resolve(1, &alone.world()?, 1)?.0, 1, false)?;
        let (section, objective) = (stages::sections(&program).remove(0), program.objective());
        with_initial_values(&program, seed, weights, |initial| {
            Inference::new(section, objective, initial, &chosen.hardware, chosen.layout.threads)
                .map(Self)
        })
    }

    /// The value for a batch that has exactly the inputs that it depends on. Dropout drops nothing.
    pub fn predict(&mut self, batch: &Batch) -> Result<Tensor> {
        self.0.run(batch).map_err(Error::from_runtime)
    }
}

impl fmt::Debug for Predictor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Predictor").finish_non_exhaustive()
    }
}
