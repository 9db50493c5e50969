//! How a program is spread over devices.
//!
//! It is one of the plain types, and may import only those.

mod resolve;

pub(crate) use resolve::MAX_DEVICES;

use crate::{DType, Device, Precision};
use std::time::Duration;
use sternwheel_runtime::Microbatches;
use sternwheel_stages::Dims;

/// The order in which each stage runs its forward and backward passes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
#[serde(rename_all = "kebab-case")]
pub enum Schedule {
    /// All forwards, then all backwards: Paddle's `F-then-B`. Memory grows with the microbatches.
    #[serde(rename = "gpipe", alias = "F-then-B")]
    GPipe,
    /// A forward and a backward in turn. Memory grows only with the stages.
    #[default]
    #[serde(rename = "1f1b", alias = "1F1B")]
    OneFOneB,
    /// 1F1B with [several sections](Strategy::sections_per_stage) on each stage, which divides the
    /// idle time by their number and multiplies the traffic.
    Interleaved,
    /// 1F1B with weight gradients put off, to fill waits. It idles a third as long.
    ZbH1,
    /// Two sections on each stage, in a V, with weight gradients in nearly every wait.
    ZbV,
    /// DeepSeek's V, which splits backward passes only as it fills and drains.
    #[serde(rename = "dualpipe-v")]
    DualPipeV,
    /// Whichever the [planner](crate::Program::plan) predicts to be fastest, with the cut that suits it.
    /// A simpler schedule wins if it is about as fast. It needs [`Strategy::plan_for`].
    Auto,
}

/// What is computed again in the backward pass, so that it need not be kept from the forward one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
#[serde(rename_all = "lowercase")]
pub enum Recompute {
    /// Nothing.
    #[default]
    None,
    /// The inside of each [`Builder::block`](crate::Builder::block). That costs up to one more
    /// forward pass.
    Block,
    /// As few blocks as keep the job within its [`Strategy::memory_limit_gib`].
    Auto,
}

/// What carries tensors between the processes of a job. Within one process they need no link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
#[serde(rename_all = "lowercase")]
pub enum Link {
    /// The first of NCCL, MPI and TCP that every process can use. A [`Trainer`](crate::Trainer)'s
    /// `Display` says which it took.
    #[default]
    Auto,
    /// Plain sockets. A GPU's tensors go through the host.
    Tcp,
    /// The system's MPI, through the host. It needs the `mpi` feature, and a job that `mpirun` started.
    Mpi,
    /// From GPU to GPU. Replicas are summed in the allreduce's own type and in NCCL's order, so their
    /// rounding differs from that of the other links.
    Nccl,
}

/// How a program is spread over devices.
///
/// Only the device, TF32, the microbatches, the replica count, the precision, the allreduce's type and
/// NCCL's sums affect rounding. Everything else here changes speed and memory, and no bit of the result.
///
/// ```
/// use sternwheel::{Schedule, Strategy};
///
/// let strategy = Strategy::new().stages(2).replicas(2).microbatches(4).schedule(Schedule::GPipe);
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Strategy {
    stages: Option<usize>,
    pub(crate) replicas: Option<usize>,
    threads: Option<usize>,
    pub(crate) cut: Option<Vec<String>>,
    microbatches: Option<Microbatches>,
    schedule: Schedule,
    sections_per_stage: Option<usize>,
    table: Option<String>,
    pub(crate) planning: Planning,
    is_traced: bool,
    stall_timeout: Duration,
    peer_timeout: Option<Duration>,
    startup_timeout: Option<Duration>,
    is_alone: bool,
    link: Link,
    pub(crate) precision: Precision,
    wire: DType,
    pub(crate) is_sharded: bool,
    pub(crate) recompute: Recompute,
    pub(crate) device: Device,
    pub(crate) allows_tf32: bool,
}

/// What only the planner reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
pub(crate) struct Planning {
    /// Of a whole batch.
    pub dims: Option<Dims>,
    pub limit_gib: Option<f64>,
    /// In TFLOP/s, and its memory's in GB/s.
    pub device_rates: Option<[f64; 2]>,
    pub link_gb_per_s: Option<f64>,
}

impl Default for Strategy {
    fn default() -> Self {
        Self {
            stages: None,
            replicas: None,
            threads: None,
            cut: None,
            microbatches: None,
            schedule: Schedule::default(),
            sections_per_stage: None,
            table: None,
            planning: Planning::default(),
            is_traced: false,
            stall_timeout: Duration::from_secs(600),
            peer_timeout: None,
            startup_timeout: None,
            is_alone: false,
            link: Link::Auto,
            precision: Precision::F32,
            wire: DType::F32,
            is_sharded: false,
            recompute: Recompute::None,
            device: Device::Auto,
            allows_tf32: false,
        }
    }
}

impl Strategy {
    /// A stage for each of the program's guards, or one; one replica; 8 microbatches; 1F1B.
    ///
    /// Under a launcher, each process drives one device, and whichever of the stages and the replicas
    /// is not given follows from their number.
    pub fn new() -> Self {
        Self::default()
    }

    /// Devices along the pipeline. The program is cut to balance their work.
    pub fn stages(self, stages: usize) -> Self {
        Self { stages: Some(stages), ..self }
    }

    /// Copies of the pipeline, which share each batch.
    pub fn replicas(self, replicas: usize) -> Self {
        Self { replicas: Some(replicas), ..self }
    }

    /// What the stages run on.
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// Lets a GPU round the factors of `f32` products to TF32's 11 significant bits, so that its
    /// tensor cores can take them. A CPU never does.
    pub fn allow_tf32(self, allows_tf32: bool) -> Self {
        Self { allows_tf32, ..self }
    }

    /// Compute threads on each CPU device. By default the cores are shared out.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Starts the second and later sections at the layers or values of these names, whatever the
    /// guards say. A cut is before all of a layer's ops. A name such as `layer2` also stands for the
    /// first that you named with the prefix `layer2.`.
    pub fn cut(self, layers: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { cut: Some(layers.into_iter().map(Into::into).collect()), ..self }
    }

    pub(crate) fn without_cut(self) -> Self {
        Self { cut: None, ..self }
    }

    /// Divides each replica's samples into this many microbatches, or one each if they are fewer.
    pub fn microbatches(self, count: usize) -> Self {
        Self { microbatches: Some(Microbatches::Count(count)), ..self }
    }

    /// Divides them into microbatches of this size instead.
    pub fn microbatch_size(self, samples: usize) -> Self {
        Self { microbatches: Some(Microbatches::Size(samples)), ..self }
    }

    /// The order of each stage's work.
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self { schedule, table: None, ..self }
    }

    /// The depth of [`Schedule::Interleaved`]. The default is 2.
    pub fn sections_per_stage(self, count: usize) -> Self {
        Self { sections_per_stage: Some(count), ..self }
    }

    /// In place of a named schedule, a table in PyTorch's CSV notation, with a row for each stage. It
    /// gives the number of microbatches, and must take them in order.
    ///
    /// ```
    /// let table = "0F0,0F1,0B0,0B1\n1F0,1I0,1F1,1I1,1W0,1W1";
    /// let strategy = sternwheel::Strategy::new().schedule_table(table);
    /// ```
    pub fn schedule_table(self, csv: impl Into<String>) -> Self {
        Self { table: Some(csv.into()), schedule: Schedule::default(), ..self }
    }

    /// Tells the planner the samples in a batch, over all replicas, and the length of their longest
    /// sequence. That is 1 for a model that has none.
    pub fn plan_for(self, samples: usize, sequence: usize) -> Self {
        let dims = Some(Dims { batch: samples, sequence });
        Self { planning: Planning { dims, ..self.planning }, ..self }
    }

    /// The tensor memory that each device may hold. A job that is predicted to need more does not
    /// start. It needs [`plan_for`](Self::plan_for).
    pub fn memory_limit_gib(self, limit: f64) -> Self {
        Self { planning: Planning { limit_gib: Some(limit), ..self.planning }, ..self }
    }

    /// Has the planner time nothing, and take each device to sustain these rates in products and
    /// from its memory. With several devices it needs a [`link_rate`](Self::link_rate) too.
    pub fn device_rates(self, tflops: f64, memory_gb_per_s: f64) -> Self {
        let device_rates = Some([tflops, memory_gb_per_s]);
        Self { planning: Planning { device_rates, ..self.planning }, ..self }
    }

    /// Has the planner take this rate between devices, in gigabytes a second, and not measure one.
    pub fn link_rate(self, gb_per_s: f64) -> Self {
        Self { planning: Planning { link_gb_per_s: Some(gb_per_s), ..self.planning }, ..self }
    }

    /// Has every actor record what it does, for [`Trainer::trace`](crate::Trainer::trace).
    pub fn trace(self, is_traced: bool) -> Self {
        Self { is_traced, ..self }
    }

    /// Trades time for memory.
    pub fn recompute(self, recompute: Recompute) -> Self {
        Self { recompute, ..self }
    }

    /// The types to compute and store in.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// The type in which `f32` gradients cross between replicas. They are summed in `f32` whatever
    /// it is, except by [NCCL](Link::Nccl). As in Paddle, they are rounded to it even if there is only one replica.
    pub fn allreduce(self, wire: DType) -> Self {
        Self { wire, ..self }
    }

    /// Paddle's name for an [`allreduce`](Self::allreduce) in [`DType::F16`].
    pub fn fp16_allreduce(self) -> Self {
        self.allreduce(DType::F16)
    }

    /// Divides the optimizer's state, the master weights and the update among the replicas.
    pub fn shard_optimizer(self, is_sharded: bool) -> Self {
        Self { is_sharded, ..self }
    }

    /// How long a step may go with no stage finishing any pass. The default is ten minutes.
    pub fn stall_timeout(self, stall_timeout: Duration) -> Self {
        Self { stall_timeout, ..self }
    }

    /// What carries tensors between processes.
    pub fn link(self, link: Link) -> Self {
        Self { link, ..self }
    }

    /// The silence after which another process counts as lost. The default is ten seconds. A slow step
    /// is not silent.
    pub fn peer_timeout(self, timeout: Duration) -> Self {
        Self { peer_timeout: Some(timeout), ..self }
    }

    /// How long to wait for all processes to start. The default is five minutes.
    pub fn startup_timeout(self, timeout: Duration) -> Self {
        Self { startup_timeout: Some(timeout), ..self }
    }

    /// Runs the whole job in this process, whatever a launcher's variables say.
    pub fn single_process(self) -> Self {
        Self { is_alone: true, ..self }
    }
}
