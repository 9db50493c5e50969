//! `launch`: runs a command as several ranks on this machine, with torchrun's variables.
//!
//! It may import `signals`, `system` and `terminal`.

mod rank;
mod relay;
mod supervise;

use super::Failure;
use super::terminal::say;
use rank::{Attempt, Rank};
use rustix::net::{self, AddressFamily, SocketType};
use std::collections::HashSet;
use std::ffi::OsString;
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};
use supervise::{Relayed, supervise};

/// After one rank fails, how long the others have to end by themselves, and then after SIGTERM.
/// It starts again whenever a rank says that it is saving.
const GRACE: Duration = Duration::from_secs(2);

/// Kills the groups that it has been told of when its input closes, as that does even if `launch` itself
/// is killed. It also removes the folder of marks.
const REAPER: &str = r#"groups=$(cat); kill -s KILL -- $groups; rm -rf -- "$0""#;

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

fn failed(cause: impl std::fmt::Display) -> Failure {
    Failure::system(format!("cannot launch: {cause}"))
}

fn random_text() -> Result<String, Failure> {
    (0..4).map(|_| getrandom::u64().map(|bits| format!("{bits:016x}")).map_err(failed)).collect()
}

/// A free port. On Linux the socket keeps other launchers from it, and still lets rank 0 listen there.
fn reserve_port() -> io::Result<(u16, Option<OwnedFd>)> {
    let socket = net::socket(AddressFamily::INET, SocketType::STREAM, None)?;
    rustix::io::fcntl_setfd(&socket, rustix::io::FdFlags::CLOEXEC)?;
    net::bind(&socket, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0))?;
    net::sockopt::set_socket_reuseaddr(&socket, true)?;
    let port = SocketAddrV4::try_from(net::getsockname(&socket)?)?.port();
    Ok((port, cfg!(target_os = "linux").then_some(socket)))
}

pub fn launch(request: &Request) -> Result<(), Failure> {
    let (mut signals, run) = (Relayed::catch().map_err(failed)?, random_text()?);
    for restarts in 0..=request.max_restarts {
        let ((port, _reserved), secret) = (reserve_port().map_err(failed)?, random_text()?);
        let folder = tempfile::tempdir().or_else(|_| tempfile::tempdir_in(".")).ok();
        let marks = folder.as_ref().map(|folder| folder.path());
        let attempt = Attempt { request, run: &run, restarts, port, secret, marks };
        let Some(failure) = run_once(&attempt, &mut signals)? else { break };
        signals.take();
        // A fault in the job would only come again.
        if failure.status == Failure::USAGE || restarts == request.max_restarts || signals.has_come
        {
            return Err(failure);
        }
        say(format_args!(
            "Restart {} of {}, after {}",
            restarts + 1,
            request.max_restarts,
            failure.message
        ));
    }
    Ok(())
}

/// Returns the failure of the rank that was the first cause, if any failed.
fn run_once(attempt: &Attempt, signals: &mut Relayed) -> Result<Option<Failure>, Failure> {
    signals.are_fatal.store(false, Relaxed);
    let mut reaper = Command::new("/bin/sh");
    reaper.args(["-c", REAPER]).arg(attempt.marks.unwrap_or("".as_ref())).process_group(0);
    reaper.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    let (mut reaper, mut ranks) = (reaper.spawn().map_err(failed)?, Vec::new());
    let list = reaper.stdin.as_ref().expect("it is piped").as_fd();
    let start = |rank| Rank::start(attempt, rank, list).map(|started| ranks.push(started));
    let started = (0..attempt.request.procs).try_for_each(start);
    let failures = started.and_then(|()| supervise(&mut ranks, signals).map_err(failed));
    // A rank that only reports the loss of another may well end before that one has.
    let first =
        failures.map(|all| all.into_iter().min_by_key(|&(rank, _)| ranks[rank].has_lost_a_peer()));

    reaper.wait().map_err(failed)?;
    signals.are_fatal.store(true, Relaxed);
    drain(&ranks);
    Ok(report(ranks, first?))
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

/// Passes on each different error once, but for the first cause, which it returns.
fn report(ranks: Vec<Rank>, first: Option<(usize, ExitStatus)>) -> Option<Failure> {
    let mut endings = Vec::from_iter(ranks.into_iter().map(|rank| rank.relay.last_words()));
    let failure = first.map(|(rank, status)| failure_of(rank, status, &endings[rank].text));
    let quoted = first.filter(|(_, status)| status.code().is_some());
    let mut said = HashSet::<_>::from_iter(quoted.map(|(rank, _)| endings[rank].text.clone()));
    for ending in &mut endings {
        if said.insert(ending.text.clone()) || first.is_none() {
            ending.release();
        }
    }
    failure
}

fn failure_of(rank: usize, status: ExitStatus, words: &str) -> Failure {
    let (status, message) = match (status.code(), status.signal().unwrap_or(0)) {
        (Some(code), _) if words.is_empty() => {
            (code, format!("rank {rank} exited with status {code}"))
        }
        (Some(code), _) => (code, format!("rank {rank}: {}", words.trim_start_matches("error: "))),
        (None, signal) => {
            let name = signal_hook::low_level::signal_name(signal)
                .map_or(format!("signal {signal}"), Into::into);
            (128 + signal, format!("rank {rank} was ended by {name}"))
        }
    };
    Failure { status: status as u8, message }
}
