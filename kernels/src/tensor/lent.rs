//! Memory that another framework may point at.

use super::Line;
use std::fmt;
use std::mem;
use std::ops::{Deref, DerefMut, Range};
use std::sync::{Arc, OnceLock};

/// Whatever frees some memory when it is dropped.
pub(crate) type Keeper = Arc<dyn Send + Sync>;

/// Some bytes of a [`Tensor`](crate::Tensor), for another framework to use with no copy.
///
/// The memory stays allocated for as long as this or a clone lives, even if the tensor is dropped or moves
/// to more memory. It is the tensor's only while the tensor stays where it is, and nothing orders accesses
/// to it: use it only while no other thread uses the tensor.
#[derive(Clone)]
pub struct Lent {
    pub(super) address: usize,
    pub(super) bytes: usize,
    pub(super) gpu: Option<usize>,
    pub(super) _keeper: Keeper,
}

impl Lent {
    /// Where the bytes start, on the host or on their GPU.
    pub fn address(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    /// How many there are.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The ordinal of the GPU that they are on, if they are on one.
    pub fn gpu(&self) -> Option<usize> {
        self.gpu
    }

    /// A range of the bytes, if it lies inside them.
    pub fn part(&self, range: Range<usize>) -> Option<Self> {
        let fits = range.start <= range.end && range.end <= self.bytes;
        fits.then(|| Self {
            address: self.address + range.start,
            bytes: range.len(),
            ..self.clone()
        })
    }
}

impl fmt::Debug for Lent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Lent({} bytes)", self.bytes)
    }
}

/// A tensor's memory on the host. If it has been lent, it is left to the borrowers in place of being freed.
#[derive(Default)]
pub(super) struct Lines {
    lines: Vec<Line>,
    heir: OnceLock<Arc<OnceLock<Vec<Line>>>>,
}

impl Lines {
    pub fn keeper(&self) -> Keeper {
        self.heir.get_or_init(Arc::default).clone()
    }

    /// Makes room for so many in all, and leaves any lent memory where it is.
    pub fn reserve(&mut self, count: usize) -> Option<()> {
        if self.heir.get().is_none() {
            return self.lines.try_reserve_exact(count - self.lines.len()).ok();
        }
        let mut moved = Self::default();
        moved.reserve(count)?;
        moved.lines.extend_from_slice(&self.lines);
        *self = moved;
        Some(())
    }
}

impl Drop for Lines {
    fn drop(&mut self) {
        if let Some(heir) = self.heir.get() {
            heir.get_or_init(|| mem::take(&mut self.lines));
        }
    }
}

impl Deref for Lines {
    type Target = Vec<Line>;

    fn deref(&self) -> &Vec<Line> {
        &self.lines
    }
}

impl DerefMut for Lines {
    fn deref_mut(&mut self) -> &mut Vec<Line> {
        &mut self.lines
    }
}

#[cfg(test)]
mod tests {
    use crate::{DType, Tensor};

    #[test]
    fn lent_memory_outlasts_a_tensor_that_grows_or_is_dropped() {
        let mut tensor = Tensor::new(&[2], &[1.0f32, 2.0]).unwrap();
        let first = tensor.lend();
        tensor.resize(DType::F32, &[1 << 16]).unwrap();
        tensor.as_mut_slice()[0] = 3.0f32;
        let second = tensor.lend().part(0..8).unwrap();
        drop(tensor);
        let litter = Vec::from_iter((0..64).map(|_| Tensor::zeros(DType::F32, &[2])));
        // SAFETY: both are eight bytes on the host, which nothing else uses.
        let found = [&first, &second].map(|lent| unsafe { *lent.address().cast::<[f32; 2]>() });
        assert_eq!(found, [[1.0, 2.0], [3.0, 2.0]]);
        assert!(first.part(4..12).is_none());
        drop(litter);
    }
}
