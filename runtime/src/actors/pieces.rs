//! Divides a batch among replicas and microbatches, by a rule that does not depend on the stages.

use crate::batch::Bound;
use crate::layout::even_piece;
use crate::{Layout, Microbatches};
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;
use sternwheel_kernels::Samples;
use sternwheel_stages::{Dims, Packed};

/// One microbatch's samples.
#[derive(Clone, Debug)]
pub struct Piece {
    pub first_sample: usize,
    pub dims: Dims,
    pub packed: Option<Arc<Packed>>,
}

impl Piece {
    fn packed(places: Vec<usize>, lengths: &[usize]) -> Self {
        let samples = Samples::of(places.iter().map(|&place| lengths[place]));
        let (first_sample, dims) = (places[0], Dims { batch: 1, sequence: samples.total() });
        Self { first_sample, dims, packed: Some(Arc::new(Packed { samples, places })) }
    }
}

/// Deals samples out, the longest first, each to the heap with the fewest positions so far. The heaps come
/// with the largest first.
fn deal(mut samples: Vec<usize>, count: usize, lengths: &[usize]) -> Vec<Vec<usize>> {
    samples.sort_by_key(|&sample| Reverse(lengths[sample]));
    let mut heaps =
        BinaryHeap::from_iter((0..count).map(|number| Reverse((0, number, Vec::new()))));
    for sample in samples {
        let mut least = heaps.peek_mut().expect("samples make a heap");
        least.0.0 += lengths[sample];
        least.0.2.push(sample);
    }
    heaps.into_sorted_vec().into_iter().map(|Reverse((_, _, samples))| samples).collect()
}

/// Each replica's microbatches. With `packs`, samples of uneven lengths lie end to end.
pub fn divide(layout: Layout, bound: &Bound, packs: bool) -> Vec<Vec<Piece>> {
    let Dims { batch, sequence } = bound.whole;
    let lengths = bound.lengths.filter(|all| packs && all.iter().any(|&len| len != sequence));
    let (Some(lengths), Microbatches::Count(_)) = (lengths, layout.microbatches) else {
        let piece = |own: std::ops::Range<usize>| match lengths {
            Some(lengths) => Piece::packed(own.collect(), lengths),
            None => Piece { first_sample: own.start, dims: bound.dims(own), packed: None },
        };
        let of_replica =
            |replica| layout.microbatches.split(even_piece(&(0..batch), layout.replicas, replica));
        return (0..layout.replicas)
            .map(|replica| of_replica(replica).map(piece).collect())
            .collect();
    };
    let of_replica = |share: Vec<usize>| {
        let count = layout.microbatches.count(share.len());
        let heaps =
            deal(share, count, lengths).into_iter().map(|places| Piece::packed(places, lengths));
        // Up to the largest and down again. Neighbours are then alike, and a pipeline fills and drains on the smallest.
        let (rising, falling): (Vec<_>, Vec<_>) =
            heaps.enumerate().partition(|(rank, _)| rank % 2 == 1);
        rising.into_iter().rev().chain(falling).map(|(_, piece)| piece).collect()
    };
    deal((0..batch).collect(), layout.replicas, lengths).into_iter().map(of_replica).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn heaps_get_equal_positions_and_not_equal_counts() {
        let lengths = [2, 9, 1, 3, 3, 1, 8, 1];
        assert_eq!(
            super::deal((0..8).collect(), 3, &lengths),
            [vec![1, 7], vec![3, 4, 0, 5], vec![6, 2]]
        );
    }
}
