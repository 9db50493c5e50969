//! The choice between the CPU and GPUs.

use crate::{Error, Result};
use std::collections::BTreeMap;
use std::fmt;
use sternwheel_kernels::{DeviceError, Gpu, InstructionSet};
use sternwheel_runtime::{Hardware, Layout, World};

/// What the stages run on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
#[serde(rename_all = "lowercase")]
pub enum Device {
    /// GPUs if there are any and their libraries are installed, or else the CPU.
    /// A [`Trainer`](crate::Trainer)'s `Display` says which it took, and why if it passed a GPU over.
    #[default]
    Auto,
    /// The processor's cores.
    Cpu,
    /// NVIDIA GPUs. If there are fewer than stages times replicas, neighbours share one.
    Cuda,
}

/// What a [`Device`] came to on this machine.
pub(crate) struct Chosen {
    pub hardware: Hardware,
    pub layout: Layout,
    /// Why the machine's GPUs are not used, if that was not asked for.
    obstacle: Option<String>,
}

impl Device {
    pub(crate) fn choose(self, layout: Layout, world: &World, allows_tf32: bool) -> Result<Chosen> {
        let on_cpu = |obstacle| Ok(Chosen { hardware: Hardware::Cpu, layout, obstacle });
        if self == Self::Cpu {
            return on_cpu(None);
        }
        match Gpu::for_devices(if world.size == 1 { layout.stages * layout.replicas } else { 1 }) {
            Ok(gpus) => {
                let (hardware, layout) =
                    (Hardware::Cuda { gpus, allows_tf32 }, Layout { threads: 1, ..layout });
                Ok(Chosen { hardware, layout, obstacle: None })
            }
            Err(DeviceError::NoGpu(_)) if self == Self::Auto => on_cpu(None),
            Err(DeviceError::Installation(obstacle)) if self == Self::Auto => {
                tracing::warn!("the GPU is not used: {obstacle}");
                on_cpu(Some(obstacle))
            }
            Err(
                error @ (DeviceError::NoGpu(_)
                | DeviceError::Installation(_)
                | DeviceError::Unsupported(_)),
            ) => Err(Error::setting("device", error)),
            Err(error) => Err(Error::start(format!("cannot start: {error}"))),
        }
    }
}

pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

impl fmt::Display for Chosen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Layout { stages, replicas, threads, .. } = self.layout;
        write!(f, "{} x {}, ", counted(stages, "stage"), counted(replicas, "replica"))?;
        let Hardware::Cuda { gpus, .. } = &self.hardware else {
            write!(f, "{} each, on CPU ({})", counted(threads, "thread"), InstructionSet::best())?;
            return self
                .obstacle
                .iter()
                .try_for_each(|why| write!(f, ". The GPU is not used: {why}"));
        };
        let distinct = BTreeMap::from_iter(gpus.iter().map(|gpu| (gpu.ordinal(), gpu.to_string())));
        write!(f, "on {}", Vec::from_iter(distinct.into_values()).join(", "))
    }
}
