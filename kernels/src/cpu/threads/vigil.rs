//! Keeps a team's threads awake between launches. Waking one takes longer than many a launch does.

use rayon_core::ThreadPool;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// How long a thread polls before it sleeps. It gives way meanwhile to any that needs its core.
const PATIENCE: Duration = Duration::from_micros(500);

/// These only decide who polls. The pool's own scope orders the work.
#[derive(Default)]
struct Counts {
    rounds: AtomicUsize,
    /// The parts of this round that other threads have yet to finish.
    unfinished: AtomicUsize,
    polling: AtomicUsize,
}

#[derive(Default)]
pub struct Vigil(Arc<Counts>);

/// One launch's work.
pub struct Round<'a>(&'a Counts);

/// Another thread's part of it.
pub struct Share<'a>(&'a Counts);

impl Vigil {
    pub fn start_round(&self, pool: &ThreadPool) -> Round<'_> {
        self.0.rounds.fetch_add(1, Relaxed);
        if self.0.polling.compare_exchange(0, pool.current_num_threads(), Relaxed, Relaxed).is_ok()
        {
            let counts = self.0.clone();
            pool.spawn_broadcast(move |_| counts.poll());
        }
        Round(&self.0)
    }
}

impl Counts {
    fn poll(&self) {
        let (mut seen, mut since) = (self.rounds.load(Relaxed), Instant::now());
        while since.elapsed() < PATIENCE {
            let has_worked = rayon_core::yield_now() == Some(rayon_core::Yield::Executed);
            let rounds = self.rounds.load(Relaxed);
            if has_worked || rounds != seen || self.unfinished.load(Relaxed) > 0 {
                (seen, since) = (rounds, Instant::now());
            }
            std::thread::yield_now();
        }
        self.polling.fetch_sub(1, Relaxed);
    }
}

impl<'a> Round<'a> {
    pub fn share(&self) -> Share<'a> {
        self.0.unfinished.fetch_add(1, Relaxed);
        Share(self.0)
    }

    /// Polls for a while, until every share has been dropped.
    pub fn wait(&self) {
        let since = Instant::now();
        while self.0.unfinished.load(Relaxed) > 0 && since.elapsed() < PATIENCE {
            std::thread::yield_now();
        }
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        self.0.unfinished.fetch_sub(1, Relaxed);
    }
}
