//! Starts the actors, keeps the first failure, notices a stall, and stops everything.

use crate::error::{Halt, Role};
use crate::event::{Alarm, Event, Events, Raise};
use crate::journal::{Journal, Page};
use crate::watch::{GLANCE, Heartbeat, StopStep, Watch};
use crate::{Actor, Error, Layout};
use crossbeam_channel::{Receiver, Sender};
use std::any::Any;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::Duration;
use tokio::sync::mpsc;

pub struct Supervisor {
    pub events: Events,
    stop_step: Arc<StopStep>,
    layout: Layout,
    /// The actors' journals. They are read at every step.
    pub pages: (Sender<Page>, Receiver<Page>),
    is_clustered: bool,
    /// How long actors get to end after a stall, or after any failure in a cluster.
    pub grace: Duration,
    monitor: Option<JoinHandle<Option<Error>>>,
    verdict: Option<Error>,
    actors: Vec<JoinHandle<()>>,
    /// Each actor holds a sender, so the channel closes when the last one ends.
    running: (Option<Sender<Infallible>>, Receiver<Infallible>),
}

impl Supervisor {
    pub fn start(layout: Layout, is_clustered: bool) -> Result<Self, Error> {
        let (events, inbox) = mpsc::unbounded_channel();
        let stop_step = Arc::new(StopStep::default());
        let (shared, stall_timeout) = (stop_step.clone(), layout.stall_timeout);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
        let runtime = runtime.map_err(Error::start)?;
        let monitor = thread::Builder::new().name("sw-supervisor".into()).spawn(move || {
            let verdict = runtime.block_on(Monitor::default().run(inbox, &shared, stall_timeout));
            shared.stop_from(0);
            verdict
        });
        let monitor = Some(monitor.map_err(Error::no_thread)?);
        let (alive, ended) = crossbeam_channel::bounded(0);
        let (verdict, actors, running) = (None, Vec::new(), (Some(alive), ended));
        let pages = crossbeam_channel::unbounded();
        Ok(Self {
            events,
            stop_step,
            layout,
            pages,
            is_clustered,
            grace: Duration::from_millis(200),
            monitor,
            verdict,
            actors,
            running,
        })
    }

    /// Puts an actor, or with `None` the caller, under watch.
    pub fn watch(&self, actor: Option<Actor>, polls: bool) -> Watch {
        let heartbeat = Arc::new(Heartbeat::default());
        let _ = self.events.send(Event::Joined(actor, heartbeat.clone()));
        let journal = |actor| Journal::new(actor, self.layout.is_traced, self.pages.0.clone());
        let journal = actor.map(journal).unwrap_or_default();
        Watch { heartbeat, stop_step: self.stop_step.clone(), polls, journal }
    }

    /// Runs an actor on a thread of its own.
    pub fn spawn<A: Send + 'static>(
        &mut self,
        actor: Actor,
        polls: bool,
        mut state: A,
        run: fn(&mut A, &Watch) -> Result<(), Halt>,
    ) -> Result<(), Error> {
        let (watch, events) = (self.watch(Some(actor), polls), self.events.clone());
        let alive = self.running.0.clone();
        let role = match actor.role {
            Role::Stage => "stage",
            Role::Gradient => "grad",
            Role::Link => "link",
        };
        let name = format!("sw-{role}-{}", actor.stage);
        let thread = thread::Builder::new().name(name).spawn(move || {
            let ending = catch_unwind(AssertUnwindSafe(|| run(&mut state, &watch)));
            let step = watch.heartbeat.step.load(Relaxed);
            let halt = ending.unwrap_or_else(|panic| Err(Halt::Failed(describe(&*panic)))).err();
            // The cause goes out while the actor's channels are still open, ahead of any echo.
            if let Some(error) = halt.and_then(|halt| halt.into_error(step, actor)) {
                let _ = events.send(Event::Failed(error, step));
            }
            drop((state, alive));
        });
        self.actors.push(thread.map_err(Error::no_thread)?);
        Ok(())
    }

    /// The failure that ended the job, if one has.
    pub fn failure(&self) -> Option<&Error> {
        self.verdict.as_ref()
    }

    /// Why a wait was stopped.
    pub fn cause_of_halt(&mut self) -> Error {
        self.conclude().cloned().expect("an actor only stops after a failure has been reported")
    }

    /// Ends the job if it has not ended, and returns its first failure.
    pub fn conclude(&mut self) -> Option<&Error> {
        if let Some(monitor) = self.monitor.take() {
            let _ = self.events.send(Event::Shutdown);
            self.verdict = monitor.join().expect("the monitor does not panic");
            // `launch` then knows that this rank's failure is not the first cause.
            if let (Some(Error::Lost { .. }), Some(mark)) =
                (&self.verdict, std::env::var_os("STERNWHEEL_LOSS_MARK"))
            {
                let _ = std::fs::File::create_new(mark);
            }
        }
        self.failure()
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        // A thread cannot be killed, so one that is stuck inside a section is left behind.
        // So is one in a long pass, when other ranks are waiting to be restarted.
        let is_clustered = self.is_clustered;
        let stalled = self
            .conclude()
            .is_some_and(|error| is_clustered || matches!(error, Error::Stalled { .. }));
        let patience = if stalled { self.grace } else { self.layout.stall_timeout };
        self.running.0 = None;
        let all_ended =
            self.running.1.recv_timeout(patience).is_err_and(|end| end.is_disconnected());
        for actor in self.actors.drain(..).filter(|actor| all_ended || actor.is_finished()) {
            let _ = actor.join();
        }
    }
}

fn describe(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    format!("panicked: {}", text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message"))
}

#[derive(Default)]
struct Monitor {
    watched: Vec<(Option<Actor>, Arc<Heartbeat>)>,
    /// Whether this is rank 0, and how to tell the other ranks, if there are any.
    cluster: Option<(bool, Raise)>,
    /// On rank 0, the others' latest beats and waits.
    others: BTreeMap<usize, (u64, Vec<String>)>,
    first: Option<(Error, u64)>,
}

impl Monitor {
    async fn run(
        mut self,
        mut events: mpsc::UnboundedReceiver<Event>,
        stop_step: &StopStep,
        limit: Duration,
    ) -> Option<Error> {
        let period = (limit / 8).clamp(Duration::from_millis(1), Duration::from_secs(1));
        // Quiet is counted in periods and not by the clock, which runs on while a process is suspended.
        let (mut last_beats, mut quiet, mut next) =
            (0, Duration::ZERO, tokio::time::Instant::now() + period);
        loop {
            let (error, step) = match tokio::time::timeout_at(next, events.recv()).await {
                Ok(Some(Event::Shutdown) | None) => return self.first.map(|(error, _)| error),
                Ok(Some(event)) => match self.failure_in(event).await {
                    Some(failure) => failure,
                    None => continue,
                },
                Err(_) => {
                    next = tokio::time::Instant::now() + period;
                    let Some((beats, waits)) = self.heartbeat() else { continue };
                    // With nobody waiting, the job is only idle between steps.
                    quiet = if beats != last_beats || waits.is_empty() {
                        Duration::ZERO
                    } else {
                        quiet + period
                    };
                    last_beats = beats;
                    if quiet < limit {
                        continue;
                    }
                    (
                        self.first
                            .take()
                            .map_or(Error::Stalled { after: limit, waits }, |(error, _)| error),
                        0,
                    )
                }
            };
            stop_step.stop_from(step);
            // Each rank passes news on, since not all are connected. What is no news stops there.
            if self.first.as_ref().is_none_or(|earlier| step < earlier.1) {
                // A rank that is lost after a failure has only left because of it.
                let earlier = self.first.take().filter(|_| matches!(error, Error::Lost { .. }));
                let error = earlier.map_or(error, |(error, _)| error);
                self.cluster
                    .iter()
                    .for_each(|(_, raise)| raise(&Alarm::Failed(error.clone(), step)));
                self.first = Some((error, step));
            }
        }
    }

    async fn failure_in(&mut self, event: Event) -> Option<(Error, u64)> {
        let (rank, actor, cause, theirs) = match event {
            Event::Lost { rank, actor, cause } => (rank, actor, cause, Vec::new()),
            Event::Heard(_, Alarm::Failed(Error::Lost { rank, actor, cause, waits }, _)) => {
                (rank, actor, cause, waits)
            }
            Event::Failed(error, step) | Event::Heard(_, Alarm::Failed(error, step)) => {
                return Some((error, step));
            }
            Event::Heard(rank, Alarm::Heartbeat { beats, waits }) => {
                return self.others.insert(rank, (beats, waits)).and(None);
            }
            Event::Clustered { is_hub, raise } => {
                return self.cluster.replace((is_hub, raise)).and(None);
            }
            Event::Joined(actor, heartbeat) => {
                self.watched.push((actor, heartbeat));
                return None;
            }
            Event::Shutdown => return None,
        };
        // A wait shows only once it has taken a while.
        if self.first.is_none() {
            tokio::time::sleep(3 * GLANCE).await;
        }
        let waits = Some(self.waits()).filter(|waits| !waits.is_empty()).unwrap_or(theirs);
        Some((Error::Lost { rank, actor, cause, waits }, 0))
    }

    /// The trainer's own wait says little, unless nobody else has one.
    fn waits(&self) -> Vec<String> {
        let of = |is_actor| {
            self.watched
                .iter()
                .filter(move |entry| entry.0.is_some() == is_actor)
                .filter_map(describe_wait)
        };
        let waits: Vec<_> = of(true).collect();
        if waits.is_empty() { of(false).collect() } else { waits }
    }

    /// The whole job's beats and waits. Any rank but 0 sends its own there instead.
    fn heartbeat(&self) -> Option<(u64, Vec<String>)> {
        let (beats, mut waits) = (
            self.watched.iter().map(|(_, heartbeat)| heartbeat.beats.load(Relaxed)).sum(),
            self.waits(),
        );
        if let Some((false, raise)) = &self.cluster {
            raise(&Alarm::Heartbeat { beats, waits });
            return None;
        }
        for (rank, (_, theirs)) in &self.others {
            waits.extend(theirs.iter().map(|wait| format!("on rank {rank}, {wait}")));
        }
        Some((beats + self.others.values().map(|(beats, _)| beats).sum::<u64>(), waits))
    }
}

fn describe_wait((actor, heartbeat): &(Option<Actor>, Arc<Heartbeat>)) -> Option<String> {
    let awaited = heartbeat.awaited.lock().clone()?;
    Some(match actor {
        Some(actor) => {
            format!("in step {}, {actor} waits for {awaited}", heartbeat.step.load(Relaxed))
        }
        None => format!("the trainer waits for {awaited}"),
    })
}
