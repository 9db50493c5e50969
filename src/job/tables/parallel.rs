//! A job's `parallel` and `plan` tables, and its precision.

use crate::files::read_text;
use crate::job::settings::{FloatName, Settings, apply};
use crate::{Result, Strategy};
use std::time::Duration;

pub const KEYS: &str = "
    parallel.stages parallel.replicas parallel.cut parallel.microbatches parallel.microbatch_size
    parallel.schedule parallel.schedule_file parallel.sections_per_stage parallel.memory_limit_gib
    parallel.device parallel.threads parallel.stall_timeout_s parallel.peer_timeout_s
    parallel.startup_timeout_s parallel.link parallel.allreduce parallel.shard_optimizer
    parallel.recompute plan.device_tflops plan.memory_gb_per_s plan.link_gb_per_s
    train.precision train.allow_tf32";

pub const SCHEDULE_FILE: &str = "parallel.schedule_file";
const MAX_TABLE_BYTES: u64 = 16 << 20;

pub fn chooses_stages(settings: &Settings) -> bool {
    settings.text("parallel.stages").is_some_and(|word| word == "auto")
}

pub fn read(settings: &mut Settings) -> Result<Strategy> {
    let mut strategy =
        Strategy::new().precision(settings.get("train.precision")?.unwrap_or_default());
    if !chooses_stages(settings) {
        apply!(settings, strategy, "parallel.stages" => Strategy::stages);
    }
    apply!(settings, strategy,
        "parallel.replicas" => Strategy::replicas,
        "parallel.threads" => Strategy::threads,
        "parallel.cut" => |layout: Strategy, layers: Vec<String>| layout.cut(layers),
        "parallel.microbatches" => Strategy::microbatches,
        "parallel.microbatch_size" => Strategy::microbatch_size,
        "parallel.shard_optimizer" => Strategy::shard_optimizer,
        "parallel.schedule" => Strategy::schedule,
        "parallel.device" => Strategy::device,
        "parallel.recompute" => Strategy::recompute,
        "parallel.allreduce" => |layout: Strategy, name: FloatName| layout.allreduce(name.into()),
        "parallel.link" => Strategy::link,
        "train.allow_tf32" => Strategy::allow_tf32,
        "parallel.sections_per_stage" => Strategy::sections_per_stage,
        "parallel.memory_limit_gib" => Strategy::memory_limit_gib,
        "plan.link_gb_per_s" => Strategy::link_rate,
    );
    if settings.has("plan.device_tflops") || settings.has("plan.memory_gb_per_s") {
        let tflops = settings.require("plan.device_tflops")?;
        strategy = strategy.device_rates(tflops, settings.require("plan.memory_gb_per_s")?);
    }
    if let Some(path) = settings.path(SCHEDULE_FILE)? {
        let unreadable =
            |cause| settings.blame(SCHEDULE_FILE, format!("{}: {cause}", path.display()));
        strategy = strategy.schedule_table(read_text(&path, MAX_TABLE_BYTES).map_err(unreadable)?);
    }
    type Setter = fn(Strategy, Duration) -> Strategy;
    let timeouts: [(_, Setter); 3] = [
        ("parallel.stall_timeout_s", Strategy::stall_timeout),
        ("parallel.peer_timeout_s", Strategy::peer_timeout),
        ("parallel.startup_timeout_s", Strategy::startup_timeout),
    ];
    for (key, set) in timeouts {
        if let Some(time) = settings.seconds(key)? {
            strategy = set(strategy, time);
        }
    }
    Ok(strategy)
}
