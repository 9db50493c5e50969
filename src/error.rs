//! The library's one error type.

use crate::TensorError;
use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use sternwheel_runtime::Error as Runtime;
use sternwheel_runtime::checkpoint::{Fault, FaultKind};

/// A result whose error is sternwheel's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Any error of the caller's own, in a function that sternwheel calls.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// What went wrong, and where.
///
/// After [`NonFinite`](Self::NonFinite), [`Failed`](Self::Failed), [`Stalled`](Self::Stalled) or
/// [`Lost`](Self::Lost) a trainer has stopped, and returns the same error from then on. The others leave it as it was.
#[derive(Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The builder refused an op or a program.
    #[error("{place}: {cause}")]
    #[non_exhaustive]
    Model {
        /// The file, line and column of the call.
        place: String,
        /// What is wrong with it.
        cause: String,
    },
    /// A setting cannot be honoured.
    #[error("{name}: {cause}")]
    #[non_exhaustive]
    Setting {
        /// The setting, as job files name it.
        name: &'static str,
        /// What is wrong with it.
        cause: String,
    },
    /// A batch, a set of weights or a checkpoint does not fit the model, or is not the other processes'.
    #[error("{cause}")]
    #[non_exhaustive]
    Mismatch {
        /// The tensor, and how it differs.
        cause: String,
    },
    /// A file could not be read, or holds the wrong thing.
    #[error("{}: {cause}", .path.display())]
    #[non_exhaustive]
    Read {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
    /// A file could not be written. What it held before is unchanged.
    #[error("cannot write {}: {cause}", .path.display())]
    #[non_exhaustive]
    Write {
        /// The file.
        path: PathBuf,
        /// The system's reason.
        cause: String,
    },
    /// The system or a GPU refused the memory or the threads, or the job's processes could not meet
    /// or do not agree.
    #[error("{message}")]
    #[non_exhaustive]
    Start {
        /// What was refused.
        message: String,
    },
    /// The loss or a gradient being clipped is infinite or NaN, and loss scaling is off or cannot help.
    #[error("{message}")]
    #[non_exhaustive]
    NonFinite {
        /// The step, from 1.
        step: u64,
        /// The stage that saw it.
        stage: usize,
        /// The whole account.
        message: String,
    },
    /// An actor failed or panicked.
    #[error("{message}")]
    #[non_exhaustive]
    Failed {
        /// The step, from 1.
        step: u64,
        /// The actor's stage.
        stage: usize,
        /// The whole account.
        message: String,
    },
    /// Another process of the job died, froze, was cut off or left.
    #[error("{message}")]
    #[non_exhaustive]
    Lost {
        /// Its rank.
        rank: usize,
        /// The stage that it ran.
        stage: usize,
        /// The whole account.
        message: String,
    },
    /// Nothing made progress for as long as the stall timeout.
    #[error("{message}")]
    #[non_exhaustive]
    Stalled {
        /// Who waited for what from whom.
        message: String,
    },
    /// A [`Canceller`](crate::Canceller) ended the call, between two batches.
    #[error("the call was cancelled")]
    Cancelled,
    /// A key of a job file, or of a model's config, is at fault.
    #[error("{place}: `{key}`: {cause}")]
    #[non_exhaustive]
    Key {
        /// The file, with the line where that is known.
        place: String,
        /// The key, such as `optimizer.lr`.
        key: String,
        /// What is wrong with it.
        cause: String,
    },
    /// Something else in a job, a model's folder or its data is at fault.
    #[error("{message}")]
    #[non_exhaustive]
    Invalid {
        /// The place and the cause.
        message: String,
    },
    /// A model or a data set could not be fetched.
    #[error("{message}")]
    #[non_exhaustive]
    Download {
        /// What was asked for, and the answer.
        message: String,
    },
    /// A job ended before it had saved its result.
    #[error("{message}")]
    #[non_exhaustive]
    Unfinished {
        /// Why, and what was kept.
        message: String,
    },
}

/// The message, since this is what `unwrap` and a `main` that returns an error print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}

/// So that `?` works on tensors and trainers in one function.
impl From<TensorError> for Error {
    fn from(error: TensorError) -> Self {
        match error {
            TensorError::OutOfMemory { .. } => Self::Start { message: error.to_string() },
            _ => Self::Mismatch { cause: error.to_string() },
        }
    }
}

impl Error {
    /// Whether the caller's settings or files are at fault, so that the same call would fail again.
    /// The command line then exits with status 2, and otherwise with 1.
    pub fn is_bad_input(&self) -> bool {
        use Error::*;
        matches!(
            self,
            Model { .. }
                | Setting { .. }
                | Mismatch { .. }
                | Read { .. }
                | Key { .. }
                | Invalid { .. }
        )
    }

    pub(crate) fn write(path: &Path, cause: impl Display) -> Self {
        Self::Write { path: path.into(), cause: cause.to_string() }
    }

    pub(crate) fn mismatch(cause: impl Display) -> Self {
        Self::Mismatch { cause: cause.to_string() }
    }

    pub(crate) fn start(message: impl Display) -> Self {
        Self::Start { message: message.to_string() }
    }

    pub(crate) fn setting(name: &'static str, cause: impl Display) -> Self {
        Self::Setting { name, cause: cause.to_string() }
    }

    pub(crate) fn read(path: &Path, cause: impl Display) -> Self {
        Self::Read { path: path.into(), cause: cause.to_string() }
    }

    pub(crate) fn from_checkpoint(fault: Fault) -> Self {
        match fault.kind {
            FaultKind::Foreign => Self::Mismatch { cause: fault.to_string() },
            FaultKind::Unwritable => Self::Write { path: fault.path.into(), cause: fault.cause },
            FaultKind::Damaged | FaultKind::Unreadable => {
                Self::Read { path: fault.path.into(), cause: fault.cause }
            }
        }
    }

    /// Not a `From`, which would put the runtime's type in the public API.
    pub(crate) fn from_runtime(error: Runtime) -> Self {
        let message = error.to_string();
        match error {
            Runtime::Batch(cause) => Self::Mismatch { cause },
            Runtime::Checkpoint(fault) => Self::from_checkpoint(fault),
            Runtime::NonFinite { step, actor, .. } => {
                Self::NonFinite { step, stage: actor.stage, message }
            }
            Runtime::Failed { step, actor, .. } => {
                Self::Failed { step, stage: actor.stage, message }
            }
            Runtime::Lost { rank, actor, .. } => Self::Lost { rank, stage: actor.stage, message },
            Runtime::Cancelled => Self::Cancelled,
            Runtime::Stalled { .. } => Self::Stalled { message },
            Runtime::Sections(_) | Runtime::Schedule(_) | Runtime::Start(_) => {
                Self::Start { message }
            }
        }
    }
}

#[cfg(feature = "language")]
impl Error {
    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::Invalid { message: message.to_string() }
    }

    pub(crate) fn download(message: impl Display) -> Self {
        Self::Download { message: message.to_string() }
    }

    pub(crate) fn unfinished(message: impl Display) -> Self {
        Self::Unfinished { message: message.to_string() }
    }

    /// The same for a model that cannot be opened, with a wider place before it.
    pub(crate) fn within(self, place: impl Display) -> Self {
        let message = format!("{place}: {self}");
        if self.is_bad_input() { Self::Invalid { message } } else { Self::Download { message } }
    }
}

/// Refuses a setting unless `holds`. `rule` completes "it must be".
pub(crate) fn require(
    name: &'static str,
    value: impl Display,
    holds: bool,
    rule: &str,
) -> Result<()> {
    if holds {
        Ok(())
    } else {
        Err(Error::setting(name, format!("it must be {rule}, not {value}")))
    }
}

// Kernels take these numbers as f32, so that is where they must be in range.

pub(crate) fn not_negative(name: &'static str, value: f64) -> Result<()> {
    require(
        name,
        format_args!("{value:?}"),
        (0.0..=f32::MAX).contains(&(value as f32)),
        "finite and at least 0",
    )
}

pub(crate) fn positive(name: &'static str, value: f64) -> Result<()> {
    let holds = (f32::MIN_POSITIVE..=f32::MAX).contains(&(value as f32));
    require(name, format_args!("{value:?}"), holds, "finite and above 0")
}

pub(crate) fn fraction(name: &'static str, value: f64) -> Result<()> {
    require(name, format_args!("{value:?}"), (0.0..1.0).contains(&value), "at least 0 and below 1")
}
