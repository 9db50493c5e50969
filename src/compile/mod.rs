//! The passes that fit a program to an optimizer and a strategy.
//!
//! It may import `section`, `builder`, `data`, `observe` and the plain types.

mod terms;

pub use terms::{Agreed, digest};

use crate::device::Chosen;
use crate::{DType, Error, Optimizer, Program, Recompute, Result, Strategy};
use serde::{Deserialize, Serialize};
use sternwheel_runtime::schedule::Schedule;
use sternwheel_runtime::{Assembly, Layout, World};
use sternwheel_stages::{self as stages, Cut, CutError, UpdatePlan};

/// A program after every pass but the cut, which may be the planner's to choose.
pub struct Compiled<'a> {
    pub source: &'a Program,
    pub optimizer: &'a Optimizer,
    pub strategy: Strategy,
    pub program: stages::Program,
    pub update: UpdatePlan,
    pub layout: Layout,
    pub world: World,
    /// Those that may run: one, unless the planner chooses.
    pub schedules: Vec<Schedule>,
}

/// What changes speed and memory, and no bit of the result.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Arrangement {
    pub schedule: Schedule,
    /// The first layer of every section but the first.
    pub starts: Vec<usize>,
    /// For each section, the layer before which its blocks are recomputed.
    pub recomputed: Vec<usize>,
}

impl<'a> Compiled<'a> {
    pub fn new(
        source: &'a Program,
        optimizer: &'a Optimizer,
        strategy: &Strategy,
        most_devices: usize,
    ) -> Result<Self> {
        if source.hosted.is_some() {
            let cause = "a program of your own sections has no ops to plan or to list";
            return Err(Error::mismatch(cause));
        }
        let (world, forward) = (strategy.world()?, &source.forward);
        let (layout, schedules) = strategy.resolve(forward.guard_count(), &world, most_devices)?;
        let ((reduction, wire), narrowing) =
            (strategy.reduction(layout.replicas)?, strategy.precision.narrowing());
        let names = Vec::from_iter(forward.parameters().map(|(_, value)| value.name.as_str()));
        let frozen = optimizer.frozen(&names)?;
        let settings = optimizer.settings(&names, matches!(narrowing, Some((DType::F16, _))))?;
        if strategy.recompute != Recompute::None && !forward.has_blocks() {
            return Err(Error::setting("recompute", "the model has no blocks"));
        }

        let mut program = forward.clone();
        if let Some((narrow, level)) = narrowing {
            program = stages::mix_precision(program, narrow, level, &frozen);
        }
        // The builder has differentiated it once, so only what is frozen can be at fault.
        program = stages::differentiate(program, &frozen)
            .map_err(|cause| Error::setting("freeze", cause))?;
        program = stages::add_updates(program, &settings, reduction);
        if let Some(wire) = wire {
            program = stages::compress_gradients(program, wire);
        }
        if layout.replicas == 1 {
            program = stages::drop_lone_reductions(program);
        }
        let (update, strategy) = (UpdatePlan::lower(&program, settings.rate), strategy.clone());
        Ok(Self { source, optimizer, strategy, program, update, layout, world, schedules })
    }

    /// The stages that a large head may be divided among. That takes memory, which only the planner can weigh
    /// against a limit.
    pub fn head_sharers(&self) -> usize {
        let is_unweighed = self.strategy.planning.limit_gib.is_some() && !self.strategy.is_auto();
        if is_unweighed { 1 } else { self.layout.stages }
    }

    /// The first schedule, with the given cut or else with sections of even cost.
    pub fn even_arrangement(&self) -> Result<Arrangement> {
        let (schedule, stages) = (self.schedules[0].clone(), self.layout.stages);
        let sections = schedule.placement(stages).len();
        let cut = self.strategy.cut.as_deref().map_or(Cut::Balanced(sections), Cut::At);
        let starts = stages::starts(&self.program, cut, self.head_sharers()).map_err(|cause| match cause {
            CutError::TooMany { most, .. } if sections > stages => Error::setting(
                "stages",
                format!("`{schedule}` on {stages} stages has {sections} sections, but this model can be cut into at most {most}"),
            ),
            CutError::TooMany { .. } => Error::setting("stages", cause),
            _ => Error::setting("cut", cause),
        })?;
        let end = if self.strategy.recompute == Recompute::Block { usize::MAX } else { 0 };
        Ok(Arrangement { schedule, starts, recomputed: vec![end; sections] })
    }

    /// This process's.
    pub fn devices(&self) -> Result<Chosen> {
        self.strategy.device.choose(self.layout, &self.world, self.strategy.allows_tf32)
    }

    /// Meets the other ranks, if there are any.
    pub fn assemble(&self, arrangement: &Arrangement, devices: &Chosen) -> Result<Assembly> {
        let terms = (self.world.size > 1).then(|| {
            let Self { source, strategy, program, update, layout, schedules, .. } = self;
            let structure = (program.fingerprint(), &arrangement.starts);
            let job = Agreed {
                source,
                strategy,
                layout,
                plan: update,
                schedules,
                hardware: &devices.hardware,
            };
            job.terms(
                &program.objective(),
                ("the ops or their cut, which `inspect` lists", structure),
            )
        });
        Assembly::new(devices.layout, terms.map(|terms| (&self.world, terms)))
            .map_err(Error::from_runtime)
    }
}

impl Arrangement {
    pub fn apply(&self, program: stages::Program) -> stages::Program {
        stages::recompute_blocks(stages::cut(program, &self.starts), &self.recomputed)
    }

    /// The names of the layers at which the second and later sections start.
    pub fn cut(&self, program: &stages::Program) -> Vec<String> {
        let names = stages::layer_names(program);
        self.starts.iter().map(|&start| names[start].to_owned()).collect()
    }

    /// For each section, how many of its layers are recomputed.
    pub fn recomputed_layers(&self, program: &stages::Program) -> Vec<usize> {
        let mut counts = vec![0; self.recomputed.len()];
        for (layer, _) in program.blocks().enumerate().filter(|(_, block)| block.is_some()) {
            let section = self.starts.partition_point(|&start| start <= layer);
            counts[section] += usize::from(layer < self.recomputed[section]);
        }
        counts
    }

    pub fn describe(&self, program: &stages::Program) -> String {
        let mut words = self.schedule.to_string();
        if !self.starts.is_empty() {
            words += &format!(", cut at {}", self.cut(program).join(", "));
        }
        match self.recomputed_layers(program).iter().sum() {
            0usize => words,
            count => format!("{words}, recomputing {count} of {} ops", program.blocks().count()),
        }
    }
}
