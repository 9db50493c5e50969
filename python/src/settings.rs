//! A strategy and an optimizer, from the package's dataclasses.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use serde::de::{DeserializeOwned, IntoDeserializer, value};
use std::time::Duration;
use sternwheel::{DType, LossScaling, Optimizer, Strategy};

/// One of the library's enums, by the name that it has in job files.
fn named<T: DeserializeOwned>(key: &str, name: &str) -> PyResult<T> {
    T::deserialize(name.into_deserializer())
        .map_err(|cause: value::Error| PyValueError::new_err(format!("{key}: {cause}")))
}

pub fn dtype(key: &str, name: &str) -> PyResult<DType> {
    match name {
        "f32" => Ok(DType::F32),
        "fp16" => Ok(DType::F16),
        "bf16" => Ok(DType::BF16),
        _ => {
            Err(PyValueError::new_err(format!("{key}: it must be f32, fp16 or bf16, not {name:?}")))
        }
    }
}

#[derive(FromPyObject)]
pub struct Layout {
    stages: Option<usize>,
    replicas: Option<usize>,
    microbatches: usize,
    schedule: String,
    sections_per_stage: Option<usize>,
    allreduce: String,
    shard_optimizer: bool,
    threads: Option<usize>,
    device: String,
    link: String,
    trace: Option<Py<PyAny>>,
    peer_timeout_s: f64,
    startup_timeout_s: f64,
    stall_timeout_s: f64,
}

impl Layout {
    pub fn strategy(&self) -> PyResult<Strategy> {
        let seconds = |key, seconds| {
            Duration::try_from_secs_f64(seconds)
                .map_err(|cause| PyValueError::new_err(format!("{key}: {cause}")))
        };
        let mut strategy = Strategy::new()
            .microbatches(self.microbatches)
            .schedule(named("schedule", &self.schedule)?)
            .allreduce(dtype("allreduce", &self.allreduce)?)
            .shard_optimizer(self.shard_optimizer)
            .device(named("device", &self.device)?)
            .link(named("link", &self.link)?)
            .trace(self.trace.is_some())
            .peer_timeout(seconds("peer_timeout_s", self.peer_timeout_s)?)
            .startup_timeout(seconds("startup_timeout_s", self.startup_timeout_s)?)
            .stall_timeout(seconds("stall_timeout_s", self.stall_timeout_s)?);
        strategy = self.stages.into_iter().fold(strategy, Strategy::stages);
        strategy = self.replicas.into_iter().fold(strategy, Strategy::replicas);
        strategy = self.sections_per_stage.into_iter().fold(strategy, Strategy::sections_per_stage);
        Ok(self.threads.into_iter().fold(strategy, Strategy::threads))
    }
}

#[derive(serde::Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Sgd,
    Momentum,
    Adagrad,
    Adam,
    AdamW,
}

/// Each kind reads the numbers that it has.
#[derive(FromPyObject)]
pub struct Rule {
    kind: String,
    lr: f64,
    weight_decay: f64,
    momentum: f64,
    nesterov: bool,
    betas: [f64; 2],
    eps: f64,
    initial_accumulator: f64,
}

impl Rule {
    pub fn optimizer(&self) -> PyResult<Optimizer> {
        let Self { lr, momentum, betas: [first, second], eps, .. } = *self;
        let optimizer = match named("optimizer", &self.kind)? {
            Kind::Sgd => Optimizer::sgd(lr),
            Kind::Momentum if self.nesterov => Optimizer::momentum(lr, momentum).nesterov(),
            Kind::Momentum => Optimizer::momentum(lr, momentum),
            Kind::Adagrad => {
                Optimizer::adagrad(lr).epsilon(eps).initial_accumulator(self.initial_accumulator)
            }
            Kind::Adam => Optimizer::adam(lr).betas(first, second).epsilon(eps),
            Kind::AdamW => Optimizer::adamw(lr).betas(first, second).epsilon(eps),
        };
        Ok(optimizer.weight_decay(self.weight_decay))
    }

    /// With what belongs to the whole model.
    pub fn for_model(&self, clip_norm: Option<f64>, scales_loss: bool) -> PyResult<Optimizer> {
        let optimizer = self.optimizer()?.loss_scaling(scales_loss.then(LossScaling::default));
        Ok(clip_norm.into_iter().fold(optimizer, Optimizer::clip_norm))
    }
}
