//! How a program is spread over devices.

use crate::error::require;
use crate::{DType, Device, Error, Precision, Result};
use std::time::Duration;
use sternwheel_runtime::{
    Carrier, Layout, MAX_MICROBATCHES, Microbatches, World, environment, schedule,
};
use sternwheel_stages::{Cut, Reduction};

/// The most devices, which is stages times replicas, and the most threads on them together.
const MAX_DEVICES: usize = 256;
const MAX_THREADS: usize = 2048;

/// The order in which each stage runs its forward and backward passes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Schedule {
    /// All forwards, then all backwards: Paddle's `F-then-B`. Memory grows with the microbatches.
    GPipe,
    /// A forward and a backward in turn. Memory grows only with the stages.
    #[default]
    OneFOneB,
}

/// What is computed again in the backward pass, so that it need not be kept from the forward one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Recompute {
    /// Nothing.
    #[default]
    None,
    /// The inside of each [`Builder::block`](crate::Builder::block). That costs up to one more
    /// forward pass.
    Block,
}

/// What carries tensors between the processes of a job. Within one process they need no link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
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
    replicas: Option<usize>,
    threads: Option<usize>,
    cut: Option<Vec<String>>,
    microbatches: Microbatches,
    pub(crate) schedule: Schedule,
    stall_timeout: Duration,
    peer_timeout: Option<Duration>,
    startup_timeout: Option<Duration>,
    is_alone: bool,
    link: Link,
    pub(crate) precision: Precision,
    wire: DType,
    is_sharded: bool,
    pub(crate) recompute: Recompute,
    pub(crate) device: Device,
    pub(crate) allows_tf32: bool,
}

impl Default for Strategy {
    fn default() -> Self {
        Self {
            stages: None,
            replicas: None,
            threads: None,
            cut: None,
            microbatches: Microbatches::Count(8),
            schedule: Schedule::default(),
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

    /// Starts the second and later stages at the layers or values of these names, whatever the
    /// guards say.
    pub fn cut(self, layers: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { cut: Some(layers.into_iter().map(Into::into).collect()), ..self }
    }

    /// Divides each replica's samples into this many microbatches, or one each if they are fewer.
    pub fn microbatches(self, count: usize) -> Self {
        Self { microbatches: Microbatches::Count(count), ..self }
    }

    /// Divides them into microbatches of this size instead.
    pub fn microbatch_size(self, samples: usize) -> Self {
        Self { microbatches: Microbatches::Size(samples), ..self }
    }

    /// The order of each stage's work.
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self { schedule, ..self }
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

    pub(crate) fn world(&self) -> Result<World> {
        let world = World::read(&|name| environment(name).filter(|_| !self.is_alone));
        let world = world.map_err(|(name, cause)| Error::setting(name, cause))?;
        let within = |name, given: Option<Duration>, usual| {
            let seconds = given.unwrap_or(usual).as_secs_f64();
            require(name, seconds, (0.1..=1e6).contains(&seconds), "from 0.1 to 1000000")
                .map(|()| given.unwrap_or(usual))
        };
        Ok(World {
            peer_timeout: within("peer_timeout_s", self.peer_timeout, world.peer_timeout)?,
            startup_timeout: within(
                "startup_timeout_s",
                self.startup_timeout,
                world.startup_timeout,
            )?,
            carrier: match self.link {
                Link::Auto => None,
                Link::Tcp => Some(Carrier::Tcp),
                Link::Mpi => Some(Carrier::Mpi),
                Link::Nccl => Some(Carrier::Nccl),
            },
            ..world
        })
    }

    /// What replicas do together, and the type that gradients are compressed to, if they are.
    pub(crate) fn reduction(&self, replicas: usize) -> Result<(Reduction, Option<DType>)> {
        require("allreduce", self.wire, self.wire.is_float(), "a floating-point type")?;
        let wire = Some(self.wire).filter(|&wire| wire != DType::F32);
        let reduction = match (replicas, wire) {
            (1, None) => Reduction::None,
            (2.., _) if self.is_sharded => Reduction::Sharded,
            _ => Reduction::AllReduce,
        };
        Ok((reduction, wire))
    }

    pub(crate) fn resolve(&self, guards: usize, world: &World) -> Result<(Layout, Cut<'_>)> {
        let named = self.cut.as_ref().map(|layers| layers.len() + 1);
        let implied = self
            .replicas
            .filter(|_| world.size > 1)
            .map(|replicas| (world.size / replicas.max(1)).max(1));
        let stages = self.stages.or(named).or(implied).unwrap_or(guards);
        if let Some(named) = named.filter(|&named| named != stages) {
            return Err(Error::setting(
                "cut",
                format!("it makes {named} stages, but `stages` is {stages}"),
            ));
        }
        within("stages", stages, MAX_DEVICES)?;
        let replicas = self.replicas.unwrap_or((world.size / stages).max(1));
        within("replicas", replicas, MAX_DEVICES / stages)?;
        if world.size > 1 && stages * replicas != world.size {
            let (name, size) =
                (if self.replicas.is_some() { "replicas" } else { "stages" }, world.size);
            return Err(Error::setting(
                name,
                format!(
                    "each of the launcher's {size} processes drives one device, but there are {stages} x {replicas} stages and replicas"
                ),
            ));
        }
        // Those that share this machine's cores.
        let devices =
            if world.size > 1 { world.local_size.min(world.size) } else { stages * replicas };
        let cores = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
        let threads = self.threads.unwrap_or((cores / devices).max(1));
        within("threads", threads, MAX_THREADS / devices)?;
        match self.microbatches {
            Microbatches::Count(count) => within("microbatches", count, MAX_MICROBATCHES)?,
            Microbatches::Size(size) => require("microbatch_size", size, size > 0, "at least 1")?,
        }
        require("stall_timeout_s", 0, !self.stall_timeout.is_zero(), "above 0")?;
        let layout = Layout {
            stages,
            replicas,
            threads,
            microbatches: self.microbatches,
            schedule: match self.schedule {
                Schedule::GPipe => schedule::gpipe,
                Schedule::OneFOneB => schedule::one_f_one_b,
            },
            stall_timeout: self.stall_timeout,
        };
        Ok((layout, self.cut.as_deref().map_or(Cut::Balanced(stages), Cut::At)))
    }
}

fn within(name: &'static str, value: usize, most: usize) -> Result<()> {
    require(name, value, (1..=most).contains(&value), &format!("from 1 to {most}"))
}
