//! What can go wrong in a run.

use crate::action::Action;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::path::Path;
use std::time::Duration;

/// Names an actor in messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Actor {
    /// Its position in the pipeline.
    pub stage: usize,
    /// Its copy of the pipeline, if there are several.
    pub replica: Option<usize>,
    /// Which of its device's actors it is.
    pub role: Role,
}

/// What an actor does for its device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Role {
    /// It runs the sections.
    Stage,
    /// It reduces and updates.
    Gradient,
    /// It drives MPI or NCCL.
    Link,
}

impl fmt::Display for Actor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.role {
            Role::Stage => "",
            Role::Gradient => "the gradient actor of ",
            Role::Link => "the link actor of ",
        })?;
        write!(f, "stage {}", self.stage)?;
        self.replica.map_or(Ok(()), |replica| write!(f, " of replica {replica}"))
    }
}

/// A failure. After `NonFinite`, `Failed`, `Stalled` or `Lost` the pipeline has stopped for good.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error("the sections do not fit together: {0}")]
    Sections(String),

    #[error("{0}")]
    Batch(String),
    #[error("cannot start: {0}")]
    Start(String),
    #[error("step {step}, {actor}: {what} is not finite")]
    NonFinite { step: u64, actor: Actor, what: String },
    #[error("step {step}, {actor}: {cause}")]
    Failed { step: u64, actor: Actor, cause: String },
    #[error("no progress for {after:?}: {}", .waits.join("; "))]
    Stalled { after: Duration, waits: Vec<String> },
    #[error("lost rank {rank} ({actor}): {cause}{}", .waits.iter().map(|wait| format!("; {wait}")).collect::<String>())]
    Lost { rank: usize, actor: Actor, cause: String, waits: Vec<String> },
    #[error("{0}")]
    Checkpoint(#[from] Fault),
    #[error("the call was cancelled")]
    Cancelled,
    // Last, because it never crosses between ranks and so has no number on the wire.
    #[error("the schedule is not sound: {0}")]
    #[serde(skip)]
    Schedule(#[from] TableError),
}

impl Error {
    pub(crate) fn start(cause: impl fmt::Display) -> Self {
        Self::Start(cause.to_string())
    }

    /// The system says only that some resource is unavailable.
    pub(crate) fn no_thread(cause: std::io::Error) -> Self {
        Self::Start(format!(
            "there is no room for another thread, within the limits on threads and memory: {cause}"
        ))
    }
}

/// Why an actor leaves its loop early.
#[derive(Debug)]
pub(crate) enum Halt {
    /// The job is ending for a reason that is not this actor's to report.
    Stopped,
    /// What is not finite.
    NonFinite(String),
    Failed(String),
}

impl Halt {
    pub fn failed(cause: impl fmt::Display) -> Self {
        Self::Failed(cause.to_string())
    }

    /// The error to report, if there is one.
    pub fn into_error(self, step: u64, actor: Actor) -> Option<Error> {
        match self {
            Self::Stopped => None,
            Self::NonFinite(what) => Some(Error::NonFinite { step, actor, what }),
            Self::Failed(cause) => Some(Error::Failed { step, actor, cause }),
        }
    }
}

/// An actor closes its mailbox only when it ends.
impl<T> From<crossbeam_channel::SendError<T>> for Halt {
    fn from(_: crossbeam_channel::SendError<T>) -> Self {
        Self::Stopped
    }
}

impl From<sternwheel_kernels::DeviceError> for Halt {
    fn from(error: sternwheel_kernels::DeviceError) -> Self {
        Self::failed(error)
    }
}

impl From<sternwheel_kernels::TensorError> for Halt {
    fn from(error: sternwheel_kernels::TensorError) -> Self {
        Self::failed(error)
    }
}

/// Why a call on a pipeline did not happen.
pub enum CallError {
    /// Every rank refused it, and nothing has changed.
    Refused(Error),
    /// The job has ended. The supervisor knows why.
    Halted,
}

impl CallError {
    /// The refusal, or else what ended the job.
    pub fn or_else(self, cause_of_halt: impl FnOnce() -> Error) -> Error {
        if let Self::Refused(refusal) = self { refusal } else { cause_of_halt() }
    }
}

impl From<Halt> for CallError {
    fn from(_: Halt) -> Self {
        Self::Halted
    }
}

impl<E: Into<Error>> From<E> for CallError {
    fn from(refusal: E) -> Self {
        Self::Refused(refusal.into())
    }
}

/// What is wrong with a table.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum TableError {
    #[error("{0} is missing")]
    Missing(Action),
    #[error("{action} has no place in the row of stage {stage}")]
    Stray { action: Action, stage: usize },
    #[error("{action} in the row of stage {stage} is repeated")]
    Repeated { action: Action, stage: usize },
    #[error("{action} in the row of stage {stage} must come after {after}")]
    OutOfOrder { action: Action, stage: usize, after: Action },
    #[error("it deadlocks: {0}")]
    Deadlock(String),
}

/// What kind of thing is wrong with a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum FaultKind {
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
    pub kind: FaultKind,
    pub path: String,
    pub cause: String,
}

impl FaultKind {
    pub(crate) fn at(self, path: &Path, cause: impl fmt::Display) -> Fault {
        Fault { kind: self, path: path.display().to_string(), cause: cause.to_string() }
    }
}
