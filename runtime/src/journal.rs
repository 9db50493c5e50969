//! What an actor has sent and, in a traced job, what it did when.
//!
//! Each actor keeps its own notes, and hands them in as a page when it has finished a step.

use crate::Actor;
use crate::action::Action;
use crate::error::Halt;
use crossbeam_channel::Sender;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};
use sternwheel_kernels::{Device, Stamp};

/// Something that an actor does.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum Activity {
    /// An action, or this many weight passes from it on.
    Run(Action, usize),
    /// Hands a value to a link.
    Send { value: Arc<str>, peer: Actor, bytes: usize },
    /// Waits for one.
    Receive { value: Arc<str>, peer: Actor },
    /// Sums a bucket's gradients over the replicas.
    Reduce { bucket: usize },
    /// Applies the optimizer to it.
    Update { bucket: usize },
    /// Trades its updated pieces with the replicas.
    Gather { bucket: usize },
    /// NCCL moves this many tensors between stages.
    Transfer { tensors: usize },
    /// NCCL runs a collective among replicas.
    Collective,
}

/// One stretch of one actor's time. On a GPU, it is that of the actor's stream.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Record {
    pub actor: Actor,
    /// Counts batches, of training and evaluation alike.
    pub round: u64,
    pub step: u64,
    pub activity: Activity,
    /// Since the Unix epoch, by its machine's clock.
    pub start: Duration,
    pub duration: Duration,
}

/// The bytes that one stage has sent.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "described above")]
pub struct Sent {
    pub from: usize,
    /// Another stage, or with `None` its own replicas.
    pub to: Option<usize>,
    pub bytes: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Page {
    pub sent: Vec<Sent>,
    pub records: Vec<Record>,
}

impl Page {
    pub fn add_sent(&mut self, more: Sent) {
        match self.sent.iter_mut().find(|sent| (sent.from, sent.to) == (more.from, more.to)) {
            Some(sent) => sent.bytes += more.bytes,
            None => self.sent.push(more),
        }
    }

    pub fn append(&mut self, other: Self) {
        other.sent.into_iter().for_each(|sent| self.add_sent(sent));
        self.records.extend(other.records);
    }
}

/// The default keeps nothing.
#[derive(Clone, Default)]
pub struct Journal(Option<Arc<Notes>>);

struct Notes {
    actor: Actor,
    is_traced: bool,
    /// Only the actor's own thread takes the lock.
    open: Mutex<Open>,
    pages: Sender<Page>,
}

#[derive(Default)]
struct Open {
    page: Page,
    stretches: Vec<(Activity, [Stamp; 2])>,
}

impl Journal {
    pub fn new(actor: Actor, is_traced: bool, pages: Sender<Page>) -> Self {
        Self(Some(Arc::new(Notes { actor, is_traced, open: Mutex::default(), pages })))
    }

    pub fn is_traced(&self) -> bool {
        self.0.as_ref().is_some_and(|notes| notes.is_traced)
    }

    pub fn note(&self, activity: Activity, ends: [Stamp; 2]) {
        if let Some(notes) = &self.0 {
            notes.open.lock().stretches.push((activity, ends));
        }
    }

    /// What stays on a stage, or goes to its replicas, is not counted here.
    pub fn count_sent(&self, peer: Actor, bytes: usize) {
        if let Some(notes) = self.0.as_ref().filter(|notes| notes.actor.stage != peer.stage) {
            let (from, to) = (notes.actor.stage, Some(peer.stage));
            notes.open.lock().page.add_sent(Sent { from, to, bytes: bytes as u64 });
        }
    }

    /// Ends a step's page. In a traced job, that waits for the device.
    pub fn hand_in(&self, device: &mut Device, round: u64, step: u64) -> Result<(), Halt> {
        let Some(notes) = &self.0 else { return Ok(()) };
        let Open { page, stretches } = &mut *notes.open.lock();
        if !stretches.is_empty() {
            let (clock, actor) = (device.clock()?, notes.actor);
            let (now, wall) =
                (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
            for (activity, [start, end]) in stretches.drain(..) {
                let (start, end) = (clock(&start)?, clock(&end)?);
                let (start, duration) = (wall.saturating_sub(now - start), end - start);
                page.records.push(Record { actor, round, step, activity, start, duration });
            }
        }
        if !(page.sent.is_empty() && page.records.is_empty()) {
            // The pipeline may be gone, with its interest in the page.
            let _ = notes.pages.send(mem::take(page));
        }
        Ok(())
    }
}
