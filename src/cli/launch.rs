//! `launch`: runs a command as several ranks on this machine, with torchrun's variables.

use crate::download::hex;
use crate::failure::Failure;
use crate::relay::Relay;
use crate::signals::{self, LAUNCHER, SAVING};
use crate::{restart, system};
use libc::{SIGCONT, SIGKILL, SIGSTOP, SIGTERM, SIGTSTP};
use rustix::process::{Pid, test_kill_process_group};
use signal_hook::iterator::Signals;
use std::collections::HashSet;
use std::ffi::OsString;
use std::io;
use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

/// After one rank fails, how long the others have to end by themselves, and then after SIGTERM.
/// It starts again whenever a rank says that it is saving.
const GRACE: Duration = Duration::from_secs(2);

/// Kills the groups that it has been told of when its input closes, as that does even if `launch`
/// itself is killed.
const WARDEN: &str = r#"groups=$(cat); kill -s KILL -- $groups"#;

#[derive(clap::Args)]
pub struct Request {
    /// How many ranks to start
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=256))]
    procs: u16,
    /// How often to start all of them again after a failure
    #[arg(long, default_value_t = 0)]
    max_restarts: u32,
    /// The program and its arguments, after --
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

struct Rank {
    child: Child,
    relay: Relay,
}

/// What all ranks of one start are told.
struct Attempt<'a> {
    request: &'a Request,
    run: &'a str,
    restarts: u32,
    port: u16,
    secret: String,
}

impl Rank {
    /// `warden` learns of it before it runs, so that no moment's kill of `launch` leaves it behind.
    fn start(attempt: &Attempt, rank: u16, warden: BorrowedFd) -> Result<Self, Failure> {
        let Attempt { request, port, .. } = *attempt;
        let numbers = [
            ("RANK", rank),
            ("LOCAL_RANK", rank),
            ("WORLD_SIZE", request.procs),
            ("LOCAL_WORLD_SIZE", request.procs),
            ("MASTER_PORT", port),
        ];
        let mut command = Command::new(&request.command[0]);
        for outer in [
            "PADDLE_TRAINER_ENDPOINTS",
            "PADDLE_TRAINER_ID",
            "STERNWHEEL_PORT",
            "TORCHELASTIC_USE_AGENT_STORE",
        ] {
            command.env_remove(outer);
        }
        command
            .args(&request.command[1..])
            .envs(numbers.map(|(name, number)| (name, number.to_string())));
        command.envs([
            ("MASTER_ADDR", "127.0.0.1"),
            ("STERNWHEEL_SECRET", &attempt.secret),
            (restart::RUN_ID, attempt.run),
        ]);
        let counts = [
            (restart::RESTARTS, attempt.restarts),
            (restart::MAX_RESTARTS, request.max_restarts),
            (LAUNCHER, std::process::id()),
        ];
        command.envs(counts.map(|(name, count)| (name, count.to_string())));
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // In a group of its own, it gets each signal once, and so does whatever it starts.
        let mut child =
            system::spawn_listed(&mut command, warden).map_err(|cause| match cause.kind() {
                io::ErrorKind::WouldBlock | io::ErrorKind::OutOfMemory => failed(cause),
                _ => Failure::Job(format!("cannot run {:?}: {cause}", request.command[0])),
            })?;
        let (out, err) =
            (child.stdout.take().expect("it is piped"), child.stderr.take().expect("it is piped"));
        Ok(Self { child, relay: Relay::start(rank, out, err).map_err(failed)? })
    }

    /// Whether something that it started is still running. A zombie has closed the pipes.
    fn has_offspring(&self) -> bool {
        test_kill_process_group(Pid::from_child(&self.child)).is_ok() && !self.relay.is_finished()
    }

    fn signal(&self, signal: i32) {
        system::send_signal(-(self.child.id() as i32), signal);
    }
}

fn failed(cause: io::Error) -> Failure {
    Failure::Run(format!("cannot launch: {cause}"))
}

/// The signals that are passed on.
struct Relayed {
    signals: Signals,
    has_come: bool,
    /// With no rank to pass one on to, it ends `launch`, which may be stuck writing.
    are_fatal: Arc<AtomicBool>,
}

impl Relayed {
    fn catch() -> io::Result<Self> {
        let (signals, are_fatal) = (Signals::new([SAVING, SIGCONT])?, Arc::default());
        if system::is_untouched(SIGTSTP) {
            signals.add_signal(SIGTSTP)?;
        }
        for signal in signals::fatal() {
            signals.add_signal(signal)?;
            if signal_hook::low_level::signal_name(signal).is_some() {
                signal_hook::flag::register_conditional_default(signal, Arc::clone(&are_fatal))?;
            }
        }
        Ok(Self { signals, has_come: false, are_fatal })
    }

    fn take(&mut self) -> Vec<i32> {
        let due = Vec::from_iter(self.signals.pending());
        self.has_come |= due.iter().any(|signal| ![SAVING, SIGCONT, SIGTSTP].contains(signal));
        due
    }
}

fn random_text() -> Result<String, Failure> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|cause| failed(io::Error::other(cause)))?;
    Ok(hex(&bytes))
}

pub fn launch(request: &Request) -> Result<(), Failure> {
    let (mut signals, run) = (Relayed::catch().map_err(failed)?, random_text()?);
    for restarts in 0.. {
        let port = TcpListener::bind("127.0.0.1:0").and_then(|free| free.local_addr());
        let (port, secret) = (port.map_err(failed)?.port(), random_text()?);
        let ended = run_once(&Attempt { request, run: &run, restarts, port, secret }, &mut signals);
        signals.take();
        match ended {
            // Status 2 is a fault in the job, which would only come again.
            Err(failure @ Failure::Launched(status, _))
                if status != 2 && restarts < request.max_restarts && !signals.has_come =>
            {
                crate::say(format_args!(
                    "Restart {} of {}, after {failure}",
                    restarts + 1,
                    request.max_restarts
                ))
            }
            ended => return ended,
        }
    }
    unreachable!("the restarts have an end")
}

fn run_once(attempt: &Attempt, signals: &mut Relayed) -> Result<(), Failure> {
    signals.are_fatal.store(false, Relaxed);
    let mut warden = Command::new("/bin/sh");
    warden
        .args(["-c", WARDEN])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .process_group(0);
    let (mut warden, mut ranks) = (warden.spawn().map_err(failed)?, Vec::new());
    let list = warden.stdin.as_ref().expect("it is piped").as_fd();
    let start = |rank| Rank::start(attempt, rank, list).map(|started| ranks.push(started));
    let ended = (0..attempt.request.procs).try_for_each(start);
    let ended = ended.and_then(|()| supervise(&mut ranks, signals).map_err(failed));
    warden.wait().map_err(failed)?;
    signals.are_fatal.store(true, Relaxed);
    drain(&ranks);
    report(ranks, ended?)
}

/// Waits until the ranks' lines have been passed on, however slowly they are read.
fn drain(ranks: &[Rank]) {
    let start = Instant::now();
    while ranks.iter().any(|rank| !rank.relay.is_finished()) {
        // Something that left its group may hold the pipes open for ever.
        if start.elapsed() > GRACE {
            ranks.iter().for_each(|rank| rank.relay.close());
        }
        thread::sleep(Duration::from_millis(2));
    }
}

/// Passes on each different error once, and returns the first cause.
fn report(ranks: Vec<Rank>, failures: Vec<(usize, ExitStatus)>) -> Result<(), Failure> {
    let mut endings = Vec::from_iter(ranks.into_iter().map(|rank| rank.relay.last_words()));
    let words = Vec::from_iter(endings.iter().map(|ending| ending.text.clone()));
    // A rank that only reports the loss of another may well end before that one has.
    let first = failures.iter().min_by_key(|(rank, _)| words[*rank].contains("lost rank "));
    let quoted = first.filter(|(_, status)| status.code().is_some()).map(|(rank, _)| &words[*rank]);
    let mut said: HashSet<_> = quoted.into_iter().collect();
    for (ending, words) in endings.iter_mut().zip(&words) {
        if said.insert(words) || first.is_none() {
            ending.release();
        }
    }
    first.map_or(Ok(()), |&(rank, status)| Err(failure_of(rank, status, &words[rank])))
}

/// Returns when all have ended, with those that failed unprompted by `launch`, earliest first.
fn supervise(ranks: &mut [Rank], signals: &mut Relayed) -> io::Result<Vec<(usize, ExitStatus)>> {
    let (mut running, mut failures) = (Vec::from_iter(0..ranks.len()), Vec::new());
    let (mut measures, mut deadline) = ([SIGTERM, SIGKILL].into_iter(), None);
    let mut busy_until = Instant::now();
    while !running.is_empty() {
        thread::sleep(Duration::from_millis(5));
        let mut due = signals.take();
        // A shell suspends only its own job, which the ranks' groups are not.
        if due.contains(&SIGTSTP) {
            running.iter().for_each(|&rank| ranks[rank].signal(SIGSTOP));
            signal_hook::low_level::raise(SIGSTOP)?;
            running.iter().for_each(|&rank| ranks[rank].signal(SIGCONT));
        }
        let is_busy = due.extract_if(.., |signal| [SAVING, SIGTSTP].contains(signal)).count() > 0;
        if is_busy {
            deadline = deadline.and(Some(Instant::now() + GRACE));
        }
        if deadline.is_some_and(|deadline| Instant::now() > deadline) {
            due.extend(measures.next());
            deadline = Some(Instant::now() + GRACE);
        }
        if is_busy || !due.is_empty() {
            busy_until = Instant::now() + GRACE;
        }
        for rank in std::mem::take(&mut running) {
            // A script that a signal ends may have started a job that is still saving.
            let was_wrapper = |status: &ExitStatus| {
                Instant::now() < busy_until || signals.has_come && status.signal() == Some(SIGTERM)
            };
            let ended = ranks[rank].child.try_wait()?;
            match ended.filter(|status| !(was_wrapper(status) && ranks[rank].has_offspring())) {
                None => {
                    due.iter().for_each(|&signal| ranks[rank].signal(signal));
                    running.push(rank);
                }
                Some(status) if !status.success() && measures.len() == 2 => {
                    failures.push((rank, status));
                    deadline = deadline.or(Some(Instant::now() + GRACE));
                }
                Some(_) => {}
            }
        }
    }
    Ok(failures)
}

fn failure_of(rank: usize, status: ExitStatus, words: &str) -> Failure {
    match (status.code(), status.signal().unwrap_or(0)) {
        (Some(code), _) if words.is_empty() => {
            Failure::Launched(code as u8, format!("rank {rank} exited with status {code}"))
        }
        (Some(code), _) => Failure::Launched(
            code as u8,
            format!("rank {rank}: {}", words.trim_start_matches("error: ")),
        ),
        (None, signal) => {
            let name = signal_hook::low_level::signal_name(signal)
                .map_or(format!("signal {signal}"), Into::into);
            Failure::Launched(128 + signal as u8, format!("rank {rank} was ended by {name}"))
        }
    }
}
