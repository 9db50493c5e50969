//! SIGINT and SIGTERM, for a job that has something to write before it ends.

use crate::failure::Failure;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static IS_ASKED_TO_STOP: AtomicBool = AtomicBool::new(false);

pub fn is_asked_to_stop() -> bool {
    IS_ASKED_TO_STOP.load(Relaxed)
}

/// From now on the first signal only asks the job to stop. A second ends the process.
#[cfg(unix)]
pub fn catch() -> Result<(), Failure> {
    use signal_hook::consts::{SIGINT, SIGTERM};
    use std::time::{Duration, Instant};
    /// A terminal and a launcher may both pass on one key press.
    const ECHO: Duration = Duration::from_millis(100);

    let failed = |cause| Failure::Run(format!("cannot handle signals: {cause}"));
    let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM]).map_err(failed)?;
    let listen = move || {
        let mut signals = signals.forever();
        let (_, first) = (signals.next(), Instant::now());
        IS_ASKED_TO_STOP.store(true, Relaxed);
        crate::say("Stopping after the steps under way; another signal ends the job at once");
        let second = signals.find(|_| first.elapsed() > ECHO);
        second.map(signal_hook::low_level::emulate_default_handler)
    };
    std::thread::Builder::new().name("sw-signals".into()).spawn(listen).map(drop).map_err(failed)
}

#[cfg(not(unix))]
pub fn catch() -> Result<(), Failure> {
    Ok(())
}
