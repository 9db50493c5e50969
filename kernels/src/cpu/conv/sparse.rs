//! A convolution's two gradients where most of its result's gradient is zero, as after a maximum pool.
//!
//! With the channels innermost, each row of a window is one run of floats, in an image as in a filter.
//! Each slope that is not zero then adds a multiple of a window to a filter, or of a filter to a window.

use super::area;
use crate::cpu::matrix::MatrixMut;
use crate::cpu::matrix::transpose::transpose;
use crate::cpu::threads::{Lists, Workspace, blocks, even_blocks, floats};
use crate::{Conv, PANEL};
use pulp::{Arch, Simd, WithSimd};
use std::ops::Range;

/// The channels taken at a time, so that the filters stay in the second-level cache.
const BLOCK_CHANNELS: usize = 32;
/// The floats of the images taken at a time, so that they stay in the first.
const GROUP_FLOATS: usize = 6 * 1024;
/// The sums held in registers.
const MAX_VECTORS: usize = 8;

/// Whether skipping the zeros pays. Finding them must be slight beside a window's work, turning the
/// filters beside all windows', and an image must stay in the cache. Threads must not count, since the
/// answer affects rounding.
pub fn pays(conv: &Conv) -> bool {
    let [taps, plane, padded] = [conv.window, conv.output(), conv.padded()].map(area);
    let run = conv.window[1] * conv.channels;
    conv.has_sparse_gradient
        && run >= 3 * PANEL
        && taps * conv.channels.min(BLOCK_CHANNELS) >= 128
        && conv.samples * plane >= 512
        && padded <= 4096
}

/// Where a window or a filter starts, and its slope.
type Term = (usize, f32);

/// Images and filters of some channels, with those innermost. Rows end in spare floats, so that whole
/// vectors of different rows never overlap.
struct Interleaved<'a> {
    conv: &'a Conv,
    channels: usize,
    image_row: usize,
    image_len: usize,
    filter_row: usize,
    filter_len: usize,
}

impl<'a> Interleaved<'a> {
    fn new(conv: &'a Conv, channels: usize) -> Self {
        let [height, width] = conv.padded();
        let (image_row, filter_row) =
            (width * channels + PANEL, (conv.window[1] * channels).next_multiple_of(PANEL));
        let (image_len, filter_len) = (height * image_row, conv.window[0] * filter_row);
        Self { conv, channels, image_row, image_len, filter_row, filter_len }
    }

    fn list(&self, arch: Arch, Lists { corners, vectors, .. }: &mut Lists) {
        let (Conv { stride, window, .. }, [height, width]) = (self.conv, self.conv.output());
        corners.clear();
        for top in (0..height).map(|row| row * stride[0] * self.image_row) {
            corners.extend((0..width).map(|column| top + column * stride[1] * self.channels));
        }
        vectors.clear();
        for row in 0..window[0] {
            let starts = (0..window[1] * self.channels).step_by(arch.dispatch(Lanes));
            vectors
                .extend(starts.map(|at| [row * self.image_row + at, row * self.filter_row + at]));
        }
    }

    fn image(&self) -> Planes {
        let Conv { image, padding, .. } = *self.conv;
        let first = padding[0] * self.image_row + padding[1] * self.channels;
        Planes { channels: self.channels, size: image, first, pitch: self.image_row }
    }

    fn filter(&self) -> Planes {
        Planes { channels: self.channels, size: self.conv.window, first: 0, pitch: self.filter_row }
    }
}

/// Planes of one height and width, and where their rows start when they are interleaved.
struct Planes {
    channels: usize,
    size: [usize; 2],
    first: usize,
    pitch: usize,
}

impl Planes {
    fn load(self, from: &[f32], to: &mut [f32]) {
        let Self { channels, size: size @ [height, width], first, pitch } = self;
        for row in 0..height {
            let source = (&from[row * width..], area(size));
            transpose([channels, width], source, (&mut to[first + row * pitch..], channels));
        }
    }

    fn store(self, from: &[f32], to: &mut [f32]) {
        let Self { channels, size: size @ [height, width], first, pitch } = self;
        for row in 0..height {
            let target = (&mut to[row * width..], area(size));
            transpose([width, channels], (&from[first + row * pitch..], channels), target);
        }
    }
}

/// Writes the terms that are not zero, with no branch to mispredict, and counts them.
#[inline(always)]
fn keep_nonzero(terms: impl Iterator<Item = Term>, kept: &mut [Term]) -> usize {
    terms.fold(0, |count, term| {
        kept[count] = term;
        count + usize::from(term.1 != 0.0)
    })
}

/// `output` is `[samples, own channels, pixels]`. Each element takes its windows in order.
pub fn input_gradient(
    arch: Arch,
    conv: &Conv,
    own: Range<usize>,
    gradient: &[f32],
    weight: &[f32],
    output: &mut [f32],
    Workspace { images, packed, lists, .. }: &mut Workspace,
) {
    let [pixels, taps, plane] = [conv.image, conv.window, conv.output()].map(area);
    lists.terms.resize(conv.filters, (0, 0.0));
    for block in even_blocks(own.len(), BLOCK_CHANNELS) {
        let form = Interleaved::new(conv, block.len());
        form.list(arch, lists);
        let filters = floats(packed, conv.filters * form.filter_len);
        filters.fill(0.0);
        for (index, filter) in filters.chunks_exact_mut(form.filter_len).enumerate() {
            let planar = &weight[(index * conv.channels + own.start + block.start) * taps..];
            form.filter().load(planar, filter);
        }
        let (Lists { corners, vectors, terms }, image) =
            (&mut *lists, floats(images, form.image_len));
        vectors.iter_mut().for_each(|vector| vector.reverse());
        let samples = gradient.chunks_exact(conv.filters * plane);
        for (slopes, output) in samples.zip(output.chunks_exact_mut(own.len() * pixels)) {
            image.fill(0.0);
            for (pixel, &corner) in corners.iter().enumerate() {
                let all =
                    (0..conv.filters).map(|at| (at * form.filter_len, slopes[at * plane + pixel]));
                let count = keep_nonzero(all, terms);
                let (terms, target) = (&terms[..count], &mut image[corner..]);
                arch.dispatch(Combine::<false> { terms, vectors, source: filters, target });
            }
            form.image().store(image, &mut output[block.start * pixels..]);
        }
    }
}

/// Adds to `output`, which is these filters' taps of these channels. Each sum runs through the samples
/// and pixels in order.
pub fn weight_gradient(
    arch: Arch,
    conv: &Conv,
    [filters, own]: [Range<usize>; 2],
    gradient: &[f32],
    images: &[f32],
    mut output: MatrixMut,
    Workspace { images: buffer, packed, lists, .. }: &mut Workspace,
) {
    let [pixels, taps, plane] = [conv.image, conv.window, conv.output()].map(area);
    for block in even_blocks(own.len(), BLOCK_CHANNELS) {
        let form = Interleaved::new(conv, block.len());
        form.list(arch, lists);
        let group_len = (GROUP_FLOATS / form.image_len).max(1);
        lists.terms.resize(group_len * plane, (0, 0.0));
        let sums = floats(packed, filters.len() * form.filter_len);
        sums.fill(0.0);
        for (index, sum) in sums.chunks_exact_mut(form.filter_len).enumerate() {
            form.filter().load(&output.row(index)[block.start * taps..], sum);
        }
        let (Lists { corners, vectors, terms }, source) =
            (&mut *lists, floats(buffer, group_len * form.image_len));
        source.fill(0.0);
        for group in blocks(conv.samples, group_len) {
            for (sample, image) in group.clone().zip(source.chunks_exact_mut(form.image_len)) {
                let planar = &images[(sample * conv.channels + own.start + block.start) * pixels..];
                form.image().load(planar, image);
            }
            for (filter, target) in filters.clone().zip(sums.chunks_exact_mut(form.filter_len)) {
                let mut count = 0;
                for (index, sample) in group.clone().enumerate() {
                    let slopes = &gradient[(sample * conv.filters + filter) * plane..][..plane];
                    let starts = corners.iter().map(|corner| index * form.image_len + corner);
                    count += keep_nonzero(starts.zip(slopes.iter().copied()), &mut terms[count..]);
                }
                arch.dispatch(Combine::<true> { terms: &terms[..count], vectors, source, target });
            }
        }
        for (index, sum) in sums.chunks_exact(form.filter_len).enumerate() {
            form.filter().store(sum, &mut output.row(index)[block.start * taps..]);
        }
    }
}

struct Lanes;

impl WithSimd for Lanes {
    type Output = usize;

    fn with_simd<S: Simd>(self, _: S) -> usize {
        S::F32_LANES
    }
}

/// For each vector `[from, to]`: `target[to..] += Σ slope · source[start + from..]`.
///
/// The sum either continues from the target, or starts from zero and is then added. The latter leaves
/// the floats beyond a window as they were, down to a zero's sign, unless a slope is not finite.
///
/// Both lists must ascend, and only this file's functions make them.
struct Combine<'a, const CONTINUES: bool> {
    terms: &'a [Term],
    vectors: &'a [[usize; 2]],
    source: &'a [f32],
    target: &'a mut [f32],
}

impl<const CONTINUES: bool> WithSimd for Combine<'_, CONTINUES> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let (Some((start, _)), Some([from, to])) = (self.terms.last(), self.vectors.last()) else {
            return;
        };
        assert!(start + from + S::F32_LANES <= self.source.len());
        assert!(to + S::F32_LANES <= self.target.len());
        let mut rest = self.vectors;
        for left in (1..=rest.len().div_ceil(MAX_VECTORS)).rev() {
            let vectors = rest.split_off(..rest.len().div_ceil(left)).expect("it is a part");
            macro_rules! by_count {
                ($($count:literal)*) => {
                    match vectors.len() {
                        $($count => self.add::<S, $count>(simd, vectors),)*
                        count => unreachable!("no loop for {count} vectors"),
                    }
                };
            }
            // SAFETY: the last term and vector reach furthest, and were checked above.
            unsafe { by_count!(1 2 3 4 5 6 7 8) }
        }
    }
}

impl<const CONTINUES: bool> Combine<'_, CONTINUES> {
    /// # Safety
    /// The vectors must lie within the target and, from every term's start, within the source.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
    unsafe fn add<S: Simd, const N: usize>(&mut self, simd: S, vectors: &[[usize; 2]]) {
        let vectors: &[_; N] = vectors.try_into().expect("the count was matched");
        let mut sums = [simd.splat_f32s(0.0); N];
        // SAFETY: the caller vouches for every vector that is read or written.
        unsafe {
            let target = self.target.as_mut_ptr();
            let place = |at: usize| target.add(vectors[at][1]).cast::<S::f32s>();
            for at in 0..if CONTINUES { N } else { 0 } {
                sums[at] = place(at).read_unaligned();
            }
            for &(start, slope) in self.terms {
                let (first, slope) = (self.source.as_ptr().add(start), simd.splat_f32s(slope));
                for at in 0..N {
                    let factor = first.add(vectors[at][0]).cast::<S::f32s>().read_unaligned();
                    sums[at] = simd.mul_add_e_f32s(slope, factor, sums[at]);
                }
            }
            for at in 0..N {
                if !CONTINUES {
                    sums[at] = simd.add_f32s(place(at).read_unaligned(), sums[at]);
                }
                place(at).write_unaligned(sums[at]);
            }
        }
    }
}
