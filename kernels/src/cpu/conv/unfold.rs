//! Moves between images and the matrices of patches that turn a convolution into a product.
//!
//! A *band* is a few hundred output pixels: some rows of one large image, or several small images
//! whole. A *tap* is one (channel, window row, window column) of a filter.

use crate::cpu::threads::{even_blocks, floats};
use crate::{Conv, PANEL, Tensor};
use smallvec::SmallVec;
use std::ops::Range;

/// Pixels in a band and taps in a block, at most: together 512 KiB of patches.
const BAND_PIXELS: usize = 256;
const BLOCK_TAPS: usize = 512;

/// Runs are copied in whole groups of this many elements, so buffers end with as many spare.
const GROUP: usize = 8;

type Offsets = SmallVec<[usize; 256]>;

/// A row stride of whole panels. An odd count of them spreads the rows over all cache sets.
pub fn row_stride(columns: usize) -> usize {
    (columns.div_ceil(PANEL) | 1) * PANEL
}

/// The samples that share a band, in turn. How they are grouped changes no result.
pub fn sample_groups(conv: &Conv, samples: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let [height, width] = conv.output();
    even_blocks(samples.len(), BAND_PIXELS / (height * width))
        .map(move |group| samples.start + group.start..samples.start + group.end)
}

/// Channels whose taps make one block.
pub fn channels_per_block(conv: &Conv) -> usize {
    (BLOCK_TAPS / (conv.window[0] * conv.window[1])).max(1)
}

/// Some channels of some samples, with their padding, in working memory.
pub struct Padded<'a> {
    conv: &'a Conv,
    data: &'a mut [f32],
    samples: usize,
    channels: usize,
}

impl<'a> Padded<'a> {
    #[inline(always)]
    pub fn zeros(conv: &'a Conv, samples: usize, channels: usize, buffer: &'a mut Tensor) -> Self {
        let [height, width] = conv.padded();
        let data = floats(buffer, samples * channels * height * width + GROUP);
        data.fill(0.0);
        Self { conv, data, samples, channels }
    }

    #[inline(always)]
    pub fn load(
        conv: &'a Conv,
        images: &[f32],
        samples: Range<usize>,
        channels: Range<usize>,
        buffer: &'a mut Tensor,
    ) -> Self {
        let padded = Self::zeros(conv, samples.len(), channels.len(), buffer);
        let plane = conv.image[0] * conv.image[1];
        for (index, sample) in samples.enumerate() {
            let source = &images[(sample * conv.channels + channels.start) * plane..];
            for (plain, inner) in interior(conv, index, channels.len()) {
                padded.data[inner..][..plain.len()].copy_from_slice(&source[plain]);
            }
        }
        padded
    }

    /// Writes the images out without their padding.
    #[inline(always)]
    pub fn crop(&self, images: &mut [f32]) {
        for (index, image) in images.chunks_exact_mut(images.len() / self.samples).enumerate() {
            for (plain, inner) in interior(self.conv, index, self.channels) {
                image[plain.clone()].copy_from_slice(&self.data[inner..][..plain.len()]);
            }
        }
    }

    /// The bands of these images, in order of sample and row.
    pub fn bands(&self) -> impl Iterator<Item = Band> + use<'a> {
        let (conv, samples, channels) = (self.conv, self.samples, self.channels);
        let ([height, width], [padded_height, padded_width]) = (conv.output(), conv.padded());
        even_blocks(height, BAND_PIXELS / width).map(move |rows| {
            let mut starts = Offsets::new();
            for sample in 0..samples {
                let top = sample * channels * padded_height;
                starts.extend(rows.clone().map(|row| (top + row * conv.stride[0]) * padded_width));
            }
            Band { pixels: rows.start * width..rows.end * width, samples, starts }
        })
    }

    /// The offset of each (channel, window row) from a window's corner, ascending.
    #[inline(always)]
    fn window_rows(&self, channels: Range<usize>) -> Offsets {
        let [height, width] = self.conv.padded();
        let mut offsets = Offsets::new();
        for channel in channels {
            offsets.extend((0..self.conv.window[0]).map(|row| (channel * height + row) * width));
        }
        offsets
    }

    /// Patches as `[taps, pixels]`, with rows [`Band::stride`] apart.
    #[inline(always)]
    pub fn unfold_by_tap<'b>(
        &self,
        band: &Band,
        channels: Range<usize>,
        buffer: &'b mut Tensor,
    ) -> &'b [f32] {
        let (width, window_width) = (self.conv.output()[1], self.conv.window[1]);
        let window_rows = self.window_rows(channels);
        let patches = floats(buffer, window_rows.len() * window_width * band.stride() + GROUP);
        for (index, &window_row) in window_rows.iter().enumerate() {
            for column in 0..window_width {
                let source = &self.data[window_row + column..];
                let target = &mut patches[(index * window_width + column) * band.stride()..];
                if self.conv.stride[1] == 1 {
                    // SAFETY: a band's rows start at ascending offsets.
                    unsafe { copy_runs(source, &band.starts, width, target) };
                    continue;
                }
                for (run, &start) in target.chunks_exact_mut(width).zip(&band.starts) {
                    for (pixel, value) in run.iter_mut().enumerate() {
                        *value = source[start + pixel * self.conv.stride[1]];
                    }
                }
            }
        }
        patches
    }

    /// Patches as `[pixels, taps]`, with rows `row_stride(taps)` apart.
    #[inline(always)]
    pub fn unfold_by_pixel<'b>(
        &self,
        band: &Band,
        channels: Range<usize>,
        buffer: &'b mut Tensor,
    ) -> &'b [f32] {
        let (width, window_width) = (self.conv.output()[1], self.conv.window[1]);
        let window_rows = self.window_rows(channels);
        let stride = row_stride(window_rows.len() * window_width);
        let patches = floats(buffer, band.len() * stride + GROUP);
        for (row, &start) in band.starts.iter().enumerate() {
            for column in 0..width {
                let source = &self.data[start + column * self.conv.stride[1]..];
                let target = &mut patches[(row * width + column) * stride..];
                // SAFETY: window rows are at ascending offsets.
                unsafe { copy_runs(source, &window_rows, window_width, target) };
            }
        }
        patches
    }

    /// Adds `[taps, pixels]` back onto the images: the transpose of `unfold_by_tap`.
    #[inline(always)]
    pub fn fold(&mut self, band: &Band, channels: Range<usize>, patches: &[f32]) {
        let (width, window_width) = (self.conv.output()[1], self.conv.window[1]);
        let window_rows = self.window_rows(channels);
        // Window columns go outermost: a load that straddles a recent store would stall.
        for column in 0..window_width {
            for (index, &window_row) in window_rows.iter().enumerate() {
                let source = &patches[(index * window_width + column) * band.stride()..];
                let target = &mut self.data[window_row + column..];
                if self.conv.stride[1] == 1 {
                    // SAFETY: a band's rows start at ascending offsets.
                    unsafe { add_runs(source, &band.starts, width, target) };
                    continue;
                }
                for (run, &start) in source.chunks_exact(width).zip(&band.starts) {
                    for (pixel, value) in run.iter().enumerate() {
                        target[start + pixel * self.conv.stride[1]] += value;
                    }
                }
            }
        }
    }
}

/// The contiguous pieces of one sample, each as its range without padding and its offset with.
#[inline(always)]
fn interior(
    conv: &Conv,
    sample: usize,
    channels: usize,
) -> impl Iterator<Item = (Range<usize>, usize)> {
    let ([height, width], [padded_height, padded_width]) = (conv.image, conv.padded());
    let unpadded = conv.padding == [0, 0];
    let (planes, rows, len) =
        if unpadded { (1, 1, channels * height * width) } else { (channels, height, width) };
    (0..planes).flat_map(move |plane| (0..rows).map(move |row| (plane, row))).map(
        move |(plane, row)| {
            let start = (plane * height + row) * width;
            let padded_row = (sample * channels + plane) * padded_height + row + conv.padding[0];
            (start..start + len, padded_row * padded_width + conv.padding[1])
        },
    )
}

/// The same output pixels of each of a few samples.
pub struct Band {
    /// The pixels, within one output plane.
    pub pixels: Range<usize>,
    samples: usize,
    /// Where each output row's first window starts in the padded images, ascending.
    starts: Offsets,
}

impl Band {
    /// Pixels over all samples.
    pub fn len(&self) -> usize {
        self.samples * self.pixels.len()
    }

    pub fn stride(&self) -> usize {
        row_stride(self.len())
    }

    /// Where the band's pixels lie in `[samples, filters, plane]` and in `[filters, band]`.
    #[inline(always)]
    pub fn feature_runs(
        &self,
        filters: usize,
        plane: usize,
    ) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let (len, stride) = (self.pixels.len(), self.stride());
        (0..self.samples).flat_map(move |sample| {
            (0..filters).map(move |filter| {
                let planar = (sample * filters + filter) * plane + self.pixels.start;
                let banded = filter * stride + sample * len;
                (planar..planar + len, banded..banded + len)
            })
        })
    }
}

/// Joins the runs of `len` at `starts`, spilling less than a [`GROUP`] beyond them.
///
/// # Safety
/// No start may be greater than the last.
#[inline(always)]
unsafe fn copy_runs(source: &[f32], starts: &[usize], len: usize, target: &mut [f32]) {
    let reach = len.next_multiple_of(GROUP);
    let last = starts.len() - 1;
    assert!(starts[last] + reach <= source.len() && last * len + reach <= target.len());
    // Groups go last to first, so that each spill is overwritten by the run it falls on.
    for group in (0..reach / GROUP).rev() {
        for (run, &start) in starts.iter().enumerate() {
            // SAFETY: the last run reaches furthest in both slices, and was checked above.
            unsafe {
                let from = source.as_ptr().add(start + group * GROUP);
                from.copy_to_nonoverlapping(
                    target.as_mut_ptr().add(run * len + group * GROUP),
                    GROUP,
                );
            }
        }
    }
}

/// Adds joined runs of `len` onto their places at `starts`, which must not overlap.
///
/// # Safety
/// No start may be greater than the last.
#[inline(always)]
unsafe fn add_runs(source: &[f32], starts: &[usize], len: usize, target: &mut [f32]) {
    assert!(starts.len() * len <= source.len() && starts[starts.len() - 1] + len <= target.len());
    let mut done = 0;
    macro_rules! add_groups_of {
        ($($size:literal)*) => {$(
            while len - done >= $size {
                for (run, &start) in starts.iter().enumerate() {
                    // SAFETY: the last run reaches furthest in both slices, and was checked above.
                    unsafe {
                        let terms = source.as_ptr().add(run * len + done).cast::<[f32; $size]>().read();
                        let place = target.as_mut_ptr().add(start + done).cast::<[f32; $size]>();
                        let mut sums = place.read();
                        for (sum, term) in sums.iter_mut().zip(terms) {
                            *sum += term;
                        }
                        place.write(sums);
                    }
                }
                done += $size;
            }
        )*};
    }
    add_groups_of!(8 4 1);
}
