//! One section's forward pass on the caller's thread, with no actors and no gradients.

use crate::{Batch, Error, Hardware};
use sternwheel_kernels::{DType, Device, Tensor};
use sternwheel_stages::{
    Context, Microbatch, Objective, ParameterSpec, Parameters, Section, SectionError,
};

/// A section that receives only feeds and sends one value, with its weights.
pub struct Inference {
    section: Box<dyn Section>,
    objective: Objective,
    device: Device,
    weights: Parameters,
    scratch: Tensor,
    microbatch: Microbatch,
    result: Tensor,
}

impl Inference {
    /// `initial` makes each weight in `f32`.
    pub fn new(
        section: Box<dyn Section>,
        objective: Objective,
        initial: &dyn Fn(&ParameterSpec) -> Result<Tensor, SectionError>,
        hardware: &Hardware,
        threads: usize,
    ) -> Result<Self, Error> {
        let (mut device, mut weights) = (hardware.device(0, threads)?, Parameters::default());
        for spec in &section.signature().parameters {
            let value = initial(spec).map_err(Error::start)?;
            weights.values.push(device.place(value.into_dtype(spec.dtype)).map_err(Error::start)?);
        }
        let (scratch, microbatch, result) = Default::default();
        Ok(Self { section, objective, device, weights, scratch, microbatch, result })
    }

    /// The value for a batch, on the host, from the inputs that it needs. The outer error is a refusal of the batch.
    pub fn run(&mut self, batch: &Batch) -> Result<Result<Tensor, SectionError>, String> {
        let Self { section, objective, device, weights, scratch, microbatch, result } = self;
        let given = objective.feeds.iter().filter_map(|feed| Some((feed, batch.get(&feed.name)?)));
        let described =
            given.clone().map(|(feed, tensor)| (&*feed.name, tensor.dtype(), tensor.shape()));
        let whole = objective.bind(&Vec::from_iter(described))?;
        given.clone().try_for_each(|(feed, tensor)| objective.check_indices(feed, tensor))?;
        if whole.batch == 0 {
            return Err("the batch has no samples".into());
        }
        let mut run = || -> Result<Tensor, SectionError> {
            // Dropout takes step 0 for an evaluation.
            let counters = Tensor::zeros(DType::I64, &[whole.batch, 2]);
            let names = &section.signature().forward.receives;
            microbatch.dims = whole;
            microbatch.inputs.resize_with(names.len(), Tensor::default);
            for (name, input) in names.iter().zip(&mut microbatch.inputs) {
                let given = batch.get(name).unwrap_or(&counters);
                device.upload(given.as_bytes(), input, given.dtype(), given.shape())?;
            }
            let context = &mut Context {
                device,
                scratch,
                weights,
                version: 0,
                training: false,
                seeds: &Tensor::default(),
                fetch: None,
                sends: std::slice::from_mut(result),
                sums: &mut Tensor::default(),
                on_finished: &mut |_, _, _| Ok(()),
            };
            section.forward(context, microbatch)?;
            device.wait()?;
            Ok(device.fetch(result)?)
        };
        Ok(run())
    }
}
