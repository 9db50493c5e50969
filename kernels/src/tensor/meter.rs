//! Counts the tensor memory of one device, whichever of its actors holds it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The bytes in the tensors that some [`Device`](crate::Device)s sized, and in their kernels' workspaces.
#[derive(Debug, Default)]
pub struct Meter {
    held: AtomicUsize,
    peak: AtomicUsize,
}

impl Meter {
    /// The most that there has been at once.
    pub fn peak(&self) -> usize {
        self.peak.load(Relaxed)
    }
}

/// Some memory's entry in a meter. It stays with the meter that first counted it.
#[derive(Default)]
pub(crate) struct Charge {
    meter: Option<Arc<Meter>>,
    bytes: usize,
}

impl Charge {
    /// Memory only grows.
    pub fn raise(&mut self, meter: &Arc<Meter>, bytes: usize) {
        if bytes > self.bytes {
            let (meter, more) =
                (self.meter.get_or_insert_with(|| meter.clone()), bytes - self.bytes);
            meter.peak.fetch_max(meter.held.fetch_add(more, Relaxed) + more, Relaxed);
            self.bytes = bytes;
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if let Some(meter) = &self.meter {
            meter.held.fetch_sub(self.bytes, Relaxed);
        }
    }
}
