//! The innermost matrix product: a few rows by a few vectors, held in registers.
//!
//! Each element is one chain of multiply-adds in order of depth. Its bits therefore depend on
//! neither the tile that it falls in nor the width of the vectors. Only the step of that chain differs
//! for pairs of bfloat16.

use crate::PANEL;
use crate::cpu::threads::lookahead::prefetch;
use crate::tensor::simd::once;
use pulp::{MemMask, Simd};
use std::hint::black_box;
use std::ops::Range;

/// With four vectors a row this fills 24 of 32 registers, and with two 12 of 16.
pub const MAX_ROWS: usize = 6;

/// `0..count` in tiles. The last two share their rows, since a very low one waits on its own sums.
pub fn rows(count: usize) -> impl Iterator<Item = Range<usize>> {
    let tiles = count.div_ceil(MAX_ROWS);
    let start = move |tile: usize| match tiles - tile {
        0 => count,
        1 if tile > 0 => ((tile - 1) * MAX_ROWS + count).div_ceil(2),
        _ => tile * MAX_ROWS,
    };
    (0..tiles).map(move |tile| start(tile)..start(tile + 1))
}

/// The widest tile, in columns.
pub const fn max_columns<S: Simd>() -> usize {
    S::F32_LANES * if S::REGISTER_COUNT >= 32 { 4 } else { 2 }
}

/// The steps of depth that cover the wait for the second-level cache. A tile that reads one line a
/// step needs no such help.
const SOON: usize = 6;

/// The row and depth strides of a left factor that was copied by rows, and by depths. A whole tile
/// of such a copy has loops of its own, whose addresses need few registers.
pub const COPIED_ROWS: [usize; 2] = [272, 1];
pub const COPIED_DEPTHS: [usize; 2] = [1, 8];

/// Where a tile's sums start.
#[derive(Clone, Copy)]
pub enum Seed {
    Zero,
    /// A matrix with this row stride: the output itself, or with stride 0 a bias per column.
    Rows(*const f32, usize),
    /// A bias per row.
    Column(*const f32),
}

/// One step of a chain of sums.
trait Step<S: Simd> {
    /// # Safety
    /// As for [`Tile::run`].
    unsafe fn run<const ROWS: usize, const VECTORS: usize, const STRIDE: usize>(
        tile: &Tile,
        simd: S,
    );
}

struct Floats;

impl<S: Simd> Step<S> for Floats {
    /// Not inlined, so that each shape gets its registers allocated alone.
    #[inline(never)]
    unsafe fn run<const ROWS: usize, const VECTORS: usize, const STRIDE: usize>(
        tile: &Tile,
        simd: S,
    ) {
        simd.vectorize(once(
            #[inline(always)]
            // SAFETY: the caller's promise is passed on.
            || unsafe {
                tile.multiply::<S, ROWS, VECTORS, STRIDE>(
                    simd,
                    #[inline(always)]
                    |a, b, sum| simd.mul_add_e_f32s(a, b, sum),
                )
            },
        ));
    }
}

#[cfg(target_arch = "x86_64")]
struct Pairs;

#[cfg(target_arch = "x86_64")]
impl Step<pulp::x86::V4> for Pairs {
    #[inline(never)]
    #[target_feature(
        enable = "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx512bf16,bmi1,bmi2,lzcnt,popcnt"
    )]
    unsafe fn run<const ROWS: usize, const VECTORS: usize, const STRIDE: usize>(
        tile: &Tile,
        simd: pulp::x86::V4,
    ) {
        use pulp::f32x16;
        use std::arch::x86_64::{__m512, __m512bh, _mm512_dpbf16_ps};
        use std::mem::transmute;
        // SAFETY: the caller's promise is passed on, and all three types are any 512 bits.
        unsafe {
            tile.multiply::<_, ROWS, VECTORS, STRIDE>(simd, |a, b, sum| {
                let (a, b) = (transmute::<f32x16, __m512bh>(a), transmute::<f32x16, __m512bh>(b));
                transmute::<__m512, f32x16>(_mm512_dpbf16_ps(
                    transmute::<f32x16, __m512>(sum),
                    a,
                    b,
                ))
            });
        }
    }
}

/// Strides are in elements.
pub struct Tile<'a> {
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub left: *const f32,
    pub left_row_stride: usize,
    pub left_depth_stride: usize,
    /// Column `j` at depth `k` is at `j / PANEL * panel_stride + k * depth_stride + j % PANEL`.
    pub right: *const f32,
    pub right_depth_stride: usize,
    pub right_panel_stride: usize,
    pub seed: Seed,
    pub output: *mut f32,
    pub output_stride: usize,
    /// Lines to ask for on the way, one for every few steps of depth.
    pub ahead: &'a [*const f32],
}

impl Tile<'_> {
    /// `output = seed + left · right`
    ///
    /// # Safety
    /// Every element that the sizes and strides name must be valid, and the output exclusively
    /// so. `right` must also be readable up to the end of each row's last vector.
    #[inline(always)]
    pub unsafe fn run<S: Simd>(&self, simd: S) {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.run_by::<S, Floats>(simd) }
    }

    /// The same where each element of the factors is two depths in bfloat16.
    ///
    /// # Safety
    /// As for `run`, and the processor must have pair products.
    pub unsafe fn run_paired(&self) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the caller's promise is passed on.
        unsafe {
            self.run_by::<_, Pairs>(pulp::x86::V4::new_unchecked())
        }
    }

    #[inline(always)]
    unsafe fn run_by<S: Simd, T: Step<S>>(&self, simd: S) {
        macro_rules! by_shape {
            ($($rows:literal)*) => {
                match (self.rows, self.columns.div_ceil(S::F32_LANES)) {
                    $(
                        ($rows, 1) => T::run::<$rows, 1, 0>(self, simd),
                        ($rows, 2) => T::run::<$rows, 2, 0>(self, simd),
                        ($rows, 3) if S::REGISTER_COUNT >= 32 => T::run::<$rows, 3, 0>(self, simd),
                        ($rows, 4) if S::REGISTER_COUNT >= 32 => T::run::<$rows, 4, 0>(self, simd),
                    )*
                    shape => unreachable!("no tile of {shape:?} rows and vectors"),
                }
            };
        }
        // SAFETY: the caller's promise is passed on, with the constants that match the sizes.
        unsafe {
            let is_whole = (self.rows, self.columns, self.right_depth_stride)
                == (MAX_ROWS, max_columns::<S>(), PANEL);
            match ([self.left_row_stride, self.left_depth_stride], S::REGISTER_COUNT >= 32) {
                (COPIED_ROWS, true) if is_whole => T::run::<MAX_ROWS, 4, 1>(self, simd),
                (COPIED_ROWS, false) if is_whole => T::run::<MAX_ROWS, 2, 1>(self, simd),
                (COPIED_DEPTHS, true) if is_whole => T::run::<MAX_ROWS, 4, 8>(self, simd),
                (COPIED_DEPTHS, false) if is_whole => T::run::<MAX_ROWS, 2, 8>(self, simd),
                _ => by_shape!(1 2 3 4 5 6),
            }
        }
    }

    /// `STRIDE` is the left factor's along the depth if that is a copy, or else 0.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
    unsafe fn multiply<S: Simd, const ROWS: usize, const VECTORS: usize, const STRIDE: usize>(
        &self,
        simd: S,
        step: impl Fn(S::f32s, S::f32s, S::f32s) -> S::f32s,
    ) {
        let lanes = S::F32_LANES;
        let last_lanes = self.columns - (VECTORS - 1) * lanes;
        let is_whole = |vector: usize| vector + 1 < VECTORS || last_lanes == lanes;
        // Rebuilt from the bare mask, which selects the masked instructions over a jump table.
        let mask = MemMask::new(simd.mask_between_m32s(0, last_lanes as u32).mask());
        let mut sums = [[simd.splat_f32s(0.0); VECTORS]; ROWS];
        // SAFETY: all accesses are to elements that the caller vouches for. Seeds and outputs are
        // masked beyond the last column; only `right` is read in whole vectors.
        unsafe {
            match self.seed {
                Seed::Zero => {}
                Seed::Column(bias) => {
                    for row in 0..ROWS {
                        sums[row] = [simd.splat_f32s(*bias.add(row)); VECTORS];
                    }
                }
                Seed::Rows(start, stride) => {
                    for row in 0..ROWS {
                        for vector in 0..VECTORS {
                            let source = start.add(row * stride + vector * lanes);
                            sums[row][vector] = if is_whole(vector) {
                                source.cast::<S::f32s>().read_unaligned()
                            } else {
                                simd.mask_load_ptr_f32s(mask, source)
                            };
                        }
                    }
                }
            }
            let [row_stride, left_stride, right_stride] = match STRIDE {
                0 => [self.left_row_stride, self.left_depth_stride, self.right_depth_stride],
                1 => [COPIED_ROWS[0], STRIDE, PANEL],
                _ => [COPIED_DEPTHS[0], STRIDE, PANEL],
            };
            // Opaque, or the compiler walks from row to row with an add for every load.
            let opaque = |row| if STRIDE == 0 { black_box(row) } else { row };
            let rows: [*const f32; ROWS] =
                std::array::from_fn(|row| opaque(self.left.add(row * row_stride)));
            let (mut along, mut right) = (0, self.right);
            macro_rules! step {
                () => {
                    let mut factors = [simd.splat_f32s(0.0); VECTORS];
                    for vector in 0..VECTORS {
                        let column = vector * lanes;
                        let offset = column / PANEL * self.right_panel_stride + column % PANEL;
                        if STRIDE != 0 && VECTORS * lanes > PANEL && column % PANEL == 0 {
                            prefetch::<1>(right.wrapping_add(offset + SOON * PANEL));
                        }
                        factors[vector] = right.add(offset).cast::<S::f32s>().read_unaligned();
                    }
                    for row in 0..ROWS {
                        let factor = simd.splat_f32s(*rows[row].add(along));
                        for vector in 0..VECTORS {
                            sums[row][vector] = step(factor, factors[vector], sums[row][vector]);
                        }
                    }
                    along += left_stride;
                    right = right.wrapping_add(right_stride);
                };
            }
            // Where another thread shares the core, every instruction beside the arithmetic costs time.
            let run = if S::REGISTER_COUNT >= 32 { 2 } else { 4 };
            macro_rules! run {
                () => {
                    step!();
                    step!();
                    if run == 4 {
                        step!();
                        step!();
                    }
                };
            }
            let runs = if STRIDE == 0 { 0 } else { self.depth / run };
            let ahead = &self.ahead[..self.ahead.len().min(runs)];
            for &line in ahead {
                prefetch::<2>(line);
                run!();
            }
            for _ in ahead.len()..runs {
                run!();
            }
            for _ in runs * run..self.depth {
                step!();
            }
            let (output, stride) = (self.output, self.output_stride);
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    let target = output.add(row * stride + vector * lanes);
                    if is_whole(vector) {
                        target.cast::<S::f32s>().write_unaligned(sums[row][vector]);
                    } else {
                        simd.mask_store_ptr_f32s(mask, target, sums[row][vector]);
                    }
                }
            }
        }
    }
}
