//! Holds out a share of the samples: one from each of so many equal runs, by a rule that never changes.

use xxhash_rust::xxh3::xxh3_64;

#[derive(Clone, Copy)]
pub struct Division {
    samples: usize,
    pub held_out: usize,
}

impl Division {
    /// At least one of at least two samples is held out, and at least one is not.
    pub fn new(samples: usize, share: f64) -> Option<Self> {
        (samples > 1).then(|| Self {
            samples,
            held_out: ((samples as f64 * share).round() as usize).clamp(1, samples - 1),
        })
    }

    fn start(self, run: usize) -> usize {
        (run as u128 * self.samples as u128 / self.held_out as u128) as usize
    }

    pub fn held_out(self, index: usize) -> usize {
        let len = self.start(index + 1) - self.start(index);
        self.start(index) + (xxh3_64(&(index as u64).to_le_bytes()) % len as u64) as usize
    }

    pub fn training(self, index: usize) -> usize {
        // The number of held-out samples that come before it.
        let (mut low, mut high) = (0, self.held_out);
        while low < high {
            let middle = low.midpoint(high);
            (low, high) = if self.held_out(middle) - middle <= index {
                (middle + 1, high)
            } else {
                (low, middle)
            };
        }
        index + low
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_sample_is_on_exactly_one_side() {
        for (samples, share) in
            (2..60).flat_map(|samples| [0.01, 0.1, 0.5, 0.77, 0.999].map(|share| (samples, share)))
        {
            let division = Division::new(samples, share).unwrap();
            let mut all = Vec::from_iter(
                (0..samples - division.held_out).map(|index| division.training(index)),
            );
            assert!(all.is_sorted());
            all.extend((0..division.held_out).map(|index| division.held_out(index)));
            all.sort();
            assert_eq!(all, Vec::from_iter(0..samples));
        }
    }
}
