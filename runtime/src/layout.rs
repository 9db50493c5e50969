//! How many devices there are, and how a batch is divided among them.

use crate::Actor;
use crate::error::Role;
use std::ops::Range;
use std::time::Duration;

/// The most microbatches in one replica's step. It bounds every mailbox.
pub const MAX_MICROBATCHES: usize = 4096;

/// How a replica's share of a batch is divided. The numbers are at least 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub enum Microbatches {
    /// Into this many of nearly one size, or one per sample if there are fewer.
    Count(usize),
    /// Into pieces of this size; the last may be smaller.
    Size(usize),
}

/// Piece `index` of `whole` in `count` pieces that differ by at most 1, larger ones first.
pub(crate) fn even_piece(whole: &Range<usize>, count: usize, index: usize) -> Range<usize> {
    let start =
        |index: usize| whole.start + index * (whole.len() / count) + index.min(whole.len() % count);
    start(index)..start(index + 1)
}

impl Microbatches {
    /// How many microbatches these samples make.
    pub fn count(self, samples: usize) -> usize {
        match self {
            Self::Count(count) => count.min(samples),
            Self::Size(size) => samples.div_ceil(size),
        }
    }

    /// The most that any batch can make.
    pub(crate) fn most(self) -> usize {
        match self {
            Self::Count(count) => count.min(MAX_MICROBATCHES),
            Self::Size(_) => MAX_MICROBATCHES,
        }
    }

    /// The samples of each microbatch. None is empty, and none is larger than the first.
    pub(crate) fn split(self, samples: Range<usize>) -> impl Iterator<Item = Range<usize>> + Clone {
        let count = self.count(samples.len());
        (0..count).map(move |index| match self {
            Self::Count(_) => even_piece(&samples, count, index),
            Self::Size(size) => {
                let start = samples.start + index * size;
                start..start + size.min(samples.end - start)
            }
        })
    }
}

/// Where a model runs. Counts are at least 1.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// Devices along the pipeline.
    pub stages: usize,
    /// Copies of the pipeline.
    pub replicas: usize,
    /// Compute threads on each device.
    pub threads: usize,
    /// How a replica's samples are divided.
    pub microbatches: Microbatches,
    /// How long the job may go without progress anywhere.
    pub stall_timeout: Duration,
    /// Whether actors record what they do, and when.
    pub is_traced: bool,
}

impl Layout {
    /// The stage actor of a device. Devices are counted by replica and then stage.
    pub(crate) fn actor(&self, device: usize) -> Actor {
        Actor {
            stage: device % self.stages,
            replica: (self.replicas > 1).then_some(device / self.stages),
            role: Role::Stage,
        }
    }

    pub(crate) fn device(&self, actor: Actor) -> usize {
        actor.replica.unwrap_or(0) * self.stages + actor.stage
    }
}
