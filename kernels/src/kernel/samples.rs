//! How a microbatch's positions are divided among its samples.

use serde::Serialize;
use std::ops::Range;
use std::sync::Arc;

/// Samples that lie end to end, with a row for each position.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum Samples {
    /// `count` of `len` positions each.
    Even { count: usize, len: usize },
    /// The row at which each starts, and then the end of the last. None is empty.
    Uneven(Arc<[usize]>),
}

impl Samples {
    /// Of these lengths.
    pub fn of(lengths: impl IntoIterator<Item = usize>) -> Self {
        let ends = lengths.into_iter().scan(0, |end, len| {
            *end += len;
            Some(*end)
        });
        Self::Uneven([0].into_iter().chain(ends).collect())
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        match self {
            Self::Even { count, .. } => *count,
            Self::Uneven(starts) => starts.len() - 1,
        }
    }

    /// A sample's first row. One past the last sample gives the end.
    pub fn start(&self, sample: usize) -> usize {
        match self {
            Self::Even { len, .. } => sample * len,
            Self::Uneven(starts) => starts[sample],
        }
    }

    /// A sample's rows.
    pub fn rows(&self, sample: usize) -> Range<usize> {
        self.start(sample)..self.start(sample + 1)
    }

    /// The rows of all.
    pub fn total(&self) -> usize {
        self.start(self.count())
    }

    /// The sample that a row is of, and its position there.
    pub fn locate(&self, row: usize) -> [usize; 2] {
        let sample = match self {
            Self::Even { len, .. } => row / len,
            Self::Uneven(starts) => starts.partition_point(|&start| start <= row) - 1,
        };
        [sample, row - self.start(sample)]
    }

    /// The most positions that any of these has.
    pub(crate) fn longest(&self, among: Range<usize>) -> usize {
        among.map(|sample| self.rows(sample).len()).max().unwrap_or(0)
    }
}
