//! Checkpoints: a folder of safetensors files and a manifest, keyed by parameter and never by rank.
//!
//! `docs/checkpoints.md` defines the format. What any release has written must open in all later ones.

mod folder;
mod keeper;
mod manifest;
mod part;
mod reader;
mod snapshot;

pub use folder::holds_checkpoints;
pub(crate) use keeper::{Keeper, Ranks};
pub use keeper::{Saved, Store};
pub(crate) use manifest::{Progress, ScalerState};
pub use reader::{Checkpoint, facts_difference};
pub(crate) use snapshot::{Contents, Snapshot, WEIGHT, state_names};

use serde::{Deserialize, Serialize};
use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::path::Path;

/// What kind of thing is wrong with a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Trouble {
    /// Its files are not as they were written, so an earlier one may do.
    Damaged,
    /// It may be sound, but cannot be read.
    Unreadable,
    /// It is of another model, optimizer or job.
    Foreign,
    /// It could not be written. The earlier ones are as they were.
    Unwritable,
}

/// A failure to read or write a checkpoint.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{path}: {cause}")]
#[allow(missing_docs, reason = "the names say it")]
pub struct Fault {
    pub trouble: Trouble,
    pub path: String,
    pub cause: String,
}

impl Trouble {
    fn at(self, path: &Path, cause: impl Display) -> Fault {
        Fault { trouble: self, path: path.display().to_string(), cause: cause.to_string() }
    }
}

/// A file that is missing or short is damage. A disk that does not answer today is not.
fn read_fault(path: &Path) -> impl Fn(io::Error) -> Fault {
    move |cause| match cause.kind() {
        ErrorKind::NotFound | ErrorKind::UnexpectedEof => Trouble::Damaged.at(path, cause),
        _ => Trouble::Unreadable.at(path, cause),
    }
}

fn write_fault(path: &Path) -> impl Fn(io::Error) -> Fault {
    move |cause| Trouble::Unwritable.at(path, cause)
}
