//! Whether a job on the CPU fits this machine's memory at all. Nothing is timed.

use super::forecast::Forecaster;
use super::machine::Machine;
use super::{MAX_DEVICES, advice};
use crate::compile::Compiled;
use crate::device::Chosen;
use crate::observe::timeline::amount;
use crate::{Error, Recompute, Result, Strategy};
use std::path::Path;
use sternwheel_runtime::Hardware;
use sternwheel_stages::Dims;

/// The least batch, for where the real one is not known.
pub const ONE_SAMPLE: Dims = Dims { batch: 1, sequence: 1 };

/// What the system lets a job have, in bytes. Only Linux is asked.
#[derive(Clone, Copy)]
struct Room {
    machine: f64,
    process: f64,
}

/// The number that follows a label at the start of a line.
fn number_in(path: impl AsRef<Path>, label: &str) -> Option<f64> {
    let text = std::fs::read_to_string(path).ok()?;
    text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
}

impl Room {
    fn find() -> Self {
        let least =
            |limits: Vec<Option<f64>>| limits.into_iter().flatten().fold(f64::MAX, f64::min);
        let kib = |label| number_in("/proc/meminfo", label).map(|kib| 1024.0 * kib);
        let mut limits = vec![kib("MemTotal:")];
        // A container's or a scheduler's limit may be on any group above this process's.
        let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        for group in groups.lines().filter_map(|line| Some(Path::new(line.split_once(":/")?.1))) {
            for (root, file) in [("", "memory.max"), ("memory", "memory.limit_in_bytes")] {
                let root = Path::new("/sys/fs/cgroup").join(root);
                limits.extend(
                    group.ancestors().map(|level| number_in(root.join(level).join(file), "")),
                );
            }
        }
        let labels = ["Max address space", "Max data size"];
        Self {
            machine: least(limits) + kib("SwapTotal:").unwrap_or(0.0),
            process: least(labels.map(|label| number_in("/proc/self/limits", label)).into()),
        }
    }

    /// What so many ranks need, and what they may have, by whichever limit is the nearer.
    fn against(self, bytes_a_rank: f64, ranks: usize) -> [f64; 2] {
        match self.process * (ranks as f64) < self.machine {
            true => [bytes_a_rank, self.process],
            false => [bytes_a_rank * ranks as f64, self.machine],
        }
    }
}

/// The tensors of all of a job's devices.
fn predicted(compiled: &Compiled, batch: Dims) -> Result<f64> {
    let (mut machine, arrangement) = (Machine::nominal(), super::arrangement(compiled)?);
    let forecaster = Forecaster::new(compiled, &mut machine, batch, 0.0)?;
    let stages = forecaster.bytes(&forecaster.frame(&arrangement.schedule)?, &arrangement);
    Ok(stages.iter().sum::<f64>() * compiled.layout.replicas as f64)
}

/// The bytes that are left for each of this machine's ranks, at the least, with batches of this size.
pub fn spare_bytes(compiled: &Compiled, devices: &Chosen, batch: Dims) -> Result<f64> {
    let (room, ranks) = (Room::find(), compiled.world.local_size.min(compiled.world.size));
    let weigh = |bytes: f64| room.against(bytes / compiled.world.size as f64, ranks);
    let share = |bytes: f64, limit| bytes / if limit == room.machine { ranks as f64 } else { 1.0 };
    if !matches!(devices.hardware, Hardware::Cpu) {
        let [_, limit] = weigh(0.0);
        return Ok(share(limit, limit));
    }
    // Most jobs fit with every value held several times over, and need no forecast.
    let values =
        compiled.program.values().map(|(_, value)| 4.0 * batch.count(&value.ty.dims) as f64);
    let [most, limit] = weigh(4.0 * values.sum::<f64>() * compiled.layout.replicas as f64);
    let [need, _] =
        if 4.0 * most < limit { [most, limit] } else { weigh(predicted(compiled, batch)?) };
    if need <= limit {
        return Ok(share(limit - need, limit));
    }
    // The planner's own choices may need less.
    if compiled.strategy.planning.limit_gib.is_some() && batch != ONE_SAMPLE {
        return spare_bytes(compiled, devices, ONE_SAMPLE);
    }
    let trial = |strategy: &Strategy| {
        let other = Compiled::new(compiled.source, compiled.optimizer, strategy, MAX_DEVICES);
        other.and_then(|other| predicted(&other, batch)).map_or(f64::MAX, |bytes| weigh(bytes)[0])
    };
    let cause = format!(
        "the job needs {} of this machine's memory, and may have {}; {}",
        amount(need),
        amount(limit),
        remedy(compiled, limit, trial)
    );
    Err(Error::mismatch(cause))
}

/// The first changes that together make it fit. `need` weighs any settings.
fn remedy(compiled: &Compiled, limit: f64, need: impl Fn(&Strategy) -> f64) -> String {
    type Change = fn(Strategy) -> Strategy;
    let changes: [(_, Change); 4] = [
        ("`shard_optimizer = true`", |strategy| strategy.shard_optimizer(true)),
        ("`microbatch_size = 1`", |strategy| strategy.microbatch_size(1)),
        ("`recompute = \"block\"`", |strategy| strategy.recompute(Recompute::Block)),
        ("`replicas = 1`", |strategy| strategy.replicas(1)),
    ];
    let kinds = changes.map(|(words, change)| vec![(words.into(), Box::new(change) as _)]);
    let (base, weigh) = (advice::settled(compiled), |bytes| Some((bytes <= limit, bytes)));
    match advice::together(&kinds, base.clone(), need(&base), |strategy| weigh(need(strategy))) {
        Ok(changes) => format!("it would fit with {changes}"),
        Err(least) => format!(
            "no other layout here needs less than {}, so it would fit with its stages on {} such \
     machines, or with fewer weights to train",
            amount(least),
            (least / limit).ceil()
        ),
    }
}
