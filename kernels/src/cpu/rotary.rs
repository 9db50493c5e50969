//! Rotary position embeddings.

use super::threads::{ELEMENT_COST, Team, floats};
use crate::Rotary;
use crate::tensor::simd::vectorized;

pub fn run(team: &mut Team, rotary: &Rotary, x: &[f32], positions: Option<&[i64]>, y: &mut [f32]) {
    let (arch, pairs, width) = (team.arch(), rotary.frequencies.len(), rotary.width);
    let (pitch, factor) = (rotary.heads * width, f64::from(rotary.factor));
    team.run_rows(y, pitch, 2 * pitch * ELEMENT_COST, |rows, y, workspace| {
        let (sines, cosines) = floats(&mut workspace.packed, 2 * pairs).split_at_mut(pairs);
        for (y, row) in y.chunks_exact_mut(pitch).zip(rows) {
            // In f64, since an f32 angle loses a digit each time the position gains one.
            let position = positions.map_or((row % rotary.sequence) as f64, |all| all[row] as f64);
            for (pair, frequency) in rotary.frequencies.iter().enumerate() {
                let (sin, cos) = (position * frequency).sin_cos();
                (sines[pair], cosines[pair]) = ((factor * sin) as f32, (factor * cos) as f32);
            }
            vectorized!(arch, {
                for (y, x) in y.chunks_exact_mut(width).zip(x[row * pitch..].chunks(width)) {
                    for pair in 0..pairs {
                        y[pair] = x[pair] * cosines[pair] - x[pairs + pair] * sines[pair];
                        y[pairs + pair] = x[pairs + pair] * cosines[pair] + x[pair] * sines[pair];
                    }
                    y[2 * pairs..].copy_from_slice(&x[2 * pairs..]);
                }
            });
        }
    });
}
