//! What can go wrong on a device.

use crate::TensorError;

/// An index out of range, which only a kernel can see. The position is that among the launch's
/// [indices](crate::Kernel::indices).
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Stray {
    #[error("label {label} is not one of the {classes} classes")]
    Label { position: usize, label: i64, classes: usize },
    #[error("id {id} is outside the table")]
    Row { position: usize, id: i64 },
}

/// A failure of a device. Each message is whole, and says what to change where that is known.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DeviceError {
    /// A fault in the data.
    #[error(transparent)]
    Stray(#[from] Stray),
    /// The same, in the words of whoever launched the kernel.
    #[error("{0}")]
    Explained(String),
    /// What a function of the host's returned.
    #[error("{0}")]
    Function(String),
    /// The host refused memory.
    #[error(transparent)]
    Host(#[from] TensorError),
    /// The machine has no GPU, or no driver for one.
    #[error("{0}")]
    NoGpu(String),
    /// It has one, but the driver or a library is missing or unfit.
    #[error("{0}")]
    Installation(String),
    /// The GPU cannot do what was asked.
    #[error("{0}")]
    Unsupported(String),
    /// What a library had no memory for. It becomes `OutOfMemory` where the GPU is known.
    #[error("no memory is left for {0}")]
    Exhausted(String),
    /// The GPU refused memory.
    #[error("{0}")]
    OutOfMemory(String),
    /// Any other failure in NVIDIA's libraries.
    #[error("{0}")]
    Cuda(String),
}
