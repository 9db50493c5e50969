//! All that the runtime knows of a section: its signature and four actions.
//!
//! The runtime calls each action in microbatch order. After `forward` with `training` set comes
//! either `backward`, or `backward_input` and later `backward_weights`. Microbatches are never
//! empty.

use crate::Dims;
use std::collections::BTreeSet;
use std::mem;
use std::sync::Arc;
use sternwheel_kernels::{DType, Device, DeviceError, Samples, Shape, Tensor};

/// Whatever went wrong inside a section. The runtime adds the step and the stage.
pub type SectionError = Box<dyn std::error::Error + Send + Sync>;

/// How an action ends.
pub type Acted = Result<(), SectionError>;

/// The form of one use's gradient accumulator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub enum Usage {
    /// The parameter's own shape.
    Dense,
    /// A row for each of the step's [`Parameters::rows`].
    Sparse,
}

/// A parameter that a section reads. Sections that list the same name share one weight.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[allow(missing_docs, reason = "the names say it")]
pub struct ParameterSpec {
    pub name: String,
    pub dtype: DType,
    pub shape: Shape,
    /// The section gets an accumulator for each. A frozen parameter has none.
    pub uses: Vec<Usage>,
}

/// The values that cross a section's border in one direction, by name.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize)]
pub struct Ports {
    /// Each is sent by one other section or, going forward, is one of the model's inputs.
    pub receives: Vec<String>,
    /// Each goes straight to every section that receives it.
    pub sends: Vec<String>,
}

/// How a section connects to the rest.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize)]
pub struct Signature {
    /// The weights that it is lent, in this order.
    pub parameters: Vec<ParameterSpec>,
    /// Activations, from earlier sections and to later ones.
    pub forward: Ports,
    /// Gradients, from later sections and to earlier ones.
    pub backward: Ports,
    /// The objective's terms whose sums it reports.
    pub terms: Vec<usize>,
}

/// A weight and the `f32` accumulators of its uses, on their way between actors.
#[derive(Debug, Default)]
#[allow(missing_docs, reason = "described above")]
pub struct Parameter {
    pub value: Tensor,
    pub gradients: Vec<Tensor>,
    pub rows: Tensor,
}

/// A section's parameters, in the order of its signature.
#[derive(Debug, Default)]
pub struct Parameters {
    /// The weights, which only the runtime changes.
    pub values: Vec<Tensor>,
    /// Their accumulators: zero when a step starts, and only ever added to.
    pub gradients: Vec<Vec<Tensor>>,
    /// For each table of the objective, the distinct ids of this step's batch, ascending.
    /// Other parameters have an empty tensor.
    pub rows: Vec<Tensor>,
    /// What the section has to say of this step's gradients. It is read only if the plan has a use for it.
    pub tally: Tally,
}

/// What is known of a step's gradients only once its microbatches have run.
#[derive(Debug, Default)]
pub struct Tally {
    /// The parameters that got a gradient.
    pub used: BTreeSet<usize>,
    /// What the loss is a sum over.
    pub count: f64,
    /// Whether the step must change nothing.
    pub is_abandoned: bool,
}

/// Where a section runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Place {
    /// Its position in the pipeline, from 0.
    pub stage: usize,
    /// Its copy of the pipeline, from 0.
    pub replica: usize,
    /// The compute threads that are its share of the cores.
    pub threads: usize,
    /// The ordinal of its GPU, if it runs on one.
    pub gpu: Option<usize>,
    /// On a GPU, the `CUstream` on which it must queue all its work.
    pub stream: Option<usize>,
}

impl Place {
    #[doc(hidden)]
    pub fn new(stage: usize, replica: usize, threads: usize, device: &Device) -> Self {
        let (gpu, stream) = device.stream().unzip();
        Self { stage, replica, threads, gpu, stream }
    }
}

impl Parameters {
    /// Moves one parameter out, leaving it empty.
    pub fn take(&mut self, index: usize) -> Parameter {
        let value = mem::take(&mut self.values[index]);
        Parameter {
            value,
            gradients: mem::take(&mut self.gradients[index]),
            rows: mem::take(&mut self.rows[index]),
        }
    }

    /// Moves it back.
    pub fn put(&mut self, index: usize, parameter: Parameter) {
        (self.values[index], self.gradients[index]) = (parameter.value, parameter.gradients);
        self.rows[index] = parameter.rows;
    }
}

/// Samples that lie end to end as one sequence, with no padding.
#[derive(Debug)]
pub struct Packed {
    /// Their rows.
    pub samples: Samples,
    /// Each one's place in the whole batch.
    pub places: Vec<usize>,
}

/// One microbatch at one section. The runtime keeps it until the section's last action on it.
#[derive(Debug, Default)]
pub struct Microbatch {
    /// Its samples and sequence length.
    pub dims: Dims,
    /// The training step that it is part of, from 1.
    pub step: u64,
    /// The place of its first sample in the whole batch.
    pub first_sample: usize,
    /// Its samples, if `dims` shows them as one.
    pub packed: Option<Arc<Packed>>,
    /// Where to keep what its backward pass needs. Microbatches in flight have different slots,
    /// and no more slots are used than are in flight at once.
    pub slot: usize,
    /// What the forward ports received.
    pub inputs: Vec<Tensor>,
    /// What the backward ports received. An empty tensor stands for zeros.
    pub gradients: Vec<Tensor>,
}

/// What a section is lent for one action.
pub struct Context<'a> {
    /// Where kernels run, and where every tensor that the section is given lives.
    pub device: &'a mut Device,
    /// Memory for this action alone, shared by the device's sections.
    pub scratch: &'a mut Tensor,
    /// The section's parameters.
    pub weights: &'a mut Parameters,
    /// Changes whenever the weights do, so that copies derived from them can be kept till then.
    pub version: u64,
    /// Whether a backward pass follows the forward one.
    pub training: bool,
    /// For each term of the objective, the gradient of the loss in its sum.
    pub seeds: &'a Tensor,
    /// In an evaluation: a value that the caller wants, and where F leaves it if it computes it.
    /// F may then skip all that the value does not need, and leave those sends empty.
    pub fetch: Option<(&'a str, &'a mut Tensor)>,
    /// An empty tensor for each port that the action sends on, for the device to resize and fill. Their
    /// memory is reused, so the old contents mean nothing. A gradient that is left empty counts as zero.
    pub sends: &'a mut [Tensor],
    /// An element for every term of the objective. F puts the microbatch's sum of each of its own here.
    pub sums: &'a mut Tensor,
    /// Told of each parameter that the action is finished with.
    pub on_finished: &'a mut OnFinished<'a>,
}

/// What [`Context::finished_with`] calls.
pub type OnFinished<'a> =
    dyn FnMut(&mut Device, &mut Parameters, usize) -> Result<(), DeviceError> + 'a;

impl Context<'_> {
    /// The same context, for a shorter while.
    pub fn reborrow(&mut self) -> Context<'_> {
        Context {
            device: self.device,
            scratch: self.scratch,
            weights: self.weights,
            version: self.version,
            training: self.training,
            seeds: self.seeds,
            fetch: self.fetch.as_mut().map(|(name, value)| (*name, &mut **value)),
            sends: self.sends,
            sums: self.sums,
            on_finished: self.on_finished,
        }
    }

    /// Says that this action will not touch a parameter again. On a step's last microbatch the
    /// runtime may take it at once, to reduce it while the rest of the backward pass runs.
    /// Parameters that are never reported are taken when the action returns.
    pub fn finished_with(&mut self, parameter: usize) -> Result<(), DeviceError> {
        (self.on_finished)(self.device, self.weights, parameter)
    }
}

/// A piece of a model.
pub trait Section: Send {
    /// How it connects to the rest. This must not change.
    fn signature(&self) -> &Signature;

    /// Called on the stage's thread, before any action.
    fn start(&mut self, _place: Place) -> Acted {
        Ok(())
    }

    /// F: computes the activations, and its terms' sums.
    fn forward(&mut self, context: &mut Context, microbatch: &Microbatch) -> Acted;

    /// B: computes the gradients to send, and adds to the accumulators.
    fn backward(&mut self, context: &mut Context, microbatch: &Microbatch) -> Acted;

    /// I: computes the gradients to send, and may postpone the rest.
    fn backward_input(&mut self, context: &mut Context, microbatch: &Microbatch) -> Acted {
        self.backward(context, microbatch)
    }

    /// W: adds to the accumulators what `backward_input` postponed, for a run of microbatches.
    fn backward_weights(&mut self, _context: &mut Context, _microbatches: &[Microbatch]) -> Acted {
        Ok(())
    }
}
