//! Paddle's `fleet` names, as a thin face on [`Strategy`], [`Optimizer`] and [`Trainer`].
//!
//! ```
//! use sternwheel::{Builder, Optimizer, fleet};
//!
//! let net = Builder::new();
//! let loss = net.input("x", &[32]).linear("fc", 2).softmax().cross_entropy(net.labels("y")).mean();
//!
//! let mut strategy = fleet::DistributedStrategy::default();
//! strategy.fp16_allreduce = true;
//! let role = fleet::RoleMaker::from_env()?;
//! let optimizer = fleet::distributed_optimizer(Optimizer::sgd(0.01), &strategy, &role);
//! let job = optimizer.minimize(loss)?;
//! assert_eq!(job.listing().ops().iter().filter(|op| op.kind == "cast").count(), 4);
//! let trainer = job.trainer()?;
//! # Ok::<(), sternwheel::Error>(())
//! ```

use crate::{
    Listing, LossScaling, Mean, Optimizer, Precision, Program, Result, Schedule, Strategy, Trainer,
};

/// This process's place in a job, as Paddle's `PaddleCloudRoleMaker` reads it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RoleMaker {
    index: usize,
    workers: usize,
}

impl RoleMaker {
    /// Reads `PADDLE_TRAINER_ID` and `PADDLE_TRAINER_ENDPOINTS`, or another launcher's variables.
    /// Without any, this is a lone worker.
    pub fn from_env() -> Result<Self> {
        Strategy::new().world().map(|world| Self { index: world.rank, workers: world.size })
    }

    /// This process's rank, from 0.
    pub fn worker_index(&self) -> usize {
        self.index
    }

    /// How many processes there are.
    pub fn worker_num(&self) -> usize {
        self.workers
    }
}

/// Paddle's `DistributedStrategy`, with its defaults.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct DistributedStrategy {
    /// Whether each stage guard gets a stage. Otherwise the program runs whole, on whole batches.
    pub pipeline: bool,
    /// How the pipeline runs.
    pub pipeline_configs: PipelineConfigs,
    /// Whether `f32` gradients are cast to `f16` for their reduction.
    pub fp16_allreduce: bool,
    /// Whether to train in mixed precision.
    pub amp: bool,
    /// How.
    pub amp_configs: AmpConfigs,
}

/// Paddle's `pipeline_configs`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct PipelineConfigs {
    /// The samples in a microbatch of a full batch. It sets only [`batch_size`](Self::batch_size).
    pub micro_batch_size: usize,
    /// The microbatches in a step.
    pub accumulate_steps: usize,
    /// Paddle's `1F1B`, or as [`Schedule::GPipe`] its `F-then-B`.
    pub schedule_mode: Schedule,
}

impl Default for PipelineConfigs {
    fn default() -> Self {
        Self { micro_batch_size: 1, accumulate_steps: 1, schedule_mode: Schedule::OneFOneB }
    }
}

impl PipelineConfigs {
    /// The samples in a full batch. One of another size is still divided into `accumulate_steps`.
    pub fn batch_size(&self) -> usize {
        self.micro_batch_size.saturating_mul(self.accumulate_steps)
    }
}

/// Paddle's `amp_configs`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct AmpConfigs {
    /// O1 in `f16` by default. Paddle's `use_pure_fp16` is [`Precision::F16`].
    pub precision: Precision,
    /// By default from 32768, doubling after 1000 steps, and times 0.8 after 2 overflows. It takes
    /// the place of any that the optimizer has.
    pub loss_scaling: Option<LossScaling>,
}

impl Default for AmpConfigs {
    fn default() -> Self {
        let loss_scaling = Some(LossScaling::new(32768.0).growth(2.0, 1000).backoff(0.8, 2));
        Self { precision: Precision::F16Mixed, loss_scaling }
    }
}

/// An optimizer together with a strategy and a role.
#[derive(Clone, Debug)]
pub struct DistributedOptimizer {
    optimizer: Optimizer,
    strategy: Strategy,
}

/// Paddle's `fleet.init` and `fleet.distributed_optimizer` in one, with no global state.
pub fn distributed_optimizer(
    mut optimizer: Optimizer,
    settings: &DistributedStrategy,
    role: &RoleMaker,
) -> DistributedOptimizer {
    let PipelineConfigs { accumulate_steps, schedule_mode, .. } = settings.pipeline_configs;
    let mut strategy = match settings.pipeline {
        true => Strategy::new().microbatches(accumulate_steps).schedule(schedule_mode),
        false => Strategy::new().stages(1).microbatches(1),
    };
    if settings.fp16_allreduce {
        strategy = strategy.fp16_allreduce();
    }
    if settings.amp {
        strategy = strategy.precision(settings.amp_configs.precision);
        optimizer = optimizer.loss_scaling(settings.amp_configs.loss_scaling);
    }
    DistributedOptimizer {
        optimizer,
        strategy: if role.workers == 1 { strategy.single_process() } else { strategy },
    }
}

impl DistributedOptimizer {
    /// Finishes the loss's program, and adds its backward pass and its updates.
    #[track_caller]
    pub fn minimize(&self, loss: Mean) -> Result<Minimized> {
        let program = loss.builder().finish(loss)?;
        Ok(Minimized {
            listing: program.inspect(&self.optimizer, &self.strategy)?,
            program,
            settings: self.clone(),
        })
    }
}

/// A program after [`DistributedOptimizer::minimize`].
#[derive(Clone, Debug)]
pub struct Minimized {
    program: Program,
    listing: Listing,
    settings: DistributedOptimizer,
}

impl Minimized {
    /// The model.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// The ops that its trainer runs.
    pub fn listing(&self) -> &Listing {
        &self.listing
    }

    /// Starts it, as running Paddle's start-up program does.
    pub fn trainer(&self) -> Result<Trainer> {
        Trainer::new(&self.program, &self.settings.optimizer, &self.settings.strategy)
    }
}

const ALWAYS_PLANNED: &str = "is deprecated and does nothing: memory is always planned";

/// Logs a warning and leaves the program as it is, as in Paddle.
#[deprecated = "it does nothing: memory is always planned"]
pub fn memory_optimize(_program: &Program) {
    tracing::warn!("memory_optimize {ALWAYS_PLANNED}");
}

/// Logs a warning and leaves the program as it is, as in Paddle.
#[deprecated = "it does nothing: memory is always planned"]
pub fn release_memory(_program: &Program) {
    tracing::warn!("release_memory {ALWAYS_PLANNED}");
}
