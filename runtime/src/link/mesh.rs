//! Links every pair of one process's replicas, with one mailbox for each replica and not for each pair.

use super::channel::{Message, Queue};
use crate::error::Halt;
use crate::watch::Watch;
use crossbeam_channel::{Receiver, Sender, unbounded};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;

/// A message, after its sender.
type Letter = (usize, Message);

/// Unbounded, but no replica gets more than one exchange ahead of another.
struct Mailbox {
    channel: (Sender<Letter>, Receiver<Letter>),
    /// What came while another sender was awaited: by sender, and then in order.
    early: Mutex<BTreeMap<(usize, u64), Message>>,
}

/// One replica's end of its link to another.
pub struct Mesh {
    mailboxes: Arc<[Mailbox]>,
    replica: usize,
    peer: usize,
}

impl Mesh {
    /// Gives the end at any of so many replicas of its link to any other.
    pub fn ends(count: usize) -> impl Fn(usize, usize) -> Self {
        let mailbox = |_| Mailbox { channel: unbounded(), early: Mutex::default() };
        let mailboxes = Arc::from_iter((0..count).map(mailbox));
        move |replica, peer| Self { mailboxes: Arc::clone(&mailboxes), replica, peer }
    }
}

impl Queue for Mesh {
    fn put(&self, message: Message) -> Result<(), Halt> {
        self.mailboxes[self.peer].channel.0.send((self.replica, message)).map_err(|_| Halt::Stopped)
    }

    fn take(&self, watch: &Watch, awaited: &dyn Fn() -> String) -> Result<Message, Halt> {
        let Mailbox { channel, early } = &self.mailboxes[self.replica];
        let (mut early, all_of) = (early.lock(), |sender| (sender, 0)..(sender + 1, 0));
        if let Some((_, message)) = early.extract_if(all_of(self.peer), |_, _| true).next() {
            return Ok(message);
        }
        loop {
            let (sender, message) = watch.receive(&channel.1, awaited)?;
            if sender == self.peer {
                return Ok(message);
            }
            let place = early.range(all_of(sender)).next_back().map_or(0, |(key, _)| key.1 + 1);
            early.insert((sender, place), message);
        }
    }
}
