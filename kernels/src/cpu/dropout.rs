//! Dropout.

use super::threads::{ELEMENT_COST, Team, blocks};
use crate::tensor::simd::vectorized;
use crate::{Dropout, Samples};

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

pub fn run(
    team: &mut Team,
    dropout: Dropout,
    samples: &Samples,
    x: &[f32],
    counters: &[[i64; 2]],
    mut y: &mut [f32],
) {
    let (arch, width) = (team.arch(), x.len() / samples.total().max(1));
    let share = samples.count().div_ceil(team.threads_for(4 * x.len() * ELEMENT_COST));
    let parts = blocks(samples.count(), share).map(|own| {
        let len = (samples.start(own.end) - samples.start(own.start)) * width;
        (own, y.split_off_mut(..len).expect("the parts are the whole"))
    });
    team.run(parts, |(own, mut y), _| {
        for sample in own {
            let rows = samples.rows(sample);
            let y = y.split_off_mut(..rows.len() * width).expect("the samples are the part");
            y.copy_from_slice(&x[rows.start * width..rows.end * width]);
            vectorized!(arch, thin(dropout, counters[sample], 0, y));
        }
    });
}
