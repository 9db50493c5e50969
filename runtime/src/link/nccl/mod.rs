//! Links between the GPUs of several processes, and what the other actors hold of their link actor.
//!
//! NCCL has no tags, its sends block, and it needs one launch order on each device. So actors only hand
//! their tensors to the [`NcclActor`], which launches them in a compiled [`order`]. Shapes and credits go
//! over TCP, ahead of the GPUs.
//!
//! It may import `link::tcp`, `schedule` and the plain types.

mod actor;
mod order;

pub use actor::{Membership, NcclActor};
pub use order::Counts;
#[cfg(test)]
pub use order::{Heading, Launch};

use super::{Awaited, Call, Contents, Link, Tag};
use crate::Purpose;
use crate::error::Halt;
use crate::link::tcp::frame::Frame;
use crate::link::tcp::line::{Connection, Line, Parcel};
use crate::schedule::Checked;
use crate::watch::Watch;
use crossbeam_channel::{Receiver, Sender, unbounded};
use std::mem;
use std::sync::Arc;
use sternwheel_kernels::{Device, Ready, Tensor, Transfer};

/// One end of a pair of channels. What bounds them is that a link has only so many buffers.
struct Duplex<Out, In>(Sender<Out>, Receiver<In>);

impl<Out, In> Duplex<Out, In> {
    fn pair() -> (Self, Duplex<In, Out>) {
        let (forth, back) = (unbounded(), unbounded());
        (Self(forth.0, back.1), Duplex(back.0, forth.1))
    }

    fn send(&self, message: Out) -> Result<(), Halt> {
        self.0.send(message).map_err(|_| Halt::Stopped)
    }
}

type Outgoing = (Tag, Tensor, Contents, Ready);
type Incoming = (Tag, Tensor, Ready);
/// Tensors that have been sent or released, for the next to arrive in or be reclaimed.
type Spares = Duplex<(Tensor, Ready), (Tensor, Ready)>;
type Request = (Transfer, Vec<Tensor>, Ready);
/// A round, its step, and what to launch in it.
type Assignment = (u64, u64, Vec<order::Launch>);

/// An actor's end of a link.
pub struct NcclLink {
    link_actor: Duplex<Outgoing, Incoming>,
    spares: Spares,
    credits: Arc<Line>,
    connection: Connection,
}

impl Link for NcclLink {
    fn send(&self, call: &mut Call, tensor: Tensor, contents: Contents) -> Result<(), Halt> {
        self.link_actor.send((call.tag, tensor, contents, call.device.ready()?))
    }

    fn receive(&self, call: &mut Call, awaited: Awaited) -> Result<(Tag, Tensor), Halt> {
        let (tag, tensor, ready) = call.watch.receive(&self.link_actor.1, awaited)?;
        call.device.follow(&ready)?;
        Ok((tag, tensor))
    }

    fn release(&self, call: &mut Call, tensor: Tensor) -> Result<(), Halt> {
        self.spares.send((tensor, call.device.ready()?))?;
        self.connection.post(Parcel::Bare(Frame::Credit(self.credits.id)));
        Ok(())
    }

    fn reclaim(&self, call: &mut Call, awaited: Awaited) -> Result<Tensor, Halt> {
        self.credits.credit(call.watch, awaited)?;
        let (tensor, ready) = call.watch.receive(&self.spares.1, awaited)?;
        call.device.follow(&ready)?;
        Ok(tensor)
    }
}

/// The gradient actor's hold on the link actor.
pub struct Collectives(Duplex<Request, (Vec<Tensor>, Ready)>);

impl Collectives {
    /// Does the same to each tensor, with the other replicas. It returns once that is queued.
    pub fn run(
        &self,
        watch: &Watch,
        device: &mut Device,
        transfer: Transfer,
        tensors: &mut [Tensor],
    ) -> Result<(), Halt> {
        self.0.send((transfer, tensors.iter_mut().map(mem::take).collect(), device.ready()?))?;
        let (back, ready) =
            watch.receive(&self.0.1, || "its link actor to launch a collective".into())?;
        tensors.iter_mut().zip(back).for_each(|(place, tensor)| *place = tensor);
        Ok(device.follow(&ready)?)
    }
}

/// The stage's hold on the link actor.
pub struct StepHandle {
    routes: Vec<order::Route>,
    counts: Counts,
    link_actor: Duplex<Assignment, ()>,
}

impl StepHandle {
    pub fn begin_step(
        &self,
        round: u64,
        step: u64,
        purpose: Purpose,
        table: &Checked,
    ) -> Result<(), Halt> {
        self.begin((round, step, order::compile(&self.routes, self.counts, table, purpose)))
    }

    pub(super) fn begin(&self, assignment: Assignment) -> Result<(), Halt> {
        self.link_actor.send(assignment)
    }

    /// Nothing that the step computed may be believed before this, because a transfer that is aborted
    /// lets the device go on without its tensor.
    pub fn finish_step(&self, watch: &Watch) -> Result<(), Halt> {
        watch.receive(&self.link_actor.1, || "its link actor to finish the step".into())
    }
}
