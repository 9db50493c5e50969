//! A two-way link for one named value between two actors, in one process or in two.
//!
//! Messages arrive in order, and a send never blocks. A link has only as many buffers as its
//! actors made, and each that goes out comes back, or is replaced by a spare.
//!
//! It may import `schedule` and the plain types.

mod channel;
#[cfg(test)]
mod conformance;
mod mesh;
#[cfg(feature = "mpi")]
pub mod mpi;
pub mod nccl;
mod rate;
pub mod tcp;

pub use channel::Channel;
pub use mesh::Mesh;
pub use rate::LinkRate;
pub use tcp::Remote;

use crate::Actor;
use crate::error::Halt;
use crate::journal::Activity;
use crate::topology::Holder;
use crate::watch::Watch;
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use sternwheel_kernels::{Device, Span, Tensor};

/// Which message of a value this is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tag {
    /// The run of a table that it belongs to. Evaluations count as well as training steps.
    pub round: u64,
    pub microbatch: Option<usize>,
}

/// What of a tensor the other end needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    All,
    /// Only its shape: it is all zeros, or will be overwritten. It arrives as it is, or as zeros.
    Blank,
}

/// What a link between a first and a second actor carries in a step.
#[derive(Clone, Copy, Serialize)]
pub enum Traffic {
    /// A value of each microbatch, from one section at the first to another at the second.
    Edge([usize; 2]),
    /// This many accumulators and copies of a tied weight, from a borrower to its owner and back.
    Tie { borrower: Holder, tensors: usize },
    /// From a stage to stage 0, which is the first, and back.
    Norms,
    /// Both ways between two replicas.
    Gradients,
}

/// One end of a way to carry tensors. `awaited` says what a wait is for.
pub trait Link: Send {
    fn send(
        &self,
        device: &mut Device,
        tag: Tag,
        tensor: Tensor,
        contents: Contents,
    ) -> Result<(), Halt>;

    fn receive(
        &self,
        watch: &Watch,
        device: &mut Device,
        awaited: &dyn Fn() -> String,
    ) -> Result<(Tag, Tensor), Halt>;

    /// Says that a tensor that was received is finished with.
    fn release(&self, device: &mut Device, tensor: Tensor) -> Result<(), Halt>;

    /// Waits for such a release, and returns a buffer of any shape.
    fn reclaim(
        &self,
        watch: &Watch,
        device: &mut Device,
        awaited: &dyn Fn() -> String,
    ) -> Result<Tensor, Halt>;
}

/// A link, with the names that messages need.
pub struct Port {
    pub value: Arc<str>,
    pub peer: Actor,
    pub link: Box<dyn Link>,
}

impl Port {
    pub fn send(
        &self,
        Watch { journal, .. }: &Watch,
        device: &mut Device,
        tag: Tag,
        tensor: Tensor,
        contents: Contents,
    ) -> Result<(), Halt> {
        let bytes = if contents == Contents::All { Span::read(&tensor).bytes() } else { 0 };
        let (began, peer) = (journal.begin(device)?, self.peer);
        self.link.send(device, tag, tensor, contents)?;
        journal.count_sent(peer, bytes);
        journal.end(device, began, || Activity::Send { value: self.value.clone(), peer, bytes })
    }

    pub fn receive(
        &self,
        watch: &Watch,
        device: &mut Device,
        expected: Tag,
    ) -> Result<Tensor, Halt> {
        let (value, peer, began) = (&self.value, self.peer, watch.journal.begin(device)?);
        let (tag, mut tensor) =
            self.link.receive(watch, device, &|| match expected.microbatch {
                Some(microbatch) => format!("{value} of microbatch {microbatch} from {peer}"),
                None => format!("{value} from {peer}"),
            })?;
        if tag != expected {
            return Err(Halt::Failed(format!("{peer} sent {value} as {tag:?}, not {expected:?}")));
        }
        device.count(&mut tensor);
        watch.journal.end(device, began, || Activity::Receive { value: value.clone(), peer })?;
        Ok(tensor)
    }

    /// Takes back a buffer that the peer has finished with.
    pub fn reclaim(&self, watch: &Watch, device: &mut Device) -> Result<Tensor, Halt> {
        self.link.reclaim(watch, device, &|| {
            format!("{} to finish with an earlier {}", self.peer, self.value)
        })
    }
}
