//! The link between actors of one process. Tensors move, so nothing is copied unless they change GPU.

use super::{Awaited, Call, Contents, Link, Tag};
use crate::error::Halt;
use crate::watch::Watch;
use crossbeam_channel::{Receiver, Sender, TrySendError, bounded};
use sternwheel_kernels::{Ready, Tensor};

pub type Message = (Tag, Tensor, Ready);

/// One end of a way to pass messages within a process, which is all that a [`Link`] there needs.
pub trait Queue: Send {
    fn put(&self, message: Message) -> Result<(), Halt>;
    fn take(&self, watch: &Watch, awaited: Awaited) -> Result<Message, Halt>;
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

    fn take(&self, watch: &Watch, awaited: Awaited) -> Result<Message, Halt> {
        watch.receive(&self.inbox, awaited)
    }
}

impl<Q: Queue> Link for Q {
    fn send(&self, call: &mut Call, tensor: Tensor, _: Contents) -> Result<(), Halt> {
        self.put((call.tag, tensor, call.device.ready()?))
    }

    fn receive(&self, call: &mut Call, awaited: Awaited) -> Result<(Tag, Tensor), Halt> {
        let (tag, mut tensor, ready) = self.take(call.watch, awaited)?;
        call.device.receive(&mut tensor, &ready)?;
        Ok((tag, tensor))
    }

    fn release(&self, call: &mut Call, tensor: Tensor) -> Result<(), Halt> {
        self.send(call, tensor, Contents::Blank)
    }

    fn reclaim(&self, call: &mut Call, awaited: Awaited) -> Result<Tensor, Halt> {
        let (_, mut tensor, ready) = self.take(call.watch, awaited)?;
        call.device.reclaim(&mut tensor, &ready)?;
        Ok(tensor)
    }
}
