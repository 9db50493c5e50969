//! Makes the links to other processes, with whatever carries their tensors.

use crate::actors::supervisor::Supervisor;
use crate::cluster::{Choice, Cluster, Topic, Transport, World};
use crate::error::{CallError, Halt, Role};
use crate::link::nccl::{Membership, NcclActor};
use crate::link::tcp::frame::encode;
use crate::link::{Link, Remote, Traffic};
use crate::watch::Watch;
use crate::{Actor, Error, Hardware};
use crossbeam_channel::{Receiver, bounded};
use std::cell::RefCell;
use std::time::{Duration, Instant};
use sternwheel_kernels::{Gpu, Nccl};
use xxhash_rust::xxh3::xxh3_64;

/// A library may see a peer's death, or its abort, before the supervisor has heard the cause.
const ECHO: Duration = Duration::from_millis(500);

/// NCCL's abort joins threads that poll twice a second, and a process must not end before it has.
const NCCL_GRACE: Duration = Duration::from_secs(5);

/// Holds a link actor's failure back, and drops it if the job ends for another reason meanwhile.
fn unless_echo(halt: Halt, watch: &Watch) -> Halt {
    let started = Instant::now();
    let is_due = || Ok((matches!(halt, Halt::Stopped) || started.elapsed() > ECHO).then_some(()));
    watch.until(is_due, || "a transfer that has failed".into()).err().unwrap_or(halt)
}

pub enum Engine {
    Tcp,
    #[cfg(feature = "mpi")]
    Mpi(crate::link::mpi::MpiActor),
    Nccl(Box<RefCell<NcclActor>>),
}

impl Engine {
    /// All ranks call it, and get the same choice or the same refusal.
    pub fn agree_on(
        cluster: &Cluster,
        watch: &Watch,
        world: &World,
        hardware: &Hardware,
    ) -> Result<(Choice, Self), CallError> {
        let choice = cluster.choose_transport(watch, world, hardware)?.map_err(Error::Start)?;
        let engine = match choice.transport {
            Transport::Tcp => Self::Tcp,
            #[cfg(feature = "mpi")]
            Transport::Mpi => Self::Mpi(crate::link::mpi::MpiActor::new(
                cluster.rank,
                cluster.devices.len(),
                cluster.neighbours(),
            )),
            #[cfg(not(feature = "mpi"))]
            Transport::Mpi => unreachable!("no rank offered it"),
            Transport::Nccl => {
                let gpu = hardware.first_gpu().expect("it was offered");
                Self::Nccl(Box::new(invite_to_nccl(cluster, watch, gpu)?.into()))
            }
        };
        Ok((choice, engine))
    }

    /// The first or the second end of a value's link.
    pub fn link(
        &self,
        cluster: &Cluster,
        value: &str,
        traffic: Traffic,
        is_first: bool,
        peer: Actor,
    ) -> Box<dyn Link> {
        // The top bit keeps it off the lines that are not links.
        let (id, rank) = (xxh3_64(&encode(&(value, traffic))) | 1 << 63, cluster.rank_of(peer));
        match self {
            Self::Tcp => Box::new(Remote::new(cluster.connection(rank), id)),
            #[cfg(feature = "mpi")]
            Self::Mpi(post) => Box::new(Remote::new(post.connection(rank), id)),
            Self::Nccl(nccl) => Box::new(nccl.borrow_mut().link(
                cluster.connection(rank),
                id,
                value,
                peer,
                traffic,
                is_first,
            )),
        }
    }

    pub fn nccl(&self) -> Option<&RefCell<NcclActor>> {
        if let Self::Nccl(nccl) = self { Some(nccl) } else { None }
    }

    /// Starts its link actor, if it has one. A message comes when that has reached its peers.
    pub fn start(self, place: Actor, supervisor: &mut Supervisor) -> Result<Receiver<()>, Error> {
        let ((reached, news), actor) = (bounded(1), Actor { role: Role::Link, ..place });
        match self {
            Self::Tcp => reached.send(()).map_err(Error::start),
            #[cfg(feature = "mpi")]
            Self::Mpi(post) => {
                supervisor.spawn(actor, false, (post, reached), |(post, reached), watch| {
                    post.run(watch, reached).map_err(|halt| unless_echo(halt, watch))
                })
            }
            Self::Nccl(nccl) => {
                supervisor.grace = NCCL_GRACE;
                let state = (nccl.into_inner(), reached);
                supervisor.spawn(actor, false, state, |(nccl, reached), watch| {
                    nccl.run(watch, reached).map_err(|halt| unless_echo(halt, watch))
                })
            }
        }?;
        Ok(news)
    }
}

/// The first member of each communicator invites the others, by way of rank 0.
fn invite_to_nccl(cluster: &Cluster, watch: &Watch, gpu: &Gpu) -> Result<NcclActor, CallError> {
    let (place, layout) = (cluster.place(), cluster.layout);
    let places = [(place.stage, layout.stages), (place.replica.unwrap_or(0), layout.replicas)];
    let own = places.map(|(member, size)| {
        let invitation = (member == 0 && size > 1).then(|| Nccl::load()?.invitation());
        invitation.transpose().map_err(|error| format!("{}: {error}", cluster.name(cluster.rank)))
    });
    let all = cluster.decide(watch, Topic::Intents, &|| "to start NCCL".into(), own, |all| all)?;
    if let Some(Err(cause)) = all.iter().flatten().find(|offer| offer.is_err()) {
        return Err(Error::start(cause).into());
    }
    let hosts = [Actor { stage: 0, ..place }, Actor { replica: None, ..place }];
    let memberships = [0, 1].map(|among| {
        let ((member, size), invitation) =
            (places[among], all[cluster.rank_of(hosts[among])][among].clone().ok()??);
        Some(Membership { invitation, member, size })
    });
    Ok(NcclActor::new(gpu, memberships).map_err(Error::start)?)
}
