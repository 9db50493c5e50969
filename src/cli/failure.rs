//! Why a command failed, and its exit status.

use std::fmt::{self, Display, Write};
use std::path::Path;
use std::process::ExitCode;
use sternwheel::Error;

/// What went wrong, before its place is known.
pub type Cause = sternwheel::BoxError;

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub enum Failure {
    /// The usage, the job or its files are at fault, and nothing was trained.
    Job(String),
    /// The job was sound, and failed.
    Run(String),
    /// A launched command failed with this status.
    Launched(u8, String),
}

impl Failure {
    pub fn in_file(path: &Path, cause: impl Display) -> Self {
        Self::Job(format!("{}: {cause}", path.display()))
    }

    pub fn cannot_write(path: &Path, cause: impl Display) -> Self {
        Self::Run(format!("cannot write {}: {cause}", path.display()))
    }

    /// The same, with a wider place before it.
    pub fn within(self, place: impl Display) -> Self {
        match self {
            Self::Job(message) => Self::Job(format!("{place}: {message}")),
            Self::Run(message) => Self::Run(format!("{place}: {message}")),
            launched @ Self::Launched(..) => launched,
        }
    }

    /// The same, with what followed from it. By then the job has trained.
    pub fn and(self, sequel: impl Display) -> Self {
        let (Self::Job(message) | Self::Run(message) | Self::Launched(_, message)) = self;
        Self::Run(format!("{message}; {sequel}"))
    }

    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(match self {
            Self::Job(_) => 2,
            Self::Run(_) => 1,
            Self::Launched(status, _) => *status,
        })
    }
}

impl std::error::Error for Failure {}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Model { .. }
            | Error::Setting { .. }
            | Error::Mismatch { .. }
            | Error::Read { .. } => Self::Job(error.to_string()),
            _ => Self::Run(error.to_string()),
        }
    }
}

/// One line, with any control character from a user's file shown rather than obeyed.
impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Job(message) | Self::Run(message) | Self::Launched(_, message)) = self;
        message.chars().try_for_each(|c| {
            if c.is_control() { write!(f, "{}", c.escape_debug()) } else { f.write_char(c) }
        })
    }
}
