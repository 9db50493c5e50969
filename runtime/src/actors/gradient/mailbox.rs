//! A gradient actor on a thread of its own, where it reduces while the backward pass still runs.

use super::{Bucket, BucketSource, Call, GradientActor, Update};
use crate::actors::feeder::Header;
use crate::error::Halt;
use crate::watch::Watch;
use crossbeam_channel::{Receiver, Sender};
use std::collections::BTreeMap;
use std::sync::Arc;
use sternwheel_kernels::{Device, Ready};
use sternwheel_stages::Tally;

type Task = Box<dyn FnOnce(&mut GradientActor, &mut Device) + Send>;

/// From a stage to its gradient actor.
pub enum Mail {
    Begin(Arc<Header>),
    Bucket(usize, Bucket, Ready),
    /// After the last bucket, if the plan has a use for it.
    Tally(Tally),
    /// Something to do between steps.
    Task(Task),
}

/// From the gradient actor back.
pub enum Reply {
    Bucket(usize, Bucket, Ready),
    Done(Update),
}

pub struct Mailbox {
    pub actor: GradientActor,
    pub device: Device,
    pub inbox: Receiver<Mail>,
    pub outbox: Sender<Reply>,
}

struct MailedBuckets<'a> {
    watch: &'a Watch,
    inbox: &'a Receiver<Mail>,
    outbox: &'a Sender<Reply>,
    /// Buckets that came before their turn.
    early: BTreeMap<usize, (Bucket, Ready)>,
}

impl BucketSource for MailedBuckets<'_> {
    fn take(&mut self, device: &mut Device, index: usize) -> Result<Bucket, Halt> {
        loop {
            if let Some((bucket, ready)) = self.early.remove(&index) {
                device.follow(&ready)?;
                return Ok(bucket);
            }
            match self.watch.receive(self.inbox, || format!("bucket {index} from its stage"))? {
                Mail::Bucket(index, bucket, ready) => self.early.insert(index, (bucket, ready)),
                _ => unreachable!("a stage ends one step before it begins the next"),
            };
        }
    }

    fn give_back(&mut self, device: &mut Device, index: usize, bucket: Bucket) -> Result<(), Halt> {
        self.outbox.send(Reply::Bucket(index, bucket, device.ready()?)).map_err(|_| Halt::Stopped)
    }

    fn tally(&mut self) -> Result<Tally, Halt> {
        match self.watch.receive(self.inbox, || "the tally from its stage".into())? {
            Mail::Tally(tally) => Ok(tally),
            _ => unreachable!("it follows the last bucket"),
        }
    }
}

impl Mailbox {
    pub fn run(&mut self, watch: &Watch) -> Result<(), Halt> {
        let mut buckets = MailedBuckets {
            watch,
            inbox: &self.inbox,
            outbox: &self.outbox,
            early: BTreeMap::new(),
        };
        while let Some(mail) = watch.idle(&self.inbox) {
            let reply = match mail {
                Mail::Begin(header) => {
                    watch.begin_step(header.step);
                    let call = &mut Call { watch, device: &mut self.device, tag: header.tag() };
                    let update = self.actor.step(call, &header.rates, &mut buckets)?;
                    watch.journal.hand_in(&mut self.device, header.round, header.step)?;
                    Reply::Done(update)
                }
                Mail::Task(task) => {
                    task(&mut self.actor, &mut self.device);
                    continue;
                }
                _ => unreachable!("a step takes all that belongs to it"),
            };
            self.outbox.send(reply)?;
        }
        Ok(())
    }
}
