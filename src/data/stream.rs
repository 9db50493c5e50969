//! Batches from an iterator of the caller's.

use crate::{Batch, Error};
use sternwheel_runtime::{Error as Runtime, Source};

struct Stream<I, E> {
    batches: I,
    current: Batch,
    /// Why the batches ended early.
    fault: Option<E>,
}

impl<I: Iterator<Item = Result<Batch, E>> + Send, E: Send> Source for Stream<I, E> {
    fn next_batch(&mut self) -> Option<&Batch> {
        self.current = self.batches.next()?.map_err(|cause| self.fault = Some(cause)).ok()?;
        Some(&self.current)
    }
}

/// Lends the batches to a run of the pipeline.
pub fn read_stream<E: From<Error> + Send>(
    batches: impl Iterator<Item = Result<Batch, E>> + Send,
    run: impl FnOnce(&mut dyn Source) -> Result<(), Runtime>,
) -> Result<(), E> {
    let mut stream = Stream { batches, current: Batch::new(), fault: None };
    first_cause(run(&mut stream), stream.fault)
}

/// Why a run ended, given any fault of its source.
pub(super) fn first_cause<E: From<Error>>(
    ended: Result<(), Runtime>,
    fault: Option<E>,
) -> Result<(), E> {
    match (ended, fault) {
        // Other ranks see only that this one has no more batches.
        (Ok(()) | Err(Runtime::Batch(_)), Some(cause)) => Err(cause),
        (result, _) => Ok(result.map_err(Error::from_runtime)?),
    }
}
