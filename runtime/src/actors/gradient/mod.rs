//! The gradient actor: it sums a parameter's uses, reduces among replicas, unscales, clips and
//! updates.
//!
//! It takes its stage's buckets in one fixed order, the same in every replica, whatever order they
//! arrive in. Every sum runs in program or replica order, so the layout changes no bit.
//!
//! Gradients are compressed in `message` or, over NCCL, in `collective`. Of the other actors, it may
//! import `feeder`.

mod buckets;
mod collective;
mod exchange;
mod global_norm;
mod mailbox;
mod message;
mod owned;
mod scaler;
mod tallies;

pub use buckets::{BUCKET_ELEMENTS, Bucket, Members, plan_buckets};
pub use collective::Collective;
pub use exchange::Exchange;
pub use global_norm::GlobalNorm;
pub use mailbox::{Mail, Mailbox, Reply};
pub use owned::{Owned, Share};
pub use scaler::Scaler;
pub use tallies::Tallies;

use crate::actors::feeder::Rates;
use crate::checkpoint::{Checkpoint, Progress, Snapshot};
use crate::cluster::TensorPart;
use crate::error::Halt;
use crate::journal::Activity;
use crate::link::{Call, Contents, Port};
use std::collections::BTreeMap;
use std::time::Duration;
use sternwheel_kernels::{DType, Device, DeviceError, Span, Tensor, UpdateScalars};
use sternwheel_stages::{Parameter, Tally};

/// Where the actor gets its buckets and leaves them.
pub trait BucketSource {
    fn take(&mut self, device: &mut Device, index: usize) -> Result<Bucket, Halt>;
    fn give_back(&mut self, device: &mut Device, index: usize, bucket: Bucket) -> Result<(), Halt>;
    /// That of all the stage's sections, with parameters by their positions in the update plan.
    fn tally(&mut self) -> Result<Tally, Halt> {
        Ok(Tally::default())
    }
}

/// The same stage of the other replicas.
pub trait Replicas: Send {
    /// Leaves the sum in each gradient or, if sharded, in this replica's piece of it. Every backward
    /// pass starts from the whole batch's count, so the sum is already the mean.
    fn sum(&mut self, call: &mut Call, members: &[Owned], bucket: &mut Bucket) -> Result<(), Halt>;

    /// After a sharded update, gives every replica the pieces that the others updated.
    fn gather_weights(
        &mut self,
        call: &mut Call,
        members: &[Owned],
        bucket: &mut Bucket,
    ) -> Result<(), Halt>;

    /// Adds up a small `f32` tensor in which each element is zero on all replicas but one.
    fn merge(&mut self, call: &mut Call, tensor: &mut Tensor) -> Result<(), Halt>;

    fn take_sent_bytes(&mut self) -> u64;
}

/// What the gradient actors decided about a step. They all decide alike.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Decision {
    /// The global norm, unscaled and before clipping, if it is measured.
    pub gradient_norm: Option<f64>,
    /// What the step's loss was multiplied by, if it is scaled.
    pub loss_scale: Option<f32>,
    /// Whether no weight changed: a gradient overflowed, nothing was counted, or the step was abandoned.
    pub skipped: bool,
    /// Whether a section called the step off.
    pub is_abandoned: bool,
}

/// What came of a step's update.
pub struct Update {
    pub decision: Decision,
    /// What is not finite, if that ends the job. The stage says so, unless it knows an earlier cause.
    pub fault: Option<String>,
    pub next_loss_scale: f32,
    /// The time that its device has worked since it last waited.
    pub busy: Duration,
    /// What went to other replicas.
    pub sent_bytes: u64,
}

/// What the actor does with one bucket.
pub enum BucketRole {
    Owner(Vec<Owned>),
    /// The bucket is one tied weight, which goes to its owner and comes back updated. The owner
    /// needs its contents only if an update changes few of its rows.
    Borrower(Port, Contents),
}

pub struct GradientActor {
    pub roles: Vec<BucketRole>,
    replicas: Option<Box<dyn Replicas>>,
    global_norm: Option<GlobalNorm>,
    /// How many updates there have been, not counting skipped ones.
    updates: u64,
    /// The step's different [`UpdateScalars`]. Most jobs have only one.
    scalars: Tensor,
    /// The `f32` stand-in for a 16-bit weight that has no master.
    widened: Tensor,
}

impl GradientActor {
    pub fn new(
        roles: Vec<BucketRole>,
        replicas: Option<Box<dyn Replicas>>,
        global_norm: Option<GlobalNorm>,
    ) -> Self {
        let (scalars, widened) = Default::default();
        Self { roles, replicas, global_norm, updates: 0, scalars, widened }
    }

    pub fn loss_scale(&self) -> f32 {
        self.global_norm.as_ref().and_then(GlobalNorm::loss_scale).unwrap_or(1.0)
    }

    /// Without tallies it waits for its device once, at the end. Until then, even a skip is decided on the device.
    pub fn step(
        &mut self,
        call: &mut Call,
        rates: &Rates,
        source: &mut impl BucketSource,
    ) -> Result<Update, Halt> {
        self.begin(call, rates)?;
        let (mut held, mut lent) = (Vec::new(), Vec::new());
        for index in 0..self.roles.len() {
            let mut bucket = source.take(call.device, index)?;
            match &self.roles[index] {
                BucketRole::Borrower(owner, contents) => {
                    let Parameter { value, gradients, rows } = bucket.remove(0);
                    lent.push((index, gradients.len(), rows));
                    gradients
                        .into_iter()
                        .try_for_each(|tensor| owner.send(call, tensor, Contents::All))?;
                    owner.send(call, value, *contents)?;
                }
                BucketRole::Owner(members) => {
                    for (member, parameter) in members.iter().zip(&mut bucket) {
                        member.sum_uses(call, parameter)?;
                    }
                    if let Some(replicas) = &mut self.replicas {
                        let activity = || Activity::Reduce { bucket: index };
                        call.record(activity, |call| replicas.sum(call, members, &mut bucket))?;
                    }
                    // Only a decision about the whole model makes a bucket wait for the others.
                    if let Some(global_norm) = &mut self.global_norm {
                        global_norm.measure(call, members, &bucket)?;
                        held.push((index, bucket));
                    } else {
                        self.apply(call, index, &mut bucket)?;
                        source.give_back(call.device, index, bucket)?;
                    }
                }
            }
            call.watch.beat()?;
        }
        let mut busy = Duration::ZERO;
        if let Some(global_norm) = &mut self.global_norm {
            let tally = global_norm.tallies.is_some().then(|| source.tally()).transpose()?;
            let scalars = Span::write(&mut self.scalars);
            let factors = (UpdateScalars::FACTOR..scalars.count()).step_by(UpdateScalars::LEN);
            let factors = factors.map(|at| scalars.slice(at..at + 1));
            busy = global_norm.decide(call, self.replicas.as_mut(), tally, factors)?;
        }
        for (index, mut bucket) in held {
            self.apply(call, index, &mut bucket)?;
            source.give_back(call.device, index, bucket)?;
        }
        for (index, uses, rows) in lent {
            let BucketRole::Borrower(owner, _) = &self.roles[index] else {
                unreachable!("it was lent")
            };
            let gradients = (0..uses).map(|_| owner.receive(call)).collect::<Result<_, _>>()?;
            let bucket = vec![Parameter { gradients, value: owner.receive(call)?, rows }];
            source.give_back(call.device, index, bucket)?;
        }
        busy += call.device.wait()?;
        let (decision, fault) = match &mut self.global_norm {
            Some(global_norm) => global_norm.conclude(owned(&mut self.roles)),
            None => Default::default(),
        };
        self.updates += u64::from(!decision.skipped);
        let sent_bytes = self.replicas.as_mut().map_or(0, |replicas| replicas.take_sent_bytes());
        Ok(Update { decision, fault, next_loss_scale: self.loss_scale(), busy, sent_bytes })
    }

    fn begin(&mut self, call: &mut Call, rates: &Rates) -> Result<(), Halt> {
        let tallies = self.global_norm.as_ref().and_then(|norm| norm.tallies.as_ref());
        let (mut known, mut rows) = (Vec::new(), Vec::new());
        for member in owned(&mut self.roles) {
            let (rate, update) =
                rates.of(member.number).unwrap_or((rates.usual, member.plan.update));
            let idle = tallies.map_or(0, |tallies| tallies.idle_updates(member.number));
            let count = self.updates.saturating_sub(idle) + 1;
            let row = known.iter().position(|&key| key == (update.rule, count, rate));
            member.this_step = (row.unwrap_or(known.len()), update);
            if row.is_none() {
                known.push((update.rule, count, rate));
                rows.extend(UpdateScalars::new(update.rule, count, rate as f32, 1.0).to_array());
            }
        }
        call.upload(&rows, &mut self.scalars)?;
        self.global_norm.as_mut().map_or(Ok(()), |global_norm| global_norm.begin(call))
    }

    fn apply(&mut self, call: &mut Call, index: usize, bucket: &mut Bucket) -> Result<(), Halt> {
        let BucketRole::Owner(members) = &mut self.roles[index] else {
            unreachable!("only owners update")
        };
        let stand_ins =
            members.iter().zip(&*bucket).map(|(member, parameter)| member.stand_in_len(parameter));
        call.device.resize(&mut self.widened, DType::F32, &[stand_ins.max().unwrap_or(0)])?;
        let scalars = Span::read(&self.scalars);
        let tallies = self.global_norm.as_ref().and_then(|norm| norm.tallies.as_ref());
        let (widened, mut launches) = (Span::write(&mut self.widened), Vec::new());
        for (member, parameter) in members.iter_mut().zip(&mut *bucket) {
            if !tallies.is_some_and(|tallies| tallies.skips(member.number)) {
                member.update(parameter, scalars, widened, &mut launches);
            }
        }
        call.record(
            || Activity::Update { bucket: index },
            |call| Ok(call.device.timed(|device| device.launch_together(&launches))??),
        )?;
        drop(launches);
        let is_sharded = members.iter().any(|member| member.share != Share::WHOLE);
        if let Some(replicas) = self.replicas.as_mut().filter(|_| is_sharded) {
            let activity = || Activity::Gather { bucket: index };
            call.record(activity, |call| replicas.gather_weights(call, members, bucket))?;
        }
        let mut pairs = members.iter().zip(bucket);
        pairs.try_for_each(|(member, parameter)| member.refresh_borrowers(call, parameter))
    }

    fn scaler(&mut self) -> Option<&mut Scaler> {
        self.global_norm.as_mut()?.scaler.as_mut()
    }

    fn tallies(&mut self) -> Option<&mut Tallies> {
        self.global_norm.as_mut()?.tallies.as_mut()
    }

    pub fn save(
        &mut self,
        device: &mut Device,
        snapshot: &mut Snapshot,
    ) -> Result<(), DeviceError> {
        snapshot.progress = Progress {
            updates: self.updates,
            loss_scaler: self.scaler().map(|scaler| scaler.state),
            idle_updates: self.tallies().map(|tallies| tallies.save()).unwrap_or_default(),
        };
        owned(&mut self.roles).try_for_each(|member| member.save(device, snapshot))
    }

    /// A job that scales its loss keeps its own scale if the checkpoint has none.
    pub fn restore(&mut self, device: &mut Device, checkpoint: &Checkpoint) -> Result<(), Halt> {
        let Progress { updates, loss_scaler, idle_updates } = checkpoint.progress();
        self.updates = updates;
        self.tallies().into_iter().for_each(|tallies| tallies.restore(&idle_updates));
        if let Some((scaler, saved)) = self.scaler().zip(loss_scaler) {
            scaler.state = saved;
        }
        owned(&mut self.roles).try_for_each(|member| member.restore(device, checkpoint))
    }

    /// A copy of this actor's parts of the master weights.
    pub fn masters(&mut self, device: &mut Device) -> Result<Vec<TensorPart>, DeviceError> {
        owned(&mut self.roles)
            .filter_map(|member| member.fetch_master(device).transpose())
            .collect()
    }

    /// Replaces the masters of those weights that are named, from whole `f32` tensors.
    pub fn set_masters(
        &mut self,
        device: &mut Device,
        weights: &BTreeMap<String, Tensor>,
    ) -> Result<(), DeviceError> {
        for member in owned(&mut self.roles) {
            if let Some(weight) = weights.get(&member.plan.name) {
                member.set_master(device, weight)?;
            }
        }
        Ok(())
    }
}

fn owned(roles: &mut [BucketRole]) -> impl Iterator<Item = &mut Owned> {
    roles.iter_mut().flat_map(|bucket_role| {
        if let BucketRole::Owner(members) = bucket_role { &mut members[..] } else { &mut [] }
    })
}
