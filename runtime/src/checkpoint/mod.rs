//! Checkpoints: a folder of safetensors files and a manifest, keyed by parameter and never by rank.
//!
//! `docs/checkpoints.md` defines the format. What any release has written must open in all later ones.
//!
//! It may import `cluster` and the plain types.

mod checkpointer;
mod folder;
pub mod header;
mod manifest;
mod part;
mod reader;
mod snapshot;

pub(crate) use checkpointer::{Checkpointer, Ranks};
pub use checkpointer::{Saved, Store};
pub use folder::{holds_checkpoints, name as folder_name};
pub(crate) use manifest::{Progress, ScalerState};
pub use reader::{Checkpoint, facts_difference};
pub(crate) use snapshot::{Contents, Snapshot, WEIGHT};

pub use crate::error::{Fault, FaultKind};

use std::io::{self, ErrorKind};
use std::path::Path;

/// A file that is missing or short is damage. A disk that does not answer today is not.
fn read_fault(path: &Path) -> impl Fn(io::Error) -> Fault {
    move |cause| match cause.kind() {
        ErrorKind::NotFound | ErrorKind::UnexpectedEof => FaultKind::Damaged.at(path, cause),
        _ => FaultKind::Unreadable.at(path, cause),
    }
}

fn write_fault(path: &Path) -> impl Fn(io::Error) -> Fault {
    move |cause| FaultKind::Unwritable.at(path, cause)
}
