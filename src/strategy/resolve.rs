//! Checks a strategy's settings, and fills in those that follow from the others.

use super::{Link, Planning, Recompute, Schedule, Strategy};
use crate::error::{positive, require};
use crate::{DType, Device, Error, Precision, Result};
use std::time::Duration;
use sternwheel_runtime::schedule::{Schedule as Tables, Table};
use sternwheel_runtime::{Layout, MAX_MICROBATCHES, Microbatches, Transport, World, environment};
use sternwheel_stages::Reduction;

/// The most devices, which is stages times replicas, and the most threads on them together.
pub(crate) const MAX_DEVICES: usize = 256;
const MAX_THREADS: usize = 2048;
const MAX_SECTIONS_PER_STAGE: usize = 16;

impl Strategy {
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
            transport: match self.link {
                Link::Auto => None,
                Link::Tcp => Some(Transport::Tcp),
                Link::Mpi => Some(Transport::Mpi),
                Link::Nccl => Some(Transport::Nccl),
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

    /// The schedules that may run: one, unless the planner chooses. And the stages of a table.
    fn schedules(&self) -> Result<(Vec<Tables>, Option<usize>)> {
        let depth = self.sections_per_stage.unwrap_or(2);
        within("sections_per_stage", depth, MAX_SECTIONS_PER_STAGE)?;
        if self.sections_per_stage.is_some()
            && !matches!(self.schedule, Schedule::Interleaved | Schedule::Auto)
        {
            let cause = "it has no effect unless the schedule is `interleaved` or `auto`";
            return Err(Error::setting("sections_per_stage", cause));
        }
        let Some(csv) = &self.table else {
            let named = match self.schedule {
                Schedule::GPipe => Tables::GPipe,
                Schedule::OneFOneB => Tables::OneFOneB,
                Schedule::Interleaved => Tables::Interleaved(depth),
                Schedule::ZbH1 => Tables::ZbH1,
                Schedule::ZbV => Tables::ZbV,
                Schedule::DualPipeV => Tables::DualPipeV,
                Schedule::Auto => return Ok((self.named_schedules(), None)),
            };
            return Ok((vec![named], None));
        };
        let table = Table::from_csv(csv).map_err(|cause| Error::setting("schedule_file", cause))?;
        let (rows, listed) = (table.0.len(), table.microbatches());
        let misfit = |name, listed, given| {
            Err(Error::setting(
                "schedule_file",
                format!("its table has {listed} {name}, but `{name}` is {given}"),
            ))
        };
        match (self.stages, self.microbatches) {
            (Some(stages), _) if stages != rows => misfit("stages", rows, stages),
            (_, Some(Microbatches::Count(count))) if count != listed => {
                misfit("microbatches", listed, count)
            }
            _ => Ok((vec![Tables::Custom(table.into())], Some(rows))),
        }
    }

    /// Those that need the least memory and traffic come first.
    pub(crate) fn named_schedules(&self) -> Vec<Tables> {
        use Tables::*;
        let interleaved = Interleaved(self.sections_per_stage.unwrap_or(2));
        vec![OneFOneB, GPipe, ZbH1, interleaved, DualPipeV, ZbV]
    }

    pub(crate) fn is_auto(&self) -> bool {
        self.schedule == Schedule::Auto
    }

    /// Whether a job must be planned before it starts.
    pub(crate) fn needs_plan(&self) -> bool {
        self.is_auto() || self.planning.limit_gib.is_some()
    }

    /// The most stages that so many sections are enough for.
    pub(crate) fn stages_for(&self, sections: usize) -> Result<usize> {
        Ok((sections / self.schedules()?.0[0].placement(1).len()).clamp(1, MAX_DEVICES))
    }

    /// Refuses what only a program of ops can honour.
    pub(crate) fn check_for_sections(&self, take_gpus: bool) -> Result<()> {
        let needs_ops = [
            ("cut", self.cut.is_some()),
            ("recompute", self.recompute != Recompute::None),
            ("precision", self.precision != Precision::F32),
            ("schedule", self.is_auto()),
            ("memory_limit_gib", self.planning.limit_gib.is_some()),
        ];
        if let Some((name, _)) = needs_ops.into_iter().find(|check| check.1) {
            return Err(Error::setting(
                name,
                "this value needs ops, and the program is of your own sections",
            ));
        }
        require(
            "device",
            "cuda",
            take_gpus || self.device != Device::Cuda,
            "the CPU for your own sections, unless they are declared `on_device`",
        )
    }

    fn check_planning(&self) -> Result<()> {
        let Planning { limit_gib, device_rates, link_gb_per_s, .. } = self.planning;
        let [tflops, memory] = device_rates.map_or([None; 2], |rates| rates.map(Some));
        let names = ["memory_limit_gib", "device_tflops", "memory_gb_per_s", "link_gb_per_s"];
        for (name, given) in names.into_iter().zip([limit_gib, tflops, memory, link_gb_per_s]) {
            given.map_or(Ok(()), |given| positive(name, given))?;
        }
        if self.recompute == Recompute::Auto && limit_gib.is_none() {
            return Err(Error::setting(
                "recompute",
                "`auto` needs a `memory_limit_gib` to stay within",
            ));
        }
        Ok(())
    }

    /// The layout, of at most so many devices, and the schedules that may run on it.
    pub(crate) fn resolve(
        &self,
        guards: usize,
        world: &World,
        most_devices: usize,
    ) -> Result<(Layout, Vec<Tables>)> {
        self.check_planning()?;
        let (mut schedules, rows) = self.schedules()?;
        let named = self.cut.as_ref().map(|layers| layers.len() + 1);
        let implied = self
            .replicas
            .filter(|_| world.size > 1)
            .map(|replicas| (world.size / replicas.max(1)).max(1));
        let by_cut = named.map(|named| named.div_ceil(schedules[0].placement(1).len()));
        let stages = self.stages.or(rows).or(by_cut).or(implied).unwrap_or(guards);
        within(if rows.is_some() { "schedule_file" } else { "stages" }, stages, MAX_DEVICES)?;
        if let Some(named) = named {
            let (first, wanted) = (schedules[0].clone(), schedules[0].placement(stages).len());
            schedules.retain(|schedule| schedule.placement(stages).len() == named);
            let cause = match wanted == stages {
                true => format!("it makes {named} stages, but `stages` is {stages}"),
                false => format!(
                    "it makes {named} sections, but `{first}` on {stages} stages has {wanted}"
                ),
            };
            schedules.first().ok_or(Error::setting("cut", cause))?;
        }
        let replicas = self.replicas.unwrap_or((world.size / stages).max(1));
        within("replicas", replicas, most_devices / stages)?;
        if world.size > 1 && stages * replicas != world.size {
            let size = world.size;
            let (name, advice) = match self.replicas {
                Some(_) => ("replicas", format!("their product must be {size}")),
                None => ("stages", format!("set it to {size}, or to a number that divides {size}")),
            };
            return Err(Error::setting(
                name,
                format!(
                    "each of the launcher's {size} processes drives one device, but there are {stages} x {replicas} stages and replicas; {advice}"
                ),
            ));
        }
        // Those that share this machine's cores.
        let devices =
            if world.size > 1 { world.local_size.min(world.size) } else { stages * replicas };
        let cores = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
        let threads = self.threads.unwrap_or((cores / devices).max(1));
        within("threads", threads, MAX_THREADS / devices.min(MAX_DEVICES))?;
        let listed = schedules[0].most_microbatches();
        let microbatches = self.microbatches.unwrap_or(Microbatches::Count(listed.unwrap_or(8)));
        match microbatches {
            Microbatches::Count(count) => within("microbatches", count, MAX_MICROBATCHES)?,
            Microbatches::Size(size) => require("microbatch_size", size, size > 0, "at least 1")?,
        }
        if let Some((listed, dims)) = listed.zip(self.planning.dims)
            && let made = microbatches.count(dims.batch.div_ceil(replicas))
            && made > listed
        {
            let cause = format!("its table has {listed} microbatches, but a batch makes {made}");
            return Err(Error::setting("schedule_file", cause));
        }
        require("stall_timeout_s", 0, !self.stall_timeout.is_zero(), "above 0")?;
        let layout = Layout {
            stages,
            replicas,
            threads,
            microbatches,
            is_traced: self.is_traced,
            stall_timeout: self.stall_timeout,
        };
        Ok((layout, schedules))
    }
}

fn within(name: &'static str, value: usize, most: usize) -> Result<()> {
    require(name, value, (1..=most).contains(&value), &format!("from 1 to {most}"))
}
