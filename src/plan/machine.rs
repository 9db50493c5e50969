//! What a plan is made for: the devices, and the link between them.

use super::bench::Bench;
use super::timer::{Rates, Timer};
use crate::compile::Compiled;
use crate::device::Chosen;
use crate::{DType, Error, Result};
use std::collections::BTreeSet;
use sternwheel_runtime::{Hardware, Layout, LinkRate};

/// Of a link whose rate is stated.
const LATENCY_SECONDS: f64 = 1e-5;

pub struct Machine {
    pub timer: Timer,
    pub link: LinkRate,
    /// Whether a tensor that is sent stays where it is.
    pub shares_memory: bool,
    /// How many devices this machine can run at full speed, if it is a real one.
    room: Option<f64>,
    /// How many it has to, if other machines run the rest.
    local_devices: Option<usize>,
}

impl Machine {
    /// One on which only proportions count.
    pub fn nominal() -> Self {
        let link =
            LinkRate { latency_seconds: 0.0, bytes_per_second: Rates::NOMINAL.bytes_per_second };
        Self {
            timer: Timer::stated(Rates::NOMINAL, true),
            link,
            shares_memory: true,
            room: None,
            local_devices: None,
        }
    }

    /// The stated rates, and for the rest these devices and any connection between ranks.
    pub fn new(
        compiled: &Compiled,
        devices: Option<&Chosen>,
        connection: Option<LinkRate>,
    ) -> Result<Self> {
        let Compiled { strategy, layout, world, .. } = compiled;
        let stated_link = strategy.planning.link_gb_per_s.map(|rate| LinkRate {
            latency_seconds: LATENCY_SECONDS,
            bytes_per_second: rate * 1e9,
        });
        let count = layout.stages * layout.replicas;
        let local_devices = (world.size > 1).then_some(world.local_size.min(world.size));
        if let Some([tflops, memory]) = strategy.planning.device_rates {
            let is_cpu = devices.map_or(strategy.device == crate::Device::Cpu, |chosen| {
                matches!(chosen.hardware, Hardware::Cpu)
            });
            let rates = Rates {
                multiply_adds_per_second: tflops * 1e12 / 2.0,
                bytes_per_second: memory * 1e9,
            };
            let link = stated_link.or((count == 1).then_some(Self::nominal().link));
            let missing = || {
                Error::setting("link_gb_per_s", "it is missing, and the device's rates are stated")
            };
            let (timer, link) = (Timer::stated(rates, is_cpu), link.ok_or_else(missing)?);
            return Ok(Self {
                timer,
                link,
                shares_memory: is_cpu && world.size == 1,
                room: None,
                local_devices,
            });
        }
        let Chosen { hardware, layout, .. } = devices.expect("there are devices or stated rates");
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let used_cores = local_devices.unwrap_or(count) * layout.threads;
        let (room, busy_cores, shares_memory) = match hardware {
            Hardware::Cpu => (
                cores as f64 / layout.threads as f64,
                used_cores.min(cores).saturating_sub(layout.threads),
                true,
            ),
            Hardware::Cuda { gpus, .. } => {
                let distinct = BTreeSet::from_iter(gpus.iter().map(|gpu| gpu.ordinal())).len();
                (local_devices.unwrap_or(distinct) as f64, 0, distinct == 1)
            }
        };
        let bench = Bench { hardware: hardware.clone(), threads: layout.threads, busy_cores };
        let dtype = strategy.precision.narrowing().map_or(DType::F32, |(narrow, _)| narrow);
        let mut timer = Timer::measuring(bench, dtype)?;
        let own = if world.size == 1 { count } else { 1 };
        let within = || {
            LinkRate::within_process(hardware, own, used_cores <= cores)
                .map_err(Error::from_runtime)
        };
        let link = stated_link.or(connection).map_or_else(|| timer.link(within), Ok)?;
        let shares_memory = shares_memory && world.size == 1;
        Ok(Self { timer, link, shares_memory, room: Some(room.max(1.0)), local_devices })
    }

    /// How many of a layout's devices take turns on the same cores or GPU.
    pub fn crowding(&self, layout: Layout) -> f64 {
        let devices = self.local_devices.unwrap_or(layout.stages * layout.replicas);
        self.room.map_or(1.0, |room| (devices as f64 / room).max(1.0))
    }
}
