//! Makes a program of a caller's sections.

use super::border::Border;
use super::host::Host;
use super::joiner::Joiner;
use super::{Section, Signature};
use crate::builder::at_caller;
use crate::program::Hosted;
use crate::{BoxError, DType, Dim, Program, Result};
use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;
use sternwheel_stages::{self as stages, Objective, Type};

type Maker = Arc<dyn Fn(Border) -> Box<dyn stages::Section> + Send + Sync>;

/// Builds a [`Program`] from your own [`Section`]s, in the order in which they run.
///
/// A [`Trainer`](crate::Trainer) gives each a stage, unless its strategy has fewer. Their tensors are on
/// the host unless they are [`on_device`](Self::on_device), and they have no ops to plan, cut, recompute or cast.
///
/// ```
/// use sternwheel::*;
///
/// /// `y = w · x`, with a squared error.
/// struct Line;
///
/// impl Section for Line {
///     type Stash = Vec<f32>;
///
///     fn signature(&self) -> Signature {
///         let weight = Signature::new().parameter("w", &[1], Init::Constant(0.0));
///         weight.receives("x").target("y").loss(Count::Samples)
///     }
///
///     fn forward(&mut self, action: &mut Forward) -> Result<Vec<f32>, BoxError> {
///         let w = action.weight("w")?.to_f32()[0];
///         let pairs = action.input("x")?.to_f32().into_iter().zip(action.input("y")?.to_f32());
///         let errors: Vec<f32> = pairs.map(|(x, y)| w * x - y).collect();
///         action.report_loss(errors.iter().map(|error| error * error).sum())?;
///         Ok(errors)
///     }
///
///     fn backward(&mut self, action: &mut Backward, errors: Vec<f32>) -> Result<(), BoxError> {
///         let pairs = action.input("x")?.to_f32().into_iter().zip(errors);
///         let slope: f32 = pairs.map(|(x, error)| 2.0 * error * x).sum();
///         Ok(action.add_gradient("w", &Tensor::new(&[1], &[slope * action.loss_gradient()?])?)?)
///     }
/// }
///
/// let program = Sections::new().input("x", &[]).input("y", &[]).section(|| Line).finish()?;
/// let mut trainer = Trainer::new(&program, &Optimizer::sgd(0.2), &Strategy::new().replicas(2))?;
/// let (x, y) = (Tensor::new(&[2], &[1.0f32, 2.0])?, Tensor::new(&[2], &[3.0f32, 6.0])?);
/// trainer.step(&Batch::new().with("x", x).with("y", y))?;
/// assert_eq!(trainer.weights()?.get("w").unwrap().to_f32(), [3.0]);
/// # Ok::<(), BoxError>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Sections {
    seed: u64,
    inputs: Vec<(String, Type)>,
    free: Vec<String>,
    takes_gpus: bool,
    skips_unused: bool,
    signatures: Vec<Signature>,
    makers: Vec<Maker>,
}

impl Sections {
    /// None yet, and seed 0.
    pub fn new() -> Self {
        Self::default()
    }

    /// None yet, with parameters that start from this seed and their own names.
    pub fn seeded(seed: u64) -> Self {
        Self { seed, ..Self::default() }
    }

    /// An `f32` input of `[batch, shape…]`.
    pub fn input(self, name: &str, shape: &[usize]) -> Self {
        self.input_of(name, DType::F32, shape)
    }

    /// An input of one `i64` class number per sample.
    pub fn labels(self, name: &str) -> Self {
        self.input_of(name, DType::I64, &[])
    }

    /// An input of any type, of `[batch, shape…]`.
    pub fn input_of(self, name: &str, dtype: DType, shape: &[usize]) -> Self {
        self.declare(name, &[Dim::Batch], Type::fixed(dtype, shape))
    }

    /// An input of `[batch, sequence, shape…]`. Each batch may have another sequence length.
    pub fn sequence(self, name: &str, dtype: DType, shape: &[usize]) -> Self {
        self.declare(name, &[Dim::Batch, Dim::Sequence], Type::fixed(dtype, shape))
    }

    /// An input of `[batch, …]`, whose other axes may differ in every batch.
    pub fn free_input(mut self, name: &str, dtype: DType) -> Self {
        self.free.push(name.into());
        self.input_of(name, dtype, &[])
    }

    /// Lets the sections run on GPUs. Every tensor that they are given is then on their [`Place`](crate::Place)'s,
    /// and they use it only through [`Tensor::lend`](crate::Tensor::lend), bundles and accumulators.
    pub fn on_device(self) -> Self {
        Self { takes_gpus: true, ..self }
    }

    /// Leaves a parameter that gets no gradient in a whole step as it is, with its optimizer state, as PyTorch
    /// does. Otherwise its gradient is zero, so that it still decays and moves with its momentum.
    pub fn skip_unused(self) -> Self {
        Self { skips_unused: true, ..self }
    }

    fn declare(mut self, name: &str, leading: &[Dim], rest: Type) -> Self {
        self.inputs.push((name.into(), Type::new(rest.dtype, [leading, &rest.dims].concat())));
        self
    }

    /// The next section. `make` is called several times in every process, so it should be cheap.
    pub fn section<S: Section>(mut self, make: impl Fn() -> S + Send + Sync + 'static) -> Self {
        self.signatures.push(make().signature());
        self.makers.push(Arc::new(move |border| Box::new(Host::new(make(), border))));
        self
    }

    /// The program, or the first thing in the signatures that does not fit.
    #[track_caller]
    pub fn finish(self) -> Result<Program> {
        match self.join() {
            Ok(program) => Ok(program),
            Err(cause) => Err(at_caller(cause)),
        }
    }

    fn join(self) -> Result<Program, BoxError> {
        let mut joiner = Joiner::default();
        for (name, ty) in self.inputs {
            joiner.declared.input(&name, ty)?;
        }
        joiner.objective = joiner.declared.objective();
        joiner
            .objective
            .feeds
            .iter_mut()
            .for_each(|feed| feed.is_free = self.free.contains(&feed.name));
        for (index, signature) in self.signatures.into_iter().enumerate() {
            joiner.add(signature).map_err(|cause| format!("section {index}: {cause}"))?;
        }
        joiner.close(self.skips_unused)?;
        let Joiner { declared, objective, borders, .. } = joiner;
        if objective.loss.parts.is_empty() {
            return Err("no section reports a loss".into());
        }
        if declared.parameters().next().is_none() {
            return Err("no section has a parameter".into());
        }
        if objective.feeds.is_empty() {
            return Err("there is no input".into());
        }
        let (makers, takes_gpus) = (self.makers, self.takes_gpus);
        let hosted = Some(Arc::new(Joined { objective, borders, makers, takes_gpus }) as _);
        Ok(Program { forward: declared, seed: self.seed, hosted })
    }
}

impl fmt::Debug for Sections {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(&self.signatures).finish()
    }
}

struct Joined {
    objective: Objective,
    borders: Vec<Border>,
    makers: Vec<Maker>,
    takes_gpus: bool,
}

impl Hosted for Joined {
    fn objective(&self) -> &Objective {
        &self.objective
    }

    fn takes_gpus(&self) -> bool {
        self.takes_gpus
    }

    fn skips_unused(&self) -> bool {
        self.borders[0].skips_unused
    }

    fn buffers(&self) -> Vec<String> {
        let all = self.borders.iter().flat_map(|border| &border.declared.parameters);
        all.filter(|listed| listed.is_buffer).map(|listed| listed.name.clone()).collect()
    }

    fn sections(&self, frozen: &HashSet<String>) -> Vec<Box<dyn stages::Section>> {
        let section = |(make, mut border): (&Maker, Border)| {
            let specs = border.ports.parameters.iter_mut();
            specs.filter(|spec| frozen.contains(&spec.name)).for_each(|spec| spec.uses.clear());
            make(border)
        };
        self.makers.iter().zip(self.borders.iter().cloned()).map(section).collect()
    }

    fn needed_for(&self, name: &str) -> Option<Vec<String>> {
        let signatures = self.borders.iter().map(|border| &border.declared);
        let sender = signatures
            .clone()
            .position(|signature| signature.sends.iter().any(|sent| sent.0 == name))?;
        Some(signatures.take(sender + 1).flat_map(|signature| signature.receives.clone()).collect())
    }
}

impl fmt::Debug for Joined {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.borders.iter().map(|border| &border.declared)).finish()
    }
}
