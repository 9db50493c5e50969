//! The link between actors of one process. Tensors move, so nothing is copied unless they change GPU.

use super::{Contents, Link, Tag};
use crate::error::Halt;
use crate::watch::Watch;
use crossbeam_channel::{Receiver, Sender, TrySendError, bounded};
use sternwheel_kernels::{Device, Ready, Tensor};

pub type Message = (Tag, Tensor, Ready);

/// One end of a way to pass messages within a process, which is all that a [`Link`] there needs.
pub trait Queue: Send {
    fn put(&self, message: Message) -> Result<(), Halt>;
    fn take(&self, watch: &Watch, awaited: &dyn Fn() -> String) -> Result<Message, Halt>;
}

pub struct Channel {
    outbox: Sender<Message>,
    inbox: Receiver<Message>,
}

impl Channel {
    /// Both ends, with room for `capacity` messages each way.
    pub fn pair(capacity: usize) -> [Self; 2] {
        let (forth, back) = (bounded(capacity), bounded(capacity));
        [Self { outbox: forth.0, inbox: back.1 }, Self { outbox: back.0, inbox: forth.1 }]
    }
}

impl Queue for Channel {
    fn put(&self, message: Message) -> Result<(), Halt> {
        match self.outbox.try_send(message) {
            Err(TrySendError::Full(_)) => Err(Halt::failed("a link overflowed")),
            // A peer that has failed in a later step needs nothing more for this one to finish.
            Ok(()) | Err(TrySendError::Disconnected(_)) => Ok(()),
        }
    }

    fn take(&self, watch: &Watch, awaited: &dyn Fn() -> String) -> Result<Message, Halt> {
        watch.receive(&self.inbox, awaited)
    }
}

impl<Q: Queue> Link for Q {
    fn send(&self, device: &mut Device, tag: Tag, tensor: Tensor, _: Contents) -> Result<(), Halt> {
        self.put((tag, tensor, device.ready()?))
    }

    fn receive(
        &self,
        watch: &Watch,
        device: &mut Device,
        awaited: &dyn Fn() -> String,
    ) -> Result<(Tag, Tensor), Halt> {
        let (tag, mut tensor, ready) = self.take(watch, awaited)?;
        device.receive(&mut tensor, &ready)?;
        Ok((tag, tensor))
    }

    fn release(&self, device: &mut Device, tensor: Tensor) -> Result<(), Halt> {
        self.send(device, Tag::default(), tensor, Contents::Blank)
    }

    fn reclaim(
        &self,
        watch: &Watch,
        device: &mut Device,
        awaited: &dyn Fn() -> String,
    ) -> Result<Tensor, Halt> {
        let (_, mut tensor, ready) = self.take(watch, awaited)?;
        device.reclaim(&mut tensor, &ready)?;
        Ok(tensor)
    }
}
