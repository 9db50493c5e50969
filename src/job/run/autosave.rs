//! A new folder for what a job names no place for, and the clock by which it saves checkpoints.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub const RUNS: &str = "sternwheel-runs";
pub const CHECKPOINTS: &str = "checkpoints";
/// The shortest and the longest time between two checkpoints, unless the job says.
const PAUSES: [Duration; 2] = [Duration::from_secs(120), Duration::from_secs(1800)];

/// It goes again if nothing was saved in it.
pub struct RunFolder(pub PathBuf);

impl RunFolder {
    /// Makes `sternwheel-runs/NAME-N` in a folder, with an `N` above all that are there.
    pub fn create(parent: &Path, name: &str) -> io::Result<Self> {
        let runs = parent.join(RUNS);
        let number = |entry: fs::DirEntry| {
            entry.file_name().to_str()?.strip_prefix(name)?.strip_prefix('-')?.parse().ok()
        };
        let last: Option<u32> =
            runs.read_dir().into_iter().flatten().flatten().filter_map(number).max();
        // Other jobs may be making and removing folders there at this moment.
        let mut refusal = io::ErrorKind::AlreadyExists.into();
        for number in (u64::from(last.unwrap_or(0)) + 1..).take(1000) {
            let path = runs.join(format!("{name}-{number}"));
            match fs::create_dir_all(&runs).and_then(|()| fs::create_dir(&path)) {
                Ok(()) => return Ok(Self(path)),
                Err(cause)
                    if matches!(
                        cause.kind(),
                        io::ErrorKind::AlreadyExists | io::ErrorKind::NotFound
                    ) =>
                {
                    refusal = cause
                }
                Err(cause) => return Err(cause),
            }
        }
        Err(refusal)
    }
}

impl Drop for RunFolder {
    fn drop(&mut self) {
        let checkpoints = self.0.join(CHECKPOINTS);
        if crate::Checkpoints::new(&checkpoints).is_empty() {
            let _ = fs::remove_file(checkpoints.join("sternwheel.lock"));
        }
        checkpoints.ancestors().take(3).for_each(|folder| _ = fs::remove_dir(folder));
    }
}

/// Says when it is time for a checkpoint.
pub struct Clock {
    started: Instant,
    last_save: Instant,
    every: Option<Duration>,
}

impl Clock {
    pub fn start(every: Option<Duration>) -> Self {
        Self { started: Instant::now(), last_save: Instant::now(), every }
    }

    pub fn note_save(&mut self) {
        self.last_save = Instant::now();
    }

    pub fn is_due(&self) -> bool {
        self.last_save.elapsed() >= self.every.unwrap_or(usual_pause(self.last_save - self.started))
    }
}

/// A crash then costs a long job a small share of its time, and the disk is not worn for nothing.
fn usual_pause(age: Duration) -> Duration {
    (age / 4).clamp(PAUSES[0], PAUSES[1])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_checkpoint_is_after_two_minutes_and_later_ones_grow_rarer() {
        let minutes = |age: u64| usual_pause(Duration::from_secs(60 * age)).as_secs() / 60;
        assert_eq!([0, 8, 40, 120, 10_000].map(minutes), [2, 2, 10, 30, 30]);
    }
}
