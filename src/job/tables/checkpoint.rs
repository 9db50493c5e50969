//! A job's `checkpoint` table.

use crate::Result;
use crate::job::settings::Settings;
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

pub const KEYS: &str = "
    checkpoint.dir checkpoint.every checkpoint.every_s checkpoint.keep checkpoint.new_data
    checkpoint.keep_best";

const USUAL_EVERY: NonZeroU64 = NonZeroU64::new(500).unwrap();

pub struct CheckpointSpec {
    pub dir: Option<PathBuf>,
    every: Option<NonZeroU64>,
    pub every_s: Option<Duration>,
    pub keep: Option<NonZeroUsize>,
    pub keeps_best: bool,
    pub takes_new_data: bool,
}

impl CheckpointSpec {
    pub fn read(settings: &mut Settings, autosaves: bool) -> Result<Self> {
        let dir = settings.path("checkpoint.dir")?;
        let mut this = Self {
            dir,
            every: None,
            every_s: None,
            keep: None,
            keeps_best: false,
            takes_new_data: false,
        };
        if this.dir.is_some() || autosaves {
            this.every_s = settings.seconds("checkpoint.every_s")?;
            this.keeps_best = settings.get("checkpoint.keep_best")?.unwrap_or(false);
        }
        if this.dir.is_some() {
            this.every = settings.get("checkpoint.every")?;
            this.keep = settings.get("checkpoint.keep")?;
            this.takes_new_data = settings.get("checkpoint.new_data")?.unwrap_or(false);
        }
        settings.check_used("checkpoint", "no `checkpoint.dir`").map(|()| this)
    }

    /// The steps between checkpoints, if they are saved by steps.
    pub fn every(&self) -> Option<NonZeroU64> {
        self.dir.as_ref().map(|_| self.every.unwrap_or(USUAL_EVERY))
    }

    pub fn has_own_every(&self) -> bool {
        self.every.is_some()
    }
}
