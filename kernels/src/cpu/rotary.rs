//! Rotary position embeddings.

use super::threads::{ELEMENT_COST, Team, floats};
use crate::Rotary;
use crate::tensor::simd::vectorized;

pub fn run(team: &mut Team, rotary: &Rotary, x: &[f32], y: &mut [f32]) {
    let (arch, pairs) = (team.arch(), rotary.frequencies.len());
    let width = rotary.heads * 2 * pairs;
    team.run_rows(y, width, 2 * width * ELEMENT_COST, |rows, y, workspace| {
        let (sines, cosines) = floats(&mut workspace.packed, 2 * pairs).split_at_mut(pairs);
        for (y, row) in y.chunks_exact_mut(width).zip(rows) {
            // In f64, since an f32 angle loses a digit each time the position gains one.
            for (pair, frequency) in rotary.frequencies.iter().enumerate() {
                let (sin, cos) = ((row % rotary.sequence) as f64 * frequency).sin_cos();
                (sines[pair], cosines[pair]) = (sin as f32, cos as f32);
            }
            vectorized!(arch, {
                for (y, x) in y.chunks_exact_mut(2 * pairs).zip(x[row * width..].chunks(2 * pairs))
                {
                    for pair in 0..pairs {
                        y[pair] = x[pair] * cosines[pair] - x[pairs + pair] * sines[pair];
                        y[pairs + pair] = x[pairs + pair] * cosines[pair] + x[pair] * sines[pair];
                    }
                }
            });
        }
    });
}
