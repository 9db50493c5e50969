//! The stage's side of its gradient actor: buckets go over as they become final, and come back
//! updated.

use crate::actors::feeder::Header;
use crate::actors::gradient::{Bucket, BucketSource, GradientActor, Mail, Members, Reply, Update};
use crate::error::Halt;
use crate::link::Call;
use crate::watch::Watch;
use crossbeam_channel::{Receiver, Sender, bounded};
use std::mem;
use std::sync::Arc;
use sternwheel_kernels::{Device, DeviceError};
use sternwheel_stages::{Parameters, Tally};

pub enum Handover {
    /// With no replicas there is nothing to overlap, so the actor borrows the stage's thread.
    Inline(Box<GradientActor>, Vec<Members>),
    Threaded(Threaded),
}

pub struct Threaded {
    buckets: Vec<Members>,
    /// For each hosted section and each of its parameters: its bucket, until it is released.
    unreleased: Vec<Vec<Option<usize>>>,
    /// For each bucket, the members not yet released.
    missing: Vec<usize>,
    has_tally: bool,
    outbox: Sender<Mail>,
    inbox: Receiver<Reply>,
}

/// The stage's own weights, for an actor on its thread.
struct StageWeights<'a>(&'a [Members], &'a mut [Parameters]);

impl BucketSource for StageWeights<'_> {
    fn take(&mut self, _: &mut Device, index: usize) -> Result<Bucket, Halt> {
        Ok(self.0[index].take(&mut self.1[self.0[index].section]))
    }

    fn give_back(&mut self, _: &mut Device, index: usize, bucket: Bucket) -> Result<(), Halt> {
        self.0[index].put(&mut self.1[self.0[index].section], bucket);
        Ok(())
    }

    fn tally(&mut self) -> Result<Tally, Halt> {
        let each = Vec::from_iter(self.1.iter_mut().map(|weights| mem::take(&mut weights.tally)));
        let used = self.0.iter().flat_map(|members| {
            let (used, pairs) = (&each[members.section].used, members.parameters.iter());
            pairs.zip(&members.numbers).filter(|(index, _)| used.contains(index))
        });
        Ok(Tally {
            used: used.map(|(_, &number)| number).collect(),
            count: each.iter().map(|tally| tally.count).sum(),
            is_abandoned: each.iter().any(|tally| tally.is_abandoned),
        })
    }
}

impl Handover {
    pub fn threaded(
        buckets: Vec<Members>,
        weights: &[Parameters],
        has_tally: bool,
        outbox: Sender<Mail>,
        inbox: Receiver<Reply>,
    ) -> Self {
        let unreleased = weights.iter().map(|weights| vec![None; weights.values.len()]).collect();
        Self::Threaded(Threaded {
            missing: vec![0; buckets.len()],
            buckets,
            unreleased,
            has_tally,
            outbox,
            inbox,
        })
    }

    pub fn begin_step(&mut self, header: &Arc<Header>) -> Result<(), Halt> {
        let Self::Threaded(this) = self else { return Ok(()) };
        for (index, members) in this.buckets.iter().enumerate() {
            this.missing[index] = members.parameters.len();
            for &parameter in &members.parameters {
                this.unreleased[members.section][parameter] = Some(index);
            }
        }
        this.outbox.send(Mail::Begin(header.clone())).map_err(|_| Halt::Stopped)
    }

    /// Has the actor do something between steps, with its own device.
    pub fn visit<T: Send + 'static>(
        &mut self,
        watch: &Watch,
        device: &mut Device,
        task: impl FnOnce(&mut GradientActor, &mut Device) -> Result<T, Halt> + Send + 'static,
    ) -> Result<T, Halt> {
        let this = match self {
            Self::Inline(actor, _) => return task(actor, device),
            Self::Threaded(this) => this,
        };
        let (reply, answer) = bounded(1);
        let mail = Mail::Task(Box::new(move |actor, device| drop(reply.send(task(actor, device)))));
        this.outbox.send(mail)?;
        watch.receive(&answer, || "its gradient actor to read or write its state".into())?
    }

    /// Notes that a parameter's gradient is final, and sends its bucket if that completes it.
    pub fn release(
        &mut self,
        device: &mut Device,
        section: usize,
        weights: &mut Parameters,
        parameter: usize,
    ) -> Result<(), DeviceError> {
        let Self::Threaded(this) = self else { return Ok(()) };
        let Some(index) = this.unreleased[section][parameter].take() else { return Ok(()) };
        this.missing[index] -= 1;
        if this.missing[index] == 0 {
            let (ready, bucket) = (device.ready()?, this.buckets[index].take(weights));
            // If the actor is gone, `finish_step` finds out.
            let _ = this.outbox.send(Mail::Bucket(index, bucket, ready));
        }
        Ok(())
    }

    pub fn release_all(
        &mut self,
        device: &mut Device,
        section: usize,
        weights: &mut Parameters,
    ) -> Result<(), DeviceError> {
        (0..weights.values.len())
            .try_for_each(|parameter| self.release(device, section, weights, parameter))
    }

    /// Returns when every weight is updated and back, and the device has done all its work.
    pub fn finish_step(
        &mut self,
        watch: &Watch,
        header: &Header,
        device: &mut Device,
        weights: &mut [Parameters],
    ) -> Result<Update, Halt> {
        // A replica with no samples ran no action, but still takes part in the reduction.
        for (section, weights) in weights.iter_mut().enumerate() {
            self.release_all(device, section, weights)?;
        }
        if let Self::Threaded(this) = self
            && this.has_tally
        {
            this.outbox.send(Mail::Tally(StageWeights(&this.buckets, weights).tally()?))?;
        }
        match self {
            Self::Inline(actor, buckets) => actor.step(
                &mut Call { watch, device, tag: header.tag() },
                &header.rates,
                &mut StageWeights(buckets, weights),
            ),
            Self::Threaded(this) => loop {
                match watch.receive(&this.inbox, || "its weights from its gradient actor".into())? {
                    Reply::Bucket(index, bucket, ready) => {
                        device.follow(&ready)?;
                        StageWeights(&this.buckets, weights).give_back(device, index, bucket)?
                    }
                    Reply::Done(update) => {
                        return Ok(Update { busy: update.busy + device.wait()?, ..update });
                    }
                }
            },
        }
    }
}
