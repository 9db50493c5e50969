//! The cache lines that a product will want next. Tiles ask for a few of them as they compute, so
//! that memory and arithmetic overlap: the processor's own prefetcher does not follow short rows.

/// The floats in a cache line.
const LINE: usize = 16;
/// More than a row of tiles can ask for.
const MOST: usize = 1024;

/// How many of a table's rows are asked for before the first of them is needed.
pub const ROWS_AHEAD: usize = 8;

/// Some runs of floats, `stride` apart. The addresses need not be valid.
#[derive(Clone, Copy)]
pub struct Runs {
    pub start: *const f32,
    pub count: usize,
    pub stride: usize,
    pub len: usize,
}

impl Runs {
    pub const NONE: Self = Self { start: std::ptr::null(), count: 0, stride: 0, len: 0 };

    /// Takes the first `count` away.
    #[inline(always)]
    pub fn take(&mut self, count: usize) -> Self {
        let first = Self { count: count.min(self.count), ..*self };
        (self.start, self.count) =
            (self.start.wrapping_add(first.count * self.stride), self.count - first.count);
        first
    }
}

pub struct Lookahead {
    lines: [*const f32; MOST],
    len: usize,
}

impl Lookahead {
    pub fn new() -> Self {
        Self { lines: [std::ptr::null(); MOST], len: 0 }
    }

    #[inline(always)]
    pub fn list<const N: usize>(&mut self, all: [Runs; N]) -> &[*const f32] {
        self.len = 0;
        for Runs { start, count, stride, len } in all {
            // The longer way is the inner one, where the addresses are made a vector at a time.
            let (along, across) = ((len.div_ceil(LINE), LINE), (count, stride));
            let (inner, outer) =
                if along.0 * 4 >= across.0 { (along, across) } else { (across, along) };
            for first in (0..outer.0).map(|at| start.wrapping_add(at * outer.1)) {
                let end = MOST.min(self.len + inner.0);
                for (at, line) in self.lines[self.len..end].iter_mut().enumerate() {
                    *line = first.wrapping_add(at * inner.1);
                }
                self.len = end;
            }
        }
        &self.lines[..self.len]
    }
}

/// Asks for the start of a table's row. The processor follows a longer one by itself.
#[inline(always)]
pub fn prefetch_row<T>(row: &[T]) {
    for line in 0..size_of_val(row).div_ceil(LINE * size_of::<f32>()).min(8) {
        prefetch::<2>(row.as_ptr().cast::<f32>().wrapping_add(line * LINE));
    }
}

/// Brings a line into the cache of level 1 or 2.
#[inline(always)]
pub fn prefetch<const LEVEL: usize>(line: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every such processor has SSE, and a prefetch of any address is harmless.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        match LEVEL {
            1 => _mm_prefetch::<_MM_HINT_T0>(line.cast()),
            _ => _mm_prefetch::<_MM_HINT_T1>(line.cast()),
        }
    }
    let _ = line;
}
