//! Builds the actors of every replica, links them, and starts them.

use super::engine::Engine;
use crate::actors::gradient::{
    self, BucketRole, Collective, Exchange, GlobalNorm, GradientActor, Mailbox, Members, Owned,
    Replicas, Share,
};
use crate::actors::stage::{Command, Edges, Handover, Hosted, Inlet, Reader, Report, Stage};
use crate::actors::supervisor::Supervisor;
use crate::cluster::Cluster;
use crate::error::Role;
use crate::link::nccl::{Counts, NcclActor};
use crate::link::{Channel, Contents, Link, Mesh, Port, Traffic};
use crate::schedule::Schedule;
use crate::topology::{Direction, Holder, Origin, Topology};
use crate::{Actor, Error, Hardware, Layout};
use crossbeam_channel::{Receiver, Sender, bounded};
use std::cell::RefMut;
use std::collections::HashMap;
use std::sync::Arc;
use sternwheel_kernels::{DType, Device, Meter, Tensor};
use sternwheel_stages::{Objective, ParameterSpec, Parameters, Place, Reduction, Usage};
use sternwheel_stages::{Section, SectionError, UpdatePlan};

/// How many batches the feeder may have in the stages' hands, the running one included.
pub const PREFETCH: usize = 3;

/// The pipeline's hold on one stage actor.
pub struct StageHandle {
    pub actor: Actor,
    pub commands: Sender<Command>,
    pub reports: Receiver<Report>,
    /// Of all the actors at its device.
    pub meter: Arc<Meter>,
}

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

pub struct Wiring<'a> {
    pub model: &'a Model<'a>,
    pub objective: &'a Arc<Objective>,
    pub topology: &'a Topology,
    pub layout: Layout,
    pub hardware: &'a Hardware,
    /// With other processes, only this one's device is built.
    pub cluster: Option<(&'a Cluster, &'a Engine)>,
    /// Whether each stage has a core to itself.
    pub polls: bool,
}

/// The ends of a tie, by the holder that borrows the weight.
struct Ties {
    at_owner: HashMap<Holder, Port>,
    at_borrower: HashMap<Holder, Port>,
}

/// A sparse accumulator gets its size with each step.
fn accumulator(device: &mut Device, spec: &ParameterSpec, usage: Usage) -> Result<Tensor, Error> {
    match usage {
        Usage::Dense => device.zeros(DType::F32, &spec.shape).map_err(Error::start),
        Usage::Sparse => Ok(Tensor::default()),
    }
}

impl Wiring<'_> {
    /// The stages' contacts, by replica and then stage.
    pub fn start(&self, supervisor: &mut Supervisor) -> Result<Vec<StageHandle>, Error> {
        let Layout { stages, replicas, threads, .. } = self.layout;
        if replicas > 1 && self.model.plan.parameters.iter().any(|update| update.wire.is_none()) {
            return Err(Error::Sections("there are replicas, but the plan reduces nothing".into()));
        }
        let mut reductions: Vec<_> = (0..stages).map(|stage| self.link_replicas(stage)).collect();
        let mut handles = Vec::new();
        for replica in (0..replicas)
            .filter(|&replica| (0..stages).any(|stage| self.is_here(self.stage(replica, stage))))
        {
            let mut sections = self.link_sections(replica);
            let mut ties = self.link_ties(replica);
            for (index, global_norm) in self.link_global_norms(replica).into_iter().enumerate() {
                if !self.is_here(self.stage(replica, index)) {
                    continue;
                }
                let on_stage = |hosted: &mut Hosted| self.topology.placement[hosted.index] == index;
                let hosted: Vec<_> = sections.extract_if(.., on_stage).collect();
                let meter = Arc::default();
                let open = || {
                    self.hardware
                        .device(handles.len(), threads)
                        .map(|device| device.metered(&meter))
                };
                // With no replicas, the gradient actor borrows the stage's thread and its device.
                let (mut device, mut second) = (open()?, (replicas > 1).then(open).transpose()?);
                let weights = hosted.iter().map(|hosted| self.weights(&mut device, hosted.index));
                let weights = weights.collect::<Result<Vec<_>, _>>()?;
                // A lone replica has no reduction to start early, and a GPU updates many weights in one launch.
                let elements = if replicas == 1 && !device.is_cpu() {
                    usize::MAX
                } else {
                    gradient::BUCKET_ELEMENTS
                };
                let buckets = gradient::plan_buckets(self.topology, index, elements);
                let bucket_role = |members: &Members| {
                    let device = second.as_mut().unwrap_or(&mut device);
                    self.bucket_role(
                        device,
                        replica,
                        hosted[members.section].index,
                        members,
                        &mut ties,
                    )
                };
                let roles = buckets.iter().map(bucket_role).collect::<Result<Vec<_>, _>>()?;
                let nccl_steps = self.nccl().map(|mut nccl| {
                    nccl.nccl_steps(match replicas {
                        1 => Counts::default(),
                        _ => Collective::counts(&roles, self.is_sharded(), global_norm.as_ref()),
                    })
                });
                let updater =
                    GradientActor::new(roles, reductions[index].remove(&replica), global_norm);
                let handover = if let Some(device) = second {
                    let (mail, replies) = (bounded(buckets.len() + 2), bounded(buckets.len() + 1));
                    let mailbox =
                        Mailbox { actor: updater, device, inbox: mail.1, outbox: replies.0 };
                    supervisor.spawn(self.updater(replica, index), false, mailbox, Mailbox::run)?;
                    Handover::threaded(
                        buckets,
                        &weights,
                        self.model.plan.has_tally(),
                        mail.0,
                        replies.1,
                    )
                } else {
                    Handover::Inline(Box::new(updater), buckets)
                };
                // Twice the prefetch, for the steps that a panic in the caller may have left behind.
                let (commands, reports) = (bounded(2 * PREFETCH), bounded(2 * PREFETCH));
                let stage = Stage {
                    place: Place::new(index, replica, threads, &device),
                    objective: self.objective.clone(),
                    commands: commands.1,
                    reports: reports.0,
                    device,
                    hosted,
                    weights,
                    handover,
                    nccl_steps,
                    loss_scale: self.model.plan.loss_scaling.map(|scaling| scaling.initial),
                    memory: Default::default(),
                };
                let actor = self.stage(replica, index);
                supervisor.spawn(actor, self.polls, stage, Stage::run)?;
                handles.push(StageHandle {
                    actor,
                    commands: commands.0,
                    reports: reports.1,
                    meter,
                });
            }
        }
        Ok(handles)
    }

    fn stage(&self, replica: usize, stage: usize) -> Actor {
        self.layout.actor(replica * self.layout.stages + stage)
    }

    fn is_here(&self, actor: Actor) -> bool {
        self.cluster.is_none_or(|(cluster, _)| cluster.device() == self.layout.device(actor))
    }

    fn nccl(&self) -> Option<RefMut<'_, NcclActor>> {
        Some(self.cluster?.1.nccl()?.borrow_mut())
    }

    fn is_sharded(&self) -> bool {
        self.model.plan.reduction == Reduction::Sharded
    }

    /// The ports of those of two actors that are here.
    fn link(&self, value: &str, traffic: Traffic, actors: [Actor; 2]) -> [Option<Port>; 2] {
        let port = |end: usize, link: Box<dyn Link>| Port {
            value: value.into(),
            peer: actors[1 - end],
            link,
        };
        match (actors.map(|actor| self.is_here(actor)), self.cluster) {
            ([true, true], _) | (_, None) => {
                let [first, second] = Channel::pair(match traffic {
                    Traffic::Edge(_) => self.layout.microbatches.most(),
                    Traffic::Tie { tensors, .. } => tensors,
                    Traffic::Norms => 1,
                    Traffic::Gradients => unreachable!("replicas in one process have a mesh"),
                });
                [Some(port(0, Box::new(first))), Some(port(1, Box::new(second)))]
            }
            (is_here, Some((cluster, engine))) => [0, 1].map(|end| {
                is_here[end].then(|| {
                    port(end, engine.link(cluster, value, traffic, end == 0, actors[1 - end]))
                })
            }),
        }
    }

    fn updater(&self, replica: usize, stage: usize) -> Actor {
        let role = if self.layout.replicas > 1 { Role::Gradient } else { Role::Stage };
        Actor { role, ..self.stage(replica, stage) }
    }

    fn spec(&self, (section, index): Holder) -> &ParameterSpec {
        &self.topology.signatures[section].parameters[index]
    }

    fn initial(&self, spec: &ParameterSpec) -> Result<Tensor, Error> {
        let value = (self.model.initial)(spec).map_err(Error::start)?;
        if ![DType::F32, spec.dtype].contains(&value.dtype()) || value.shape() != &spec.shape[..] {
            let (name, wanted, given) = (&spec.name, &spec.shape, value.form());
            return Err(Error::Sections(format!(
                "`{name}` must start as f32{wanted:?}, not {given}"
            )));
        }
        Ok(value)
    }

    fn weights(&self, device: &mut Device, section: usize) -> Result<Parameters, Error> {
        let mut weights = Parameters::default();
        for spec in &self.topology.signatures[section].parameters {
            let value = self.initial(spec)?;
            weights.values.push(device.place(value.into_dtype(spec.dtype)).map_err(Error::start)?);
            weights.gradients.push(
                spec.uses
                    .iter()
                    .map(|&usage| accumulator(device, spec, usage))
                    .collect::<Result<_, _>>()?,
            );
            weights.rows.push(Tensor::default());
        }
        Ok(weights)
    }

    fn link_sections(&self, replica: usize) -> Vec<Hosted> {
        let [forward, backward] =
            [Direction::Forward, Direction::Backward].map(|way| self.link_edges(replica, way));
        let sections = (self.model.sections)().into_iter().zip(forward.into_iter().zip(backward));
        let host = |(index, (section, (forward, backward)))| Hosted {
            index,
            section,
            forward,
            backward,
            in_flight: Default::default(),
        };
        sections.enumerate().map(host).collect()
    }

    fn link_edges(&self, replica: usize, direction: Direction) -> Vec<Edges> {
        let Topology { signatures, placement, .. } = self.topology;
        let mut edges: Vec<Edges> = signatures.iter().map(|_| Edges::default()).collect();
        for (ends, signature) in edges.iter_mut().zip(signatures) {
            ends.outlets.resize_with(direction.ports(signature).sends.len(), Vec::new);
        }
        let mut feeds_so_far = vec![0; self.layout.stages];
        for (to, signature) in signatures.iter().enumerate() {
            let origins = self.topology.origins(direction, to);
            for (name, origin) in direction.ports(signature).receives.iter().zip(origins) {
                let inlet = match *origin {
                    Origin::Feed(_) => {
                        feeds_so_far[placement[to]] += 1;
                        Some(Inlet::Feed(feeds_so_far[placement[to]] - 1))
                    }
                    Origin::Sent { section: from, port } => {
                        let actors =
                            [from, to].map(|section| self.stage(replica, placement[section]));
                        let [sending, receiving] =
                            self.link(&format!("`{name}`"), Traffic::Edge([from, to]), actors);
                        edges[from].outlets[port]
                            .extend(sending.map(|sending| Reader::new(sending, [from, to])));
                        receiving.map(Inlet::Link)
                    }
                };
                edges[to].inlets.extend(inlet);
            }
        }
        edges
    }

    fn link_ties(&self, replica: usize) -> Ties {
        let mut ties = Ties { at_owner: HashMap::new(), at_borrower: HashMap::new() };
        for holders in &self.topology.holders {
            for &borrower in &holders[1..] {
                let spec = self.spec(borrower);
                let actors = [holders[0], borrower]
                    .map(|(section, _)| self.updater(replica, self.topology.placement[section]));
                let value = format!("the tied weight `{}`", spec.name);
                let [owning, borrowing] = self.link(
                    &value,
                    Traffic::Tie { borrower, tensors: spec.uses.len() + 1 },
                    actors,
                );
                ties.at_owner.extend(owning.map(|port| (borrower, port)));
                ties.at_borrower.extend(borrowing.map(|port| (borrower, port)));
            }
        }
        ties
    }

    fn bucket_role(
        &self,
        device: &mut Device,
        replica: usize,
        section: usize,
        members: &Members,
        ties: &mut Ties,
    ) -> Result<BucketRole, Error> {
        let linked = "each tie is linked once";
        if members.is_borrowed {
            let (number, port) =
                (members.numbers[0], ties.at_borrower.remove(&(section, members.parameters[0])));
            let mut uses =
                self.topology.holders[number].iter().flat_map(|&holder| &self.spec(holder).uses);
            let changes_few_rows = uses.all(|&usage| usage == Usage::Sparse)
                && self.model.plan.parameters[number].update.keeps_idle_rows();
            return Ok(BucketRole::Borrower(
                port.expect(linked),
                if changes_few_rows { Contents::All } else { Contents::Blank },
            ));
        }
        let share = if self.is_sharded() { self.share(replica) } else { Share::WHOLE };
        let member = |&number: &usize| {
            let (plan, holders) =
                (&self.model.plan.parameters[number], &self.topology.holders[number]);
            let borrower =
                |holder: &Holder| (ties.at_owner.remove(holder).expect(linked), self.spec(*holder));
            let (spec, borrowers) =
                (self.spec(holders[0]), holders[1..].iter().map(borrower).collect());
            let mut owned = Owned::new(device, number, plan.clone(), spec, borrowers, share)
                .map_err(Error::start)?;
            if plan.has_master {
                owned.set_master(device, &self.initial(spec)?).map_err(Error::start)?;
            }
            Ok(owned)
        };
        members.numbers.iter().map(member).collect::<Result<_, _>>().map(BucketRole::Owner)
    }

    /// For each stage of one replica. Stage 0 is linked to each of the others.
    fn link_global_norms(&self, replica: usize) -> Vec<Option<GlobalNorm>> {
        let (plan, stages) = (self.model.plan, self.layout.stages);
        let mut ports: Vec<Vec<Port>> = (0..stages).map(|_| Vec::new()).collect();
        for stage in (1..stages).filter(|_| GlobalNorm::is_needed(plan)) {
            let actors = [0, stage].map(|stage| self.updater(replica, stage));
            let [at_first, at_other] = self.link("the gradient norms", Traffic::Norms, actors);
            ports[0].extend(at_first);
            ports[stage].extend(at_other);
        }
        let norm = |(stage, ports)| GlobalNorm::new(plan, self.share(replica), ports, stage == 0);
        ports.into_iter().enumerate().map(norm).collect()
    }

    fn share(&self, replica: usize) -> Share {
        Share { index: replica, count: self.layout.replicas }
    }

    /// For each replica of one stage, if gradients are reduced.
    fn link_replicas(&self, stage: usize) -> HashMap<usize, Box<dyn Replicas>> {
        let reduction = self.model.plan.reduction;
        let count = if reduction == Reduction::None { 0 } else { self.layout.replicas };
        if let Some((cluster, _)) = self.cluster
            && let Some(mut nccl) = self.nccl()
            && let Some(replica) = cluster.place().replica
        {
            if cluster.place().stage != stage {
                return HashMap::new();
            }
            let sums = Collective::new(nccl.collectives(), self.share(replica), self.is_sharded());
            return HashMap::from([(replica, Box::new(sums) as _)]);
        }
        let (mesh, value) = (Mesh::ends(count), Arc::<str>::from("gradients"));
        let port = |replica: usize, other: usize| {
            let peer = self.updater(other, stage);
            let link = match self.cluster {
                Some((cluster, engine)) => {
                    engine.link(cluster, &value, Traffic::Gradients, replica < other, peer)
                }
                None => Box::new(mesh(replica, other)),
            };
            Port { value: value.clone(), peer, link }
        };
        let exchange = |replica| -> (_, Box<dyn Replicas>) {
            let ports = (0..count).map(|other| (other != replica).then(|| port(replica, other)));
            (replica, Box::new(Exchange::new(replica, ports.collect(), self.is_sharded())))
        };
        (0..count)
            .filter(|&replica| self.is_here(self.updater(replica, stage)))
            .map(exchange)
            .collect()
    }
}
