//! Signals that would end a job. The first asks it to save and stop, and a second ends it.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

static HAS_WORK_TO_LOSE: AtomicBool = AtomicBool::new(false);
static IS_ENDING: AtomicBool = AtomicBool::new(false);
static ASKED_TO_STOP: OnceLock<Instant> = OnceLock::new();

/// Until this is called, the first signal ends the job.
pub fn begin_work() {
    HAS_WORK_TO_LOSE.store(true, Relaxed);
}

/// From now on the job only saves and ends, and `launch` is to wait for that.
pub fn begin_ending() {
    IS_ENDING.store(true, Relaxed);
}

pub fn is_asked_to_stop() -> bool {
    ASKED_TO_STOP.get().is_some()
}

#[cfg(unix)]
pub use unix::*;

#[cfg(unix)]
mod unix {
    use super::super::system;
    use super::*;
    use libc::*;
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    use std::io;
    use std::os::fd::AsFd;
    use std::thread;
    use std::time::Duration;

    /// The variable that gives a rank the process id of `launch`.
    pub const LAUNCHER: &str = "STERNWHEEL_LAUNCHER";
    /// What a rank keeps sending there while it saves. Any other process ignores it.
    pub const SAVING: i32 = SIGURG;
    const SAVING_EVERY: Duration = Duration::from_millis(200);
    /// A terminal and a launcher may both pass on one key press.
    const ECHO: Duration = Duration::from_millis(100);
    /// How long a job that is to stop waits for someone to read its lines.
    const PATIENCE: Duration = Duration::from_millis(500);

    /// Those that would end this process, and that are not about a fault of its own.
    pub fn fatal() -> Vec<i32> {
        let mut all =
            vec![SIGHUP, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU, SIGALRM, SIGVTALRM, SIGPROF];
        #[cfg(target_os = "linux")]
        all.extend([SIGPWR, SIGIO].into_iter().chain(SIGRTMIN()..=SIGRTMAX()));
        // A shell ignores SIGINT for whatever a script starts with `&`, unasked.
        all.into_iter().filter(|&signal| system::is_untouched(signal)).chain([SIGINT]).collect()
    }

    fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
        thread::Builder::new().name("sw-signals".into()).spawn(work).map(drop)
    }

    /// `say` writes a line to the user.
    pub fn catch(say: fn(&str)) -> io::Result<()> {
        // A file past its size limit is then a write that fails.
        signal_hook::flag::register(SIGXFSZ, std::sync::Arc::new(AtomicBool::new(false)))?;
        let mut signals = signal_hook::iterator::Signals::new(fatal())?;
        spawn(move || signals.forever().for_each(|signal| answer(signal, say)))?;
        let launcher = std::env::var(LAUNCHER).ok().and_then(|id| id.parse().ok());
        launcher.filter(|&id| id > 0).map_or(Ok(()), |id| spawn(move || keep_informed(id)))
    }

    fn answer(signal: i32, say: fn(&str)) {
        match ASKED_TO_STOP.set(Instant::now()) {
            Err(_) if ASKED_TO_STOP.wait().elapsed() > ECHO => system::die_of(signal),
            Err(_) => {}
            // On a thread of its own, so that a standard error that nobody reads delays no second signal.
            Ok(()) if HAS_WORK_TO_LOSE.load(Relaxed) => {
                let _ = spawn(move || {
                    say("Stopping after the steps under way; another signal ends the job at once")
                });
            }
            Ok(()) => {
                say("error: stopped by a signal before the first step");
                signal_hook::low_level::exit(1)
            }
        }
    }

    fn keep_informed(launcher: i32) {
        loop {
            thread::sleep(SAVING_EVERY);
            if IS_ENDING.load(Relaxed) || is_asked_to_stop() {
                system::send_signal(launcher, SAVING);
            }
        }
    }

    /// Waits until a stream has room for a line. A job that is to stop gives up, since it must save.
    pub fn wait_for_room(stream: &impl AsFd) -> bool {
        let mut pause = Timespec::default();
        while matches!(
            poll(&mut [PollFd::new(stream, PollFlags::OUT)], Some(&pause)),
            Ok(0) | Err(rustix::io::Errno::INTR)
        ) {
            if ASKED_TO_STOP.get().is_some_and(|asked| asked.elapsed() > PATIENCE) {
                return false;
            }
            pause.tv_nsec = 50_000_000;
        }
        true
    }
}

#[cfg(not(unix))]
pub fn catch(_: fn(&str)) -> std::io::Result<()> {
    Ok(())
}

#[cfg(not(unix))]
pub fn wait_for_room<T>(_: &T) -> bool {
    true
}
