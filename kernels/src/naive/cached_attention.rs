use super::attention::attend;
use crate::{Attention, Samples};

/// Attends over the whole of the cache, with each new query in its place.
pub fn attend_cached(sizes: &Attention, inputs: &[&[f64]], outputs: &mut [Vec<f64>]) {
    let (&[x, positions], [y, cache]) = (inputs, outputs) else { unreachable!() };
    let [pitch, queries] = sizes.pitches();
    let (cached, sequence) = (pitch - queries, cache.len() / (pitch - queries));
    let positions = Vec::from_iter(positions.iter().map(|&at| (at as usize).min(sequence - 1)));
    let (mut whole, mut attended) = (vec![0.0; sequence * pitch], vec![0.0; sequence * queries]);
    for (own, &at) in x.chunks(pitch).zip(&positions) {
        whole[at * pitch..][..queries].copy_from_slice(&own[..queries]);
        cache[at * cached..][..cached].copy_from_slice(&own[queries..]);
    }
    for (whole, cached) in whole.chunks_mut(pitch).zip(cache.chunks(cached)) {
        whole[queries..].copy_from_slice(cached);
    }
    attend(
        &Attention { samples: Samples::of([sequence]), ..*sizes },
        &whole,
        None,
        None,
        &mut attended,
    );
    for (y, &at) in y.chunks_mut(queries).zip(&positions) {
        y.copy_from_slice(&attended[at * queries..][..queries]);
    }
}
