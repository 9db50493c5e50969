//! How an actor waits: visibly to the supervisor, and never past the end of the job.

use crate::error::Halt;
use crate::journal::Journal;
use crossbeam_channel::{Receiver, RecvTimeoutError, TryRecvError};
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// Waking a thread costs about 30 µs, so an actor with a core to itself first polls this long.
const POLL: Duration = Duration::from_micros(500);

/// How often a blocked actor looks whether the job has ended.
pub const GLANCE: Duration = Duration::from_millis(20);

/// Pauses between two tries, for a small part of the time that they have been in vain.
pub fn back_off(in_vain: Duration) {
    if in_vain < POLL {
        std::thread::yield_now()
    } else {
        std::thread::sleep((in_vain / 32).min(Duration::from_millis(1)))
    }
}

/// An actor's signs of life, on a cache line of their own.
#[derive(Default)]
#[repr(align(128))]
pub struct Heartbeat {
    pub beats: AtomicU64,
    pub step: AtomicU64,
    /// What it has been waiting for, once that has taken a while.
    pub awaited: Mutex<Option<String>>,
}

/// The first step that may not go on. After a failure, earlier steps still finish and are reported.
pub struct StopStep(AtomicU64);

impl Default for StopStep {
    fn default() -> Self {
        Self(AtomicU64::new(u64::MAX))
    }
}

impl StopStep {
    pub fn stop_from(&self, step: u64) {
        self.0.fetch_min(step, Relaxed);
    }
}

#[derive(Clone, Default)]
pub struct Watch {
    pub heartbeat: Arc<Heartbeat>,
    pub stop_step: Arc<StopStep>,
    pub polls: bool,
    pub journal: Journal,
}

impl Watch {
    pub fn begin_step(&self, step: u64) {
        self.heartbeat.step.store(step, Relaxed);
    }

    /// Records progress, and ends the actor if the job has ended.
    pub fn beat(&self) -> Result<(), Halt> {
        self.heartbeat.beats.fetch_add(1, Relaxed);
        self.check()
    }

    /// Ends the actor if the job has ended.
    pub fn check(&self) -> Result<(), Halt> {
        if self.heartbeat.step.load(Relaxed) >= self.stop_step.0.load(Relaxed) {
            Err(Halt::Stopped)
        } else {
            Ok(())
        }
    }

    fn poll<T>(&self, mailbox: &Receiver<T>) -> Option<T> {
        let mut deadline = None;
        loop {
            match mailbox.try_recv() {
                Err(TryRecvError::Empty) if self.polls => {
                    let now = Instant::now();
                    if now > *deadline.get_or_insert(now + POLL) {
                        return None;
                    }
                    // The feeder and the caller have no core of their own, and need one briefly.
                    std::thread::yield_now();
                }
                result => return result.ok(),
            }
        }
    }

    /// Waits for something that cannot wake a thread, by trying again and again.
    pub fn until<T>(
        &self,
        mut attempt: impl FnMut() -> Result<Option<T>, Halt>,
        awaited: impl Fn() -> String,
    ) -> Result<T, Halt> {
        let started = Instant::now();
        loop {
            if let Some(result) = attempt().transpose() {
                *self.heartbeat.awaited.lock() = None;
                return result;
            }
            if started.elapsed() > GLANCE {
                self.check()?;
                self.heartbeat.awaited.lock().get_or_insert_with(&awaited);
            }
            back_off(started.elapsed());
        }
    }

    /// Waits for work, which may never come. `None` once its sender is gone.
    pub fn idle<T>(&self, mailbox: &Receiver<T>) -> Option<T> {
        self.poll(mailbox).or_else(|| mailbox.recv().ok())
    }

    /// Waits for a message that is owed. `awaited` says what it is and from whom.
    pub fn receive<T>(
        &self,
        mailbox: &Receiver<T>,
        awaited: impl Fn() -> String,
    ) -> Result<T, Halt> {
        if let Some(message) = self.poll(mailbox) {
            return Ok(message);
        }
        let result = loop {
            match mailbox.recv_timeout(GLANCE) {
                Ok(message) => break Ok(message),
                Err(RecvTimeoutError::Timeout) if self.check().is_ok() => {
                    self.heartbeat.awaited.lock().get_or_insert_with(&awaited);
                }
                Err(_) => break Err(Halt::Stopped),
            }
        };
        *self.heartbeat.awaited.lock() = None;
        result
    }
}
