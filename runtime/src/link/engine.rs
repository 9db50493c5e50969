//! Makes the links to other processes, with whatever carries their tensors.

use super::nccl::Courier;
use super::{Link, Remote, Traffic};
use crate::cluster::frame::encode;
use crate::cluster::{Carrier, Cluster};
use crate::error::{Halt, Role};
use crate::supervisor::Supervisor;
use crate::watch::Watch;
use crate::{Actor, Error, Hardware};
use crossbeam_channel::{Receiver, bounded};
use std::cell::RefCell;
use std::time::{Duration, Instant};
use xxhash_rust::xxh3::xxh3_64;

/// A library may see a peer's death, or its abort, before the supervisor has heard the cause.
const ECHO: Duration = Duration::from_millis(500);

/// Holds a link actor's failure back, and drops it if the job ends for another reason meanwhile.
fn unless_echo(halt: Halt, watch: &Watch) -> Halt {
    let started = Instant::now();
    let is_due = || Ok((matches!(halt, Halt::Stopped) || started.elapsed() > ECHO).then_some(()));
    watch.until(is_due, || "a transfer that has failed".into()).err().unwrap_or(halt)
}

pub enum Engine {
    Tcp,
    #[cfg(feature = "mpi")]
    Mpi(super::mpi::Post),
    Nccl(Box<RefCell<Courier>>),
}

impl Engine {
    /// All ranks call it, with a carrier that they all have.
    pub fn new(
        cluster: &Cluster,
        watch: &Watch,
        carrier: Carrier,
        hardware: &Hardware,
    ) -> Result<Result<Self, String>, Halt> {
        Ok(Ok(match carrier {
            Carrier::Tcp => Self::Tcp,
            #[cfg(feature = "mpi")]
            Carrier::Mpi => Self::Mpi(super::mpi::Post::new(
                cluster.rank,
                cluster.devices.len(),
                cluster.neighbours(),
            )),
            #[cfg(not(feature = "mpi"))]
            Carrier::Mpi => unreachable!("no rank offered it"),
            Carrier::Nccl => {
                let gpu = hardware.first_gpu().expect("it was offered");
                return Ok(Courier::invite(cluster, watch, gpu)?
                    .map(|own| Self::Nccl(Box::new(own.into()))));
            }
        }))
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
            Self::Tcp => Box::new(Remote::new(cluster.way(rank), id)),
            #[cfg(feature = "mpi")]
            Self::Mpi(post) => Box::new(Remote::new(post.way(rank), id)),
            Self::Nccl(courier) => Box::new(courier.borrow_mut().link(
                cluster.way(rank),
                id,
                value,
                peer,
                traffic,
                is_first,
            )),
        }
    }

    pub fn courier(&self) -> Option<&RefCell<Courier>> {
        if let Self::Nccl(courier) = self { Some(courier) } else { None }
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
            Self::Nccl(courier) => supervisor.spawn(
                actor,
                false,
                (courier.into_inner(), reached),
                |(courier, reached), watch| {
                    courier.run(watch, reached).map_err(|halt| unless_echo(halt, watch))
                },
            ),
        }?;
        Ok(news)
    }
}
