//! Says how far a long read has come, in `tracing` events that have the fields `done` and `total`.

use std::io::{self, Read};

pub struct Progress<R> {
    pub from: R,
    pub done: u64,
    pub total: u64,
}

impl<R> Progress<R> {
    pub fn advance(&mut self, by: u64) {
        self.done += by;
        tracing::debug!(done = self.done, total = self.total);
    }
}

impl<R: Read> Read for Progress<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.from.read(buffer).inspect(|&len| self.advance(len as u64))
    }
}

/// An event with the field `is_over` ends the read.
impl<R> Drop for Progress<R> {
    fn drop(&mut self) {
        tracing::debug!(is_over = true);
    }
}
