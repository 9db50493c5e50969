//! SIGINT and SIGTERM, during training.

use crate::failure::Failure;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub const NOTHING_SAVED: &str =
    "with no `checkpoint.dir`, a job saves weights only after its last step";

static IS_ASKED_TO_STOP: AtomicBool = AtomicBool::new(false);

/// What the first signal does.
#[derive(Clone, Copy, PartialEq)]
pub enum OnSignal {
    /// It asks the job to stop, which has something to write first. A second ends the process.
    Stop,
    /// It ends the process, after a word on what is lost.
    End,
}

pub fn is_asked_to_stop() -> bool {
    IS_ASKED_TO_STOP.load(Relaxed)
}

#[cfg(unix)]
pub fn catch(on_signal: OnSignal) -> Result<(), Failure> {
    use signal_hook::consts::{SIGINT, SIGTERM};
    use std::time::{Duration, Instant};
    /// A terminal and a launcher may both pass on one key press.
    const ECHO: Duration = Duration::from_millis(100);
    const PATIENCE: Duration = Duration::from_secs(1);

    let failed = |cause| Failure::Run(format!("cannot handle signals: {cause}"));
    let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM]).map_err(failed)?;
    let listen = move || {
        let mut signals = signals.forever();
        let (first, then) = (signals.next(), Instant::now());
        let last = if on_signal == OnSignal::Stop {
            IS_ASKED_TO_STOP.store(true, Relaxed);
            crate::say("Stopping after the steps under way; another signal ends the job at once");
            signals.find(|_| then.elapsed() > ECHO)
        } else {
            // On a thread of its own, since a standard error that nobody reads would block it.
            let (said, has_said) = std::sync::mpsc::channel();
            let say = move || {
                crate::note(format_args!("Ended by a signal; {NOTHING_SAVED}"));
                said.send(())
            };
            let _ = std::thread::Builder::new().spawn(say).map(|_| has_said.recv_timeout(PATIENCE));
            first
        };
        last.map(signal_hook::low_level::emulate_default_handler)
    };
    std::thread::Builder::new().name("sw-signals".into()).spawn(listen).map(drop).map_err(failed)
}

#[cfg(not(unix))]
pub fn catch(_: OnSignal) -> Result<(), Failure> {
    Ok(())
}
