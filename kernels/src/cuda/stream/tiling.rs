//! How each kernel of fused attention divides its work: as coarsely as its registers allow without a spill.

/// The sizes of a `Warp` in `fused_attention.cu`.
#[derive(Clone, Copy)]
pub struct Tiling {
    /// The positions that are streamed at a time.
    len: usize,
    /// A warp's stripes of 16 positions. Each fragment that it loads serves them all.
    stripes: usize,
    /// The result's columns that a block finds. Where that is not all, several blocks find the same scores.
    pub slice: usize,
    /// How many blocks a multiprocessor must have registers for.
    blocks: usize,
}

impl Tiling {
    pub const THREADS: usize = 128;

    /// The positions of a block whose warps have one stripe each.
    pub const LEAST_POSITIONS: usize = Self::THREADS / 32 * 16;

    /// For the result, the queries' gradient, and the keys' and values', if heads of this width are fused.
    pub fn of(width: usize) -> Option<[Self; 3]> {
        let sizes = match width {
            64 => [[64, 2, 64, 2], [32, 2, 64, 2], [16, 1, 64, 3]],
            96 => [[32, 2, 96, 2], [32, 1, 96, 2], [32, 1, 96, 2]],
            128 => [[32, 1, 128, 2], [32, 1, 128, 2], [16, 1, 128, 2]],
            256 => [[16, 1, 256, 2], [16, 1, 128, 2], [16, 1, 64, 2]],
            _ => return None,
        };
        Some(sizes.map(|[len, stripes, slice, blocks]| Self { len, stripes, slice, blocks }))
    }

    /// The positions that a block owns.
    pub fn positions(self) -> usize {
        Self::LEAST_POSITIONS * self.stripes
    }

    /// Defines the macros that the kernel of this name is compiled with.
    pub(super) fn source(self, name: &str) -> String {
        let Self { len, stripes, slice, blocks } = self;
        format!("#define {name} {len}, {stripes}, {slice}\n#define {name}_BLOCKS {blocks}\n")
    }
}
