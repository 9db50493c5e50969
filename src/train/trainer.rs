//! Runs a program.

use super::initial::with_initial_values;
use super::start::Start;
use super::{groups, prediction};
use crate::data::read_stream;
use crate::device::Chosen;
use crate::error::not_negative;
use crate::observe::{Reporter, Tally};
use crate::{
    Batch, Batches, BoxError, Checkpoint, Checkpoints, Error, Evaluation, Optimizer, Program,
    Result, Saved, Step, Strategy, Tensor, Trace, Weights,
};
use std::fmt;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use sternwheel_runtime::{Error as Runtime, Model, Pipeline, Purpose, Source, Transport};
use sternwheel_stages::UpdatePlan;

/// A program running on its stages.
///
/// It needs no async runtime or global set-up, and its methods block. Dropping it waits for any
/// checkpoint that is being written, and stops its threads.
///
/// Under a launcher it is one rank of a job of several processes. Every rank must make the same
/// calls with the same whole batches, and each gets the same results.
///
/// ```
/// use std::ops::ControlFlow;
/// use sternwheel::{Batch, Builder, Error, Optimizer, Strategy, Tensor, Trainer};
///
/// let net = Builder::new();
/// let fit = net.input("x", &[1]).linear("fit", 1);
/// let program = net.finish(fit.squared_error(net.input("y", &[1])).mean())?;
/// let mut trainer = Trainer::new(&program, &Optimizer::sgd(0.3), &Strategy::new())?;
///
/// let column = |values: [f32; 2]| Tensor::new(&[2, 1], &values);
/// let batch = Batch::new().with("x", column([-1.0, 1.0])?).with("y", column([1.0, 5.0])?);
/// let endless = std::iter::repeat(Ok::<_, Error>(batch));
/// trainer.train_on(endless, |step| match step.loss < 1e-8 {
///     true => ControlFlow::Break(()),
///     false => ControlFlow::Continue(()),
/// })?;
///
/// let found = trainer.predict(&Batch::new().with("x", column([0.0, 2.0])?), "fit")?;
/// assert_eq!(found.to_f32().into_iter().map(f32::round).collect::<Vec<_>>(), [3.0, 7.0]);
/// # Ok::<(), Error>(())
/// ```
pub struct Trainer {
    pipeline: Pipeline,
    program: Program,
    update: UpdatePlan,
    devices: Chosen,
    /// This process's rank, and how many there are.
    ranks: [usize; 2],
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
    /// the seed. An error, a tensor that does not fit, or one that another rank has with other values,
    /// becomes [`Error::Mismatch`].
    pub fn from_weights(
        program: &Program,
        optimizer: &Optimizer,
        strategy: &Strategy,
        weights: impl Fn(&str) -> Result<Option<Tensor>, BoxError>,
    ) -> Result<Self> {
        let Start { world, devices, assembly, objective, update, schedule, sections, mut planned } =
            Start::new(program, optimizer, strategy)?;
        let pipeline = with_initial_values(&program.forward, program.seed, weights, |initial| {
            let (objective, schedule, sections) = (objective.clone(), &schedule, &*sections);
            let model = Model { objective, plan: &update, schedule, sections, initial };
            Pipeline::start(&model, &devices.hardware, assembly)
        })?;
        let is_tcp = pipeline.place().is_none_or(|(_, link)| link.transport == Transport::Tcp);
        if !is_tcp && strategy.planning.link_gb_per_s.is_none() {
            planned.iter_mut().for_each(|words| *words += ", for a link only as fast as TCP");
        }
        Ok(Self {
            pipeline,
            program: program.clone(),
            update,
            devices,
            ranks: [world.rank, world.size],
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

    /// What every rank gave to this call, in their order.
    pub fn from_all_ranks(&mut self, text: String) -> Result<Vec<String>> {
        self.pipeline.gather(text).map_err(Error::from_runtime)
    }

    /// How many training steps there have been, counting those before a checkpoint that it loaded.
    pub fn steps(&self) -> u64 {
        self.pipeline.steps()
    }

    /// Sets the learning rate of the steps from now on, in place of the optimizer's own rate and
    /// schedule. `None` goes back to those. A checkpoint does not hold it.
    pub fn set_rate(&mut self, rate: impl Into<Option<f64>>) -> Result<()> {
        let rate = rate.into();
        rate.map_or(Ok(()), |rate| not_negative("lr", rate))?;
        self.pipeline.set_rate(rate);
        Ok(())
    }

    /// From now on, updates each group's parameters with its optimizer's rate, numbers and weight decay.
    /// This replaces any earlier groups, and a checkpoint does not hold it.
    ///
    /// The names are whole ones, not patterns. Each optimizer must keep the same state as the trainer's.
    pub fn set_groups<'a>(
        &mut self,
        groups: impl IntoIterator<Item = (&'a [String], &'a Optimizer)>,
    ) -> Result<()> {
        let resolved = groups::resolve(&self.update, &self.reporter.objective, groups)?;
        self.pipeline.set_groups(resolved);
        Ok(())
    }

    /// What another thread can cancel this trainer's calls with.
    pub fn canceller(&self) -> Canceller {
        Canceller(self.pipeline.cancel_flag())
    }

    /// Trains on one batch: the samples of all replicas together. A batch that is refused changes
    /// nothing.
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
        on_step: impl FnMut(&Step) -> ControlFlow<()>,
    ) -> Result<()> {
        self.refuse_together(self.check(&batches))?;
        batches.read(|source| self.train_from(source, on_step))
    }

    /// The same on batches of your own, which that thread draws up to three ahead. An error among them
    /// ends the run after the steps before it, and is returned as it is.
    ///
    /// Nothing interrupts the iterator, so it must always yield or end; give a source that may wait for good
    /// to [`step`](Self::step) instead. Under a launcher, a run that ends early has drawn one batch too many.
    pub fn train_on<E: From<Error> + Send>(
        &mut self,
        batches: impl IntoIterator<Item = Result<Batch, E>, IntoIter: Send>,
        on_step: impl FnMut(&Step) -> ControlFlow<()>,
    ) -> Result<(), E> {
        read_stream(batches.into_iter(), |source| self.train_from(source, on_step))
    }

    fn train_from(
        &mut self,
        source: &mut dyn Source,
        mut on_step: impl FnMut(&Step) -> ControlFlow<()>,
    ) -> Result<(), Runtime> {
        self.reporter.start_clock();
        let report = &mut |outcome| on_step(&self.reporter.step(outcome));
        self.pipeline.stream(Purpose::Train, source, report)
    }

    /// Finds the loss and the metrics over some batches, through the same pipeline.
    pub fn evaluate(&mut self, batches: Batches) -> Result<Evaluation> {
        self.refuse_together(self.check(&batches))?;
        let mut tally = Tally::default();
        batches.read(|source| self.evaluate_from(source, &mut tally))?;
        Ok(self.reporter.evaluation(tally))
    }

    /// The same on batches of your own.
    pub fn evaluate_on<E: From<Error> + Send>(
        &mut self,
        batches: impl IntoIterator<Item = Result<Batch, E>, IntoIter: Send>,
    ) -> Result<Evaluation, E> {
        let mut tally = Tally::default();
        read_stream(batches.into_iter(), |source| self.evaluate_from(source, &mut tally))?;
        Ok(self.reporter.evaluation(tally))
    }

    fn evaluate_from(&mut self, source: &mut dyn Source, tally: &mut Tally) -> Result<(), Runtime> {
        self.pipeline.stream(Purpose::Evaluate, source, &mut |mut outcome| {
            self.reporter.observe(Purpose::Evaluate, &mut outcome);
            tally.add(&outcome);
            ControlFlow::Continue(())
        })
    }

    /// Any named value of the forward pass for a batch, from the present weights and through the same
    /// pipeline. Floats come as `f32`, and dropout drops nothing.
    ///
    /// The batch may leave out inputs that the value does not depend on, such as the labels. Its lengths
    /// are not used, so a sequence's padding is computed too.
    pub fn predict(&mut self, batch: &Batch, name: &str) -> Result<Tensor> {
        let whole = prediction::complete(&self.program, &self.reporter.objective, batch, name);
        let whole = self.refuse_together(whole)?;
        let (mut outcome, value) =
            self.pipeline.fetch(&whole, name).map_err(Error::from_runtime)?;
        self.reporter.observe(Purpose::Evaluate, &mut outcome);
        Ok(prediction::widen(value))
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
        let names = self.program.parameters().map(|(name, _)| name);
        let others = names.filter(|name| !is_chosen(name)).map(Into::into).collect();
        self.pipeline.weights(others).map(Weights::from_iter).map_err(Error::from_runtime)
    }

    /// Replaces the weights. There must be one of the right shape for every parameter, and no
    /// other. The optimizer's state stays as it is.
    pub fn set_weights(&mut self, weights: Weights) -> Result<()> {
        let shapes =
            self.program.parameters().map(|(name, shape)| (name.into(), shape.into())).collect();
        let weights = weights.fit(&shapes).map_err(Error::mismatch);
        let weights = self.refuse_together(weights)?;
        self.pipeline.set_weights(weights).map_err(Error::from_runtime)
    }

    /// Takes a folder for this job alone, and goes on from its newest sound checkpoint, if it has any.
    ///
    /// The layout may differ from the one that saved it. A folder whose checkpoints are all damaged is
    /// an error, and so is one that another job is using or that some rank cannot write.
    pub fn resume(&mut self, checkpoints: &Checkpoints) -> Result<Option<Checkpoint>> {
        let store = self.refuse_together(checkpoints.store())?;
        let found = self.pipeline.resume(store).map_err(Error::from_runtime)?;
        Ok(found.map(Checkpoint::new))
    }

    /// Goes on from what [`Checkpoint::open`] would open, and changes nothing there. For a file of
    /// weights alone, give [`Weights::load`]'s result to [`set_weights`](Self::set_weights).
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<Checkpoint> {
        let loaded = self.pipeline.load(path.as_ref());
        loaded.map(Checkpoint::new).map_err(|error| match Error::from_runtime(error) {
            Error::Read { path: blamed, cause } if path.as_ref().is_file() => {
                Error::read(&blamed, cause + "; for weights, use `Weights::load` and `set_weights`")
            }
            error => error,
        })
    }

    /// Copies the weights, the optimizer's state and the step, and writes them while training goes on.
    ///
    /// It first waits for the save before, and returns any error of that one. The newest checkpoint in
    /// the folder, if it has any, must be one that this trainer has saved or [resumed](Self::resume) from.
    pub fn save(&mut self, checkpoints: &Checkpoints) -> Result<()> {
        let store = self.refuse_together(checkpoints.store())?;
        self.pipeline.save(store).map_err(Error::from_runtime)
    }

    /// Waits until the last save is on the disk, unless it has been waited for already.
    pub fn finish_saving(&mut self) -> Result<Option<Saved>> {
        self.pipeline.finish_saving().map_err(Error::from_runtime)
    }

    /// Tells the other ranks of a refusal, since they would wait for this one's part in the call.
    pub(crate) fn refuse_together<T>(&mut self, checked: Result<T>) -> Result<T> {
        checked.inspect_err(|refusal| self.pipeline.refuse(refusal.to_string()))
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

/// Cancels a [`Trainer`]'s call from another thread.
#[derive(Clone, Debug)]
pub struct Canceller(Arc<AtomicBool>);

impl Canceller {
    /// Has the trainer refuse its next batch, on every rank, with [`Error::Cancelled`]. Up to three that
    /// are under way still finish, and the trainer can be used again afterwards.
    ///
    /// It returns at once. If no call is running, or the running one has found the end of its batches, it is the
    /// next call with a batch that is cancelled.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Withdraws a cancellation that no call has met yet.
    pub fn reset(&self) {
        self.0.store(false, Ordering::Relaxed);
    }
}
