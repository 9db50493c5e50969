//! A job's JSON Lines log, and its TensorBoard folder.
//!
//! Within `job`, it may import only the `Observer`.

mod event;
mod tensorboard;

pub use event::Event;
pub use tensorboard::Board;

use super::Observer;
use crate::Error;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

/// Where a job's events go: its log and its TensorBoard folder, if it has them.
pub struct Log<'a> {
    observer: &'a dyn Observer,
    file: Option<(File, PathBuf)>,
    pub board: Option<Board>,
    /// The first, after which the job has to save and end.
    pub failure: Option<Error>,
}

impl<'a> Log<'a> {
    pub fn new(observer: &'a dyn Observer) -> Self {
        Self { observer, file: None, board: None, failure: None }
    }

    pub fn create(&mut self, path: &Path) -> std::io::Result<()> {
        self.file = Some((File::create(path)?, path.into()));
        Ok(())
    }

    /// A line that a crash or a full disk cut short is ended first, so that it spoils no other.
    pub fn append(&mut self, path: &Path) -> std::io::Result<()> {
        let mut file = File::options().create(true).append(true).open(path)?;
        if file.metadata()?.len() > 0 {
            let (mut earlier, mut last) = (File::open(path)?, [0]);
            earlier.seek(SeekFrom::End(-1)).and_then(|_| earlier.read_exact(&mut last))?;
            file.write_all(if last == *b"\n" { b"" } else { b"\n" })?;
        }
        self.file = Some((file, path.into()));
        Ok(())
    }

    /// One write for each line, so that a reader never sees half of one.
    pub fn write(&mut self, event: &Event) {
        let drawn = self.board.iter_mut().try_for_each(|board| board.write(event));
        let written = self
            .file
            .iter_mut()
            .filter(|(file, _)| self.observer.wait_for_log(file))
            .try_for_each(|(file, path)| {
                file.write_all(event.line().as_bytes()).map_err(|cause| Error::write(path, cause))
            });
        self.failure = self.failure.take().or(drawn.and(written).err());
    }
}
