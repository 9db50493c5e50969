//! The memory of a tensor that is on a GPU.

use super::Result;
use super::gpu::Gpu;
use super::vendor::driver::{Allocation, Event, Pinned, Stream, Timing};
use crate::tensor::DeviceMemory;
use crate::tensor::lent::Keeper;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

/// Freeing a home waits for its GPU. The current one is first, and so is freed first: that wait
/// covers any copy that still reads another.
#[derive(Default)]
pub struct GpuMemory {
    /// One on each GPU that the tensor has been on, so that going there again allocates nothing.
    homes: Vec<Arc<Allocation>>,
    mirror: Option<Mirror>,
}

// A panic can leave nothing half-changed in the locks that its handles reach.
impl UnwindSafe for GpuMemory {}
impl RefUnwindSafe for GpuMemory {}

/// The host's side of uploads and downloads.
struct Mirror {
    pinned: Pinned,
    /// The bytes of the last copy, and its end.
    filled: usize,
    copied: Event,
    is_download: bool,
}

impl GpuMemory {
    /// Where the elements are.
    pub fn home(&self) -> Option<&Allocation> {
        self.homes.first().map(Arc::as_ref)
    }

    /// Makes a home of at least this size on the GPU the current one. A new one is zeros, once the
    /// stream gets there. The home that was current on another GPU becomes the second.
    pub fn settle(&mut self, gpu: &Gpu, stream: &Stream, bytes: usize) -> Result {
        let found = self.homes.iter().position(|home| home.context.ordinal == gpu.ordinal());
        let home = match found.map(|at| self.homes.remove(at)).filter(|home| home.bytes >= bytes) {
            Some(home) => home,
            None => {
                let home = gpu.allocate(bytes)?;
                stream.zero(home.address, bytes).map(|()| Arc::new(home))?
            }
        };
        self.homes.insert(0, home);
        Ok(())
    }

    /// Brings `bytes` of the elements over from the GPU that they are on.
    pub fn migrate(&mut self, gpu: &Gpu, stream: &Stream, bytes: usize) -> Result {
        // As large as where it was, so that a buffer sized in advance stays so.
        self.settle(gpu, stream, self.homes[0].bytes)?;
        if bytes == 0 {
            Ok(())
        } else {
            stream.copy_from_peer(&self.homes[1], &self.homes[0], bytes)
        }
    }

    /// Lends `copy` the home's address and a mirror that no earlier copy is using.
    fn transfer(
        &mut self,
        stream: &Stream,
        bytes: usize,
        is_download: bool,
        copy: impl FnOnce(u64, *mut u8) -> Result,
    ) -> Result {
        let home = &self.homes[0];
        assert!(bytes <= home.bytes);
        if let Some(event) = self.mirror.as_ref().map(|mirror| &mirror.copied) {
            event.wait()?;
        }
        let kept = self
            .mirror
            .take()
            .map(|mirror| mirror.pinned)
            .filter(|pinned| pinned.bytes >= home.bytes);
        let pinned = kept.map_or_else(|| Pinned::new(&home.context, home.bytes), Ok)?;
        // If either fails, dropping the pinned memory waits for the GPU.
        copy(home.address, pinned.start())?;
        let copied = stream.record(Timing::Off)?;
        self.mirror = Some(Mirror { pinned, filled: bytes, copied, is_download });
        Ok(())
    }

    pub fn upload(&mut self, stream: &Stream, source: &[u8]) -> Result {
        // SAFETY: the mirror is large enough and idle. It is not written or freed before the copy's
        // event has passed.
        self.transfer(stream, source.len(), false, |address, mirror| unsafe {
            mirror.copy_from_nonoverlapping(source.as_ptr(), source.len());
            stream.upload(mirror, address, source.len())
        })
    }

    pub fn download(&mut self, stream: &Stream, bytes: usize) -> Result {
        // SAFETY: the mirror is large enough and idle. It is not touched before the copy's event
        // has passed.
        self.transfer(stream, bytes, true, |address, mirror| unsafe {
            stream.download(address, mirror, bytes)
        })
    }
}

impl DeviceMemory for GpuMemory {
    fn capacity(&self) -> usize {
        self.home().map_or(0, |home| home.bytes)
    }

    fn place(&self) -> Option<(usize, u64)> {
        self.home().map(|home| (home.context.ordinal, home.address))
    }

    fn keeper(&self) -> Option<Keeper> {
        Some(self.homes.first()?.clone())
    }

    fn mirrored(&self) -> &[u8] {
        let mirror = self.mirror.as_ref().expect("the tensor was neither uploaded nor downloaded");
        let is_settled = !mirror.is_download || mirror.copied.has_passed();
        assert!(is_settled, "a download must be waited for");
        // SAFETY: that many bytes were written, and no copy is writing them now.
        unsafe { std::slice::from_raw_parts(mirror.pinned.start(), mirror.filled) }
    }
}
