//! Random numbers that are a function of where they are used, so that no layout changes them.

use serde::Serialize;

/// Zeroes a share of the elements, and scales the rest up to keep the mean.
///
/// A kernel that takes one also takes `[samples, 2]` counters: the step, and the sample's place in
/// its batch. Step 0 is an evaluation, which drops nothing.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Dropout {
    /// At least 0, and below 1.
    pub share: f32,
    /// Differs from op to op.
    pub key: u64,
}

/// Philox4x32-10, from Salmon and others, "Parallel random numbers: as easy as 1, 2, 3" (2011).
#[inline(always)]
fn philox(mut counter: [u32; 4], mut key: [u32; 2]) -> [u32; 4] {
    for _ in 0..10 {
        let [first, second] =
            [u64::from(counter[0]) * 0xd251_1f53, u64::from(counter[2]) * 0xcd9e_8d57];
        let [high, other] = [second, first].map(|product| (product >> 32) as u32);
        counter =
            [high ^ counter[1] ^ key[0], second as u32, other ^ counter[3] ^ key[1], first as u32];
        key = [key[0].wrapping_add(0x9e37_79b9), key[1].wrapping_add(0xbb67_ae85)];
    }
    counter
}

impl Dropout {
    /// A draw below this drops its element.
    pub(crate) fn threshold(self) -> u32 {
        (f64::from(self.share) * 2f64.powi(32)) as u32
    }

    pub(crate) fn factor(self) -> f32 {
        (1.0 - self.share).recip()
    }

    /// What to multiply four neighbours by, from element `4 · quad` of one of a sample's lines.
    #[inline(always)]
    pub(crate) fn factors(self, [step, sample]: [i64; 2], line: usize, quad: usize) -> [f32; 4] {
        let counter = [quad as u32, line as u32, sample as u32, step as u32];
        let draws = philox(counter, [self.key as u32, (self.key >> 32) as u32]);
        let (threshold, factor) =
            if step == 0 { (0, 1.0) } else { (self.threshold(), self.factor()) };
        draws.map(|draw| if draw < threshold { 0.0 } else { factor })
    }
}

#[cfg(test)]
mod tests {
    use super::philox;

    #[test]
    fn philox_gives_its_authors_known_answers() {
        assert_eq!(philox([0; 4], [0; 2]), [0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8]);
        assert_eq!(philox([!0; 4], [!0; 2]), [0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd]);
        assert_eq!(
            philox([0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344], [0xa4093822, 0x299f31d0]),
            [0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1]
        );
    }
}
