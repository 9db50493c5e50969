//! Waits for the ranks: passes signals on to them, and ends those that outlast a failure.

use super::super::signals::{self, SAVING};
use super::super::system;
use super::GRACE;
use super::rank::Rank;
use libc::{SIGCONT, SIGKILL, SIGSTOP, SIGTERM, SIGTSTP};
use signal_hook::iterator::Signals;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

/// The signals that are passed on.
pub struct Relayed {
    signals: Signals,
    pub has_come: bool,
    /// With no rank to pass one on to, it ends `launch`, which may be stuck writing.
    pub are_fatal: Arc<AtomicBool>,
}

impl Relayed {
    pub fn catch() -> io::Result<Self> {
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

    pub fn take(&mut self) -> Vec<i32> {
        let due = Vec::from_iter(self.signals.pending());
        self.has_come |= due.iter().any(|signal| ![SAVING, SIGCONT, SIGTSTP].contains(signal));
        due
    }
}

/// Returns when all have ended, with those that failed unprompted by `launch`, earliest first.
pub fn supervise(
    ranks: &mut [Rank],
    signals: &mut Relayed,
) -> io::Result<Vec<(usize, ExitStatus)>> {
    let (mut running, mut failures) = (Vec::from_iter(0..ranks.len()), Vec::new());
    // After a failure, each of these is sent when the deadline passes.
    let (mut escalation, mut deadline) = ([SIGTERM, SIGKILL].into_iter(), None);
    // Until then, a rank that is a script may end while the job that it started is still saving.
    let mut saving_until = Instant::now();
    while !running.is_empty() {
        std::thread::sleep(Duration::from_millis(5));
        let mut due = signals.take();
        // A shell suspends only its own job, which the ranks' groups are not.
        if due.contains(&SIGTSTP) {
            running.iter().for_each(|&rank| ranks[rank].signal(SIGSTOP));
            signal_hook::low_level::raise(SIGSTOP)?;
            running.iter().for_each(|&rank| ranks[rank].signal(SIGCONT));
        }

        let now = Instant::now();
        let needs_time =
            due.extract_if(.., |signal| [SAVING, SIGTSTP].contains(signal)).count() > 0;
        let is_overdue = !needs_time && deadline.is_some_and(|deadline| now > deadline);
        if is_overdue {
            due.extend(escalation.next());
        }
        if needs_time || is_overdue {
            deadline = deadline.and(Some(now + GRACE));
        }
        if needs_time || !due.is_empty() {
            saving_until = now + GRACE;
        }

        for rank in std::mem::take(&mut running) {
            let was_stopped =
                |status: ExitStatus| signals.has_come && status.signal() == Some(SIGTERM);
            match ranks[rank].child.try_wait()? {
                Some(status)
                    if !((now < saving_until || was_stopped(status))
                        && ranks[rank].has_offspring()) =>
                {
                    if !status.success() && escalation.len() == 2 {
                        failures.push((rank, status));
                        deadline = deadline.or(Some(now + GRACE));
                    }
                }
                _ => {
                    due.iter().for_each(|&signal| ranks[rank].signal(signal));
                    running.push(rank);
                }
            }
        }
    }
    Ok(failures)
}
