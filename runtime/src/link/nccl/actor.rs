//! The link actor for NCCL: the one thread, and the one stream, on which a device launches transfers.
//!
//! It never waits in the driver or in NCCL while a transfer is under way. It polls instead, so that it sees NCCL's
//! errors. Another thread can still hold it up there, by loading a kernel, since that waits for the transfers. So
//! a thread that makes no other call aborts them when the job ends.

use super::order::{Counts, Heading, Launch, Route};
use super::{
    Assignment, Collectives, Duplex, Incoming, NcclLink, Outgoing, Request, Spares, StepHandle,
};
use crate::Actor;
use crate::error::Halt;
use crate::journal::Activity;
use crate::link::tcp::frame::{Form, Frame, LineId};
use crate::link::tcp::line::{Arrival, Connection, Line, Parcel};
use crate::link::{Call, Contents, Tag, Traffic};
use crate::watch::{GLANCE, Watch};
use crossbeam_channel::{Receiver, Sender, TryRecvError, bounded, unbounded};
use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};
use std::thread;
use sternwheel_kernels::{
    Communicator, DType, Device, DeviceError, Gpu, Kernel, Nccl, Ready, Span, Tensor, Transfer,
};

/// The communicators of a device: with its replica's stages, and with its stage's replicas.
const STAGES: usize = 0;
const REPLICAS: usize = 1;

/// A place in a communicator.
pub struct Membership {
    pub invitation: Vec<u8>,
    pub member: usize,
    pub size: usize,
}

/// The link actor's end of a link.
struct Endpoint {
    route: Route,
    value: String,
    peer: Actor,
    actor: Duplex<Incoming, Outgoing>,
    spares: Spares,
    announcements: Arc<Line>,
    connection: Connection,
    /// No spare holds anything but zeros beyond this many bytes.
    largest: usize,
}

#[derive(Default)]
struct Communicators([OnceLock<Communicator>; 2]);

impl Communicators {
    /// Both at once, because an abort may wait for the whole GPU, and so for the other's transfers.
    fn abort(&self) {
        let abort = |among: usize| self.0[among].get().map(Communicator::abort);
        thread::scope(|scope| {
            let helper = thread::Builder::new().spawn_scoped(scope, || abort(STAGES));
            abort(REPLICAS);
            let _ = helper.inspect_err(|_| _ = abort(STAGES));
        });
    }

    fn have_settled(&self) -> Result<bool, DeviceError> {
        self.0
            .iter()
            .filter_map(OnceLock::get)
            .try_fold(true, |all, comm| Ok(comm.has_settled()? && all))
    }

    fn until(
        &self,
        watch: &Watch,
        holds: impl Fn() -> Result<bool, DeviceError>,
        awaited: &str,
    ) -> Result<(), Halt> {
        // An abort also ends transfers, so it must not have come in between.
        let is_done = || Ok::<_, Halt>(self.have_settled()? && holds()? && self.have_settled()?);
        watch.until(|| Ok(is_done()?.then_some(())), || awaited.into())
    }

    fn take<T>(
        &self,
        watch: &Watch,
        mailbox: &Receiver<T>,
        awaited: impl Fn() -> String,
    ) -> Result<T, Halt> {
        let attempt = || match mailbox.try_recv() {
            Err(TryRecvError::Empty) => Ok(self.have_settled().map(|_| None)?),
            result => result.map(Some).map_err(|_| Halt::Stopped),
        };
        watch.until(attempt, awaited)
    }

    fn launch(
        &self,
        call: &mut Call,
        among: usize,
        group: &[(Transfer, Span)],
    ) -> Result<(), Halt> {
        call.device.transfer(self.0[among].get().expect("there are peers"), group)?;
        self.until(call.watch, || Ok(true), "NCCL to launch a transfer")
    }

    fn drain(&self, watch: &Watch, device: &Device) -> Result<(), Halt> {
        self.until(watch, || device.is_idle(), "its NCCL transfers to end")
    }
}

impl Drop for NcclActor {
    /// Before its fields, because freeing a tensor waits for the transfers.
    fn drop(&mut self) {
        self.communicators.abort();
    }
}

pub struct NcclActor {
    communicators: Arc<Communicators>,
    device: Device,
    gpu: Gpu,
    memberships: [Option<Membership>; 2],
    endpoints: Vec<Endpoint>,
    /// What it is launching, which must outlive an abort too.
    in_hand: Vec<Tensor>,
    stage: Option<Duplex<(), Assignment>>,
    gradient_actor: Option<Duplex<(Vec<Tensor>, Ready), Request>>,
}

impl NcclActor {
    pub fn new(gpu: &Gpu, memberships: [Option<Membership>; 2]) -> Result<Self, DeviceError> {
        let (communicators, device) = (Arc::default(), Device::cuda(gpu, false)?);
        let (endpoints, in_hand, stage, gradient_actor) = Default::default();
        Ok(Self {
            communicators,
            device,
            gpu: gpu.clone(),
            memberships,
            endpoints,
            in_hand,
            stage,
            gradient_actor,
        })
    }

    /// One end of a link to another stage of this replica.
    pub fn link(
        &mut self,
        connection: &Connection,
        id: LineId,
        value: &str,
        peer: Actor,
        traffic: Traffic,
        is_first: bool,
    ) -> NcclLink {
        let ((link_actor, actor), (keep, spares)) = (Duplex::pair(), unbounded());
        self.endpoints.push(Endpoint {
            route: Route { id, traffic, is_first },
            value: value.into(),
            peer,
            actor,
            spares: Duplex(keep.clone(), spares.clone()),
            announcements: connection.lines.get(id),
            connection: connection.clone(),
            largest: 0,
        });
        NcclLink {
            link_actor,
            spares: Duplex(keep, spares),
            credits: connection.lines.get(id ^ 1),
            connection: connection.clone(),
        }
    }

    pub fn collectives(&mut self) -> Collectives {
        let (theirs, own) = Duplex::pair();
        self.gradient_actor = Some(own);
        Collectives(theirs)
    }

    /// Once all the links are made.
    pub fn nccl_steps(&mut self, counts: Counts) -> StepHandle {
        let (link_actor, own) = Duplex::pair();
        self.stage = Some(own);
        StepHandle {
            routes: self.endpoints.iter().map(|endpoint| endpoint.route).collect(),
            counts,
            link_actor,
        }
    }

    pub fn run(&mut self, watch: &Watch, reached: &Sender<()>) -> Result<(), Halt> {
        let (communicators, seen, (_running, ended)) =
            (self.communicators.clone(), watch.clone(), bounded::<()>(0));
        let abort_on_stop = move || {
            while ended.recv_timeout(GLANCE).is_err_and(|end| end.is_timeout()) {
                seen.check().unwrap_or_else(|_| communicators.abort());
            }
        };
        thread::Builder::new()
            .name("sw-abort".into())
            .spawn(abort_on_stop)
            .map_err(Halt::failed)?;
        self.connect(watch)?;
        let _ = reached.send(());
        let stage = self.stage.as_ref().expect("it has a stage");
        let stage = Duplex(stage.0.clone(), stage.1.clone());
        while let Some((round, step, launches)) = watch.idle(&stage.1) {
            watch.begin_step(step);
            for launch in launches {
                match launch {
                    Launch::Group(group) => self.trade(watch, &group)?,
                    Launch::Collective => self.collect(watch)?,
                }
                watch.beat()?;
            }
            self.communicators.drain(watch, &self.device)?;
            watch.journal.hand_in(&mut self.device, round, step)?;
            stage.send(())?;
        }
        Ok(())
    }

    /// Peers connect when they first trade, so everything is tried once before step 1.
    fn connect(&mut self, watch: &Watch) -> Result<(), Halt> {
        let Self { communicators, device, in_hand, .. } = self;
        let (nccl, peers) = (
            Nccl::load()?,
            BTreeSet::from_iter(self.endpoints.iter().map(|endpoint| endpoint.peer.stage)),
        );
        let trials = [
            vec![Vec::from_iter(
                peers.iter().flat_map(|&peer| [Transfer::Send(peer), Transfer::Receive(peer)]),
            )],
            [Transfer::Sum, Transfer::SumPieces, Transfer::GatherPieces]
                .map(|transfer| vec![transfer])
                .into(),
        ];
        for (among, groups) in trials.into_iter().enumerate() {
            let Some(Membership { invitation, member, size }) = &self.memberships[among] else {
                continue;
            };
            let _ = communicators.0[among]
                .set(Communicator::join(&nccl, &self.gpu, invitation, *member, *size)?);
            communicators.until(watch, || Ok(true), "the other ranks to join NCCL")?;
            for group in groups {
                *in_hand = group
                    .iter()
                    .map(|_| device.zeros(DType::F32, &[*size]))
                    .collect::<Result<_, _>>()?;
                let group =
                    Vec::from_iter(group.into_iter().zip(in_hand.iter_mut().map(Span::write)));
                communicators.launch(&mut Call::untagged(watch, device), among, &group)?;
                communicators.drain(watch, device)?;
            }
        }
        in_hand.clear();
        Ok(())
    }

    fn trade(&mut self, watch: &Watch, group: &[(usize, Heading)]) -> Result<(), Halt> {
        // A peer may be waiting to hear of these before it announces its own.
        let sends_first = [Heading::Out, Heading::In]
            .into_iter()
            .flat_map(|heading| group.iter().filter(move |entry| entry.1 == heading));
        let mut messages = Vec::new();
        for &(endpoint, heading) in sends_first {
            let peer = self.endpoints[endpoint].peer.stage;
            let ((tag, contents), transfer) = match heading {
                Heading::Out => (self.announce(watch, endpoint)?, Transfer::Send(peer)),
                Heading::In => (self.make_room(watch, endpoint)?, Transfer::Receive(peer)),
            };
            messages.push((
                endpoint,
                heading,
                tag,
                (contents == Contents::All).then_some(transfer),
            ));
        }
        let spans = self.in_hand.iter_mut().map(Span::write);
        let transfers = Vec::from_iter(
            messages.iter().zip(spans).filter_map(|(message, span)| Some((message.3?, span))),
        );
        let call = &mut Call::untagged(watch, &mut self.device);
        let activity = || Activity::Transfer { tensors: transfers.len() };
        call.record(activity, |call| self.communicators.launch(call, STAGES, &transfers))?;
        // An actor that has stopped takes nothing, and the tensor stays until the abort.
        for (endpoint, heading, tag, _) in messages {
            let (Endpoint { actor, spares, .. }, ready, tensor) =
                (&self.endpoints[endpoint], self.device.ready()?, self.in_hand.remove(0));
            let refused = match heading {
                Heading::Out => spares.0.send((tensor, ready)).err().map(|error| error.0.0),
                Heading::In => actor.0.send((tag, tensor, ready)).err().map(|error| error.0.1),
            };
            if let Some(tensor) = refused {
                self.in_hand.push(tensor);
                return Err(Halt::Stopped);
            }
        }
        Ok(())
    }

    /// Takes an actor's next tensor in hand, and tells the peer what is coming.
    fn announce(&mut self, watch: &Watch, endpoint: usize) -> Result<(Tag, Contents), Halt> {
        let Endpoint { route, value, peer, actor, connection, largest, .. } =
            &mut self.endpoints[endpoint];
        let (tag, tensor, contents, ready) = self
            .communicators
            .take(watch, &actor.1, || format!("{value}, to send it to {peer}"))?;
        let form = Form::of(tag, &tensor);
        *largest = Span::read(&tensor).bytes().max(*largest);
        self.in_hand.push(tensor);
        connection.post(Parcel::Bare(match contents {
            Contents::All => Frame::Announcement(route.id, form),
            Contents::Blank => Frame::Blank(route.id, form),
        }));
        self.device.follow(&ready)?;
        Ok((tag, contents))
    }

    /// Takes a buffer in hand for what the peer announces next.
    fn make_room(&mut self, watch: &Watch, endpoint: usize) -> Result<(Tag, Contents), Halt> {
        let Self { communicators, device, in_hand, .. } = self;
        let Endpoint { value, peer, spares, announcements, largest, .. } =
            &mut self.endpoints[endpoint];
        let (form, contents) = loop {
            match communicators
                .take(watch, &announcements.inbox, || format!("{value} from {peer}"))?
            {
                Arrival::Announcement(form) => break (form, Contents::All),
                Arrival::Blank(form) => break (form, Contents::Blank),
                Arrival::Left => {}
                _ => {
                    return Err(Halt::Failed(format!(
                        "something else came in place of {value} from {peer}"
                    )));
                }
            }
        };
        let (spare, ready) = spares.1.try_recv().ok().unzip();
        let tensor = in_hand.push_mut(spare.unwrap_or_default());
        ready.iter().try_for_each(|ready| device.follow(ready))?;
        *largest = (form.shape.iter().product::<usize>() * form.dtype.size()).max(*largest);
        if device.would_grow(tensor, *largest) {
            communicators.drain(watch, device)?;
        }
        device.make_room(tensor, *largest)?;
        // Zeros beyond its end too, because a sparse accumulator grows into that room.
        if contents == Contents::Blank {
            device.launch(&Kernel::Zero, &[], &[Span::write(tensor)])?;
        }
        device.resize(tensor, form.dtype, &form.shape)?;
        Ok((form.tag, contents))
    }

    fn collect(&mut self, watch: &Watch) -> Result<(), Halt> {
        let actor = self.gradient_actor.as_ref().expect("the order counts its collectives");
        let (transfer, ready);
        (transfer, self.in_hand, ready) = self
            .communicators
            .take(watch, &actor.1, || "its gradient actor's next collective".into())?;
        self.device.follow(&ready)?;
        let group =
            Vec::from_iter(self.in_hand.iter_mut().map(|tensor| (transfer, Span::write(tensor))));
        let call = &mut Call::untagged(watch, &mut self.device);
        let activity = || Activity::Collective;
        call.record(activity, |call| self.communicators.launch(call, REPLICAS, &group))?;
        let ready = self.device.ready()?;
        actor.0.send((std::mem::take(&mut self.in_hand), ready)).map_err(|refused| {
            self.in_hand = refused.0.0;
            Halt::Stopped
        })
    }
}
