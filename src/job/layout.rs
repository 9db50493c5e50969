//! Chooses the stages and replicas of a job whose `parallel.stages` is `auto`.

use super::settings::Settings;
use crate::{Device, Strategy};
use sternwheel_kernels::Gpu;
use sternwheel_runtime::{World, environment};

/// The share of a GPU that weights, gradients and optimizer state may take. The rest is for activations.
const SHARE: f64 = 0.5;

/// The fewest that divide the devices evenly and hold the model, since replicas leave no bubble.
fn stages_for(bytes: u64, devices: usize, bytes_each: u64) -> usize {
    let fits = |stages: &usize| {
        devices.is_multiple_of(*stages)
            && bytes as f64 <= SHARE * (bytes_each * *stages as u64) as f64
    };
    (1..devices).find(fits).unwrap_or(devices)
}

/// `held` is the bytes of the model's weights, gradients and optimizer state.
pub fn choose(strategy: Strategy, settings: &Settings, held: u64) -> Strategy {
    if ["parallel.cut", "parallel.schedule_file"].iter().any(|key| settings.has(key)) {
        return strategy;
    }
    let gpus = if strategy.device == Device::Cpu {
        Vec::new()
    } else {
        Gpu::memories().unwrap_or_default()
    };
    let ranks = World::read(&environment).map_or(1, |world| world.size);
    let devices = if ranks > 1 { ranks } else { gpus.len().max(1) };
    if let Some(replicas) = strategy.replicas {
        return strategy.stages((devices / replicas.max(1)).max(1));
    }
    let stages = match gpus.iter().min() {
        Some(&bytes) => stages_for(held, devices, bytes),
        // On the CPU, replicas would each hold the model in one memory.
        None => devices,
    };
    strategy.stages(stages).replicas(devices / stages)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_model_takes_the_fewest_stages_that_hold_it() {
        let chosen = [10, 40, 41, 130, 900].map(|bytes| super::stages_for(bytes, 6, 80));
        assert_eq!(chosen, [1, 1, 2, 6, 6]);
    }
}
