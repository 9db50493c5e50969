//! A line for each launch, with the work that it does, if `STERNWHEEL_LAUNCH_LOG` names a file.

use super::Result;
use crate::DeviceError;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};

const VARIABLE: &str = "STERNWHEEL_LAUNCH_LOG";

pub struct Log {
    file: Option<File>,
    /// The bytes and the operations of the next line.
    work: [usize; 2],
}

fn failure(error: io::Error) -> DeviceError {
    DeviceError::Unsupported(format!("cannot write to the file that {VARIABLE} names: {error}"))
}

impl Log {
    pub fn open() -> Result<Self> {
        let path = std::env::var_os(VARIABLE).filter(|path| !path.is_empty());
        let file = path.map(|path| File::options().create(true).append(true).open(path));
        Ok(Self { file: file.transpose().map_err(failure)?, work: [0; 2] })
    }

    /// Adds to what the next launch moves, and to its products' floating-point operations.
    pub fn count(&mut self, bytes: usize, operations: usize) {
        self.work = [self.work[0] + bytes, self.work[1] + operations];
    }

    pub fn note(&mut self, name: impl Display) -> Result {
        let [bytes, operations] = std::mem::take(&mut self.work);
        let Some(file) = &mut self.file else { return Ok(()) };
        // One write, since other actors have the file too.
        file.write_all(format!("{name} {bytes} {operations}\n").as_bytes()).map_err(failure)
    }
}
