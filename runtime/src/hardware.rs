//! What the devices of a layout are.

use crate::Error;
use sternwheel_kernels::{Device, Gpu};

/// What the devices of a layout are.
#[derive(Clone)]
pub enum Hardware {
    /// Threads of this process.
    Cpu,
    /// Streams on GPUs.
    Cuda {
        /// One for each of this process's devices, by replica and then stage. They may share one.
        gpus: Vec<Gpu>,
        /// Whether `f32` products may round their factors to TF32.
        allows_tf32: bool,
    },
}

impl Hardware {
    pub(crate) fn first_gpu(&self) -> Option<&Gpu> {
        if let Self::Cuda { gpus, .. } = self { gpus.first() } else { None }
    }

    /// A handle for one more actor at one of this process's devices: threads of its own, or streams.
    pub fn device(&self, index: usize, threads: usize) -> Result<Device, Error> {
        match self {
            Self::Cpu => Device::cpu(threads).map_err(Error::no_thread),
            Self::Cuda { gpus, allows_tf32 } => {
                Device::cuda(&gpus[index], *allows_tf32).map_err(Error::start)
            }
        }
    }
}
