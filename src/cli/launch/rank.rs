//! One launched process.

use super::super::signals::LAUNCHER;
use super::super::{Failure, system};
use super::relay::Relay;
use super::{Request, failed};
use rustix::process::{Pid, test_kill_process_group};
use std::io::ErrorKind;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

/// Those of an outer launcher, which would take the place of ours.
const OUTER_VARIABLES: [&str; 4] = [
    "PADDLE_TRAINER_ENDPOINTS",
    "PADDLE_TRAINER_ID",
    "STERNWHEEL_PORT",
    "TORCHELASTIC_USE_AGENT_STORE",
];

/// What all ranks of one start are told.
pub struct Attempt<'a> {
    pub request: &'a Request,
    pub run: &'a str,
    pub restarts: u32,
    pub port: u16,
    pub secret: String,
    /// Where a rank that ends because it has lost another leaves a file.
    pub marks: Option<&'a Path>,
}

pub struct Rank {
    pub child: Child,
    pub relay: Relay,
    loss_mark: PathBuf,
}

impl Rank {
    /// The `reaper` learns of it before it runs, so that no moment's kill of `launch` leaves it behind.
    pub fn start(attempt: &Attempt, rank: u16, reaper: BorrowedFd) -> Result<Self, Failure> {
        let Request { procs, max_restarts, command: words } = attempt.request;
        let loss_mark = attempt.marks.map_or(PathBuf::new(), |marks| marks.join(rank.to_string()));
        let mut command = Command::new(&words[0]);
        OUTER_VARIABLES.iter().for_each(|name| _ = command.env_remove(name));
        command.args(&words[1..]).env("STERNWHEEL_LOSS_MARK", &loss_mark).envs([
            ("RANK", rank.to_string()),
            ("LOCAL_RANK", rank.to_string()),
            ("WORLD_SIZE", procs.to_string()),
            ("LOCAL_WORLD_SIZE", procs.to_string()),
            ("MASTER_ADDR", "127.0.0.1".into()),
            ("MASTER_PORT", attempt.port.to_string()),
            ("STERNWHEEL_SECRET", attempt.secret.clone()),
            ("TORCHELASTIC_RUN_ID", attempt.run.into()),
            ("TORCHELASTIC_RESTART_COUNT", attempt.restarts.to_string()),
            ("TORCHELASTIC_MAX_RESTARTS", max_restarts.to_string()),
            (LAUNCHER, std::process::id().to_string()),
        ]);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // In a group of its own, it gets each signal once, and so does whatever it starts.
        let mut child =
            system::spawn_listed(&mut command, reaper).map_err(|cause| match cause.kind() {
                ErrorKind::WouldBlock | ErrorKind::OutOfMemory => failed(cause),
                _ => Failure::usage(format!("cannot run {:?}: {cause}", words[0])),
            })?;
        let (out, err) = child.stdout.take().zip(child.stderr.take()).expect("they are piped");
        Ok(Self { child, relay: Relay::start(rank, out, err).map_err(failed)?, loss_mark })
    }

    pub fn has_lost_a_peer(&self) -> bool {
        self.loss_mark.exists()
    }

    /// Whether something that it started is still running. A zombie has closed the pipes.
    pub fn has_offspring(&self) -> bool {
        test_kill_process_group(Pid::from_child(&self.child)).is_ok() && !self.relay.is_finished()
    }

    pub fn signal(&self, signal: i32) {
        system::send_signal(-(self.child.id() as i32), signal);
    }
}
