//! A finished model, and what can be asked of it without running it.

use crate::compile::Compiled;
use crate::section::Hosted;
use crate::strategy::MAX_DEVICES;
use crate::{Error, Optimizer, Plan, Result, Role, Strategy, plan};
use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;
use sternwheel_stages::{self as stages, ProgramError};

pub(crate) const MANUAL_STAGE: &str = "PADDLE_MANUAL_PIPELINE_STAGE";

/// A model and its loss, from [`Builder::finish`](crate::Builder::finish) or
/// [`Sections::finish`](crate::Sections::finish).
/// It prints as its forward ops; [`inspect`](Self::inspect) shows all that will run.
#[derive(Clone, Debug)]
pub struct Program {
    pub(crate) forward: stages::Program,
    pub(crate) seed: u64,
    /// If its sections are the caller's, `forward` has only their inputs and parameters.
    pub(crate) hosted: Option<Arc<Hosted>>,
}

impl Program {
    pub(crate) fn new(forward: stages::Program, seed: u64) -> Result<Self, ProgramError> {
        stages::differentiate(forward.clone(), &HashSet::new()).map(|_| Self {
            forward,
            seed,
            hosted: None,
        })
    }

    /// Predicts the time and memory of a [`Trainer`](crate::Trainer) with these settings, and what
    /// other schedules would give. It loads no weights, and needs [`Strategy::plan_for`].
    ///
    /// Unless [rates are stated](Strategy::device_rates), it times each distinct op, which takes a
    /// few seconds the first time. Under a launcher, every rank must call it.
    ///
    /// ```
    /// use sternwheel::{Builder, Optimizer, Schedule, Strategy};
    ///
    /// let net = Builder::new();
    /// let hidden = net.input("x", &[4096]).linear("a", 4096).relu().linear("b", 4096).relu();
    /// let program = net.finish(hidden.linear("c", 10).softmax_cross_entropy(net.labels("y")).mean())?;
    ///
    /// let strategy = Strategy::new().stages(2).schedule(Schedule::Auto).plan_for(8192, 1);
    /// let plan = program.plan(&Optimizer::adam(1e-3), &strategy.device_rates(50.0, 2000.0).link_rate(100.0))?;
    /// println!("{plan}");
    /// assert_eq!(plan.peak_bytes().len(), 2);
    /// # Ok::<(), sternwheel::Error>(())
    /// ```
    pub fn plan(&self, optimizer: &Optimizer, strategy: &Strategy) -> Result<Plan> {
        plan::report(&Compiled::new(self, optimizer, strategy, plan::MAX_DEVICES)?)
    }

    /// Refuses settings that a [`Trainer`](crate::Trainer) would, and a job on the CPU that cannot fit this
    /// machine with batches of `samples` by `sequence` positions. It allocates and times nothing.
    ///
    /// It returns how many more bytes of the host's memory each rank may take, at the least.
    pub fn check(
        &self,
        optimizer: &Optimizer,
        strategy: &Strategy,
        samples: usize,
        sequence: usize,
    ) -> Result<u64> {
        let compiled = Compiled::new(self, optimizer, strategy, MAX_DEVICES)?;
        compiled.arrangement()?;
        let batch = stages::Dims { batch: samples.max(1), sequence: sequence.max(1) };
        Ok(plan::spare_bytes(&compiled, &compiled.devices()?, batch)? as u64)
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
        let compiled = Compiled::new(self, optimizer, strategy, MAX_DEVICES)?;
        let arrangement = plan::choose_alone(&compiled)?;
        let Compiled { program, layout, world, .. } = compiled;
        let (placement, program) =
            (arrangement.schedule.placement(layout.stages), arrangement.apply(program));
        let name = |&id: &stages::ValueId| program[id].name.clone();
        let op = |listed: stages::Listed| Op {
            kind: listed.name.into(),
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
    pub kind: String,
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
