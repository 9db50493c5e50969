//! LayerNorm and RMSNorm.

use super::math::sum_of;
use super::threads::{ELEMENT_COST, Team};
use crate::tensor::simd::vectorized;
use crate::{Normalize, Store};

/// What to take from a row, and then multiply it by.
#[inline(always)]
fn moments(sizes: Normalize, row: &[f32]) -> (f32, f32) {
    let count = row.len() as f64;
    let mean = if sizes.centers { sum_of(row, f64::from) / count } else { 0.0 };
    let square = sum_of(row, |x| (f64::from(x) - mean) * (f64::from(x) - mean)) / count;
    (mean as f32, (square + f64::from(sizes.epsilon)).sqrt().recip() as f32)
}

pub fn forward(
    team: &mut Team,
    sizes: Normalize,
    x: &[f32],
    weight: Option<&[f32]>,
    bias: Option<&[f32]>,
    y: &mut [f32],
) {
    let (arch, width) = (team.arch(), sizes.width);
    team.run_rows(y, width, 3 * width * ELEMENT_COST, |rows, y, _| {
        vectorized!(arch, {
            for (y, row) in y.chunks_exact_mut(width).zip(x[rows.start * width..].chunks(width)) {
                let (mean, factor) = moments(sizes, row);
                y.iter_mut().zip(row).for_each(|(y, x)| *y = (x - mean) * factor);
                y.iter_mut()
                    .zip(weight.unwrap_or_default())
                    .for_each(|(y, weight)| *y *= weight + sizes.offset);
                y.iter_mut().zip(bias.unwrap_or_default()).for_each(|(y, bias)| *y += bias);
            }
        });
    });
}

pub fn gradient(
    team: &mut Team,
    sizes: Normalize,
    x: &[f32],
    gradient: &[f32],
    weight: Option<&[f32]>,
    y: &mut [f32],
) {
    let (arch, width) = (team.arch(), sizes.width);
    team.run_rows(y, width, 5 * width * ELEMENT_COST, |rows, y, _| {
        vectorized!(arch, {
            for (y, start) in y.chunks_exact_mut(width).zip(rows.map(|row| row * width)) {
                let (row, gradient) = (&x[start..][..width], &gradient[start..][..width]);
                let (mean, factor) = moments(sizes, row);
                let pull = |y: &mut [f32]| {
                    y.copy_from_slice(gradient);
                    y.iter_mut()
                        .zip(weight.unwrap_or_default())
                        .for_each(|(y, w)| *y *= w + sizes.offset);
                };
                let average = |y: &[f32]| (sum_of(y, f64::from) / width as f64) as f32;
                pull(y);
                let shift = if sizes.centers { average(y) } else { 0.0 };
                y.iter_mut().zip(row).for_each(|(y, x)| *y *= (x - mean) * factor);
                let stretch = average(y);
                pull(y);
                for (y, x) in y.iter_mut().zip(row) {
                    *y = factor * (*y - shift - (x - mean) * factor * stretch);
                }
            }
        });
    });
}

/// Like other sums over rows, it is bound by memory and runs on one thread.
pub fn weight_gradient(
    team: &Team,
    sizes: Normalize,
    x: &[f32],
    gradient: &[f32],
    store: Store,
    y: &mut [f32],
) {
    if store == Store::Set {
        y.fill(0.0);
    }
    vectorized!(team.arch(), {
        for (row, gradient) in x.chunks_exact(sizes.width).zip(gradient.chunks_exact(sizes.width)) {
            let (mean, factor) = moments(sizes, row);
            for ((y, x), gradient) in y.iter_mut().zip(row).zip(gradient) {
                *y += (x - mean) * factor * gradient;
            }
        }
    });
}
