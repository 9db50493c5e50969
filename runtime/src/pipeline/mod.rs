//! The handle on a running job: it builds and links the actors, and makes the calls that drive them.
//!
//! It may import anything else in the crate.

mod assembly;
mod engine;
mod fetching;
mod saving;
mod stages;
mod starting;
mod streaming;
mod wiring;

pub use assembly::Assembly;
pub use stages::Outcome;
pub use streaming::Source;
pub use wiring::{Model, PREFETCH};

use crate::actors::feeder::{Buffers, Feeder, Grouped};
use crate::actors::stage::Command;
use crate::actors::supervisor::Supervisor;
use crate::checkpoint::Checkpointer;
use crate::cluster::agreement::{Intent, Verdict};
use crate::cluster::{Choice, Cluster, Topic};
use crate::error::{CallError, Halt};
use crate::watch::Watch;
use crate::{Batch, Error, Purpose};
use stages::{Stages, agree};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use sternwheel_kernels::Tensor;

/// Owns a job's threads. Dropping it stops them.
pub struct Pipeline {
    feeder: Feeder,
    /// Sets of buffers, one for each device, that no batch is using.
    spare: Vec<Vec<Buffers>>,
    // Dropped before the supervisor, which waits for the stages to notice.
    stages: Stages,
    supervisor: Supervisor,
    /// For the feeder's waits on other ranks.
    feeding: Watch,
    checkpointer: Checkpointer,
    choice: Option<Choice>,
    cancel: Arc<AtomicBool>,
    // Dropped last, so that the other ranks hear of a failure before they see this one leave.
    cluster: Option<Arc<Cluster>>,
}

/// For a call that is not a stream, another rank's break is a disagreement too.
fn go_on(verdict: Verdict) -> Result<(), Error> {
    match verdict? {
        true => Ok(()),
        false => Err(Error::Batch("another rank has ended a run of batches instead".into())),
    }
}

/// The verdict on a batch, or on the end of a run of them.
fn admit(
    cluster: Option<&Cluster>,
    watch: &Watch,
    steps: u64,
    is_cancelled: bool,
    intent: impl FnOnce() -> Intent,
) -> Result<Verdict, Halt> {
    match cluster {
        None if is_cancelled => Ok(Err(Error::Cancelled)),
        _ => agree(cluster, watch, steps, || if is_cancelled { Intent::Cancel } else { intent() }),
    }
}

impl Pipeline {
    /// This process's stage and replica and what links it, if it is one of several.
    pub fn place(&self) -> Option<(crate::Actor, &Choice)> {
        Some((self.cluster.as_ref()?.place(), self.choice.as_ref()?))
    }

    /// How many training steps there have been.
    pub fn steps(&self) -> u64 {
        self.feeder.steps
    }

    /// Raising this flag refuses the next batch, on every rank, and that lowers it again.
    pub fn cancel_flag(&self) -> Arc<AtomicBool> {
        self.cancel.clone()
    }

    /// The rate of the steps from now on, or with `None` the plan's.
    pub fn set_rate(&mut self, rate: Option<f64>) {
        self.feeder.given_rate = rate;
    }

    /// For the steps from now on, by position in the update plan: what replaces the plan's and the rate.
    pub fn set_groups(&mut self, groups: Vec<Option<Grouped>>) {
        self.feeder.groups = groups.into();
    }

    /// Runs one batch. The caller's thread is the feeder, since there is nothing to prefetch.
    pub fn run(&mut self, purpose: Purpose, batch: &Batch) -> Result<Outcome, Error> {
        self.run_keeping(purpose, batch, None)
    }

    fn run_keeping(
        &mut self,
        purpose: Purpose,
        batch: &Batch,
        fetch: Option<&str>,
    ) -> Result<Outcome, Error> {
        self.call(|Self { feeder, spare, stages, cluster, cancel, .. }| {
            let (steps, is_cancelled) = (feeder.steps, cancel.swap(false, Relaxed));
            let verdict = admit(cluster.as_deref(), &stages.watch, steps, is_cancelled, || {
                feeder.intent(purpose, batch, fetch)
            })?;
            go_on(verdict)?;
            let (header, orders) =
                feeder.orders(purpose, batch, fetch, spare.pop().unwrap_or_default())?;
            stages.tell(orders.into_iter().map(Command::Run))?;
            let (mut outcome, buffers) = stages.collect(cluster.as_deref(), &header)?;
            if outcome.decision.is_abandoned {
                (feeder.steps, outcome.step) = (steps, steps);
            }
            spare.push(buffers);
            Ok(outcome)
        })
    }

    /// A copy of the weights in `f32`, from the masters where there are any, but for those named.
    pub fn weights(
        &mut self,
        left_out: BTreeSet<String>,
    ) -> Result<BTreeMap<String, Tensor>, Error> {
        self.call_agreed(
            || Intent::ReadWeights,
            |this| Ok(this.stages.weights(this.cluster.as_deref(), left_out)?),
        )
    }

    /// Replaces the named weights on this process's devices. Each must be `f32`, of its parameter's shape.
    pub fn set_weights(&mut self, weights: BTreeMap<String, Tensor>) -> Result<(), Error> {
        let weights = Arc::new(weights);
        self.call_agreed(
            || Intent::set_weights(&weights),
            |this| {
                this.checkpointer.forget_current();
                Ok(this.stages.tell(std::iter::repeat_with(|| Command::Write(weights.clone())))?)
            },
        )
    }

    /// Takes this rank's part in a call that it has already refused, so that the others refuse it too.
    pub fn refuse(&mut self, cause: String) {
        let _ = self.call_agreed(|| Intent::Refuse(cause), |_| Ok(()));
    }

    /// Whether any rank says yes.
    pub fn vote(&mut self, says_yes: bool) -> Result<bool, Error> {
        self.call(|Self { feeder, stages, cluster, .. }| {
            let Some(cluster) = cluster else { return Ok(says_yes) };
            Ok(cluster.agree(&stages.watch, feeder.steps, Intent::Vote(says_yes))??)
        })
    }

    /// What every rank says, in their order.
    pub fn gather(&mut self, own: String) -> Result<Vec<String>, Error> {
        self.vote(false)?;
        self.call(|Self { stages, cluster, .. }| {
            let Some(cluster) = cluster else { return Ok(vec![own]) };
            Ok(cluster.decide(
                &stages.watch,
                Topic::Intents,
                &|| "to answer".into(),
                own,
                |all| all,
            )?)
        })
    }

    /// Makes a call once all ranks have said that they are making the same one.
    fn call_agreed<T>(
        &mut self,
        intent: impl FnOnce() -> Intent,
        work: impl FnOnce(&mut Self) -> Result<T, CallError>,
    ) -> Result<T, Error> {
        self.call(|this| {
            let (cluster, steps) = (this.cluster.as_deref(), this.feeder.steps);
            go_on(agree(cluster, &this.stages.watch, steps, intent)?)?;
            work(this)
        })
    }

    /// Does work that may be refused, which changes nothing, or be halted, which ends the job.
    fn call<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, CallError>,
    ) -> Result<T, Error> {
        self.supervisor.failure().cloned().map_or(Ok(()), Err)?;
        self.cluster.iter().for_each(|cluster| cluster.set_busy(true));
        let result = work(self).map_err(|error| error.or_else(|| self.failure()));
        self.cluster.iter().for_each(|cluster| cluster.set_busy(false));
        // Several ranks may have been asked to cancel this one call.
        if let Err(Error::Cancelled) = result {
            self.cancel.store(false, Relaxed);
        }
        result
    }

    /// Why a stage stopped answering. Closing the mailboxes ends the idle ones.
    fn failure(&mut self) -> Error {
        self.outlast_saving();
        #[cfg(feature = "mpi")]
        if self.choice.as_ref().is_some_and(|choice| choice.transport == crate::Transport::Mpi) {
            crate::link::mpi::abandon();
        }
        let cause = self.supervisor.cause_of_halt();
        self.stages.handles.clear();
        cause
    }
}
