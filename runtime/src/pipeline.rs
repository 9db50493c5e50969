//! The handle on a running job.

use crate::error::Halt;
use crate::feeder::{Buffers, Feeder, Header, Purpose};
use crate::stage::Command;
use crate::supervisor::Supervisor;
use crate::topology::Topology;
use crate::watch::Watch;
use crate::wiring::{Contact, Wiring};
use crate::{Batch, Decision, Error, Hardware, Layout};
use crossbeam_channel::{Sender, bounded};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};
use sternwheel_kernels::Tensor;
use sternwheel_stages::{Objective, ParameterSpec, Section, SectionError, UpdatePlan};

/// How many batches the feeder may have in the stages' hands, the running one included.
pub(crate) const PREFETCH: usize = 3;

/// All that the runtime is told of a model.
pub struct Model<'a> {
    /// Its inputs and scores.
    pub objective: Objective,
    /// How its gradients change its weights.
    pub plan: &'a UpdatePlan,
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
    /// What they all sent to other replicas.
    pub sent_bytes: u64,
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
}

struct Stages {
    contacts: Vec<Contact>,
    per_replica: usize,
    watch: Watch,
}

impl Stages {
    fn tell(&self, commands: impl Iterator<Item = Command>) -> Result<(), Halt> {
        let mut pairs = self.contacts.iter().zip(commands);
        pairs.try_for_each(|(contact, command)| {
            contact.commands.send(command).map_err(|_| Halt::Stopped)
        })
    }

    fn ask<T>(
        &self,
        contact: &Contact,
        question: impl FnOnce(Sender<T>) -> Command,
    ) -> Result<T, Halt> {
        let (reply, answer) = bounded(1);
        contact.commands.send(question(reply)).map_err(|_| Halt::Stopped)?;
        self.watch.receive(&answer, || format!("the weights of {}", contact.actor))
    }

    fn weights(&self, left_out: BTreeSet<String>) -> Result<BTreeMap<String, Tensor>, Halt> {
        let mut weights = BTreeMap::new();
        for contact in &self.contacts[..self.per_replica] {
            // A tied weight is copied once.
            let others = left_out.iter().chain(weights.keys()).cloned().collect();
            weights.extend(self.ask(contact, |reply| Command::ReadWeights(others, reply))?);
        }
        // Sharded masters are spread over all the replicas.
        for contact in &self.contacts {
            self.ask(contact, Command::ReadMasters)?
                .iter()
                .filter(|master| !left_out.contains(&master.name))
                .for_each(|master| master.write_into(&mut weights));
        }
        Ok(weights)
    }

    /// Waits for every stage's report, and adds them up in replica order.
    fn collect(&self, header: &Header) -> Result<(Outcome, Vec<Buffers>), Halt> {
        self.watch.begin_step(header.step);
        let (mut sums, mut busy) =
            (vec![0.0; header.counts.len()], vec![Duration::ZERO; self.per_replica]);
        let (mut buffers, mut decision, mut sent_bytes, mut finished) =
            (Vec::new(), Decision::default(), 0, None);
        for Contact { actor, reports, .. } in &self.contacts {
            let awaited = || format!("{actor} to finish step {}", header.step);
            let report = loop {
                let report = self.watch.receive(reports, awaited)?;
                if report.round == header.round {
                    break report;
                }
            };
            sums.iter_mut().zip(report.sums).for_each(|(total, sum)| *total += sum);
            busy[actor.stage] += report.busy / (self.contacts.len() / self.per_replica) as u32;
            (decision, finished) = (report.decision, finished.max(Some(report.finished)));
            sent_bytes += report.sent_bytes;
            buffers.push(report.buffers);
        }
        let &Header { step, rate, samples, .. } = header;
        let (counts, finished) = (header.counts.clone(), finished.expect("there is a stage"));
        Ok((
            Outcome { step, rate, samples, sums, counts, decision, sent_bytes, busy, finished },
            buffers,
        ))
    }
}

impl Pipeline {
    /// Checks that the model fits the layout, and starts its actors.
    pub fn start(model: &Model, layout: Layout, hardware: &Hardware) -> Result<Self, Error> {
        let signatures: Vec<_> =
            (model.sections)().iter().map(|section| section.signature().clone()).collect();
        let placement = layout.placement(signatures.len())?;
        let topology = &Topology::new(signatures, placement, &model.objective, model.plan)?;
        let objective = &Arc::new(model.objective.clone());
        let mut supervisor = Supervisor::start(layout.stall_timeout)?;
        let contacts =
            Wiring { model, objective, topology, layout, hardware }.start(&mut supervisor)?;
        let devices = (0..contacts.len()).map(|index| hardware.device(index, 1));
        let devices = devices.collect::<Result<_, _>>()?;
        Ok(Self {
            feeder: Feeder::new(
                objective.clone(),
                topology,
                layout,
                model.plan.rate.clone(),
                devices,
            ),
            spare: Vec::new(),
            stages: Stages {
                contacts,
                per_replica: layout.stages,
                watch: supervisor.watch(None, false),
            },
            supervisor,
        })
    }

    /// How many training steps there have been.
    pub fn steps(&self) -> u64 {
        self.feeder.steps
    }

    /// Runs one batch. The caller's thread is the feeder, since there is nothing to prefetch.
    pub fn run(&mut self, purpose: Purpose, batch: &Batch) -> Result<Outcome, Error> {
        self.check_running()?;
        let (header, orders) =
            self.feeder.orders(purpose, batch, self.spare.pop().unwrap_or_default())?;
        let done = self
            .stages
            .tell(orders.into_iter().map(Command::Run))
            .and_then(|()| self.stages.collect(&header));
        let (outcome, buffers) = done.map_err(|_| self.failure())?;
        self.spare.push(buffers);
        Ok(outcome)
    }

    /// Runs every batch of a source, which a feeder thread reads ahead.
    ///
    /// After `on_outcome` breaks, no more batches are read. The few already sent still run, and it
    /// is called for them too.
    pub fn stream(
        &mut self,
        purpose: Purpose,
        source: &mut dyn Source,
        on_outcome: &mut dyn FnMut(Outcome) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        self.check_running()?;
        let Self { feeder, spare, stages, .. } = self;
        let (fed, collected) = thread::scope(|scope| {
            // The feeder may fill a set of buffers whenever it is handed one.
            let ((refill, free), (announce, sent)) = (bounded(PREFETCH), bounded(PREFETCH));
            for _ in 0..PREFETCH {
                refill.send(spare.pop().unwrap_or_default()).expect("there is room for them all");
            }
            let (stages, unused) = (&*stages, free.clone());
            let feed = move || {
                let mut leftover = None;
                for buffers in free {
                    let Some(batch) = source.next_batch() else {
                        leftover = Some(buffers);
                        break;
                    };
                    let (header, orders) = feeder.orders(purpose, batch, buffers)?;
                    let told = stages.tell(orders.into_iter().map(Command::Run));
                    if announce.send(header).is_err() || told.is_err() {
                        break;
                    }
                }
                Ok(leftover)
            };
            let feeding = thread::Builder::new().name("sw-feeder".into()).spawn_scoped(scope, feed);
            let mut refill = Some(refill);
            let collected = sent.into_iter().try_for_each(|header| {
                let (outcome, buffers) = stages.collect(&header)?;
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
            let fed = feeding.map_err(Error::start).and_then(|feeding| {
                feeding.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            });
            (fed.map(|leftover| spare.extend(unused.try_iter().chain(leftover))), collected)
        });
        collected.map_err(|_| self.failure()).and(fed)
    }

    /// A copy of the weights in `f32`, from the masters where there are any, but for those named.
    pub fn weights(
        &mut self,
        left_out: BTreeSet<String>,
    ) -> Result<BTreeMap<String, Tensor>, Error> {
        self.check_running()?;
        self.stages.weights(left_out).map_err(|_| self.failure())
    }

    /// Replaces the named weights everywhere. Each must be `f32`, of its parameter's shape.
    pub fn set_weights(&mut self, weights: BTreeMap<String, Tensor>) -> Result<(), Error> {
        self.check_running()?;
        let weights = Arc::new(weights);
        let told = self.stages.tell(std::iter::repeat_with(|| Command::Write(weights.clone())));
        told.map_err(|_| self.failure())
    }

    fn check_running(&self) -> Result<(), Error> {
        self.supervisor.failure().cloned().map_or(Ok(()), Err)
    }

    /// Why a stage stopped answering. Closing the mailboxes ends the idle ones.
    fn failure(&mut self) -> Error {
        let cause = self.supervisor.conclude().cloned();
        self.stages.contacts.clear();
        cause.expect("an actor only stops after a failure has been reported")
    }
}
