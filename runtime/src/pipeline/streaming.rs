//! Runs a stream of batches, with the feeder on a thread of its own.

use super::{Outcome, PREFETCH, Pipeline, admit};
use crate::actors::stage::Command;
use crate::cluster::agreement::Intent;
use crate::error::{CallError, Halt};
use crate::{Batch, Error, Purpose};
use crossbeam_channel::bounded;
use std::ops::ControlFlow;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

/// A stream of batches, read on the feeder's thread.
pub trait Source: Send {
    /// The next batch, if there is one.
    fn next_batch(&mut self) -> Option<&Batch>;
}

impl Pipeline {
    /// Runs every batch of a source, which a feeder thread reads ahead.
    ///
    /// After `on_outcome` breaks, no more batches are read. The few already sent still run, and it
    /// is called for them too. A break on one rank ends the stream on all.
    pub fn stream(
        &mut self,
        purpose: Purpose,
        source: &mut dyn Source,
        on_outcome: &mut dyn FnMut(Outcome) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        self.call(|Self { feeder, spare, stages, feeding, cluster, cancel, .. }| {
            thread::scope(|scope| {
                // The feeder may fill a set of buffers whenever it is handed one.
                let ((refill, free), (announce, sent)) = (bounded(PREFETCH), bounded(PREFETCH));
                for _ in 0..PREFETCH {
                    refill
                        .send(spare.pop().unwrap_or_default())
                        .expect("there is room for them all");
                }
                let (stages, cluster, unused) = (&*stages, cluster.as_deref(), free.clone());
                let feed = move || -> Result<_, CallError> {
                    loop {
                        let buffers = free.recv().ok();
                        let is_cancelled = buffers.is_some() && cancel.swap(false, Relaxed);
                        // Ranks learn of each other's end only after drawing, so all draw alike.
                        let draws = cluster.is_some() || buffers.is_some() && !is_cancelled;
                        let batch = draws.then(|| source.next_batch()).flatten();
                        let verdict =
                            admit(cluster, feeding, feeder.steps, is_cancelled, || {
                                match (&buffers, batch) {
                                    (None, _) => Intent::Break,
                                    (_, None) => Intent::End,
                                    (_, Some(batch)) => feeder.intent(purpose, batch, None),
                                }
                            })?;
                        let (buffers, batch) = match (verdict?, buffers, batch) {
                            (true, Some(buffers), Some(batch)) => (buffers, batch),
                            (_, leftover, _) => return Ok(leftover),
                        };
                        let (header, orders) = feeder.orders(purpose, batch, None, buffers)?;
                        let told = stages.tell(orders.into_iter().map(Command::Run));
                        announce.send(header).map_err(|_| Halt::Stopped).and(told)?;
                    }
                };
                let feeding =
                    thread::Builder::new().name("sw-feeder".into()).spawn_scoped(scope, feed);
                let feeding = feeding.map_err(Error::no_thread)?;
                let mut refill = Some(refill);
                let collected = sent.into_iter().try_for_each(|header| {
                    let (outcome, buffers) = stages.collect(cluster, &header)?;
                    if on_outcome(outcome).is_break() {
                        refill = None;
                    }
                    match &refill {
                        Some(refill) => refill.send(buffers).expect("`unused` keeps it open"),
                        None => spare.push(buffers),
                    }
                    Ok::<_, Halt>(())
                });
                drop(refill);
                let fed = feeding.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                collected?;
                spare.extend(unused.try_iter().chain(fed?));
                Ok(())
            })
        })
    }
}
