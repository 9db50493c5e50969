//! A two-way link for one named value between two actors, in one process or in two.
//!
//! Messages arrive in order, and a send never blocks. A link has only as many buffers as its
//! actors made, and each that goes out comes back, or is replaced by a spare.
//!
//! It may import `schedule` and the plain types.

mod call;
mod channel;
#[cfg(test)]
mod conformance;
mod mesh;
#[cfg(feature = "mpi")]
pub mod mpi;
pub mod nccl;
mod rate;
pub mod tcp;

pub use call::Call;
pub use channel::Channel;
pub use mesh::Mesh;
pub use rate::LinkRate;
pub use tcp::Remote;

use crate::Actor;
use crate::error::Halt;
use crate::journal::Activity;
use crate::topology::Holder;
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use sternwheel_kernels::{Span, Tensor};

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

/// Says what a wait is for, if it comes to an error.
pub type Awaited<'a> = &'a dyn Fn() -> String;

/// One end of a way to carry tensors.
pub trait Link: Send {
    fn send(&self, call: &mut Call, tensor: Tensor, contents: Contents) -> Result<(), Halt>;

    fn receive(&self, call: &mut Call, awaited: Awaited) -> Result<(Tag, Tensor), Halt>;

    /// Says that a tensor that was received is finished with.
    fn release(&self, call: &mut Call, tensor: Tensor) -> Result<(), Halt>;

    /// Waits for such a release, and returns a buffer of any shape.
    fn reclaim(&self, call: &mut Call, awaited: Awaited) -> Result<Tensor, Halt>;
}

/// A link, with the names that messages need.
pub struct Port {
    pub value: Arc<str>,
    pub peer: Actor,
    pub link: Box<dyn Link>,
}

impl Port {
    pub fn send(&self, call: &mut Call, tensor: Tensor, contents: Contents) -> Result<(), Halt> {
        let bytes = if contents == Contents::All { Span::read(&tensor).bytes() } else { 0 };
        let activity = || Activity::Send { value: self.value.clone(), peer: self.peer, bytes };
        call.record(activity, |call| self.link.send(call, tensor, contents))?;
        call.watch.journal.count_sent(self.peer, bytes);
        Ok(())
    }

    pub fn receive(&self, call: &mut Call) -> Result<Tensor, Halt> {
        let (value, peer, expected) = (&self.value, self.peer, call.tag);
        let awaited = || match expected.microbatch {
            Some(microbatch) => format!("{value} of microbatch {microbatch} from {peer}"),
            None => format!("{value} from {peer}"),
        };
        let activity = || Activity::Receive { value: value.clone(), peer };
        let (tag, mut tensor) = call.record(activity, |call| self.link.receive(call, &awaited))?;
        if tag != expected {
            return Err(Halt::Failed(format!("{peer} sent {value} as {tag:?}, not {expected:?}")));
        }
        call.device.count(&mut tensor);
        Ok(tensor)
    }

    /// Takes back a buffer that the peer has finished with.
    pub fn reclaim(&self, call: &mut Call) -> Result<Tensor, Halt> {
        self.link
            .reclaim(call, &|| format!("{} to finish with an earlier {}", self.peer, self.value))
    }
}
