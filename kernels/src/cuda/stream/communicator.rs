//! Transfers between the GPUs of several processes.

use super::vendor::nccl::{Comm, Nccl};
use super::{Cuda, Gpu, Result};
use crate::{Span, Transfer};

/// This GPU's place among some that trade tensors. Dropping it aborts the transfers under way.
///
/// A transfer holds its device's work up until its peers have launched theirs. All members must
/// therefore launch in one order.
pub struct Communicator {
    comm: Comm,
    ordinal: usize,
}

impl Communicator {
    /// Starts to join as one of `size` members.
    pub fn join(
        nccl: &Nccl,
        gpu: &Gpu,
        invitation: &[u8],
        member: usize,
        size: usize,
    ) -> Result<Self> {
        Ok(Self {
            comm: Comm::join(nccl, gpu.context(), invitation, member, size)?,
            ordinal: gpu.ordinal(),
        })
    }

    /// Whether the join or the last launch is over, as it must be before the communicator or its device
    /// is used again. It fails if a transfer has, and nothing else shows that.
    pub fn has_settled(&self) -> Result<bool> {
        self.comm.has_settled()
    }

    /// Ends the transfers under way, from any thread. Every later call fails.
    pub fn abort(&self) {
        self.comm.abort();
    }

    /// Starts to queue transfers that run at once, so that none waits for another.
    pub(crate) fn launch(&self, cuda: &mut Cuda, group: &[(Transfer, Span)]) -> Result {
        let filled = group.iter().filter(|(_, span)| span.count() > 0);
        let group =
            Vec::from_iter(filled.map(|&(transfer, span)| (transfer, span.on_gpu(self.ordinal))));
        if group.is_empty() { Ok(()) } else { self.comm.launch(&cuda.stream, &group) }
    }
}
