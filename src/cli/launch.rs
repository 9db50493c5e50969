//! `launch`: runs a command as several ranks on this machine, with torchrun's variables.

use crate::download::hex;
use crate::failure::Failure;
use crate::relay::Relay;
use rustix::process::{Pid, Signal, kill_process_group, test_kill_process_group};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use std::collections::HashSet;
use std::ffi::OsString;
use std::io::{self, Write};
use std::net::TcpListener;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

/// After one rank fails, how long the others have to end by themselves, and then after SIGTERM.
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

impl Rank {
    fn start(request: &Request, rank: u16, port: u16, secret: &str) -> io::Result<Self> {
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
        command.envs([("MASTER_ADDR", "127.0.0.1"), ("STERNWHEEL_SECRET", secret)]);
        // In a group of its own, it gets each signal once, and so does whatever it starts.
        let mut child = command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0)
            .spawn()?;
        let (out, err) =
            (child.stdout.take().expect("it is piped"), child.stderr.take().expect("it is piped"));
        Ok(Self { child, relay: Relay::start(rank, out, err) })
    }

    /// Whether something that it started is still running. A zombie has closed the pipes.
    fn has_offspring(&self) -> bool {
        test_kill_process_group(Pid::from_child(&self.child)).is_ok() && !self.relay.is_finished()
    }

    fn signal(&self, signal: Signal) {
        // The group may have ended.
        let _ = kill_process_group(Pid::from_child(&self.child), signal);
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
        // Catching SIGHUP would undo `nohup`. A child outlives one only if it is being ignored.
        let hangup = Command::new("/bin/sh").args(["-c", "kill -s HUP $$"]).status()?;
        let (signals, are_fatal) = (Signals::new([0; 0])?, Arc::default());
        for signal in [SIGINT, SIGTERM].into_iter().chain((!hangup.success()).then_some(SIGHUP)) {
            signals.add_signal(signal)?;
            signal_hook::flag::register_conditional_default(signal, Arc::clone(&are_fatal))?;
        }
        Ok(Self { signals, has_come: false, are_fatal })
    }

    fn take(&mut self) -> Vec<Signal> {
        let due = Vec::from_iter(self.signals.pending().filter_map(Signal::from_named_raw));
        self.has_come |= !due.is_empty();
        due
    }
}

pub fn launch(request: &Request) -> Result<(), Failure> {
    let mut signals = Relayed::catch().map_err(failed)?;
    for restart in 1..=request.max_restarts {
        match attempt(request, &mut signals) {
            // Status 2 is a fault in the job, which would only come again.
            Err(failure @ Failure::Launched(status, _))
                if status != 2 && signals.take().is_empty() && !signals.has_come =>
            {
                crate::say(format_args!(
                    "Restart {restart} of {}, after {failure}",
                    request.max_restarts
                ))
            }
            ended => return ended,
        }
    }
    attempt(request, &mut signals)
}

fn attempt(request: &Request, signals: &mut Relayed) -> Result<(), Failure> {
    signals.are_fatal.store(false, Relaxed);
    let port =
        TcpListener::bind("127.0.0.1:0").and_then(|free| free.local_addr()).map_err(failed)?.port();
    let mut secret = [0; 32];
    getrandom::fill(&mut secret).map_err(|cause| failed(io::Error::other(cause)))?;
    let mut warden = Command::new("/bin/sh");
    warden
        .args(["-c", WARDEN])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .process_group(0);
    let (mut warden, mut ranks) = (warden.spawn().map_err(failed)?, Vec::new());
    let ended = (0..request.procs).try_for_each(|rank| {
        let started = Rank::start(request, rank, port, &hex(&secret));
        ranks.push(started.map_err(|cause| {
            Failure::Job(format!("cannot run {:?}: {cause}", request.command[0]))
        })?);
        writeln!(
            warden.stdin.as_ref().expect("it is piped"),
            "-{}",
            ranks[usize::from(rank)].child.id()
        )
        .map_err(failed)
    });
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
    let (mut measures, mut deadline) = ([Signal::TERM, Signal::KILL].into_iter(), None);
    while !running.is_empty() {
        thread::sleep(Duration::from_millis(5));
        let mut due = signals.take();
        if deadline.is_some_and(|deadline| Instant::now() > deadline) {
            due.extend(measures.next());
            deadline = Some(Instant::now() + GRACE);
        }
        for rank in std::mem::take(&mut running) {
            // A script that SIGTERM ends may have started a job that is still saving.
            let was_wrapper =
                |status: &ExitStatus| signals.has_come && status.signal() == Some(SIGTERM);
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
