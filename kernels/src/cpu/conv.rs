//! Convolution and its two gradients, as matrix products over bands of unfolded patches.

mod sparse;
mod unfold;

use super::matrix::{Left, MatrixMut, Multiply, Panels, Right, Start};
use super::threads::{Team, Workspace, blocks, even_blocks, floats};
use crate::tensor::simd::vectorized;
use crate::{Activation, Conv, Store, Tensor};
use std::ops::Range;
use unfold::{Band, Padded, channels_per_block, row_stride, sample_groups};

pub fn area([height, width]: [usize; 2]) -> usize {
    height * width
}

fn work(conv: &Conv) -> usize {
    conv.samples * conv.filters * area(conv.output()) * conv.channels * area(conv.window)
}

/// Shares out `[samples, planes, pixels]` by samples, or also by planes if samples are few.
fn share_planes(
    team: &mut Team,
    conv: &Conv,
    planes: usize,
    output: &mut [f32],
    task: impl Fn(Range<usize>, Range<usize>, &mut [f32], &mut Workspace) + Sync,
) {
    if output.is_empty() {
        return;
    }
    let threads = team.threads_for(work(conv));
    let pixels = output.len() / (conv.samples * planes);
    let plane_share = planes.div_ceil((threads / conv.samples).max(1));
    let mut rest = output;
    let parts = blocks(conv.samples, conv.samples.div_ceil(threads))
        .flat_map(|samples| {
            blocks(planes, plane_share).map(move |planes| (samples.clone(), planes))
        })
        .map(|(samples, planes)| {
            let part = rest.split_off_mut(..samples.len() * planes.len() * pixels);
            (samples, planes, part.expect("the parts tile the output"))
        });
    team.run(parts, |(samples, planes, part), workspace| task(samples, planes, part, workspace));
}

/// One band of `[samples, filters, pixels]`, as `[filters, band]`.
#[inline(always)]
fn gather_band<'a>(conv: &Conv, features: &[f32], band: &Band, into: &'a mut Tensor) -> &'a [f32] {
    let gathered = floats(into, conv.filters * band.stride());
    for (planar, banded) in band.feature_runs(conv.filters, area(conv.output())) {
        gathered[banded].copy_from_slice(&features[planar]);
    }
    gathered
}

/// `features [filters, pixels] = weight [filters, taps] · patches [taps, pixels]`
pub fn forward(
    team: &mut Team,
    conv: &Conv,
    images: &[f32],
    weight: &[f32],
    bias: Option<&[f32]>,
    activation: Option<Activation>,
    output: &mut [f32],
) {
    let arch = team.arch();
    let (window, plane) = (area(conv.window), area(conv.output()));
    let taps = conv.channels * window;
    share_planes(team, conv, conv.filters, output, |samples, filters, output, workspace| {
        let first = bias.map_or(Start::Zero, |bias| Start::RowBias(&bias[filters.clone()]));
        for group in sample_groups(conv, samples.clone()) {
            let output = &mut output[(group.start - samples.start) * filters.len() * plane..];
            let padded = Padded::load(conv, images, group, 0..conv.channels, &mut workspace.images);
            for band in padded.bands() {
                let features = floats(&mut workspace.features, filters.len() * band.stride());
                for channels in even_blocks(conv.channels, channels_per_block(conv)) {
                    let (block, buffer) = (channels.clone(), &mut workspace.patches);
                    let patches = vectorized!(arch, padded.unfold_by_tap(&band, block, buffer));
                    let data = &weight[filters.start * taps + channels.start * window..];
                    let product = Multiply {
                        left: Left { data, row_stride: taps, depth_stride: 1 },
                        right: Right::Ready(Panels::rows(patches, band.stride())),
                        depth: channels.len() * window,
                        start: if channels.start == 0 { first } else { Start::Output },
                        activation: activation.filter(|_| channels.end == conv.channels),
                    };
                    let target = MatrixMut::new(features, filters.len(), band.len(), band.stride());
                    product.run(arch, target, &mut workspace.packed);
                }
                for (planar, banded) in band.feature_runs(filters.len(), plane) {
                    output[planar].copy_from_slice(&features[banded]);
                }
            }
        }
    });
}

/// `patches [taps, pixels] = weightᵀ · gradient [filters, pixels]`, folded back onto the image.
pub fn input_gradient(
    team: &mut Team,
    conv: &Conv,
    gradient: &[f32],
    weight: &[f32],
    output: &mut [f32],
) {
    let arch = team.arch();
    let window = area(conv.window);
    share_planes(team, conv, conv.channels, output, |samples, range, mut output, workspace| {
        if sparse::pays(conv) {
            let gradient = &gradient[samples.start * conv.filters * area(conv.output())..];
            return sparse::input_gradient(arch, conv, range, gradient, weight, output, workspace);
        }
        for group in sample_groups(conv, samples) {
            let gradient = &gradient[group.start * conv.filters * area(conv.output())..];
            let mut padded = Padded::zeros(conv, group.len(), range.len(), &mut workspace.images);
            for band in padded.bands() {
                let features = gather_band(conv, gradient, &band, &mut workspace.features);
                for channels in even_blocks(range.len(), channels_per_block(conv)) {
                    let taps = channels.len() * window;
                    let patches = floats(&mut workspace.patches, taps * band.stride());
                    let data = &weight[(range.start + channels.start) * window..];
                    let product = Multiply {
                        left: Left { data, row_stride: 1, depth_stride: conv.channels * window },
                        right: Right::Ready(Panels::rows(features, band.stride())),
                        depth: conv.filters,
                        start: Start::Zero,
                        activation: None,
                    };
                    let target = MatrixMut::new(patches, taps, band.len(), band.stride());
                    product.run(arch, target, &mut workspace.packed);
                    vectorized!(arch, padded.fold(&band, channels, patches));
                }
            }
            let images = output.split_off_mut(..group.len() * range.len() * area(conv.image));
            padded.crop(images.expect("the groups tile the output"));
        }
    });
}

/// `output [filters, taps] += gradient [filters, pixels] · patches [pixels, taps]`, with each sum
/// running through the samples and pixels in order.
pub fn weight_gradient(
    team: &mut Team,
    conv: &Conv,
    gradient: &[f32],
    images: &[f32],
    store: Store,
    output: &mut [f32],
) {
    if store == Store::Set {
        output.fill(0.0);
    }
    let arch = team.arch();
    let window = area(conv.window);
    let taps = conv.channels * window;
    let threads = team.threads_for(work(conv));
    // By channels first, so that threads unfold different patches; or by filters, to search different slopes.
    let channel_parts =
        if sparse::pays(conv) { threads / conv.filters } else { threads }.clamp(1, conv.channels);
    let filter_share = conv.filters.div_ceil(threads / channel_parts);
    let parts = MatrixMut::new(output, conv.filters, taps, taps)
        .split_columns(conv.channels.div_ceil(channel_parts) * window)
        .flat_map(|(taps, part)| {
            let range = taps.start / window..taps.end / window;
            part.split_rows(filter_share).map(move |(filters, part)| (filters, range.clone(), part))
        });
    team.run(parts, |(filters, range, mut output), workspace| {
        if sparse::pays(conv) {
            let part = [filters, range];
            return sparse::weight_gradient(arch, conv, part, gradient, images, output, workspace);
        }
        for group in sample_groups(conv, 0..conv.samples) {
            let gradient = &gradient[group.start * conv.filters * area(conv.output())..];
            let padded = Padded::load(conv, images, group, range.clone(), &mut workspace.images);
            for band in padded.bands() {
                let features = gather_band(conv, gradient, &band, &mut workspace.features);
                let data = &features[filters.start * band.stride()..];
                let block = channels_per_block(conv) * window;
                for (taps, target) in output.reborrow().split_columns(block) {
                    let channels = taps.start / window..taps.end / window;
                    let buffer = &mut workspace.patches;
                    let patches =
                        vectorized!(arch, padded.unfold_by_pixel(&band, channels, buffer));
                    let product = Multiply {
                        left: Left { data, row_stride: band.stride(), depth_stride: 1 },
                        right: Right::Ready(Panels::rows(patches, row_stride(taps.len()))),
                        depth: band.len(),
                        start: Start::Output,
                        activation: None,
                    };
                    product.run(arch, target, &mut workspace.packed);
                }
            }
        }
    });
}
