//! A job's `parallel` table, and its precision.

use crate::failure::Failure;
use crate::settings::{Settings, apply};
use serde::Deserialize;
use std::time::Duration;
use sternwheel::{DType, Device, Link, Precision, Recompute, Schedule, Strategy};

#[derive(Deserialize)]
enum ScheduleName {
    #[serde(rename = "gpipe", alias = "F-then-B")]
    GPipe,
    #[serde(rename = "1f1b", alias = "1F1B")]
    OneFOneB,
}

#[derive(Clone, Copy, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum DeviceName {
    Auto,
    Cpu,
    Cuda,
}

impl From<DeviceName> for Device {
    fn from(name: DeviceName) -> Self {
        match name {
            DeviceName::Auto => Self::Auto,
            DeviceName::Cpu => Self::Cpu,
            DeviceName::Cuda => Self::Cuda,
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum RecomputeName {
    None,
    Block,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum WireName {
    F32,
    Fp16,
    Bf16,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
enum PrecisionName {
    F32,
    Fp16Mixed,
    Bf16Mixed,
    Fp16,
    Bf16,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum LinkName {
    Auto,
    Tcp,
    Mpi,
    Nccl,
}

pub fn precision(settings: &mut Settings) -> Result<Precision, Failure> {
    Ok(match settings.get("train.precision")? {
        None | Some(PrecisionName::F32) => Precision::F32,
        Some(PrecisionName::Fp16Mixed) => Precision::F16Mixed,
        Some(PrecisionName::Bf16Mixed) => Precision::BF16Mixed,
        Some(PrecisionName::Fp16) => Precision::F16,
        Some(PrecisionName::Bf16) => Precision::BF16,
    })
}

pub fn read(settings: &mut Settings) -> Result<Strategy, Failure> {
    let mut strategy = Strategy::new().precision(precision(settings)?);
    apply!(settings, strategy,
        "parallel.stages" => Strategy::stages,
        "parallel.replicas" => Strategy::replicas,
        "parallel.threads" => Strategy::threads,
        "parallel.cut" => |own: Strategy, layers: Vec<String>| own.cut(layers),
        "parallel.microbatches" => Strategy::microbatches,
        "parallel.microbatch_size" => Strategy::microbatch_size,
        "parallel.shard_optimizer" => Strategy::shard_optimizer,
        "parallel.schedule" => |own: Strategy, name| own.schedule(match name {
            ScheduleName::GPipe => Schedule::GPipe,
            ScheduleName::OneFOneB => Schedule::OneFOneB,
        }),
        "parallel.device" => |own: Strategy, name: DeviceName| own.device(name.into()),
        "parallel.recompute" => |own: Strategy, name| own.recompute(match name {
            RecomputeName::None => Recompute::None,
            RecomputeName::Block => Recompute::Block,
        }),
        "parallel.allreduce" => |own: Strategy, name| own.allreduce(match name {
            WireName::F32 => DType::F32,
            WireName::Fp16 => DType::F16,
            WireName::Bf16 => DType::BF16,
        }),
        "parallel.link" => |own: Strategy, name| own.link(match name {
            LinkName::Auto => Link::Auto,
            LinkName::Tcp => Link::Tcp,
            LinkName::Mpi => Link::Mpi,
            LinkName::Nccl => Link::Nccl,
        }),
        "train.allow_tf32" => Strategy::allow_tf32,
    );
    type Setter = fn(Strategy, Duration) -> Strategy;
    let timeouts: [(_, Setter); 3] = [
        ("parallel.stall_timeout_s", Strategy::stall_timeout),
        ("parallel.peer_timeout_s", Strategy::peer_timeout),
        ("parallel.startup_timeout_s", Strategy::startup_timeout),
    ];
    for (key, set) in timeouts {
        if let Some(seconds) = settings.get(key)? {
            strategy = set(
                strategy,
                Duration::try_from_secs_f64(seconds).map_err(|cause| settings.blame(key, cause))?,
            );
        }
    }
    Ok(strategy)
}
