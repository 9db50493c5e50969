//! Maximum and average pooling.

use super::threads::{ELEMENT_COST, Team, floats};
use crate::tensor::simd::vectorized;
use crate::{Pool, PoolKind};
use std::array::from_fn;
use std::ops::Range;

/// Whether `next` takes over from `best`: ties stay with the earlier, and NaN is not lost.
#[inline(always)]
fn beats(next: f32, best: f32) -> bool {
    (next > best) | next.is_nan()
}

#[inline(always)]
fn larger(first: f32, second: f32) -> f32 {
    if beats(second, first) { second } else { first }
}

/// The usual pool, which is done as neighbours and then rows, in long vectorised passes.
fn is_halving_max(pool: &Pool) -> bool {
    let even = pool.image.iter().all(|size| size % 2 == 0);
    pool.kind == PoolKind::Max && pool.window == [2, 2] && pool.stride == [2, 2] && even
}

/// Elements of the image that a halving pool takes at a time, to stay in the first-level cache.
const STRETCH: usize = 2048;

/// Calls `visit` with each output's index and its window's corner, over `planes` planes.
#[inline(always)]
fn each_window(pool: &Pool, planes: usize, mut visit: impl FnMut(usize, usize)) {
    let [height, width] = pool.output();
    for plane in 0..planes {
        for row in 0..height {
            let top = (plane * pool.image[0] + row * pool.stride[0]) * pool.image[1];
            for column in 0..width {
                visit((plane * height + row) * width + column, top + column * pool.stride[1]);
            }
        }
    }
}

#[inline(always)]
fn window(pool: &Pool, corner: usize) -> impl Iterator<Item = usize> {
    let starts = (0..pool.window[0]).map(move |row| corner + row * pool.image[1]);
    starts.flat_map(|start| start..start + pool.window[1])
}

#[inline(always)]
fn winner(pool: &Pool, image: &[f32], corner: usize) -> usize {
    window(pool, corner)
        .fold(corner, |best, at| if beats(image[at], image[best]) { at } else { best })
}

#[inline(always)]
fn larger_neighbours(image: &[f32], halved: &mut [f32]) {
    for (best, &[left, right]) in halved.iter_mut().zip(image.as_chunks().0) {
        *best = larger(left, right);
    }
}

/// Covers a row in fours and then ones. Rows are often shorter than the compiler's own vector loop.
#[inline(always)]
fn by_fours(width: usize, mut visit: impl FnMut(Range<usize>)) {
    for group in 0..width / 4 {
        visit(4 * group..4 * group + 4);
    }
    for at in width / 4 * 4..width {
        visit(at..at + 1);
    }
}

#[inline(always)]
fn four(row: &[f32], at: Range<usize>) -> [f32; 4] {
    let mut lanes = [0.0; 4];
    lanes[..at.len()].copy_from_slice(&row[at]);
    lanes
}

pub fn forward(team: &mut Team, pool: &Pool, image: &[f32], output: &mut [f32]) {
    let arch = team.arch();
    let [height, width] = pool.output();
    let (plane, count) = (pool.image[0] * pool.image[1], pool.window[0] * pool.window[1]);
    team.run_rows(output, height * width, plane * ELEMENT_COST, |planes, output, workspace| {
        let image = &image[planes.start * plane..planes.end * plane];
        if is_halving_max(pool) {
            let stretch = STRETCH.next_multiple_of(4 * width);
            let halved = floats(&mut workspace.patches, stretch / 2);
            return vectorized!(arch, {
                for (image, output) in image.chunks(stretch).zip(output.chunks_mut(stretch / 4)) {
                    larger_neighbours(image, halved);
                    let pairs = halved.chunks_exact(2 * width);
                    for (output, pair) in output.chunks_exact_mut(width).zip(pairs) {
                        let (upper, lower) = pair.split_at(width);
                        by_fours(
                            width,
                            #[inline(always)]
                            |at| {
                                let (upper, lower) =
                                    (four(upper, at.clone()), four(lower, at.clone()));
                                let best: [f32; 4] =
                                    from_fn(|lane| larger(upper[lane], lower[lane]));
                                output[at.clone()].copy_from_slice(&best[..at.len()]);
                            },
                        );
                    }
                }
            });
        }
        each_window(pool, planes.len(), |index, corner| {
            output[index] = match pool.kind {
                PoolKind::Max => image[winner(pool, image, corner)],
                PoolKind::Average => {
                    window(pool, corner).map(|at| image[at]).sum::<f32>() / count as f32
                }
            };
        });
    });
}

pub fn gradient(
    team: &mut Team,
    pool: &Pool,
    gradient: &[f32],
    image: Option<&[f32]>,
    output: &mut [f32],
) {
    let arch = team.arch();
    let [height, width] = pool.output();
    let (plane, count) = (pool.image[0] * pool.image[1], pool.window[0] * pool.window[1]);
    team.run_rows(output, plane, plane * ELEMENT_COST, |planes, output, workspace| {
        let gradient = &gradient[planes.start * height * width..];
        if pool.kind == PoolKind::Average {
            output.fill(0.0);
            return each_window(pool, planes.len(), |index, corner| {
                let share = gradient[index] / count as f32;
                window(pool, corner).for_each(|at| output[at] += share);
            });
        }
        let image = &image.expect("a maximum's gradient needs the image")[planes.start * plane..];
        if is_halving_max(pool) {
            let stretch = STRETCH.next_multiple_of(4 * width);
            let halved = floats(&mut workspace.patches, stretch / 2);
            let parts = image.chunks(stretch).zip(gradient.chunks(stretch / 4));
            return vectorized!(arch, {
                for (output, (image, gradient)) in output.chunks_mut(stretch).zip(parts) {
                    halving_gradient(width, gradient, image, halved, output);
                }
            });
        }
        output.fill(0.0);
        each_window(pool, planes.len(), |index, corner| {
            output[winner(pool, image, corner)] += gradient[index];
        });
    });
}

/// `value` for the winner of the two, and zero for the other.
#[inline(always)]
fn route(value: f32, first: f32, second: f32) -> [f32; 2] {
    // By masks, because a branch here would be mispredicted half the time.
    let second_wins = u32::from(beats(second, first)).wrapping_neg();
    [value.to_bits() & !second_wins, value.to_bits() & second_wins].map(f32::from_bits)
}

#[inline(always)]
fn halving_gradient(
    width: usize,
    gradient: &[f32],
    image: &[f32],
    halved: &mut [f32],
    output: &mut [f32],
) {
    larger_neighbours(image, halved);
    for (pair, gradient) in halved.chunks_exact_mut(2 * width).zip(gradient.chunks_exact(width)) {
        let (upper, lower) = pair.split_at_mut(width);
        by_fours(
            width,
            #[inline(always)]
            |at| {
                let (values, above, below) =
                    (four(gradient, at.clone()), four(upper, at.clone()), four(lower, at.clone()));
                for (side, row) in [&mut *upper, &mut *lower].into_iter().enumerate() {
                    let routed: [f32; 4] =
                        from_fn(|lane| route(values[lane], above[lane], below[lane])[side]);
                    row[at.clone()].copy_from_slice(&routed[..at.len()]);
                }
            },
        );
    }
    let pairs = output.as_chunks_mut().0.iter_mut().zip(image.as_chunks().0);
    for ((output, &[left, right]), &value) in pairs.zip(&*halved) {
        *output = route(value, left, right);
    }
}
