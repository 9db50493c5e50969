//! Attention of a few new positions to the keys and values of all so far.

use super::attention::{cap, softmax};
use super::math::dot;
use super::threads::{ELEMENT_COST, Team, floats};
use crate::Attention;
use crate::tensor::simd::vectorized;

pub fn run(
    team: &mut Team,
    sizes: &Attention,
    x: &[f32],
    positions: &[i64],
    y: &mut [f32],
    cache: &mut [f32],
) {
    let (&Attention { heads, groups, width, scoring, .. }, arch) = (sizes, team.arch());
    let [pitch, queries] = sizes.pitches();
    let (cached, last) = (pitch - queries, cache.len() / (pitch - queries) - 1);
    let position = |row: usize| last.min(positions[row] as usize);
    for (row, own) in x.chunks_exact(pitch).enumerate() {
        cache[position(row) * cached..][..cached].copy_from_slice(&own[queries..]);
    }
    let cost = (0..positions.len()).map(position).max().unwrap_or(0) * width * ELEMENT_COST;
    team.run_rows(y, width, cost, |lines, y, workspace| {
        for (line, y) in lines.zip(y.chunks_exact_mut(width)) {
            let (row, head) = (line / heads, line % heads);
            let (query, group) =
                (&x[row * pitch + head * width..][..width], head / (heads / groups));
            let seen =
                &cache[scoring.first_seen(position(row)) * cached..(position(row) + 1) * cached];
            let (seen, len) = (seen.chunks_exact(cached), seen.len() / cached);
            let weights = floats(&mut workspace.patches, len);
            vectorized!(arch, {
                for (weight, keys) in weights.iter_mut().zip(seen.clone()) {
                    *weight = dot(query, &keys[group * width..][..width], |key| key);
                }
                cap(scoring, weights, &mut []);
                softmax(scoring, weights, len);
                y.fill(0.0);
                for (weight, both) in weights.iter().zip(seen) {
                    let values = &both[(groups + group) * width..];
                    y.iter_mut().zip(values).for_each(|(y, value)| *y = weight.mul_add(*value, *y));
                }
            });
        }
    });
}
