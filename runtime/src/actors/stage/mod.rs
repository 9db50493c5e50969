//! The stage actor: one device, its sections and their weights.
//!
//! `interpreter` runs the table, and `edge` sends and receives each microbatch's values. Of the other
//! actors, it may import `feeder` and `gradient`.

mod edge;
mod handover;
mod interpreter;
mod sums;

pub use edge::{Edges, Inlet, Reader};
pub use handover::Handover;

use crate::actors::feeder::{Buffers, Order};
use crate::actors::gradient::{Decision, GradientActor};
use crate::checkpoint::{Checkpoint, Snapshot, WEIGHT};
use crate::cluster::TensorPart;
use crate::error::Halt;
use crate::journal::Page;
use crate::link::nccl::StepHandle;
use crate::watch::Watch;
use crossbeam_channel::{Receiver, Sender};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};
use sternwheel_kernels::{DType, Device, Tensor};
use sternwheel_stages::{Microbatch, Objective, Parameters, Place, Section};

pub enum Command {
    Run(Order),
    /// Asks for a copy of the weights in `f32`, but for those that are named.
    ReadWeights(BTreeSet<String>, Sender<BTreeMap<String, Tensor>>),
    /// Asks for a copy of the gradient actor's parts of the master weights.
    ReadMasters(Sender<Vec<TensorPart>>),
    /// Replaces those of the weights that are named, with `f32` tensors of the same shape.
    Write(Arc<BTreeMap<String, Tensor>>),
    /// Asks for what the last evaluation kept: each microbatch's first sample, and its part of a value.
    TakeFetched(Sender<Vec<(usize, Tensor)>>),
    /// Asks for the device's share of a checkpoint.
    Save(Snapshot, Sender<Snapshot>),
    /// Replaces all of its state, from a checkpoint that fits.
    Restore(Arc<Checkpoint>, Sender<()>),
}

/// What one device reports, or all of them together.
#[derive(Default, Serialize, Deserialize)]
pub struct Totals {
    /// For each term, the sum over the microbatches in order.
    pub sums: Vec<f64>,
    pub decision: Decision,
    pub page: Page,
    /// For each stage.
    pub peak_bytes: Vec<usize>,
    /// For each stage, the time spent computing rather than waiting.
    pub busy: Vec<Duration>,
}

/// A stage's answer to an order.
pub struct Report {
    pub round: u64,
    pub totals: Totals,
    pub finished: Instant,
    pub buffers: Buffers,
}

/// A section with all that the stage keeps for it but its weights.
pub struct Hosted {
    /// Its number in the whole model.
    pub index: usize,
    pub section: Box<dyn Section>,
    pub forward: Edges,
    pub backward: Edges,
    /// The microbatches that it has started and not finished, oldest first.
    pub in_flight: VecDeque<Microbatch>,
}

pub struct Stage {
    pub place: Place,
    pub objective: Arc<Objective>,
    pub commands: Receiver<Command>,
    pub reports: Sender<Report>,
    pub device: Device,
    pub hosted: Vec<Hosted>,
    /// For each hosted section.
    pub weights: Vec<Parameters>,
    pub handover: Handover,
    /// If its links are NCCL's.
    pub nccl_steps: Option<StepHandle>,
    /// What the next loss is multiplied by, if losses are scaled.
    pub loss_scale: Option<f32>,
    pub memory: interpreter::Memory,
}

impl Stage {
    pub fn run(&mut self, watch: &Watch) -> Result<(), Halt> {
        for hosted in &mut self.hosted {
            hosted.section.start(self.place).map_err(Halt::failed)?;
        }
        while let Some(command) = watch.idle(&self.commands) {
            match command {
                Command::Run(order) => {
                    let report = self.interpret(watch, order)?;
                    self.reports.send(report)?;
                }
                Command::ReadWeights(left_out, reply) => {
                    let mut copies = BTreeMap::new();
                    let named = named_weights(&self.hosted, &mut self.weights);
                    for (name, value) in named.filter(|(name, _)| !left_out.contains(*name)) {
                        copies
                            .insert(name.into(), self.device.fetch(value)?.into_dtype(DType::F32));
                    }
                    reply.send(copies)?;
                }
                Command::ReadMasters(reply) => {
                    let read =
                        |actor: &mut GradientActor, device: &mut _| Ok(actor.masters(device)?);
                    reply.send(self.handover.visit(watch, &mut self.device, read)?)?
                }
                Command::Write(replacements) => {
                    for (name, value) in named_weights(&self.hosted, &mut self.weights) {
                        if let Some(replacement) = replacements.get(name) {
                            self.device.write(replacement.cast(value.dtype()).as_bytes(), value)?;
                        }
                    }
                    self.handover.visit(watch, &mut self.device, move |actor, device| {
                        Ok(actor.set_masters(device, &replacements)?)
                    })?;
                    self.memory.version += 1;
                }
                Command::TakeFetched(reply) => {
                    reply.send(std::mem::take(&mut self.memory.fetched))?
                }
                Command::Save(snapshot, reply) => reply.send(self.save(watch, snapshot)?)?,
                Command::Restore(checkpoint, reply) => {
                    self.restore(watch, checkpoint)?;
                    reply.send(())?
                }
            }
        }
        Ok(())
    }

    fn save(&mut self, watch: &Watch, mut snapshot: Snapshot) -> Result<Snapshot, Halt> {
        for (name, value) in named_weights(&self.hosted, &mut self.weights) {
            if snapshot.weights.contains(name) {
                snapshot.add_share(&mut self.device, WEIGHT, name, value)?;
            }
        }
        self.handover.visit(watch, &mut self.device, |actor, device| {
            Ok(actor.save(device, &mut snapshot).map(|()| snapshot)?)
        })
    }

    fn restore(&mut self, watch: &Watch, checkpoint: Arc<Checkpoint>) -> Result<(), Halt> {
        let all = named_weights(&self.hosted, &mut self.weights);
        for (name, value) in all.filter(|(name, _)| checkpoint.shapes().contains_key(*name)) {
            let saved = checkpoint.weight(name).map_err(Halt::failed)?;
            self.device.write(saved.into_dtype(value.dtype()).as_bytes(), value)?;
            watch.beat()?;
        }
        let restore = move |actor: &mut GradientActor, device: &mut Device| {
            actor.restore(device, &checkpoint).map(|()| actor.loss_scale())
        };
        let scale = self.handover.visit(watch, &mut self.device, restore)?;
        self.loss_scale = self.loss_scale.and(Some(scale));
        self.memory.version += 1;
        Ok(())
    }
}

fn named_weights<'a>(
    hosted: &'a [Hosted],
    weights: &'a mut [Parameters],
) -> impl Iterator<Item = (&'a str, &'a mut Tensor)> {
    hosted.iter().zip(weights).flat_map(|(hosted, weights)| {
        let names = hosted.section.signature().parameters.iter().map(|spec| spec.name.as_str());
        names.zip(&mut weights.values)
    })
}
