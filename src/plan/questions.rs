//! What can be asked of a program without running it.

use super::Plan;
use crate::compile::Compiled;
use crate::program::MANUAL_STAGE;
use crate::strategy::MAX_DEVICES;
use crate::{Error, Listing, Op, Optimizer, Program, Result, Strategy};
use sternwheel_stages as stages;

impl Program {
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
        super::report(&Compiled::new(self, optimizer, strategy, super::MAX_DEVICES)?)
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
        super::arrangement(&compiled)?;
        let batch = stages::Dims { batch: samples.max(1), sequence: sequence.max(1) };
        Ok(super::spare_bytes(&compiled, &compiled.devices()?, batch)? as u64)
    }

    /// The ops that a [`Trainer`](crate::Trainer) with these settings would run. If
    /// `PADDLE_MANUAL_PIPELINE_STAGE` is set, they are that stage's alone.
    pub fn inspect(&self, optimizer: &Optimizer, strategy: &Strategy) -> Result<Listing> {
        let compiled = Compiled::new(self, optimizer, strategy, MAX_DEVICES)?;
        let arrangement = super::choose_alone(&compiled)?;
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
            loss: program.loss_sum().map(|id| name(&id)),
            text: std::fmt::from_fn(|f| program.write_sections(f, is_shown)).to_string(),
        })
    }
}
