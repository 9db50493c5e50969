//! Sums over rows, alone or beside another kernel's work. How one is divided follows from its sizes alone.

use super::stream::launch::{Argument, Grid, Words, form, packed};
use super::{Buffer, Cuda, Result};
use crate::{DType, Store};

/// Fewer would leave most of a block idle.
pub const FEWEST: usize = 64;

/// The threads of all parts together. An H100 has registers for about so many of a norm's gradient at once.
const IN_FLIGHT: usize = 60 << 10;

/// A `Columns`: the sums of `[rows, width]` that a launch finds, each if it has a target.
pub struct Columns<const COUNT: usize> {
    pub targets: [Option<Buffer>; COUNT],
    pub rows: usize,
    pub width: usize,
    pub store: Store,
}

impl<const COUNT: usize> Columns<COUNT> {
    /// The launch's grid, with at most so many threads in a block, and its parameter.
    pub fn arrange(&self, cuda: &mut Cuda, threads: usize) -> Result<(Grid, Words)> {
        let &Self { targets, rows, width, store } = self;
        let threads = width.div_ceil(8).next_multiple_of(32).clamp(32, threads);
        let tiles = width.div_ceil(8 * threads);
        let (parts, partials, tickets) = if targets.iter().all(Option::is_none) {
            (cuda.block_each(rows).blocks, 0, 0)
        } else {
            let parts = (IN_FLIGHT / (tiles * threads)).min(rows / 4).max(1);
            let [partials] =
                cuda.workspace([(DType::F32, COUNT * parts * width.next_multiple_of(8))])?;
            (parts, partials.address, cuda.tickets(if parts > 1 { tiles * parts } else { 0 })?)
        };
        let targets = targets.map(|target| Buffer::floats_or_null(target, width));
        let fields: [&dyn Argument; 4] =
            [&targets, &[rows, width, parts], &store, &[partials, tickets]];
        Ok((Grid { blocks: tiles * parts, threads }, packed(&fields)))
    }
}

pub fn sum(cuda: &mut Cuda, store: Store, x: Buffer, y: Buffer) -> Result {
    let sums = Columns { targets: [Some(y)], rows: x.len / y.len, width: y.len, store };
    let (grid, sums) = sums.arrange(cuda, 128)?;
    cuda.run(c"sum_columns", grid, &[&x, &form(&[x], y.len), &sums])
}
