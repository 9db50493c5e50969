//! A right factor of less than 32 bits an element. It stays so in memory, and only the block that is in the
//! cache is widened. Where the processor multiplies bfloat16, a block holds pairs of depths instead, each
//! pair in the bits of one `f32`.

use super::transpose::transpose;
use super::{BLOCK_COLUMNS, BLOCK_DEPTH};
use crate::cpu::threads::blocks;
use crate::cpu::threads::lookahead::Runs;
use crate::tensor::convert::{round_to_bf16, widen};
use crate::tensor::span::Input;
use crate::{DType, PANEL, nf4};
use pulp::Arch;

pub fn has_pair_products(arch: Arch) -> bool {
    match arch {
        #[cfg(target_arch = "x86_64")]
        Arch::V4(_) => is_x86_feature_detected!("avx512bf16"),
        _ => false,
    }
}

#[inline(always)]
pub fn pair_up(first: f32, second: f32) -> f32 {
    f32::from_bits(u32::from(round_to_bf16(first)) | u32::from(round_to_bf16(second)) << 16)
}

#[derive(Clone, Copy)]
pub struct Narrow<'a> {
    pub all: Input<'a>,
    pub first: usize,
    /// From one depth to the next, and from one column to the next. One of them is 1.
    pub strides: [usize; 2],
    /// In elements, even if it is paired.
    pub depth: usize,
    pub is_paired: bool,
}

impl Narrow<'_> {
    /// The elements in so many depths of a packed block.
    fn elements(self, depth: usize) -> usize {
        self.depth.min(depth << usize::from(self.is_paired))
    }

    pub fn from(self, depth: usize, column: usize) -> Self {
        let depth = self.elements(depth);
        let first = self.first + depth * self.strides[0] + column * self.strides[1];
        Self { first, depth: self.depth - depth, ..self }
    }

    pub fn runs(self, depth: usize, columns: usize) -> Runs {
        let (count, stride, len) = match self.strides {
            [stride, 1] => (self.elements(depth), stride, columns),
            [_, stride] => (columns, stride, self.elements(depth)),
        };
        let in_a_float = if self.all.dtype == DType::I64 { 8 } else { 2 };
        let start = self.all.bytes.as_ptr().cast::<f32>().wrapping_add(self.first / in_a_float);
        Runs { start, count, stride: stride / in_a_float, len: len.div_ceil(in_a_float) }
    }

    #[inline(always)]
    pub fn read(self, start: usize, values: &mut [f32]) {
        match self.all.dtype {
            DType::I64 => nf4::decode(self.all.bytes, self.first + start, values),
            _ => widen(self.all, self.first + start, values),
        }
    }

    /// Into `[panels, depth, PANEL]`, filling the last panel with zeros.
    #[inline(always)]
    pub fn pack(self, depth: usize, columns: usize, packed: &mut [f32]) {
        let (packed, _) = packed.as_chunks_mut::<PANEL>();
        if self.strides[1] != 1 {
            packed[columns / PANEL * depth..].fill([0.0; PANEL]);
            for (columns, panel) in blocks(columns, PANEL).zip(packed.chunks_exact_mut(depth)) {
                self.from(0, columns.start).pack_columns(columns.len(), panel);
            }
            return;
        }
        // A few rows at a time, so that each panel is written in runs.
        let mut rows = [[0.0; BLOCK_COLUMNS]; 8];
        for stretch in blocks(depth, rows.len()) {
            for (k, row) in stretch.clone().zip(&mut rows) {
                self.read_depth(k, &mut row[..columns]);
            }
            for (panel, lines) in packed.chunks_exact_mut(depth).enumerate() {
                for (line, row) in lines[stretch.clone()].iter_mut().zip(&rows) {
                    *line = row.as_chunks().0[panel];
                }
            }
        }
    }

    /// One depth of a block whose columns are neighbours.
    #[inline(always)]
    fn read_depth(self, k: usize, row: &mut [f32]) {
        let (stride, has_next) = (self.strides[0], 2 * k + 1 < self.depth);
        if !self.is_paired {
            return self.read(k * stride, row);
        } else if self.all.dtype == DType::BF16 && has_next {
            let bits: &[u16] = &bytemuck::cast_slice(self.all.bytes)[self.first + 2 * k * stride..];
            for ((pair, &low), &high) in row.iter_mut().zip(bits).zip(&bits[stride..]) {
                *pair = f32::from_bits(u32::from(low) | u32::from(high) << 16);
            }
            return;
        }
        let mut next = [0.0; BLOCK_COLUMNS];
        self.read(2 * k * stride, row);
        if has_next {
            self.read((2 * k + 1) * stride, &mut next[..row.len()]);
        }
        row.iter_mut().zip(&next).for_each(|(pair, &next)| *pair = pair_up(*pair, next));
    }

    #[inline(always)]
    fn pack_columns(self, columns: usize, panel: &mut [[f32; PANEL]]) {
        let (depth, elements, stride) = (panel.len(), self.elements(panel.len()), self.strides[1]);
        // Neighbours in bfloat16 are pairs already, and half as many to transpose.
        if self.all.dtype == DType::BF16
            && (stride | elements).is_multiple_of(2)
            && let Ok(pairs) = bytemuck::try_cast_slice(
                &self.all.bytes[2 * self.first..][..2 * ((columns - 1) * stride + elements)],
            )
        {
            let spare = depth - elements / 2;
            transpose(
                [columns, elements / 2],
                (pairs, stride / 2),
                (panel[spare..].as_flattened_mut(), PANEL),
            );
            for k in 0..spare {
                let bits = panel[spare + k].map(f32::to_bits);
                panel[2 * k] = bits.map(|bits| f32::from_bits(bits << 16));
                panel[2 * k + 1] = bits.map(|bits| f32::from_bits(bits & 0xffff_0000));
            }
            return;
        }
        let mut lines = [[0.0; BLOCK_DEPTH]; PANEL];
        let mut wide = [0.0; 2 * BLOCK_DEPTH];
        for (column, line) in lines[..columns].iter_mut().enumerate() {
            if self.is_paired {
                self.read(column * stride, &mut wide[..elements]);
                let pairs = line[..depth].iter_mut().zip(wide.as_chunks().0);
                pairs.for_each(|(pair, &[first, second])| *pair = pair_up(first, second));
            } else {
                self.read(column * stride, &mut line[..depth]);
            }
        }
        transpose(
            [columns, depth],
            (lines.as_flattened(), BLOCK_DEPTH),
            (panel.as_flattened_mut(), PANEL),
        );
    }
}
