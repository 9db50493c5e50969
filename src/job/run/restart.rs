//! Keeps a job that replaces its own first weights from training twice when it is restarted.
//!
//! Its result looks like any other start, and a script may well train on from it. So the job leaves a
//! receipt beside it, which stays for as long as a restart could follow.

use crate::files::facts::Fact;
use crate::files::place::{Contents, Place, Staged};
use crate::{Error, Result};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use sternwheel_kernels::{read_cached, write_cached};
use sternwheel_runtime::environment;
use xxhash_rust::xxh3::xxh3_64;

/// The variables in which torchrun, and so `launch`, tell a rank about restarts.
const RUN_ID: &str = "TORCHELASTIC_RUN_ID";
const MAX_RESTARTS: &str = "TORCHELASTIC_MAX_RESTARTS";
const RESTARTS: &str = "TORCHELASTIC_RESTART_COUNT";

/// One start of a job by whatever can start it again.
#[derive(Serialize, Deserialize)]
struct Attempt {
    run: String,
    /// Slurm's restarts so far, and then torchrun's.
    restarts: [u32; 2],
}

#[derive(Serialize, Deserialize)]
struct Entry {
    result: Contents,
    /// If the job ended well, only a later attempt of this run is a restart.
    ended_in: Option<Attempt>,
}

pub struct Receipt {
    path: PathBuf,
    pub place: Place,
    /// What was there when the job started.
    pub start: Contents,
}

impl Attempt {
    /// None if nothing will restart this process.
    fn own() -> Option<Self> {
        let count = |name| environment(name).and_then(|text| text.parse().ok()).unwrap_or(0);
        let (slurm, restarts) =
            (environment("SLURM_JOB_ID"), ["SLURM_RESTART_COUNT", RESTARTS].map(count));
        let can_restart = slurm.is_some() || count(MAX_RESTARTS) > 0 || restarts[1] > 0;
        can_restart
            .then(|| Self { run: slurm.or(environment(RUN_ID)).unwrap_or_default(), restarts })
    }
}

impl Receipt {
    /// For the job with these facts, which starts from and replaces the weights in a place.
    pub fn new(place: Place, start: Contents, job: &[Fact]) -> Self {
        let key = xxh3_64(format!("{:?} {job:?}", place.path().file_name()).as_bytes());
        Self { path: place.path().with_file_name(format!(".sternwheel-{key:016x}")), place, start }
    }

    fn entry(&self) -> Option<Entry> {
        serde_json::from_slice(&read_cached(&self.path)?).ok()
    }

    /// Whether this is a restart of a job whose result is in place.
    pub fn is_redeemed(&self) -> bool {
        let follows = |last: Attempt| {
            Attempt::own().is_some_and(|this| this.run == last.run && this.restarts > last.restarts)
        };
        let is_redeemed = self
            .entry()
            .is_some_and(|entry| entry.result == self.start && entry.ended_in.is_none_or(follows));
        if !is_redeemed {
            let _ = std::fs::remove_file(&self.path);
        }
        is_redeemed
    }

    /// Just before the weights are replaced.
    pub fn write(&self, result: &Staged) -> Result<()> {
        self.store(Entry { result: result.contents().unwrap_or_default(), ended_in: None })
    }

    /// When the job has ended well. Another rank may still fail, and have it restarted.
    pub fn close(&self) {
        let _ = match Attempt::own() {
            None => std::fs::remove_file(&self.path).ok(),
            ended_in => self.entry().and_then(|entry| self.store(Entry { ended_in, ..entry }).ok()),
        };
    }

    fn store(&self, entry: Entry) -> Result<()> {
        let bytes = serde_json::to_vec(&entry).expect("it is plain data");
        write_cached(&self.path, &bytes).map_err(|cause| Error::write(&self.path, cause))
    }
}
