//! Says how far a long read has come, in `tracing` events that have the fields `done` and `total`.

use std::io::{self, Read};

pub struct Progress<R> {
    pub from: R,
    pub done: u64,
    pub total: u64,
}

impl<R: Read> Read for Progress<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.from.read(buffer)?;
        self.done += len as u64;
        tracing::debug!(done = self.done, total = self.total);
        Ok(len)
    }
}

/// An event with the field `is_over` ends the read.
impl<R> Drop for Progress<R> {
    fn drop(&mut self) {
        tracing::debug!(is_over = true);
    }
}
