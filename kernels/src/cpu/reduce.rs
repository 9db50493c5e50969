//! Sums over axes, and norms. They are bound by memory, and run on one thread.

use super::math::sum_of;
use crate::Store;
use crate::tensor::simd::vectorized;
use crate::tensor::walk::{Walk, broadcast_strides};
use pulp::Arch;

/// Each sum takes its terms in row-major order, a contiguous run of them as one term.
pub fn sum(
    arch: Arch,
    from: &[usize],
    to: &[usize],
    factor: f32,
    store: Store,
    x: &[f32],
    y: &mut [f32],
) {
    if store == Store::Set {
        y.fill(0.0);
    }
    let walk = Walk::new(from, [&broadcast_strides(to, from.len())]);
    vectorized!(arch, {
        for (range, [at]) in walk.pieces(0..x.len()) {
            if walk.run.strides == [0] {
                y[at] += sum_of(&x[range], f64::from) as f32;
            } else {
                for (y, x) in y[at..].iter_mut().zip(&x[range]) {
                    *y += x;
                }
            }
        }
        if factor != 1.0 {
            y.iter_mut().for_each(|y| *y *= factor);
        }
    });
}

pub fn norm(arch: Arch, x: &[f32]) -> f32 {
    vectorized!(arch, sum_of(x, |x| f64::from(x) * f64::from(x))).sqrt() as f32
}
