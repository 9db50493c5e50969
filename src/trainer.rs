//! Runs a program.

use crate::compile::Compiled;
use crate::device::Chosen;
use crate::initial::with_initial_values;
use crate::program::MANUAL_STAGE;
use crate::report::Reporter;
use crate::strategy::MAX_DEVICES;
use crate::{
    Batch, Batches, Checkpoint, Checkpoints, Error, Evaluation, Metrics, Optimizer, Program,
    Result, Saved, Step, Strategy, Tensor, Trace, Weights, plan,
};
use std::collections::BTreeMap;
use std::fmt;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;
use sternwheel_kernels::Shape;
use sternwheel_runtime::{Carrier, Model, Outcome, Pipeline, Purpose, seat};
use sternwheel_stages as stages;

/// A program running on its stages.
///
/// It needs no async runtime or global set-up, and its methods block. Dropping it waits for any
/// checkpoint that is being written, and stops its threads.
///
/// Under a launcher it is one rank of a job of several processes. Every rank must make the same
/// calls with the same whole batches, and each gets the same results.
pub struct Trainer {
    pipeline: Pipeline,
    devices: Chosen,
    /// This process's rank, and how many there are.
    ranks: [usize; 2],
    shapes: BTreeMap<String, Shape>,
    reporter: Reporter,
    /// What the planner chose, in words, if it ran.
    planned: Option<String>,
}

impl Trainer {
    /// Cuts the program, makes its first weights, and starts its stages.
    pub fn new(program: &Program, optimizer: &Optimizer, strategy: &Strategy) -> Result<Self> {
        Self::from_weights(program, optimizer, strategy, |_| Ok(None))
    }

    /// The same with first weights of the caller's, so that the whole model is never in one place.
    ///
    /// Each stage asks for its own parameters by name, one at a time. One that gets `None` starts from
    /// the seed. An error, or a tensor that does not fit, becomes [`Error::Mismatch`].
    pub fn from_weights(
        program: &Program,
        optimizer: &Optimizer,
        strategy: &Strategy,
        weights: impl Fn(&str) -> Result<Option<Tensor>, Box<dyn std::error::Error + Send + Sync>>,
    ) -> Result<Self> {
        let seed = program.seed;
        let compiled = Compiled::new(program, optimizer, strategy, MAX_DEVICES)?;
        let (is_alone, Compiled { layout, world, .. }) = (compiled.world.size == 1, &compiled);
        if is_alone && world.stage.is_some() {
            seat(&[world.stage], layout.stages)
                .map_err(|cause| Error::setting(MANUAL_STAGE, cause))?;
        }
        let mut arrangement = compiled.arrangement()?;
        let devices = compiled.devices()?;
        let mut assembly = compiled.assemble(&arrangement, &devices)?;
        if strategy.needs_plan() {
            arrangement = plan::choose(&compiled, &devices, &mut assembly)?;
        }
        let mut planned = strategy.needs_plan().then(|| arrangement.describe(&compiled.program));
        let Compiled { program, update, world, .. } = compiled;
        let (objective, program) = (program.objective(), Arc::new(arrangement.apply(program)));
        let pipeline = with_initial_values(&program, seed, weights, |initial| {
            let (schedule, sections) = (&arrangement.schedule, &|| stages::sections(&program));
            let model =
                Model { objective: objective.clone(), plan: &update, schedule, sections, initial };
            Pipeline::start(&model, &devices.hardware, assembly)
        })?;
        let is_tcp = pipeline.place().is_none_or(|(_, link)| link.carrier == Carrier::Tcp);
        if !is_tcp && strategy.planning.link_gb_per_s.is_none() {
            planned.iter_mut().for_each(|words| *words += ", for a link only as fast as TCP");
        }
        let shapes = program
            .parameters()
            .map(|(_, value)| (value.name.clone(), value.ty.fixed_shape()))
            .collect();
        Ok(Self {
            pipeline,
            devices,
            ranks: [world.rank, world.size],
            shapes,
            reporter: Reporter::new(objective),
            planned,
        })
    }

    /// This process's number in its job, from 0. Leave printing and saving to one of them.
    pub fn rank(&self) -> usize {
        self.ranks[0]
    }

    /// Whether this holds on any rank. Each asks, so that all can act alike on what only one knows.
    pub fn on_any_rank(&mut self, holds: bool) -> Result<bool> {
        self.pipeline.vote(holds).map_err(Error::from_runtime)
    }

    /// How many training steps there have been, counting those before a checkpoint that it loaded.
    pub fn steps(&self) -> u64 {
        self.pipeline.steps()
    }

    /// Trains on one batch: the samples of all replicas together.
    pub fn step(&mut self, batch: &Batch) -> Result<Step> {
        self.reporter.start_clock();
        let outcome = self.pipeline.run(Purpose::Train, batch).map_err(Error::from_runtime)?;
        Ok(self.reporter.step(outcome))
    }

    /// Trains on a run of batches, which another thread prepares ahead, and reports each step.
    ///
    /// If `on_step` breaks, up to two steps that were already under way still finish, and are
    /// reported too.
    pub fn train(
        &mut self,
        batches: Batches,
        mut on_step: impl FnMut(&Step) -> ControlFlow<()>,
    ) -> Result<()> {
        self.check(&batches)?;
        self.reporter.start_clock();
        let report = &mut |outcome| on_step(&self.reporter.step(outcome));
        batches.read(|source| self.pipeline.stream(Purpose::Train, source, report))
    }

    /// Finds the loss and the metrics over some batches, through the same pipeline.
    pub fn evaluate(&mut self, batches: Batches) -> Result<Evaluation> {
        self.check(&batches)?;
        let terms = self.reporter.objective.terms.len();
        let (mut sums, mut counts, mut samples) = (vec![0.0; terms], vec![0; terms], 0);
        let add = &mut |mut outcome: Outcome| {
            self.reporter.observe(Purpose::Evaluate, &mut outcome);
            for term in 0..terms {
                sums[term] += outcome.sums[term];
                counts[term] += outcome.counts[term];
            }
            samples += outcome.samples;
            ControlFlow::Continue(())
        };
        batches.read(|source| self.pipeline.stream(Purpose::Evaluate, source, add))?;
        let objective = &self.reporter.objective;
        let evaluation = Evaluation {
            loss: objective.loss.value(&sums, &counts) as f32,
            metrics: Metrics::new(objective, &sums, &counts),
            samples,
            tokens: objective.scored_labels(&counts),
        };
        self.reporter.telemetry.evaluation(&evaluation);
        Ok(evaluation)
    }

    /// What the actors of all ranks did most recently, even after a failure. It is empty without
    /// [`Strategy::trace`], and on any rank but 0.
    pub fn trace(&self) -> &Trace {
        &self.reporter.trace
    }

    /// Checks the types, shapes and labels of every sample in memory against the model. Training and
    /// evaluation begin with this; call it to find a fault in held-out data before a long run.
    pub fn check(&self, batches: &Batches) -> Result<()> {
        batches.check(&self.devices.layout, &self.reporter.objective)
    }

    /// A copy of the whole model's weights in `f32`, from the masters where there are any.
    pub fn weights(&mut self) -> Result<Weights> {
        self.weights_where(|_| true)
    }

    /// The same for the parameters whose names are chosen. Each rank may choose others.
    pub fn weights_where(&mut self, is_chosen: impl Fn(&str) -> bool) -> Result<Weights> {
        let others = self.shapes.keys().filter(|name| !is_chosen(name)).cloned().collect();
        self.pipeline.weights(others).map(Weights::from_iter).map_err(Error::from_runtime)
    }

    /// Replaces the weights. There must be one of the right shape for every parameter, and no
    /// other. The optimizer's state stays as it is.
    pub fn set_weights(&mut self, weights: Weights) -> Result<()> {
        let weights = weights.fit(&self.shapes).map_err(|cause| Error::Mismatch { cause })?;
        self.pipeline.set_weights(weights).map_err(Error::from_runtime)
    }

    /// Takes a folder for this job alone, and goes on from its newest sound checkpoint, if it has any.
    ///
    /// The layout may differ from the one that saved it. A folder whose checkpoints are all damaged is
    /// an error, and so is one that another job is using or that some rank cannot write.
    pub fn resume(&mut self, checkpoints: &Checkpoints) -> Result<Option<Checkpoint>> {
        let found = self.pipeline.resume(checkpoints.store()?).map_err(Error::from_runtime)?;
        Ok(found.map(Checkpoint::new))
    }

    /// Goes on from what [`Checkpoint::open`] would open, and changes nothing there.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<Checkpoint> {
        self.pipeline.load(path.as_ref()).map(Checkpoint::new).map_err(Error::from_runtime)
    }

    /// Copies the weights, the optimizer's state and the step, and writes them while training goes on.
    ///
    /// It first waits for the save before, and returns any error of that one. A folder that has
    /// checkpoints must have been [resumed](Self::resume) from.
    pub fn save(&mut self, checkpoints: &Checkpoints) -> Result<()> {
        self.pipeline.save(checkpoints.store()?).map_err(Error::from_runtime)
    }

    /// Waits until the last save is on the disk, unless it has been waited for already.
    pub fn finish_saving(&mut self) -> Result<Option<Saved>> {
        self.pipeline.finish_saving().map_err(Error::from_runtime)
    }
}

/// The layout in words, such as `2 stages x 1 replica, 1 thread each, on CPU (AVX2)`.
impl fmt::Display for Trainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.devices.fmt(f)?;
        self.planned.iter().try_for_each(|plan| write!(f, "; planned as {plan}"))?;
        let [rank, size] = self.ranks;
        self.pipeline.place().map_or(Ok(()), |(place, link)| {
            write!(f, "; rank {rank} of {size} processes runs {place}, linked by {link}")
        })
    }
}

impl fmt::Debug for Trainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Trainer({self})")
    }
}
