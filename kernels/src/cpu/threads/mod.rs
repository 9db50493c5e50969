//! The threads of one CPU device, and their working memory.
//!
//! It may import only the plain types, and no kernel.

pub mod lookahead;
mod vigil;

use crate::{DType, Tensor};
use pulp::Arch;
use rayon_core::{ThreadPool, ThreadPoolBuilder};
use std::io;
use std::ops::Range;
use std::thread::{self, JoinHandle};
use vigil::Vigil;

/// What touching one element costs, in the vectorised multiply-adds that work is counted in.
pub const ELEMENT_COST: usize = 16;

/// A buffer as `len` floats of unspecified value. It allocates only when it grows.
pub fn floats(buffer: &mut Tensor, len: usize) -> &mut [f32] {
    buffer.resize(DType::F32, &[len]).unwrap_or_else(|error| panic!("{error}"));
    buffer.as_mut_slice()
}

/// `0..len` in pieces of `size`; the last may be shorter.
pub fn blocks(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let size = size.max(1);
    (0..len.div_ceil(size)).map(move |index| index * size..len.min((index + 1) * size))
}

/// `0..len` in the fewest pieces of at most `limit`, all of nearly one size.
pub fn even_blocks(len: usize, limit: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    blocks(len, len.div_ceil(len.div_ceil(limit.max(1)).max(1)))
}

/// What a convolution with a sparse gradient keeps from one launch to the next, so that none allocates.
#[derive(Default)]
pub struct Lists {
    /// For each output pixel, where its window starts in an image.
    pub corners: Vec<usize>,
    /// For each vector of a window, where it is from that start, and where it is in a filter.
    pub vectors: Vec<[usize; 2]>,
    pub terms: Vec<(usize, f32)>,
}

/// One thread's working memory.
#[derive(Default)]
pub struct Workspace {
    pub packed: Tensor,
    pub images: Tensor,
    pub patches: Tensor,
    pub features: Tensor,
    pub lists: Lists,
}

/// What the head keeps from one launch to the next, so that none allocates.
#[derive(Default)]
pub struct HeadBuffers {
    pub scored: Vec<usize>,
    pub blocks: Vec<BlockScore>,
    pub rows: Tensor,
    pub sums: Tensor,
    pub logits: Tensor,
}

/// What some of the head's classes make of one row.
#[derive(Clone, Copy, Default)]
pub struct BlockScore {
    /// The highest logit, and the sum of the powers below that.
    pub top: f32,
    pub total: f64,
    /// The label's logit, or 0 if it is among other classes.
    pub chosen: f32,
}

pub struct Team {
    arch: Arch,
    grain: usize,
    workspaces: Vec<Workspace>,
    /// The threads other than the caller's.
    pool: Option<ThreadPool>,
    workers: Vec<JoinHandle<()>>,
    vigil: Vigil,
    pub head: HeadBuffers,
    /// A 16-bit product's left factor and its bias, as its tiles read them.
    pub factors: [Tensor; 2],
}

impl Team {
    pub fn new(threads: usize, arch: Arch, grain: usize) -> io::Result<Self> {
        let mut workers = Vec::new();
        let start = || {
            let builder = ThreadPoolBuilder::new().num_threads(threads - 1);
            let builder = builder.spawn_handler(|worker| {
                let thread = thread::Builder::new().name("sw-worker".into());
                workers.push(thread.spawn(|| worker.run())?);
                Ok(())
            });
            builder.build().map_err(io::Error::other)
        };
        let pool = (threads > 1).then(start).transpose()?;
        let workspaces = (0..threads.max(1)).map(|_| Workspace::default()).collect();
        let (vigil, head, factors) = Default::default();
        Ok(Self { arch, grain, workspaces, pool, workers, vigil, head, factors })
    }

    pub fn arch(&self) -> Arch {
        self.arch
    }

    pub fn workspaces(&self) -> impl Iterator<Item = &Tensor> {
        let each = self.workspaces.iter();
        let each =
            each.flat_map(|space| [&space.packed, &space.images, &space.patches, &space.features]);
        [&self.head.logits, &self.head.rows, &self.head.sums]
            .into_iter()
            .chain(&self.factors)
            .chain(each)
    }

    /// How many threads this many multiply-adds deserve.
    pub fn threads_for(&self, work: usize) -> usize {
        if self.pool.is_none() { 1 } else { (work / self.grain).clamp(1, self.workspaces.len()) }
    }

    /// Runs each part on a thread of its own. There must be no more parts than threads.
    pub fn run<P: Send>(
        &mut self,
        parts: impl IntoIterator<Item = P>,
        task: impl Fn(P, &mut Workspace) + Sync,
    ) {
        let mut parts = parts.into_iter().peekable();
        let Some(first) = parts.next() else { return };
        let (own, others) = self.workspaces.split_first_mut().expect("a team has a thread");
        if parts.peek().is_none() {
            return task(first, own);
        }
        let (task, mut others) = (&task, others.iter_mut());
        let pool = self.pool.as_ref().expect("more parts than threads");
        let round = self.vigil.start_round(pool);
        pool.in_place_scope(|scope| {
            for part in parts {
                let (workspace, share) =
                    (others.next().expect("more parts than threads"), round.share());
                scope.spawn(move |_| {
                    task(part, workspace);
                    drop(share);
                });
            }
            task(first, own);
            round.wait();
        });
    }

    /// Shares out `output` in whole rows of `width`, each costing `cost` multiply-adds.
    /// The task gets the numbers of its rows and their part of the output.
    pub fn run_rows<T: Send>(
        &mut self,
        output: &mut [T],
        width: usize,
        cost: usize,
        task: impl Fn(Range<usize>, &mut [T], &mut Workspace) + Sync,
    ) {
        if output.is_empty() {
            return;
        }
        let rows = output.len() / width;
        let threads = self.threads_for(rows.saturating_mul(cost));
        if threads == 1 {
            return task(0..rows, output, &mut self.workspaces[0]);
        }
        let share = rows.div_ceil(threads);
        let parts = blocks(rows, share).zip(output.chunks_mut(share * width));
        self.run(parts, |(rows, output), workspace| task(rows, output, workspace));
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        self.pool = None;
        for worker in self.workers.drain(..) {
            // A task's panic has already been raised on the thread that launched it.
            let _ = worker.join();
        }
    }
}
