//! What a supervisor is told, by its own actors and by other ranks.

use crate::watch::Heartbeat;
use crate::{Actor, Error};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use tokio::sync::mpsc;

/// What one rank's supervisor tells another's.
#[derive(Serialize, Deserialize)]
pub enum Alarm {
    /// An error, and the first step that may not go on.
    Failed(Error, u64),
    Heartbeat {
        beats: u64,
        waits: Vec<String>,
    },
}

pub type Raise = Box<dyn Fn(&Alarm) + Send>;

pub enum Event {
    /// Someone new to watch: an actor, or with `None` the caller.
    Joined(Option<Actor>, Arc<Heartbeat>),
    /// An actor's error, and the step that it was in.
    Failed(Error, u64),
    /// There are other ranks, and this is how to tell them.
    Clustered {
        is_hub: bool,
        raise: Raise,
    },
    /// From another rank.
    Heard(usize, Alarm),
    Lost {
        rank: usize,
        actor: Actor,
        cause: String,
    },
    Shutdown,
}

/// Unbounded, but an actor sends at most two events, and a rank one a period.
pub type Events = mpsc::UnboundedSender<Event>;
