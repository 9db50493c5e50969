//! A finished model, and the passes that fit it to an optimizer and a strategy.

use crate::{DType, Error, Optimizer, Recompute, Result, Role, Strategy};
use std::collections::HashSet;
use std::fmt;
use sternwheel_runtime::{Layout, World};
use sternwheel_stages::{self as stages, ProgramError};

pub(crate) const MANUAL_STAGE: &str = "PADDLE_MANUAL_PIPELINE_STAGE";

/// A model and its loss, from [`Builder::finish`](crate::Builder::finish).
/// It prints as its forward ops; [`inspect`](Self::inspect) shows all that will run.
#[derive(Clone, Debug)]
pub struct Program {
    forward: stages::Program,
    pub(crate) seed: u64,
}

/// A program after every pass.
pub(crate) struct Compiled {
    pub program: stages::Program,
    pub plan: stages::UpdatePlan,
    pub layout: Layout,
    pub world: World,
}

impl Program {
    pub(crate) fn new(forward: stages::Program, seed: u64) -> Result<Self, ProgramError> {
        stages::differentiate(forward.clone(), &HashSet::new()).map(|_| Self { forward, seed })
    }

    pub(crate) fn compile(&self, optimizer: &Optimizer, strategy: &Strategy) -> Result<Compiled> {
        let world = strategy.world()?;
        let (layout, cut) = strategy.resolve(self.forward.guard_count(), &world)?;
        let ((reduction, wire), narrowing) =
            (strategy.reduction(layout.replicas)?, strategy.precision.narrowing());
        let names: Vec<_> =
            self.forward.parameters().map(|(_, value)| value.name.as_str()).collect();
        let frozen = optimizer.frozen(&names)?;
        let optimizer = optimizer.settings(&names, matches!(narrowing, Some((DType::F16, _))))?;

        let mut program = self.forward.clone();
        if let Some((narrow, level)) = narrowing {
            program = stages::mix_precision(program, narrow, level, &frozen);
        }
        // `new` has differentiated it once, so only what is frozen can be at fault.
        program = stages::differentiate(program, &frozen)
            .map_err(|cause| Error::setting("freeze", cause))?;
        program = stages::add_updates(program, &optimizer, reduction);
        if let Some(wire) = wire {
            program = stages::compress_gradients(program, wire);
        }
        if layout.replicas == 1 {
            program = stages::drop_lone_reductions(program);
        }
        let setting = if matches!(cut, stages::Cut::At(_)) { "cut" } else { "stages" };
        program = stages::cut(program, cut).map_err(|cause| Error::setting(setting, cause))?;
        if strategy.recompute == Recompute::Block {
            if !program.has_blocks() {
                return Err(Error::setting("recompute", "the model has no blocks"));
            }
            program = stages::recompute_blocks(program);
        }
        let plan = stages::UpdatePlan::lower(&program, optimizer.rate);
        Ok(Compiled { program, plan, layout, world })
    }

    /// Each parameter's name and shape, in the order of their declaration.
    pub fn parameters(&self) -> impl Iterator<Item = (&str, Vec<usize>)> {
        self.forward
            .parameters()
            .map(|(_, value)| (value.name.as_str(), value.ty.fixed_shape().to_vec()))
    }

    /// The ops that a [`Trainer`](crate::Trainer) with these settings would run. If
    /// `PADDLE_MANUAL_PIPELINE_STAGE` is set, they are that stage's alone.
    pub fn inspect(&self, optimizer: &Optimizer, strategy: &Strategy) -> Result<Listing> {
        let Compiled { program, layout, world, .. } = self.compile(optimizer, strategy)?;
        let placement = layout.placement(program.section_count()).map_err(Error::from_runtime)?;
        let name = |&id: &stages::ValueId| program[id].name.clone();
        let op = |listed: stages::Listed| Op {
            kind: listed.name,
            role: listed.role,
            section: listed.section,
            stage: placement[listed.section],
            inputs: listed.inputs.iter().map(name).collect(),
            outputs: listed.outputs.iter().map(name).collect(),
        };
        if let Some(stage) = world.stage.filter(|&stage| stage >= layout.stages) {
            return Err(Error::setting(
                MANUAL_STAGE,
                format!("it is {stage}, but the stages are 0 to {}", layout.stages - 1),
            ));
        }
        let is_shown = |section: usize| world.stage.is_none_or(|stage| placement[section] == stage);
        let ops = stages::list(&program).filter(|op| is_shown(op.section)).map(op).collect();
        Ok(Listing {
            ops,
            text: std::fmt::from_fn(|f| program.write_sections(f, is_shown)).to_string(),
        })
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.forward.fmt(f)
    }
}

/// A program as it will run. It prints section by section, with every value's type.
#[derive(Clone, Debug, PartialEq)]
pub struct Listing {
    ops: Vec<Op>,
    text: String,
}

impl Listing {
    /// The forward ops, then the backward ones, then the updates.
    pub fn ops(&self) -> &[Op] {
        &self.ops
    }
}

impl fmt::Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// One op of a [`Listing`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Op {
    /// What it does, such as `conv2d` or `allreduce`.
    pub kind: &'static str,
    /// When it runs.
    pub role: Role,
    /// The piece of the program that it is in.
    pub section: usize,
    /// The position in the pipeline that runs that section.
    pub stage: usize,
    /// The names of the values that it reads.
    pub inputs: Vec<String>,
    /// The names of those that it writes.
    pub outputs: Vec<String>,
}
