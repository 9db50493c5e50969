//! A job's ranks, once they have met and before anything runs. What they settle here, they settle once.

use crate::actors::supervisor::Supervisor;
use crate::cluster::{Cluster, Terms, Topic, World};
use crate::link::{LinkRate, Remote};
use crate::watch::Watch;
use crate::{Error, Hardware, Layout};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// What a [`Pipeline`](crate::Pipeline) starts from.
pub struct Assembly {
    pub(crate) layout: Layout,
    pub(crate) supervisor: Supervisor,
    pub(crate) watch: Watch,
    pub(crate) cluster: Option<(Cluster, World)>,
    /// Whether each of this machine's stages has a core to itself.
    pub(crate) polls: bool,
}

impl Assembly {
    /// In a world of a process for each device, it meets the others. They must have equal terms, and
    /// make the same calls from then on.
    pub fn new(layout: Layout, world: Option<(&World, Terms)>) -> Result<Self, Error> {
        let neighbours =
            world.as_ref().map_or(layout.stages * layout.replicas, |(world, _)| world.local_size);
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let supervisor = Supervisor::start(layout, world.is_some())?;
        let join = |(world, terms): (&World, _)| {
            Cluster::join(world, layout, terms, supervisor.events.clone())
                .map(|cluster| (cluster, world.clone()))
        };
        let (watch, cluster) = (supervisor.watch(None, false), world.map(join).transpose()?);
        Ok(Self { layout, supervisor, watch, cluster, polls: neighbours * layout.threads <= cores })
    }

    /// On rank 0, the rate of its connection to the last rank, which is the likeliest to be far away.
    pub fn time_connection(&mut self, hardware: &Hardware) -> Result<Option<LinkRate>, Error> {
        let Some((cluster, world)) = &self.cluster else { return Ok(None) };
        let other = match world.rank {
            0 => world.size - 1,
            rank if rank == world.size - 1 => 0,
            _ => return Ok(None),
        };
        let link = Remote::new(cluster.connection(other), Topic::Trials as u64);
        let watch = Watch { polls: self.polls, ..self.watch.clone() };
        match LinkRate::measure(&link, &watch, &mut hardware.device(0, 1)?, other != 0) {
            Ok(rate) => Ok(Some(rate)),
            Err(halt) => {
                Err(self.supervisor.conclude().cloned().unwrap_or_else(|| {
                    Error::Start(format!("the link cannot be measured: {halt:?}"))
                }))
            }
        }
    }

    /// Rank 0 decides, and every rank gets its decision.
    pub fn follow_first<T: Serialize + DeserializeOwned>(
        &mut self,
        decide: impl FnOnce() -> T,
    ) -> Result<T, Error> {
        let Some((cluster, _)) = &self.cluster else { return Ok(decide()) };
        let decision =
            cluster.decide(&self.watch, Topic::Intents, &|| "to plan".into(), (), |_| decide());
        decision.map_err(|_| self.supervisor.cause_of_halt())
    }
}
