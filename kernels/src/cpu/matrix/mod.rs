//! One thread's matrix product: blocked for the caches, packed where that pays, cut into tiles.
//!
//! It may import `threads`, and the activations that it fuses.

mod narrow;
mod tile;
pub mod transpose;
mod view;

pub use narrow::{Narrow, has_pair_products, pair_up};
pub use view::MatrixMut;

use super::elementwise::activate_in_place;
use super::threads::lookahead::{Lookahead, Runs};
use super::threads::{blocks, floats};
use crate::tensor::span::Input;
use crate::{Activation, DType, PANEL, RightLayout, Tensor};
use pulp::{Arch, Simd, WithSimd};
use std::mem::MaybeUninit;
use tile::{COPIED_DEPTHS, COPIED_ROWS, MAX_ROWS, Seed, Tile};
use transpose::transpose;

/// A block of the right factor is 384 KiB and stays in the second-level cache, while a tile's rows
/// of the left one stay in the first.
const BLOCK_DEPTH: usize = 256;
const BLOCK_COLUMNS: usize = 384;
/// Operands with fewer elements are in the cache already.
const CACHED_FLOATS: usize = 1 << 17;

/// The left factor, with any strides.
#[derive(Clone, Copy)]
pub struct Left<'a> {
    pub data: &'a [f32],
    pub row_stride: usize,
    pub depth_stride: usize,
}

/// The right factor.
#[derive(Clone, Copy)]
pub enum Right<'a> {
    /// Rows of this stride, packed here if that pays.
    Rows(&'a [f32], usize),
    /// Columns of this stride, which are always packed here.
    Columns(&'a [f32], usize),
    /// Used as it lies.
    Ready(Panels<'a>),
    /// Widened or paired as it is packed here.
    Narrow(Narrow<'a>),
}

/// Groups of [`PANEL`] columns, readable to the end of the last group.
#[derive(Clone, Copy)]
pub struct Panels<'a> {
    data: &'a [f32],
    depth_stride: usize,
    panel_stride: usize,
}

impl<'a> Panels<'a> {
    /// What [`pack_columns`] writes.
    pub fn packed(data: &'a [f32], depth: usize) -> Self {
        Self { data, depth_stride: PANEL, panel_stride: depth * PANEL }
    }

    /// A row-major matrix.
    pub fn rows(data: &'a [f32], stride: usize) -> Self {
        Self { data, depth_stride: stride, panel_stride: PANEL }
    }

    #[inline(always)]
    fn offset(&self, depth: usize, column: usize) -> usize {
        column / PANEL * self.panel_stride + depth * self.depth_stride + column % PANEL
    }

    fn holds(&self, depth: usize, columns: usize) -> bool {
        self.offset(depth - 1, columns.next_multiple_of(PANEL) - 1) < self.data.len()
    }
}

impl<'a> Right<'a> {
    /// A matrix of `[depth, columns]` in any type, from element `first` on. If it `is_paired`, depths count pairs.
    pub fn of(
        all: Input<'a>,
        first: usize,
        layout: RightLayout,
        [depth, columns]: [usize; 2],
        is_paired: bool,
    ) -> Self {
        let data = || &bytemuck::cast_slice(all.bytes)[first..];
        match (layout, all.dtype) {
            (RightLayout::Plain, DType::F32) => Self::Rows(data(), columns),
            (RightLayout::Transposed, DType::F32) => Self::Columns(data(), depth),
            (RightLayout::Packed, _) => Self::Ready(Panels::packed(data(), depth)),
            (RightLayout::Plain, _) => {
                Self::Narrow(Narrow { all, first, strides: [columns, 1], depth, is_paired })
            }
            (RightLayout::Transposed, _) => {
                Self::Narrow(Narrow { all, first, strides: [1, depth], depth, is_paired })
            }
        }
    }

    fn is_paired(self) -> bool {
        matches!(self, Self::Narrow(narrow) if narrow.is_paired)
    }

    /// The part from this depth and column on. The column must start a panel.
    pub fn from(self, depth: usize, column: usize) -> Self {
        assert!(column.is_multiple_of(PANEL));
        match self {
            Self::Rows(data, stride) => Self::Rows(&data[depth * stride + column..], stride),
            Self::Columns(data, stride) => Self::Columns(&data[column * stride + depth..], stride),
            Self::Narrow(narrow) => Self::Narrow(narrow.from(depth, column)),
            Self::Ready(panels) => {
                Self::Ready(Panels { data: &panels.data[panels.offset(depth, column)..], ..panels })
            }
        }
    }

    /// Where its first `depth` by `columns` elements lie.
    fn runs(self, depth: usize, columns: usize) -> Runs {
        let (data, count, stride, len) = match self {
            Self::Narrow(narrow) => return narrow.runs(depth, columns),
            Self::Rows(data, stride) => (data, depth, stride, columns),
            Self::Columns(data, stride) => (data, columns, stride, depth),
            Self::Ready(Panels { data, depth_stride: PANEL, panel_stride }) => {
                (data, columns.div_ceil(PANEL), panel_stride, depth * PANEL)
            }
            Self::Ready(Panels { data, depth_stride, .. }) => (data, depth, depth_stride, columns),
        };
        Runs { start: data.as_ptr(), count, stride, len }
    }

    /// The first `depth` by `columns` elements, in the form that tiles read.
    #[inline(always)]
    fn panels(self, [rows, depth, columns]: [usize; 3], buffer: &'a mut Tensor) -> Panels<'a> {
        let len = depth * columns.next_multiple_of(PANEL);
        match self {
            Self::Ready(panels) => panels,
            Self::Narrow(narrow) => {
                let packed = floats(buffer, len);
                narrow.pack(depth, columns, packed);
                Panels::packed(packed, depth)
            }
            Self::Rows(data, stride) => {
                let in_place = Panels::rows(data, stride);
                // Packing pays when rows are far apart and are read many times.
                if (stride <= 128 || rows <= 2 * MAX_ROWS) && in_place.holds(depth, columns) {
                    return in_place;
                }
                let packed = floats(buffer, len);
                pack_rows(data, stride, depth, columns, packed);
                Panels::packed(packed, depth)
            }
            Self::Columns(data, stride) => {
                let packed = floats(buffer, len);
                pack_columns(data, stride, depth, columns, packed);
                Panels::packed(packed, depth)
            }
        }
    }
}

#[inline(always)]
fn pack_rows(data: &[f32], stride: usize, depth: usize, columns: usize, packed: &mut [f32]) {
    let (packed, _) = packed.as_chunks_mut::<PANEL>();
    let (whole, rest) = (columns / PANEL, columns % PANEL);
    // A few rows at a time, so that each panel is written in runs.
    for stretch in blocks(depth, 8) {
        for panel in 0..whole {
            for (k, line) in stretch.clone().zip(&mut packed[panel * depth..][stretch.clone()]) {
                line.copy_from_slice(&data[k * stride + panel * PANEL..][..PANEL]);
            }
        }
    }
    for k in (0..depth).filter(|_| rest > 0) {
        let last = &mut packed[whole * depth + k];
        *last = [0.0; PANEL];
        last[..rest].copy_from_slice(&data[k * stride + whole * PANEL..][..rest]);
    }
}

/// Packs `[columns, depth]` into `[panels, depth, PANEL]`, filling the last panel with zeros.
pub fn pack_columns(data: &[f32], stride: usize, depth: usize, columns: usize, packed: &mut [f32]) {
    let (packed, _) = packed.as_chunks_mut::<PANEL>();
    for (columns, panel) in blocks(columns, PANEL).zip(packed.chunks_exact_mut(depth)) {
        if columns.len() < PANEL {
            panel.fill([0.0; PANEL]);
        }
        let source = &data[columns.start * stride..];
        transpose([columns.len(), depth], (source, stride), (panel.as_flattened_mut(), PANEL));
    }
}

/// Where a product's sums start.
#[derive(Clone, Copy)]
pub enum Start<'a> {
    Zero,
    Output,
    RowBias(&'a [f32]),
    ColumnBias(&'a [f32]),
}

/// `output = activation(start + left · right)`, for a depth of at least 1.
#[derive(Clone, Copy)]
pub struct Multiply<'a> {
    pub left: Left<'a>,
    pub right: Right<'a>,
    pub depth: usize,
    pub start: Start<'a>,
    pub activation: Option<Activation>,
}

/// Is given each piece of a row of the output, with its row and its first column, while that is in the cache.
pub type Finish<'a, 'b> = Option<&'a mut (dyn FnMut(usize, usize, &mut [f32]) + 'b)>;

impl Multiply<'_> {
    pub fn run(self, arch: Arch, output: MatrixMut, buffer: &mut Tensor) {
        self.run_then(arch, output, buffer, None);
    }

    pub fn run_then(self, arch: Arch, output: MatrixMut, buffer: &mut Tensor, finish: Finish) {
        struct Job<'a, 'b>(Multiply<'a>, MatrixMut<'a>, &'a mut Tensor, Finish<'a, 'b>);
        impl WithSimd for Job<'_, '_> {
            type Output = ();
            #[inline(always)]
            fn with_simd<S: Simd>(self, simd: S) {
                self.0.by_blocks(simd, self.1, self.2, self.3);
            }
        }
        if output.rows > 0 && output.columns > 0 {
            arch.dispatch(Job(self, output, buffer, finish));
        }
    }

    #[inline(always)]
    fn by_blocks<S: Simd>(
        self,
        simd: S,
        output: MatrixMut,
        buffer: &mut Tensor,
        mut finish: Finish,
    ) {
        let (width, depth) = (output.columns, self.depth);
        let share = width
            .div_ceil(width.div_ceil(BLOCK_COLUMNS))
            .next_multiple_of(tile::max_columns::<S>().max(PANEL));

        let is_large = depth * (output.rows + width) + output.rows * width >= CACHED_FLOATS;
        let mut lookahead = is_large.then(Lookahead::new);
        for (columns, mut output) in output.split_columns(share) {
            // Of an even depth, so that no block starts inside a pair of narrow elements.
            for depths in
                blocks(depth, depth.div_ceil(depth.div_ceil(BLOCK_DEPTH)).next_multiple_of(2))
            {
                let next =
                    if depths.end < depth { (depths.end, columns.start) } else { (0, columns.end) };
                let ahead = lookahead.as_mut().map(|lookahead| match next.1 < width {
                    true => (
                        lookahead,
                        self.right
                            .from(next.0, next.1)
                            .runs(depths.len().min(depth - next.0), share.min(width - next.1)),
                    ),
                    false => (lookahead, Runs::NONE),
                });
                let sizes = [output.rows, depths.len(), columns.len()];
                let right = self.right.from(depths.start, columns.start).panels(sizes, buffer);
                let data = &self.left.data[depths.start * self.left.depth_stride..];
                let start = match self.start {
                    _ if depths.start > 0 => Start::Output,
                    Start::ColumnBias(bias) => Start::ColumnBias(&bias[columns.clone()]),
                    start => start,
                };
                let ending = (depths.end == depth).then_some((
                    self.activation,
                    finish.as_deref_mut(),
                    columns.start,
                ));
                let factors = (Left { data, ..self.left }, right, self.right.is_paired());
                by_tiles(simd, factors, depths.len(), start, ending, &mut output, ahead);
            }
        }
    }
}

/// One tile's rows of the left factor.
#[repr(align(64))]
struct Copied([MaybeUninit<f32>; 8 * BLOCK_DEPTH]);

/// `ahead` has the next block of the right factor. The last block of depth has an `ending`, with its first column.
#[inline(always)]
fn by_tiles<S: Simd>(
    simd: S,
    (left, right, is_paired): (Left, Panels, bool),
    depth: usize,
    start: Start,
    mut ending: Option<(Option<Activation>, Finish, usize)>,
    output: &mut MatrixMut,
    mut ahead: Option<(&mut Lookahead, Runs)>,
) {
    assert!(
        (output.rows - 1) * left.row_stride + (depth - 1) * left.depth_stride < left.data.len()
    );
    assert!(right.holds(depth, output.columns));
    // Far-apart depths would each take a cache line, and compete for the same few sets.
    let packs_left = ahead.is_some()
        || left.depth_stride >= 128 && output.columns > 2 * tile::max_columns::<S>();
    let mut packed_left = Copied([MaybeUninit::uninit(); _]);
    let packed_left = &mut packed_left.0;
    let (tiles, passes) =
        (output.columns.div_ceil(tile::max_columns::<S>()), output.rows.div_ceil(MAX_ROWS));
    let share = ahead.as_ref().map_or(0, |(_, next)| next.count.div_ceil(passes));
    for rows in tile::rows(output.rows) {
        let own = &left.data[rows.start * left.row_stride..];
        let (mut own_start, mut row_stride, mut depth_stride) =
            (own.as_ptr(), left.row_stride, left.depth_stride);
        if packs_left && row_stride == 1 && (depth - 1) * depth_stride + 8 <= own.len() {
            for (k, line) in packed_left.as_chunks_mut::<8>().0[..depth].iter_mut().enumerate() {
                line.write_copy_of_slice(&own[k * depth_stride..][..8]);
            }
            (own_start, [row_stride, depth_stride]) = (packed_left.as_ptr().cast(), COPIED_DEPTHS);
        } else if packs_left && depth_stride == 1 {
            for (row, line) in packed_left.chunks_mut(COPIED_ROWS[0]).take(rows.len()).enumerate() {
                line[..depth].write_copy_of_slice(&own[row * row_stride..][..depth]);
            }
            (own_start, [row_stride, depth_stride]) = (packed_left.as_ptr().cast(), COPIED_ROWS);
        }
        let lines = ahead.as_mut().map_or(&[][..], |(lookahead, next)| {
            let start = left.data.as_ptr().wrapping_add(rows.end * left.row_stride);
            let of_left = match left.depth_stride {
                1 => Runs { start, count: MAX_ROWS, stride: left.row_stride, len: depth },
                // A line has 16 rows, so it is asked for when the next tiles first reach it.
                stride if (rows.end + 8) / 16 != (rows.start + 8) / 16 => {
                    Runs { start: start.wrapping_add(8), count: depth, stride, len: 1 }
                }
                _ => Runs::NONE,
            };
            let start = output.start.wrapping_add(rows.end * output.stride);
            let of_output =
                Runs { start, count: MAX_ROWS, stride: output.stride, len: output.columns };
            lookahead.list([of_output, of_left, next.take(share)])
        });
        let mut lines = lines.chunks(lines.len().div_ceil(tiles).max(1));
        for columns in blocks(output.columns, tile::max_columns::<S>()) {
            let corner = output.start.wrapping_add(rows.start * output.stride + columns.start);
            let tile = Tile {
                rows: rows.len(),
                columns: columns.len(),
                depth,
                left: own_start,
                left_row_stride: row_stride,
                left_depth_stride: depth_stride,
                right: right.data.as_ptr().wrapping_add(right.offset(0, columns.start)),
                right_depth_stride: right.depth_stride,
                right_panel_stride: right.panel_stride,
                seed: match start {
                    Start::Zero => Seed::Zero,
                    Start::Output => Seed::Rows(corner, output.stride),
                    Start::RowBias(bias) => Seed::Column(bias[rows.clone()].as_ptr()),
                    Start::ColumnBias(bias) => Seed::Rows(bias[columns].as_ptr(), 0),
                },
                output: corner,
                output_stride: output.stride,
                ahead: lines.next().unwrap_or_default(),
            };
            // SAFETY: the assertions above cover both factors, a packed left one is written to
            // its depth, the biases were just sliced, and the tile lies in the exclusively borrowed output.
            // Factors are paired only on a processor that can multiply them.
            unsafe { if is_paired { tile.run_paired() } else { tile.run(simd) } };
        }
        if let Some((activation, finish, column)) = &mut ending {
            for row in rows {
                if let Some(activation) = *activation {
                    activate_in_place(activation, output.row(row));
                }
                if let Some(finish) = finish {
                    finish(row, *column, output.row(row));
                }
            }
        }
    }
}
