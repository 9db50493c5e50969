//! Joins a caller's sections into a program, and checks that they fit.

use super::border::Border;
use super::host::Host;
use super::{Count, Section, Signature};
use crate::builder::at_caller;
use crate::program::Hosted;
use crate::{BoxError, DType, Dim, Program, Result};
use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;
use sternwheel_stages::{self as stages, Objective, ParameterSpec, Ports, Score, Type, Usage};

type Maker = Arc<dyn Fn(Border) -> Box<dyn stages::Section> + Send + Sync>;

/// Builds a [`Program`] from your own [`Section`]s, in the order in which they run.
///
/// A [`Trainer`](crate::Trainer) gives each a stage, unless its strategy has fewer. Their tensors are on
/// the host, and they have no ops to plan, cut, recompute or cast.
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
        for (index, signature) in self.signatures.into_iter().enumerate() {
            joiner.add(signature).map_err(|cause| format!("section {index}: {cause}"))?;
        }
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
        let hosted = Some(Arc::new(Joined { objective, borders, makers: self.makers }) as _);
        Ok(Program { forward: declared, seed: self.seed, hosted })
    }
}

impl fmt::Debug for Sections {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(&self.signatures).finish()
    }
}

#[derive(Default)]
struct Joiner {
    /// The inputs and the parameters. It has no ops, and keeps all names apart.
    declared: stages::Program,
    objective: Objective,
    borders: Vec<Border>,
    parameters: HashMap<String, (Vec<usize>, crate::Init)>,
    /// For each value, its section and whether it has a gradient.
    senders: HashMap<String, (usize, bool)>,
}

impl Joiner {
    fn add(&mut self, declared: Signature) -> Result<(), BoxError> {
        let receives = [&declared.receives[..], &declared.targets].concat();
        let mut seen = HashSet::new();
        let mut names = receives.iter().chain(declared.parameters.iter().map(|spec| &spec.0));
        if let Some(name) = names.find(|name| !seen.insert(*name)) {
            return Err(format!("`{name}` is listed twice").into());
        }
        let ports = stages::Signature {
            parameters: self.add_parameters(&declared)?,
            backward: Ports { sends: self.connect(&declared)?, receives: Vec::new() },
            forward: Ports { receives, sends: Vec::new() },
            terms: self.add_terms(&declared)?,
        };
        let earlier = self.senders.keys().cloned().collect();
        for (name, has_gradient) in &declared.sends {
            self.declared.claim(name)?;
            self.senders.insert(name.clone(), (self.borders.len(), *has_gradient));
        }
        let parameters = ports.parameters.iter().map(|spec| spec.name.clone()).zip(0..).collect();
        self.borders.push(Border { declared, ports, parameters, earlier });
        Ok(())
    }

    fn add_parameters(&mut self, declared: &Signature) -> Result<Vec<ParameterSpec>, BoxError> {
        let mut specs = Vec::new();
        for (name, shape, init) in declared.parameters.iter().cloned() {
            match self.parameters.insert(name.clone(), (shape.clone(), init)) {
                None => {
                    _ = self.declared.parameter(&name, Type::fixed(DType::F32, &shape), init)?
                }
                Some(earlier) if (&earlier.0, earlier.1) == (&shape, init) => {}
                Some((other, first)) => {
                    let here = format!("`{name}` is {shape:?} from {init:?}");
                    return Err(
                        format!("{here}, but {other:?} from {first:?} in an earlier one").into()
                    );
                }
            }
            let uses = vec![Usage::Dense];
            specs.push(ParameterSpec { name, dtype: DType::F32, shape: shape.into(), uses });
        }
        Ok(specs)
    }

    /// Gives ports to the senders of what a section receives. Returns those of its own gradients.
    fn connect(&mut self, declared: &Signature) -> Result<Vec<String>, String> {
        let is_input = |name: &String| self.objective.feeds.iter().any(|feed| feed.name == *name);
        if let Some(name) = declared.targets.iter().find(|name| !is_input(name)) {
            return Err(format!("its target `{name}` is not an input"));
        }
        let (index, mut gradients) = (self.borders.len(), Vec::new());
        for name in declared.receives.iter().filter(|name| !is_input(name)) {
            let missing = || {
                format!(
                    "it receives `{name}`, which is no input and which no earlier section sends"
                )
            };
            let &(sender, has_gradient) = self.senders.get(name).ok_or_else(missing)?;
            let ports = &mut self.borders[sender].ports;
            if !ports.forward.sends.contains(name) {
                ports.forward.sends.push(name.clone());
            }
            let port = has_gradient.then(|| format!("{name}@GRAD.{index}"));
            ports.backward.receives.extend(port.clone());
            gradients.extend(port);
        }
        Ok(gradients)
    }

    fn add_terms(&mut self, declared: &Signature) -> Result<Vec<usize>, String> {
        let Objective { feeds, terms, loss, metrics, .. } = &mut self.objective;
        let (first, named) = (terms.len(), declared.metrics.iter());
        let losses = declared.loss.iter().map(|count| (None, count));
        for (name, count) in losses.chain(named.map(|(name, count)| (Some(name), count))) {
            match name {
                None => loss.parts.push((terms.len(), 1.0)),
                Some(name) if metrics.iter().any(|pair| pair.0 == *name) => {
                    return Err(format!("the metric `{name}` is already taken"));
                }
                Some(name) => metrics.push((name.clone(), Score::term(terms.len()))),
            }
            terms.push(match count {
                Count::Samples => stages::Count::Elements(vec![Dim::Batch]),
                Count::Labels(name)
                    if feeds
                        .iter()
                        .any(|feed| feed.name == *name && feed.ty.dtype == DType::I64) =>
                {
                    stages::Count::Labels(name.clone())
                }
                Count::Labels(name) => {
                    return Err(format!("it counts `{name}`, which is not an `i64` input"));
                }
            });
        }
        Ok((first..terms.len()).collect())
    }
}

struct Joined {
    objective: Objective,
    borders: Vec<Border>,
    makers: Vec<Maker>,
}

impl Hosted for Joined {
    fn objective(&self) -> &Objective {
        &self.objective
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
