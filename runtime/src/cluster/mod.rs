//! A job of several processes, each of which drives one device.
//!
//! Every call on a pipeline is made by all ranks. Rank 0 hears what each is about to do, and what came
//! of it, and tells them all the verdict. Tensors go straight between the ranks that trade them.
//!
//! It may import `link` and the plain types.

pub mod agreement;
mod handshake;
mod rendezvous;
mod transport;
mod weights;
mod world;

pub use rendezvous::{Terms, first_difference};
pub use transport::Choice;
pub use weights::TensorPart;
pub use world::{Misread, Transport, Variables, World, assign_devices, environment};

use crate::error::Halt;
use crate::event::{Alarm, Event, Events};
use crate::link::tcp::frame::{Frame, LineId, decode, encode};
use crate::link::tcp::line::{Arrival, Connection, Parcel};
use crate::link::tcp::peer::{ALARMS, News, Peer};
use crate::watch::Watch;
use crate::{Actor, Error, Layout};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// How long a rank that leaves waits for the others to have read all that it wrote.
const LINGER: Duration = Duration::from_millis(500);

/// The lines that are not links. Each is used by one thread at a time.
#[derive(Clone, Copy)]
pub enum Topic {
    Intents = 1,
    Reports,
    Parameters,
    Checkpoints,
    Trials,
}

pub struct Cluster {
    pub rank: usize,
    /// Of each rank.
    pub devices: Vec<usize>,
    pub layout: Layout,
    peers: BTreeMap<usize, Peer>,
    events: Events,
    /// Whether a call is under way, in which other ranks may be owed something.
    is_busy: AtomicBool,
}

impl Cluster {
    pub fn join(
        world: &World,
        layout: Layout,
        mut terms: Terms,
        events: Events,
    ) -> Result<Self, Error> {
        terms.push(("peer_timeout_s".into(), format!("{:?}", world.peer_timeout)));
        terms.push((
            "the link".into(),
            world.transport.map_or("auto".into(), |link| link.to_string()),
        ));
        let rendezvous::Met { devices, streams } =
            rendezvous::meet(world, layout.stages, terms).map_err(Error::Start)?;
        let (rank, mut peers) = (world.rank, BTreeMap::new());
        for (other, stream) in streams {
            let (events, actor) = (events.clone(), layout.actor(devices[other]));
            let tell = move |news| {
                let lost = |cause| Event::Lost { rank: other, actor, cause };
                let _ = events.send(match news {
                    News::Alarm(bytes) => decode(&bytes).map_or_else(
                        |cause| lost(cause.to_string()),
                        |alarm| Event::Heard(other, alarm),
                    ),
                    News::Lost(cause) => lost(cause),
                });
            };
            peers.insert(
                other,
                Peer::start(stream, world.peer_timeout, tell).map_err(Error::start)?,
            );
        }
        let connections: Vec<_> =
            peers.iter().map(|(&rank, peer)| (rank, peer.connection.clone())).collect();
        let raise = move |alarm: &Alarm| {
            // Only rank 0 judges whether the job has stalled.
            for (_, connection) in connections
                .iter()
                .filter(|peer| peer.0 == 0 || !matches!(alarm, Alarm::Heartbeat { .. }))
            {
                connection.post(Parcel::Note(ALARMS, encode(alarm)));
            }
        };
        let _ = events.send(Event::Clustered { is_hub: rank == 0, raise: Box::new(raise) });
        Ok(Self { rank, devices, layout, peers, events, is_busy: false.into() })
    }

    /// This process's.
    pub fn device(&self) -> usize {
        self.devices[self.rank]
    }

    /// A rank in words.
    pub fn name(&self, rank: usize) -> String {
        format!("rank {rank} ({})", self.layout.actor(self.devices[rank]))
    }

    /// This process's stage actor.
    pub fn place(&self) -> Actor {
        self.layout.actor(self.device())
    }

    pub fn rank_of(&self, actor: Actor) -> usize {
        let rank = self.devices.iter().position(|&device| device == self.layout.device(actor));
        rank.expect("every device has a rank")
    }

    /// The connection to a rank.
    pub fn connection(&self, rank: usize) -> &Connection {
        &self.peers[&rank].connection
    }

    /// Those that this one is connected to.
    #[cfg(feature = "mpi")]
    pub fn neighbours(&self) -> impl Iterator<Item = usize> {
        self.peers.keys().copied()
    }

    pub fn set_busy(&self, is_busy: bool) {
        self.is_busy.store(is_busy, Relaxed);
    }

    pub fn send(&self, rank: usize, topic: Topic, note: &impl Serialize) {
        self.connection(rank).post(Parcel::Note(topic as LineId, encode(note)));
    }

    /// `purpose` completes "waits for rank 1".
    pub fn receive<T: DeserializeOwned>(
        &self,
        watch: &Watch,
        rank: usize,
        topic: Topic,
        purpose: &dyn Fn() -> String,
    ) -> Result<T, Halt> {
        let line = self.connection(rank).lines.get(topic as LineId);
        let cause =
            match watch.receive(&line.inbox, || format!("{} {}", self.name(rank), purpose()))? {
                Arrival::Note(bytes) => match decode(&bytes) {
                    Ok(note) => return Ok(note),
                    Err(cause) => cause.to_string(),
                },
                Arrival::Left => format!("it left the job, and was not there {}", purpose()),
                _ => "it sent a tensor in place of a note".into(),
            };
        let _ = self.events.send(Event::Lost {
            rank,
            actor: self.layout.actor(self.devices[rank]),
            cause,
        });
        Err(Halt::Stopped)
    }

    /// Rank 0 judges what all ranks say, in their order, and each gets the verdict.
    pub fn decide<Said: Serialize + DeserializeOwned, Verdict: Serialize + DeserializeOwned>(
        &self,
        watch: &Watch,
        topic: Topic,
        purpose: &dyn Fn() -> String,
        own: Said,
        judge: impl FnOnce(Vec<Said>) -> Verdict,
    ) -> Result<Verdict, Halt> {
        if self.rank != 0 {
            self.send(0, topic, &own);
            return self.receive(watch, 0, topic, purpose);
        }
        let others = self.peers.keys().map(|&rank| self.receive(watch, rank, topic, purpose));
        let verdict = judge([Ok(own)].into_iter().chain(others).collect::<Result<_, _>>()?);
        self.peers.keys().for_each(|&rank| self.send(rank, topic, &verdict));
        Ok(verdict)
    }
}

/// A rank that leaves in the middle of a call says no goodbye, and so counts as lost.
impl Drop for Cluster {
    fn drop(&mut self) {
        if !self.is_busy.load(Relaxed) {
            self.peers.values().for_each(|peer| peer.connection.post(Parcel::Bare(Frame::Goodbye)));
            let deadline = Instant::now() + LINGER;
            self.peers.values().for_each(|peer| peer.linger(deadline));
        }
    }
}
