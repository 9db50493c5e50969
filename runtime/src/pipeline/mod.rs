//! The handle on a running job.

mod fetching;
mod saving;

use crate::checkpoint::{Contents, Keeper, Ranks};
use crate::cluster::agreement::{Intent, Verdict};
use crate::cluster::{Choice, Cluster, Topic};
use crate::error::Halt;
use crate::feeder::{Buffers, Feeder, Purpose};
use crate::link::Engine;
use crate::schedule::Schedule;
use crate::stage::Command;
use crate::stages::{Stages, agree};
use crate::supervisor::Supervisor;
use crate::topology::Topology;
use crate::watch::Watch;
use crate::wiring::Wiring;
use crate::{Assembly, Batch, Decision, Error, Hardware, Record, Sent};
use crossbeam_channel::bounded;
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};
use sternwheel_kernels::Tensor;
use sternwheel_stages::{Objective, ParameterSpec, Section, SectionError, UpdatePlan};
use xxhash_rust::xxh3::xxh3_64;

/// How many batches the feeder may have in the stages' hands, the running one included.
pub const PREFETCH: usize = 3;

/// All that the runtime is told of a model.
pub struct Model<'a> {
    /// Its inputs and scores.
    pub objective: Objective,
    /// How its gradients change its weights.
    pub plan: &'a UpdatePlan,
    /// The order of each stage's work, which also places the sections.
    pub schedule: &'a Schedule,
    /// Makes its sections, in order. Each replica gets its own.
    pub sections: &'a dyn Fn() -> Vec<Box<dyn Section>>,
    /// Makes a parameter's first value in `f32`, the same every time.
    pub initial: &'a dyn Fn(&ParameterSpec) -> Result<Tensor, SectionError>,
}

/// A stream of batches, read on the feeder's thread.
pub trait Source: Send {
    /// The next batch, if there is one.
    fn next_batch(&mut self) -> Option<&Batch>;
}

/// What came of one batch.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// The training step, from 1; for an evaluation or an empty batch, the last one.
    pub step: u64,
    /// The learning rate.
    pub rate: f64,
    /// The samples in the batch.
    pub samples: usize,
    /// Each term's sum, before the update.
    pub sums: Vec<f64>,
    /// Each term's count.
    pub counts: Vec<u64>,
    /// What the gradient actors decided.
    pub decision: Decision,
    /// What the stages of all replicas have sent. Between stages, it may include some of the next batch's.
    pub sent: Vec<Sent>,
    /// On rank 0 of a traced job, what the actors have done since the last outcome.
    pub records: Vec<Record>,
    /// For each stage, the most tensor memory that any of its devices has held.
    pub peak_bytes: Vec<usize>,
    /// Each stage's time spent computing, averaged over the replicas.
    pub busy: Vec<Duration>,
    /// When the last stage to finish did.
    pub finished: Instant,
}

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
    keeper: Keeper,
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
    /// Checks that the model fits the layout, and starts the actors of this process's devices.
    pub fn start(model: &Model, hardware: &Hardware, assembly: Assembly) -> Result<Self, Error> {
        let Assembly { layout, mut supervisor, watch, cluster, polls } = assembly;
        let signatures: Vec<_> =
            (model.sections)().iter().map(|section| section.signature().clone()).collect();
        let placement = model.schedule.placement(layout.stages);
        if placement.len() != signatures.len() {
            let (placed, given) = (placement.len(), signatures.len());
            return Err(Error::Sections(format!(
                "the schedule places {placed}, but there are {given}"
            )));
        }
        let topology = &Topology::new(signatures, placement, &model.objective, model.plan)?;
        let (objective, feeding) =
            (&Arc::new(model.objective.clone()), supervisor.watch(None, false));
        let link = |(cluster, world): (Cluster, _)| {
            let linked =
                cluster.choose_carrier(&watch, &world, hardware).and_then(|choice| match choice {
                    Ok(choice) => Ok(Engine::new(&cluster, &watch, choice.carrier, hardware)?
                        .map(|engine| (choice, engine))),
                    Err(refusal) => Ok(Err(refusal)),
                });
            let linked = linked.map_err(|_| supervisor.cause_of_halt())?.map_err(Error::Start)?;
            Ok::<_, Error>((cluster, linked))
        };
        let (cluster, linked) = cluster.map(link).transpose()?.unzip();
        let (choice, engine) = linked.unzip();
        let checksums = RefCell::new(BTreeMap::new());
        let initial = |spec: &ParameterSpec| {
            let value = (model.initial)(spec)?;
            if cluster.is_some() {
                checksums.borrow_mut().insert(spec.name.clone(), xxh3_64(value.as_bytes()));
            }
            Ok(value)
        };
        let wiring = Wiring {
            model: &Model { objective: model.objective.clone(), initial: &initial, ..*model },
            objective,
            topology,
            layout,
            hardware,
            cluster: cluster.as_ref().zip(engine.as_ref()),
            polls,
        };
        let started = wiring.start(&mut supervisor).and_then(|contacts| {
            let device = |(index, contact): (usize, &crate::wiring::Contact)| {
                Ok((
                    layout.device(contact.actor),
                    hardware.device(index, 1)?.metered(&contact.meter),
                ))
            };
            Ok((contacts.iter().enumerate().map(device).collect::<Result<_, Error>>()?, contacts))
        });
        let own = || {
            started.as_ref().map_or_else(
                |error| Intent::Refuse(error.to_string().replace("cannot start: ", "")),
                |_| Intent::Start,
            )
        };
        let verdict = agree(cluster.as_ref(), &watch, 0, own);
        let (devices, contacts) = started?;
        let cluster = cluster.map(Arc::new);
        let ranks = Ranks { cluster: cluster.clone(), watch: supervisor.watch(None, false) };
        let mut this = Self {
            feeder: Feeder::new(model, objective.clone(), topology, layout, devices),
            spare: Vec::new(),
            stages: Stages { contacts, layout, watch, pages: supervisor.pages.1.clone() },
            supervisor,
            feeding,
            keeper: Keeper::new(Contents::new(topology, model.plan), ranks),
            choice,
            cancel: Arc::default(),
            cluster,
        };
        verdict.map_err(|_| this.failure())?.map_err(Error::start)?;
        if let Some(cluster) = &this.cluster {
            let verdict = cluster.compare_weights(&this.stages.watch, checksums.take());
            verdict.map_err(|_| this.failure())?.map_err(Error::Batch)?;
        }
        if let Some((engine, (place, _))) = engine.zip(this.place()) {
            let reached = engine.start(place, &mut this.supervisor)?;
            let reached = this.stages.watch.receive(&reached, || "its link actor to start".into());
            // No rank may leave while another's link still needs it to start.
            let reached = reached.and_then(|()| {
                agree(this.cluster.as_deref(), &this.stages.watch, 0, || Intent::Start)
            });
            reached
                .map_err(|_| match this.failure() {
                    Error::Failed { actor, cause, .. } => Error::Start(format!("{actor}: {cause}")),
                    error => error,
                })?
                .map_err(Error::start)?;
        }
        Ok(this)
    }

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
            let orders = go_on(verdict).and_then(|()| {
                feeder.orders(purpose, batch, fetch, spare.pop().unwrap_or_default())
            });
            let (header, orders) = match orders {
                Ok(both) => both,
                Err(error) => return Ok(Err(error)),
            };
            stages.tell(orders.into_iter().map(Command::Run))?;
            let (outcome, buffers) = stages.collect(cluster.as_deref(), &header)?;
            spare.push(buffers);
            Ok(Ok(outcome))
        })
    }

    /// Runs every batch of a source, which a feeder thread reads ahead.
    ///
    /// After `on_outcome` breaks, no more batches are read. The few already sent still run, and it
    /// is called for them too. A break on one rank ends the stream on all.
    pub fn stream(
        &mut self,
        purpose: Purpose,
        source: &mut dyn Source,
        on_outcome: &mut dyn FnMut(Outcome) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        self.call(|Self { feeder, spare, stages, feeding, cluster, cancel, .. }| {
            thread::scope(|scope| {
                // The feeder may fill a set of buffers whenever it is handed one.
                let ((refill, free), (announce, sent)) = (bounded(PREFETCH), bounded(PREFETCH));
                for _ in 0..PREFETCH {
                    refill
                        .send(spare.pop().unwrap_or_default())
                        .expect("there is room for them all");
                }
                let (stages, cluster, unused) = (&*stages, cluster.as_deref(), free.clone());
                let feed = move || {
                    loop {
                        let buffers = free.recv().ok();
                        let is_cancelled = buffers.is_some() && cancel.swap(false, Relaxed);
                        // Ranks learn of each other's end only after drawing, so all draw alike.
                        let draws = cluster.is_some() || buffers.is_some() && !is_cancelled;
                        let batch = draws.then(|| source.next_batch()).flatten();
                        let verdict =
                            admit(cluster, feeding, feeder.steps, is_cancelled, || {
                                match (&buffers, batch) {
                                    (None, _) => Intent::Break,
                                    (_, None) => Intent::End,
                                    (_, Some(batch)) => feeder.intent(purpose, batch, None),
                                }
                            })?;
                        let (buffers, batch) = match (verdict, buffers, batch) {
                            (Err(refusal), ..) => return Ok(Err(refusal)),
                            (Ok(true), Some(buffers), Some(batch)) => (buffers, batch),
                            (_, leftover, _) => return Ok(Ok(leftover)),
                        };
                        let (header, orders) = match feeder.orders(purpose, batch, None, buffers) {
                            Ok(both) => both,
                            Err(error) => return Ok(Err(error)),
                        };
                        let told = stages.tell(orders.into_iter().map(Command::Run));
                        announce.send(header).map_err(|_| Halt::Stopped).and(told)?;
                    }
                };
                let feeding =
                    match thread::Builder::new().name("sw-feeder".into()).spawn_scoped(scope, feed)
                    {
                        Ok(thread) => thread,
                        Err(cause) => return Ok(Err(Error::no_thread(cause))),
                    };
                let mut refill = Some(refill);
                let collected = sent.into_iter().try_for_each(|header| {
                    let (outcome, buffers) = stages.collect(cluster, &header)?;
                    if on_outcome(outcome).is_break() {
                        refill = None;
                    }
                    match &refill {
                        Some(refill) => refill.send(buffers).expect("`unused` keeps it open"),
                        None => spare.push(buffers),
                    }
                    Ok::<_, Halt>(())
                });
                drop(refill);
                let fed = feeding.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                Ok(collected
                    .and(fed)?
                    .map(|leftover| spare.extend(unused.try_iter().chain(leftover))))
            })
        })
    }

    /// A copy of the weights in `f32`, from the masters where there are any, but for those named.
    pub fn weights(
        &mut self,
        left_out: BTreeSet<String>,
    ) -> Result<BTreeMap<String, Tensor>, Error> {
        self.call(|Self { feeder, stages, cluster, .. }| {
            match go_on(agree(cluster.as_deref(), &stages.watch, feeder.steps, || {
                Intent::ReadWeights
            })?) {
                Ok(()) => stages.weights(cluster.as_deref(), left_out).map(Ok),
                Err(error) => Ok(Err(error)),
            }
        })
    }

    /// Replaces the named weights on this process's devices. Each must be `f32`, of its parameter's shape.
    pub fn set_weights(&mut self, weights: BTreeMap<String, Tensor>) -> Result<(), Error> {
        let weights = Arc::new(weights);
        self.call(|Self { feeder, stages, cluster, keeper, .. }| {
            let intent = || Intent::set_weights(&weights);
            if let Err(refusal) =
                go_on(agree(cluster.as_deref(), &stages.watch, feeder.steps, intent)?)
            {
                return Ok(Err(refusal));
            }
            keeper.forget_current();
            stages.tell(std::iter::repeat_with(|| Command::Write(weights.clone()))).map(Ok)
        })
    }

    /// Takes this rank's part in a call that it has already refused, so that the others refuse it too.
    pub fn refuse(&mut self, cause: String) {
        let _ = self.call(|Self { feeder, stages, cluster, .. }| {
            agree(cluster.as_deref(), &stages.watch, feeder.steps, || Intent::Refuse(cause))
        });
    }

    /// Whether any rank says yes.
    pub fn vote(&mut self, says_yes: bool) -> Result<bool, Error> {
        self.call(|Self { feeder, stages, cluster, .. }| {
            let Some(cluster) = cluster else { return Ok(Ok(says_yes)) };
            cluster.agree(&stages.watch, feeder.steps, Intent::Vote(says_yes))
        })
    }

    /// What every rank says, in their order.
    pub fn gather(&mut self, own: String) -> Result<Vec<String>, Error> {
        self.vote(false)?;
        self.call(|Self { stages, cluster, .. }| {
            let Some(cluster) = cluster else { return Ok(Ok(vec![own])) };
            cluster
                .decide(&stages.watch, Topic::Intents, &|| "to answer".into(), own, |all| all)
                .map(Ok)
        })
    }

    /// Does work that may be refused, which changes nothing, or be halted, which ends the job.
    fn call<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<Result<T, Error>, Halt>,
    ) -> Result<T, Error> {
        self.supervisor.failure().cloned().map_or(Ok(()), Err)?;
        self.cluster.iter().for_each(|cluster| cluster.set_busy(true));
        let result = work(self).unwrap_or_else(|_| Err(self.failure()));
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
        if self.choice.as_ref().is_some_and(|own| own.carrier == crate::Carrier::Mpi) {
            crate::link::mpi::abandon();
        }
        let cause = self.supervisor.cause_of_halt();
        self.stages.contacts.clear();
        cause
    }
}
