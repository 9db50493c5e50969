//! The planner, which chooses what changes no bit: the schedule, the cut and recomputation.
//!
//! `timer` prices each launch, on a `bench` where it can, and `profile` sums those by layer. From that
//! and the simulator, `forecast` predicts one arrangement, and `search` looks for the best.
//!
//! It may import `compile` and all that lies below it.

mod advice;
mod bench;
mod forecast;
mod machine;
mod parameters;
mod profile;
mod questions;
mod report;
mod room;
mod search;
mod timer;

pub use report::Plan;
pub use room::{ONE_SAMPLE, spare_bytes};

use crate::compile::{Arrangement, Compiled};
use crate::device::Chosen;
use crate::error::require;
use crate::{Error, Recompute, Result};
use forecast::Forecaster;
use machine::Machine;
use report::Report;
use search::{Candidate, Search};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sternwheel_runtime::schedule::Schedule;
use sternwheel_runtime::{Assembly, Microbatches};
use sternwheel_stages::Dims;

/// The most devices that can be planned for. Fewer can run.
pub const MAX_DEVICES: usize = 1 << 16;
/// The most samples in a batch, and positions in a sequence.
const MAX_AXIS: usize = 1 << 24;
/// The most actions to simulate for one schedule.
const EFFORT: usize = 8_000_000;
/// The longest round of timing.
const SECONDS: f64 = 1.0;
/// A schedule's step counts as this much longer for each simpler one before it. `docs/schedules.md` gives the order.
const MARGIN: f64 = 0.005;

fn whole_batch(compiled: &Compiled) -> Result<Dims> {
    let missing = || Error::setting("plan_for", "the planner needs the size of a batch");
    let dims = compiled.strategy.planning.dims.ok_or_else(missing)?;
    for (name, len) in [("batch_size", dims.batch), ("seq_len", dims.sequence)] {
        require(
            name,
            len,
            (1..=MAX_AXIS).contains(&len),
            &format!("from 1 to {MAX_AXIS} to be planned for"),
        )?;
    }
    Ok(dims)
}

fn limit(compiled: &Compiled) -> Option<f64> {
    compiled.strategy.planning.limit_gib.map(|gib| gib * f64::from(1 << 30))
}

fn search<'a>(forecaster: &'a Forecaster, effort: usize) -> Search<'a> {
    let compiled = forecaster.compiled;
    Search { forecaster, recompute: compiled.strategy.recompute, limit: limit(compiled), effort }
}

/// Those that fit come first, by speed, and then the others by memory.
fn rank(candidates: Vec<Candidate>) -> Vec<Candidate> {
    let mut numbered = Vec::from_iter(candidates.into_iter().enumerate());
    let merit = |(at, candidate): &(usize, Candidate)| {
        if candidate.fits {
            candidate.timing.step * (1.0 + MARGIN * *at as f64)
        } else {
            candidate.peak()
        }
    };
    numbered.sort_by(|a, b| b.1.fits.cmp(&a.1.fits).then(merit(a).total_cmp(&merit(b))));
    numbered.into_iter().map(|(_, candidate)| candidate).collect()
}

/// The best arrangement for each schedule that the job allows, ranked. There is at least one.
fn candidates(forecaster: &Forecaster, effort: usize) -> Result<Vec<Candidate>> {
    let (compiled, search) = (forecaster.compiled, search(forecaster, effort));
    let given = arrangement(compiled)?.starts;
    let is_free = compiled.strategy.is_auto() && compiled.strategy.cut.is_none();
    let found = compiled
        .schedules
        .iter()
        .map(|schedule| search.best(schedule, (!is_free).then_some(&given)));
    Ok(rank(found.filter_map(Result::transpose).collect::<Result<_>>()?))
}

/// The arrangement that needs no measurement. With `auto`, it is only where the planner begins.
pub fn arrangement(compiled: &Compiled) -> Result<Arrangement> {
    let (mut even, stages) = (compiled.even_arrangement()?, compiled.layout.stages);
    // Even sections do not make even stages when one of them, such as a head, is far the largest.
    if even.starts.len() >= stages && stages > 1 && compiled.strategy.cut.is_none() {
        even.starts = cut_by_costs(compiled, &even.schedule)?;
    }
    Ok(even)
}

/// The default cut where a stage has several sections. It times nothing, so every rank finds the same.
fn cut_by_costs(compiled: &Compiled, schedule: &Schedule) -> Result<Vec<usize>> {
    let (count, size) = match compiled.layout.microbatches {
        Microbatches::Count(count) => (count, Dims::TYPICAL.batch),
        Microbatches::Size(size) => {
            (schedule.most_microbatches().unwrap_or(2 * compiled.layout.stages), size)
        }
    };
    let batch = (compiled.layout.replicas * count).saturating_mul(size.min(MAX_AXIS));
    let mut machine = Machine::nominal();
    let forecaster = Forecaster::new(compiled, &mut machine, Dims { batch, ..Dims::TYPICAL }, 0.0)?;
    let search =
        Search { recompute: Recompute::None, limit: None, ..search(&forecaster, EFFORT / 8) };
    Ok(search.best(schedule, None)?.expect("it has been cut into as many").arrangement.starts)
}

fn choose_on(compiled: &Compiled, machine: &mut Machine) -> Result<Arrangement> {
    let forecaster = Forecaster::new(compiled, machine, whole_batch(compiled)?, SECONDS)?;
    let (best, count) = (candidates(&forecaster, EFFORT)?.remove(0), forecaster.division.count);
    if best.fits {
        Ok(best.arrangement)
    } else {
        Err(advice::refusal(compiled, machine, &best, count))
    }
}

/// Rank 0 plans, and every rank gets what it found.
fn on_first_rank<T: Serialize + DeserializeOwned>(
    compiled: &Compiled,
    devices: &Chosen,
    assembly: &mut Assembly,
    work: fn(&Compiled, &mut Machine) -> Result<T>,
) -> Result<T> {
    let connection = match compiled.strategy.planning.link_gb_per_s {
        Some(_) => None,
        None => assembly.time_connection(&devices.hardware).map_err(Error::from_runtime)?,
    };
    let mut own_error = None;
    let found = assembly.follow_first(|| {
        let found = Machine::new(compiled, Some(devices), connection)
            .and_then(|mut machine| work(compiled, &mut machine));
        found.map_err(|error| own_error.insert(error).to_string())
    });
    let theirs = |cause| Error::mismatch(format!("rank 0 found no plan: {cause}"));
    found.map_err(Error::from_runtime)?.map_err(|cause| own_error.unwrap_or_else(|| theirs(cause)))
}

/// Stated rates need no devices.
fn lone_machine(compiled: &Compiled) -> Result<Machine> {
    let is_real = compiled.strategy.planning.device_rates.is_none();
    Machine::new(compiled, is_real.then(|| compiled.devices()).transpose()?.as_ref(), None)
}

/// What a job that needs a plan runs.
pub fn choose(
    compiled: &Compiled,
    devices: &Chosen,
    assembly: &mut Assembly,
) -> Result<Arrangement> {
    on_first_rank(compiled, devices, assembly, choose_on)
}

/// What any job would run, as far as one rank can tell without the others.
pub fn choose_alone(compiled: &Compiled) -> Result<Arrangement> {
    let given = arrangement(compiled)?;
    if compiled.strategy.needs_plan() {
        choose_on(compiled, &mut lone_machine(compiled)?)
    } else {
        Ok(given)
    }
}

/// The same with its predictions, its rivals and advice.
pub fn report(compiled: &Compiled) -> Result<Plan> {
    let (given, _) = (arrangement(compiled)?, whole_batch(compiled)?);
    if compiled.world.size == 1 {
        return report_on(compiled, &mut lone_machine(compiled)?).map(Plan);
    }
    let devices = compiled.devices()?;
    on_first_rank(compiled, &devices, &mut compiled.assemble(&given, &devices)?, report_on)
        .map(Plan)
}

fn report_on(compiled: &Compiled, machine: &mut Machine) -> Result<Report> {
    let forecaster = Forecaster::new(compiled, machine, whole_batch(compiled)?, SECONDS)?;
    let (mut rivals, count) = (candidates(&forecaster, EFFORT)?, forecaster.division.count);
    let best = rivals.remove(0);
    if !best.fits {
        return Err(advice::refusal(compiled, machine, &best, count));
    }
    if !compiled.strategy.is_auto() {
        let (search, named) = (search(&forecaster, EFFORT), compiled.strategy.named_schedules());
        let found = named.iter().filter_map(|schedule| search.best(schedule, None).transpose());
        rivals = rank(found.collect::<Result<_>>()?);
        rivals.retain(|rival| rival.arrangement != best.arrangement);
    }
    let report = Report::new(&forecaster, &best, &rivals);
    Ok(report.advised(advice::faster(compiled, machine, &best, count)))
}
