//! Brings either kind of program to the point where its actors can start.

use crate::compile::{Agreed, Compiled};
use crate::device::Chosen;
use crate::program::{Hosted, MANUAL_STAGE};
use crate::strategy::MAX_DEVICES;
use crate::{Device, Error, Optimizer, Program, Result, Strategy, plan};
use std::sync::Arc;
use sternwheel_runtime::schedule::Schedule;
use sternwheel_runtime::{Assembly, Layout, World, assign_devices};
use sternwheel_stages::{self as stages, Objective, ProgramError, Section, UpdatePlan};

/// The ranks have met, and agree on all of this.
pub struct Start {
    pub world: World,
    pub devices: Chosen,
    pub assembly: Assembly,
    pub objective: Objective,
    pub update: UpdatePlan,
    pub schedule: Schedule,
    pub sections: Box<dyn Fn() -> Vec<Box<dyn Section>>>,
    /// What the planner chose, in words, if it ran.
    pub planned: Option<String>,
}

fn check_manual_stage(world: &World, layout: &Layout) -> Result<()> {
    if world.size == 1 && world.stage.is_some() {
        assign_devices(&[world.stage], layout.stages)
            .map_err(|cause| Error::setting(MANUAL_STAGE, cause))?;
    }
    Ok(())
}

impl Start {
    pub fn new(program: &Program, optimizer: &Optimizer, strategy: &Strategy) -> Result<Self> {
        match &program.hosted {
            None => Self::of_ops(Compiled::new(program, optimizer, strategy, MAX_DEVICES)?),
            Some(hosted) => Self::of_sections(program, hosted.clone(), optimizer, strategy),
        }
    }

    fn of_ops(compiled: Compiled) -> Result<Self> {
        check_manual_stage(&compiled.world, &compiled.layout)?;
        let (mut arrangement, devices) = (plan::arrangement(&compiled)?, compiled.devices()?);
        plan::spare_bytes(&compiled, &devices, plan::ONE_SAMPLE)?;
        let (mut assembly, mut planned) = (compiled.assemble(&arrangement, &devices)?, None);
        if compiled.strategy.needs_plan() {
            arrangement = plan::choose(&compiled, &devices, &mut assembly)?;
            planned = Some(arrangement.describe(&compiled.program));
        }
        let Compiled { program, update, world, .. } = compiled;
        let (objective, program) = (program.objective(), Arc::new(arrangement.apply(program)));
        let (schedule, sections) =
            (arrangement.schedule, Box::new(move || stages::sections(&program)));
        Ok(Self { world, devices, assembly, objective, update, schedule, sections, planned })
    }

    fn of_sections(
        source: &Program,
        hosted: Arc<dyn Hosted>,
        optimizer: &Optimizer,
        strategy: &Strategy,
    ) -> Result<Self> {
        strategy.check_for_sections(hosted.takes_gpus())?;
        let (world, count) = (strategy.world()?, hosted.sections(&Default::default()).len());
        let (layout, mut schedules) =
            strategy.resolve(strategy.stages_for(count)?, &world, MAX_DEVICES)?;
        check_manual_stage(&world, &layout)?;
        let (schedule, stages) = (schedules.remove(0), layout.stages);
        let least = schedule.placement(stages).len();
        if count < least {
            let cause = format!(
                "`{schedule}` on {stages} stages needs {least} sections, but there are {count}"
            );
            return Err(Error::setting("stages", cause));
        }
        let schedule =
            if count > least { Schedule::Grouped(schedule.into(), count) } else { schedule };

        let names = Vec::from_iter(source.parameters().map(|(name, _)| name));
        let (mut frozen, settings) =
            (optimizer.frozen(&names)?, optimizer.settings(&names, false)?);
        frozen.extend(hosted.buffers());
        if frozen.len() == names.len() {
            return Err(Error::setting("freeze", ProgramError::NothingToTrain));
        }
        let (reduction, wire) = strategy.reduction(layout.replicas)?;
        let built = hosted.sections(&frozen);
        let specs = built.iter().flat_map(|section| &section.signature().parameters);
        let objective = hosted.objective().clone();
        let update = UpdatePlan {
            divides_late: objective.loss.divisor.is_some(),
            skips_unused: hosted.skips_unused(),
            ..UpdatePlan::for_parameters(specs, &settings, reduction, wire)
        };

        let device = if hosted.takes_gpus() { strategy.device } else { Device::Cpu };
        let devices = device.choose(layout, &world, strategy.allows_tf32)?;
        let (schedules, hardware) = (std::slice::from_ref(&schedule), &devices.hardware);
        let job = Agreed { source, strategy, layout: &layout, plan: &update, schedules, hardware };
        let signatures = Vec::from_iter(built.iter().map(|section| section.signature()));
        let structure = ("the inputs or the signatures", (source.to_string(), signatures));
        let terms = (world.size > 1).then(|| (&world, job.terms(&objective, structure)));
        let assembly = Assembly::new(devices.layout, terms).map_err(Error::from_runtime)?;
        let sections = Box::new(move || hosted.sections(&frozen));
        Ok(Self { world, devices, assembly, objective, update, schedule, sections, planned: None })
    }
}
