//! Convolution and its two gradients, as matrix products over unfolded patches.

use super::product::{Pitched, multiply};
use super::stream::launch::slides;
use super::{Buffer, Cuda, Result, cast};
use crate::{Activation, Conv, DType, Product, RightLayout, Store};
use std::ffi::CStr;
use std::ops::Range;

/// Samples are taken in groups whose matrices have about this many elements.
const GROUP_ELEMENTS: usize = 1 << 24;

fn area([height, width]: [usize; 2]) -> usize {
    height * width
}

fn taps(conv: &Conv) -> usize {
    conv.channels * area(conv.window)
}

/// Some samples, and the matrices that have a column for each place of the window in them.
struct Group<'a> {
    conv: &'a Conv,
    samples: Range<usize>,
    places: usize,
    /// `[taps, places]`
    patches: Pitched,
    /// `[filters, places]`
    features: Pitched,
}

/// Takes the types of the patches and the features. Also returns `spare` `f32` elements.
fn groups<'a>(
    cuda: &mut Cuda,
    conv: &'a Conv,
    dtypes: [DType; 2],
    spare: usize,
) -> Result<(impl Iterator<Item = Group<'a>> + use<'a>, Buffer)> {
    let plane = area(conv.output());
    let size = (GROUP_ELEMENTS / (plane * (taps(conv) + conv.filters))).min(conv.samples).max(1);
    // Tensor cores are fastest on rows that start 16 bytes apart.
    let pitch = (size * plane).next_multiple_of(8);
    let parts =
        [(dtypes[0], taps(conv) * pitch), (dtypes[1], conv.filters * pitch), (DType::F32, spare)];
    let [patches, features, spare] = cuda.workspace(parts)?;
    let group = move |first: usize| {
        let samples = first..conv.samples.min(first + size);
        let (places, patches, features) =
            (samples.len() * plane, (patches, pitch), (features, pitch));
        Group { conv, samples, places, patches, features }
    };
    Ok(((0..conv.samples).step_by(size).map(group), spare))
}

impl Group<'_> {
    fn part_of(&self, whole: Buffer, sample_len: usize) -> Buffer {
        let Range { start, end } = self.samples;
        whole.floats(self.conv.samples * sample_len).slice(start * sample_len..end * sample_len)
    }

    fn images(&self, whole: Buffer) -> Buffer {
        self.part_of(whole, self.conv.channels * area(self.conv.image))
    }

    /// Its part of `[samples, filters, area]`, and the sizes that relate that to its matrix.
    fn planes(&self, whole: Buffer) -> (Buffer, [usize; 4]) {
        let (filters, plane) = (self.conv.filters, area(self.conv.output()));
        let planes = self.part_of(whole, filters * plane);
        (planes, [planes.len, self.features.1, filters, plane])
    }

    fn slide(
        &self,
        cuda: &mut Cuda,
        name: &'static CStr,
        ends: [Buffer; 2],
        jobs: usize,
    ) -> Result {
        let &Conv { image, window, stride, padding, channels, .. } = self.conv;
        let slides = slides([image, window, stride, padding, self.conv.output()]);
        let sizes = [self.patches.1, self.samples.len(), channels];
        cuda.run(name, cuda.thread_each(jobs), &[&ends, &sizes, &slides])
    }

    fn unfold(&self, cuda: &mut Cuda, images: Buffer) -> Result {
        let jobs = self.conv.channels * self.conv.window[0] * self.places;
        self.slide(cuda, c"unfold", [self.images(images), self.patches.0], jobs)
    }

    fn gather_features(&self, cuda: &mut Cuda, features: Buffer) -> Result {
        let (planes, sizes) = self.planes(features);
        cuda.run(c"from_planes", cuda.thread_each(planes.len), &[&planes, &self.features.0, &sizes])
    }
}

fn as_matrix(conv: &Conv, weight: Buffer) -> Pitched {
    (weight.floats(conv.filters * taps(conv)), taps(conv))
}

/// `features = weight · patches`, in `f32` until the bias and the activation have been applied.
pub fn forward(
    cuda: &mut Cuda,
    conv: &Conv,
    [images, weight]: [Buffer; 2],
    bias: Option<Buffer>,
    activation: Option<Activation>,
    y: Buffer,
) -> Result {
    let bias = bias.map_or(Buffer::NULL, |bias| bias.floats(conv.filters));
    for group in groups(cuda, conv, [weight.dtype, DType::F32], 0)?.0 {
        group.unfold(cuda, images)?;
        let sizes = Product::plain(1, [conv.filters, taps(conv), group.places]);
        multiply(cuda, &sizes, [as_matrix(conv, weight), group.patches, group.features])?;
        let (planes, sizes) = group.planes(y);
        let operands = [group.features.0, bias, planes];
        cuda.run(c"to_planes", cuda.thread_each(planes.len), &[&operands, &sizes, &activation])?;
    }
    Ok(())
}

/// `patches = weightᵀ · gradient`, folded back onto the image.
pub fn input_gradient(
    cuda: &mut Cuda,
    conv: &Conv,
    gradient: Buffer,
    weight: Buffer,
    y: Buffer,
) -> Result {
    for group in groups(cuda, conv, [DType::F32, weight.dtype], 0)?.0 {
        group.gather_features(cuda, gradient)?;
        let sizes = Product {
            left_transposed: true,
            ..Product::plain(1, [taps(conv), conv.filters, group.places])
        };
        multiply(cuda, &sizes, [as_matrix(conv, weight), group.features, group.patches])?;
        let images = group.images(y);
        group.slide(cuda, c"fold", [group.patches.0, images], images.len)?;
    }
    Ok(())
}

/// `y += gradient · patchesᵀ`. A 16-bit result is summed in `f32` and rounded once.
pub fn weight_gradient(
    cuda: &mut Cuda,
    conv: &Conv,
    gradient: Buffer,
    images: Buffer,
    store: Store,
    y: Buffer,
) -> Result {
    let is_narrow = y.dtype != DType::F32;
    let (groups, wide) = groups(cuda, conv, [images.dtype; 2], if is_narrow { y.len } else { 0 })?;
    let sums = if is_narrow { wide } else { y };
    if store == Store::Set {
        cast::zero(cuda, sums)?;
    }
    for group in groups {
        group.unfold(cuda, images)?;
        group.gather_features(cuda, gradient)?;
        let sizes = Product::plain(1, [conv.filters, group.places, taps(conv)]);
        let sizes = Product { right: RightLayout::Transposed, store: Store::Add, ..sizes };
        multiply(cuda, &sizes, [group.features, group.patches, as_matrix(conv, sums)])?;
    }
    if is_narrow { cast::convert(cuda, sums, y) } else { Ok(()) }
}
