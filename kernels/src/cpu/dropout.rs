//! Dropout.

use super::threads::{ELEMENT_COST, Team};
use crate::Dropout;
use crate::tensor::simd::vectorized;

/// Thins one line of a sample in place.
#[inline(always)]
pub fn thin(dropout: Dropout, counter: [i64; 2], line: usize, values: &mut [f32]) {
    let (quads, rest) = values.as_chunks_mut::<4>();
    for (index, quad) in quads.iter_mut().enumerate() {
        let factors = dropout.factors(counter, line, index);
        *quad = std::array::from_fn(|lane| quad[lane] * factors[lane]);
    }
    let factors = dropout.factors(counter, line, quads.len());
    rest.iter_mut().zip(factors).for_each(|(value, factor)| *value *= factor);
}

pub fn run(team: &mut Team, dropout: Dropout, x: &[f32], counters: &[[i64; 2]], y: &mut [f32]) {
    let (arch, len) = (team.arch(), x.len() / counters.len().max(1));
    team.run_rows(y, len, 4 * len * ELEMENT_COST, |samples, y, _| {
        y.copy_from_slice(&x[samples.start * len..samples.end * len]);
        for (y, &counter) in y.chunks_exact_mut(len).zip(&counters[samples]) {
            vectorized!(arch, thin(dropout, counter, 0, y));
        }
    });
}
