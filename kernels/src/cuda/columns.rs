//! Sums over rows, alone or beside another kernel's work. How one is divided follows from its rows and width
//! alone, so its bits are the same whichever kernel finds it.

use super::stream::launch::{Argument, Grid, Words, form, packed};
use super::stream::tiling::Tiling;
use super::{Buffer, Cuda, Result};
use crate::{DType, Store};

/// Fewer would leave most of a block idle.
pub const FEWEST: usize = 64;

/// The threads of all parts together. An H100 has registers for about so many of a norm's gradient at once.
const IN_FLIGHT: usize = 64 << 10;

/// The fewest and the most rows in a part. It is a power of two, so a block of fused attention owns whole parts.
const SHORTEST_RUN: usize = 4;
const LONGEST_RUN: usize = Tiling::LEAST_POSITIONS;

/// A `Columns`: the sums of `[rows, width]` that a launch finds, each if it has a target.
pub struct Columns<const COUNT: usize> {
    pub targets: [Option<Buffer>; COUNT],
    pub rows: usize,
    pub width: usize,
    pub store: Store,
}

impl<const COUNT: usize> Columns<COUNT> {
    /// Whole warps, with an octet of a row for each thread.
    fn threads(&self) -> usize {
        self.width.div_ceil(8).next_multiple_of(32).max(32)
    }

    /// The rows in each part but the last.
    pub fn run(&self) -> usize {
        let run = (self.rows * self.threads()).div_ceil(IN_FLIGHT);
        run.next_power_of_two().clamp(SHORTEST_RUN, LONGEST_RUN)
    }

    /// The workspace for the parts' totals. Fewer rows may have more parts, so it has room for theirs too.
    pub fn partials(&self) -> (DType, usize) {
        let [most, fewest] = [SHORTEST_RUN, LONGEST_RUN].map(|run| self.rows.div_ceil(run));
        let parts = IN_FLIGHT.div_ceil(self.threads()).clamp(fewest, most);
        (DType::F32, COUNT * parts * self.width.next_multiple_of(8))
    }

    /// The launch's grid, with at most so many threads in a block, and its parameter.
    pub fn arrange(&self, cuda: &mut Cuda, most: usize) -> Result<(Grid, Words)> {
        let is_wanted = self.targets.iter().any(Option::is_some);
        let partials = is_wanted.then(|| cuda.workspace([self.partials()])).transpose()?;
        self.arrange_in(cuda, most, partials.map(|[partials]| partials))
    }

    /// Without `partials` nothing is summed, and so the rows may be divided in any way.
    fn arrange_in(
        &self,
        cuda: &mut Cuda,
        most: usize,
        partials: Option<Buffer>,
    ) -> Result<(Grid, Words)> {
        let &Self { targets, rows, width, store } = self;
        let run = match partials {
            Some(_) => self.run(),
            None => rows.div_ceil(cuda.block_each(usize::MAX).blocks).max(1),
        };
        let (threads, parts) = (self.threads().min(most), rows.div_ceil(run).max(1));
        let blocks = width.div_ceil(8 * threads) * parts;
        let scratch = match partials {
            Some(partials) => [partials.address, cuda.tickets(blocks)?],
            None => [0, 0],
        };
        let targets = targets.map(|target| Buffer::floats_or_null(target, width));
        let fields: [&dyn Argument; 4] = [&targets, &[rows, width, run, parts], &store, &scratch];
        Ok((Grid { blocks, threads }, packed(&fields)))
    }
}

pub fn sum(cuda: &mut Cuda, store: Store, x: Buffer, y: Buffer) -> Result {
    let sums = Columns { targets: [Some(y)], rows: x.len / y.len, width: y.len, store };
    let (grid, sums) = sums.arrange(cuda, 128)?;
    cuda.run(c"sum_columns", grid, &[&x, &form(&[x], y.len), &sums])
}

/// Ends a sum whose parts' totals another kernel has found.
pub fn sum_parts(cuda: &mut Cuda, sums: &Columns<1>, partials: Buffer) -> Result {
    let (grid, sums) = sums.arrange_in(cuda, 128, Some(partials))?;
    cuda.run(c"sum_parts", grid, &[&sums])
}
