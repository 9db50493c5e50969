//! Any candle function of one tensor, as a section.

use candle_core::{DType, Device, Storage, Tensor, Var};
use candle_nn::{VarBuilder, VarMap};
use std::collections::HashMap;
use std::slice;
use sternwheel::{Backward, BoxError, Count, Forward, Init, Section, Signature};

type Layers = fn(&Tensor, VarBuilder) -> candle_core::Result<Tensor>;

/// Candle cannot wrap memory that is not its own, so this is a copy.
pub fn to_candle(tensor: &sternwheel::Tensor) -> candle_core::Result<Tensor> {
    match tensor.dtype() {
        sternwheel::DType::I64 => {
            Tensor::from_slice(tensor.as_slice::<i64>(), tensor.shape(), &Device::Cpu)
        }
        _ => Tensor::from_slice(tensor.as_slice::<f32>(), tensor.shape(), &Device::Cpu),
    }
}

/// Lends candle's own elements, so that nothing is copied on the way.
fn with_elements<T>(tensor: &Tensor, work: impl FnOnce(&[f32]) -> T) -> Result<T, BoxError> {
    let tensor = tensor.contiguous()?;
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else { return Err("it is not on the CPU".into()) };
    Ok(work(&storage.as_slice()?[layout.start_offset()..][..tensor.elem_count()]))
}

fn from_candle(tensor: &Tensor) -> Result<sternwheel::Tensor, BoxError> {
    Ok(with_elements(tensor, |elements| sternwheel::Tensor::new(tensor.dims(), elements))??)
}

pub fn variables<'a>(
    weights: impl IntoIterator<Item = (&'a str, &'a sternwheel::Tensor)>,
) -> candle_core::Result<HashMap<String, Var>> {
    let variable =
        |(name, tensor): (&str, _)| Ok((name.into(), Var::from_tensor(&to_candle(tensor)?)?));
    weights.into_iter().map(variable).collect()
}

#[derive(Clone)]
pub struct Candle {
    layers: Layers,
    input: &'static str,
    output: &'static str,
    labels: Option<&'static str>,
    shapes: Vec<(String, Vec<usize>)>,
    /// Candle's copies of the weights, and the version that they are of.
    weights: HashMap<String, Var>,
    version: Option<u64>,
}

impl Candle {
    /// It finds the parameters by running the layers once, on a sample of this shape.
    pub fn new(
        layers: Layers,
        (input, shape): (&'static str, &[usize]),
        output: &'static str,
    ) -> candle_core::Result<Self> {
        let (found, sample) =
            (VarMap::new(), Tensor::zeros([&[1], shape].concat(), DType::F32, &Device::Cpu)?);
        layers(&sample, VarBuilder::from_varmap(&found, DType::F32, &Device::Cpu))?;
        let found = found.data().lock().expect("nothing else has it");
        let mut shapes = Vec::from_iter(
            found.iter().map(|(name, tensor)| (name.clone(), tensor.dims().to_vec())),
        );
        // Every process must list them in one order.
        shapes.sort();
        Ok(Self {
            layers,
            input,
            output,
            labels: None,
            shapes,
            weights: HashMap::new(),
            version: None,
        })
    }

    /// Takes the output for logits, and ends with their cross-entropy.
    pub fn classifying(self, labels: &'static str) -> Self {
        Self { labels: Some(labels), ..self }
    }
}

impl Section for Candle {
    /// The two ends of candle's graph.
    type Stash = (Var, Tensor);

    fn signature(&self) -> Signature {
        let mut signature = Signature::new().receives(self.input).sends(self.output);
        for (name, shape) in &self.shapes {
            let init = if shape.len() > 1 { Init::Xavier } else { Init::Constant(0.0) };
            signature = signature.parameter(name, shape, init);
        }
        match self.labels {
            Some(labels) => signature.target(labels).loss(Count::Samples),
            None => signature,
        }
    }

    fn forward(&mut self, action: &mut Forward) -> Result<Self::Stash, BoxError> {
        if self.version.replace(action.weights_version()) != Some(action.weights_version()) {
            let lent =
                self.shapes.iter().map(|(name, _)| Ok((name.as_str(), action.weight(name)?)));
            self.weights = variables(lent.collect::<sternwheel::Result<Vec<_>>>()?)?;
        }
        let tensors =
            self.weights.iter().map(|(name, var)| (name.clone(), var.as_tensor().clone()));
        let weights = VarBuilder::from_tensors(tensors.collect(), DType::F32, &Device::Cpu);
        let input = Var::from_tensor(&to_candle(action.input(self.input)?)?)?;
        let output = (self.layers)(&input, weights)?;
        if action.is_wanted(self.output) {
            action.send(self.output, from_candle(&output)?)?;
        }
        let Some(labels) = self.labels else { return Ok((input, output)) };
        let mean = candle_nn::loss::cross_entropy(&output, &to_candle(action.input(labels)?)?)?;
        let sum = (mean * output.dim(0)? as f64)?;
        action.report_loss(sum.to_scalar()?)?;
        Ok((input, sum))
    }

    fn backward(
        &mut self,
        action: &mut Backward,
        (input, end): Self::Stash,
    ) -> Result<(), BoxError> {
        // Candle starts a backward pass from ones, so the gradient that arrives goes in as a factor.
        let weighted = match self.labels {
            Some(_) => (end * f64::from(action.loss_gradient()?))?,
            None => (end * to_candle(&*action.gradient(self.output)?)?)?.sum_all()?,
        };
        let gradients = weighted.backward()?;
        let of = |variable: &Var| gradients.get(variable).ok_or("candle found no gradient");
        if action.is_wanted(self.input) {
            action.send_gradient(self.input, from_candle(of(&input)?)?)?;
        }
        for (name, weight) in &self.weights {
            let Some(lent) = action.accumulator(name)? else { continue };
            // SAFETY: an accumulator holds `f32`s, and is this section's alone during an action.
            let totals = unsafe {
                slice::from_raw_parts_mut(lent.address().cast::<f32>(), lent.bytes() / 4)
            };
            with_elements(of(weight)?, |terms| {
                totals.iter_mut().zip(terms).for_each(|(total, term)| *total += term)
            })?;
            action.mark_added(name)?;
        }
        Ok(())
    }
}
