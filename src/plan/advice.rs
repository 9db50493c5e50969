//! What other settings would give: those that the planner may not change by itself.

use super::forecast::Forecaster;
use super::machine::Machine;
use super::search::Candidate;
use super::{MAX_DEVICES, candidates, whole_batch};
use crate::compile::Compiled;
use crate::observe::timeline::{amount, duration};
use crate::{Error, Recompute, Schedule, Strategy};

/// A trial has less effort than a plan, and a shorter round of timing.
const EFFORT: usize = 400_000;
const SECONDS: f64 = 0.4;
/// The least gain that is worth a change of rounding.
const WORTHWHILE: f64 = 0.05;

/// A job's settings with every default filled in, for one process.
pub fn settled(compiled: &Compiled) -> Strategy {
    let (layout, strategy) = (compiled.layout, compiled.strategy.clone());
    strategy
        .single_process()
        .stages(layout.stages)
        .replicas(layout.replicas)
        .threads(layout.threads)
}

/// The best that these settings give, if they are sound. With no `seconds`, nothing is timed.
fn trial(
    base: &Compiled,
    strategy: &Strategy,
    machine: &mut Machine,
    seconds: f64,
) -> Option<Candidate> {
    let compiled = Compiled::new(base.source, base.optimizer, strategy, MAX_DEVICES).ok()?;
    let forecaster =
        Forecaster::new(&compiled, machine, whole_batch(&compiled).ok()?, seconds).ok()?;
    candidates(&forecaster, EFFORT).ok()?.into_iter().next()
}

/// Counts of microbatches and replicas that would be faster.
pub fn faster(
    compiled: &Compiled,
    machine: &mut Machine,
    best: &Candidate,
    microbatches: usize,
) -> Vec<String> {
    let (base, (stages, replicas)) =
        (settled(compiled), (compiled.layout.stages, compiled.layout.replicas));
    let samples = compiled.strategy.planning.dims.map_or(0, |dims| dims.batch.div_ceil(replicas));
    let counts = [microbatches / 2, (microbatches * 2).min(samples)].into_iter();
    let counts = counts.filter(|&count| count != microbatches);
    let counts =
        counts.map(|count| (format!("microbatches = {count}"), base.clone().microbatches(count)));
    let shapes = [
        (stages % 2 == 0).then_some([stages / 2, replicas * 2]),
        (replicas % 2 == 0).then_some([stages * 2, replicas / 2]),
    ];
    let shapes = shapes.into_iter().flatten().map(|[stages, replicas]| {
        (
            format!("stages = {stages} and replicas = {replicas}{}", uncut(&base)),
            base.clone().without_cut().stages(stages).replicas(replicas),
        )
    });
    let advise = |(change, strategy): (String, Strategy)| {
        let other = trial(compiled, &strategy, machine, SECONDS).filter(|other| other.fits)?;
        let (step, peak) = (duration(other.timing.step), amount(other.peak()));
        (other.timing.step < best.timing.step * (1.0 - WORTHWHILE))
            .then(|| format!("With {change}, a step would take {step}, in {peak} a device."))
    };
    counts.chain(shapes).filter_map(advise).collect()
}

pub type Change = (String, Box<dyn Fn(Strategy) -> Strategy>);

/// For each kind of change that saves memory, its ever larger steps.
fn remedies(compiled: &Compiled, microbatches: usize) -> Vec<Vec<Change>> {
    let (Compiled { strategy, layout, .. }, mut kinds) = (compiled, Vec::<Vec<Change>>::new());
    let samples = strategy.planning.dims.map_or(0, |dims| dims.batch.div_ceil(layout.replicas));
    let doubling = |from: usize, most: usize| {
        std::iter::successors(Some(from), move |&last| (last < most).then(|| most.min(2 * last)))
            .skip(1)
    };
    let mut add = |applies: bool, words: &str, change: fn(Strategy) -> Strategy| {
        kinds.extend(applies.then(|| vec![(words.into(), Box::new(change) as _)]));
    };
    add(strategy.cut.is_some(), "no `cut`", Strategy::without_cut);
    add(!strategy.is_auto(), "`schedule = \"auto\"`", |strategy| strategy.schedule(Schedule::Auto));
    let can_shard = !strategy.is_sharded && layout.replicas > 1;
    add(can_shard, "`shard_optimizer = true`", |strategy| strategy.shard_optimizer(true));
    let can_recompute = strategy.recompute == Recompute::None && compiled.program.has_blocks();
    add(can_recompute, "`recompute = \"auto\"`", |strategy| strategy.recompute(Recompute::Auto));
    let count = |count| -> Change {
        (
            format!("`microbatches = {count}`"),
            Box::new(move |strategy| strategy.microbatches(count)),
        )
    };
    kinds.push(doubling(microbatches, samples.min(16 * microbatches)).map(count).collect());
    let stages = |count| -> Change {
        let words = format!("`stages = {count}`{}", uncut(strategy));
        (words, Box::new(move |strategy| strategy.without_cut().stages(count)))
    };
    kinds.push(doubling(layout.stages, 16 * layout.stages).map(stages).collect());
    kinds
}

/// A cut suits only one number of stages.
fn uncut(strategy: &Strategy) -> &'static str {
    if strategy.cut.is_some() { " (and no `cut`)" } else { "" }
}

/// The first changes that together make a job fit, or else the fewest bytes that they reach.
/// `weigh` says whether some settings fit, and what they need.
pub fn together(
    kinds: &[Vec<Change>],
    mut strategy: Strategy,
    mut least: f64,
    mut weigh: impl FnMut(&Strategy) -> Option<(bool, f64)>,
) -> Result<String, f64> {
    let mut taken = Vec::new();
    for steps in kinds {
        let earlier = taken.len();
        for (words, change) in steps {
            let changed = change(strategy.clone());
            let helps = |&(fits, bytes): &(bool, f64)| fits || bytes < 0.98 * least;
            let Some((fits, bytes)) = weigh(&changed).filter(helps) else { continue };
            (strategy, least) = (changed, bytes);
            taken.splice(earlier.., [words.as_str()]);
            if fits {
                return Ok(taken.join(" and "));
            }
        }
    }
    Err(least)
}

/// Why a job does not start, with each change that would make it fit, or else with several together.
pub fn refusal(
    compiled: &Compiled,
    machine: &mut Machine,
    nearest: &Candidate,
    microbatches: usize,
) -> Error {
    let (kinds, base) = (remedies(compiled, microbatches), settled(compiled));
    let mut peak = |strategy: &Strategy| {
        let mut found = trial(compiled, strategy, machine, 0.0)?;
        // Only timing shows the kernels' own working memory.
        if found.fits {
            found = trial(compiled, strategy, machine, super::SECONDS / 4.0)?;
        }
        Some((found.fits, found.peak()))
    };
    let alone = kinds.iter().filter_map(|steps| {
        let fitting = steps
            .iter()
            .find(|(_, change)| peak(&change(base.clone())).is_some_and(|found| found.0));
        fitting.map(|(words, _)| words.clone())
    });
    let alone = Vec::from_iter(alone).join(", or with ");
    let remedy =
        if alone.is_empty() { together(&kinds, base, nearest.peak(), peak) } else { Ok(alone) };
    let stage = nearest.bytes.iter().position(|&bytes| bytes == nearest.peak()).unwrap_or(0);
    let remedy = match remedy {
        Ok(changes) => format!("the job would fit with {changes}"),
        Err(least) => format!("no other layout that was tried needs less than {}", amount(least)),
    };
    let limit = amount(super::limit(compiled).unwrap_or(0.0));
    let needed = amount(nearest.peak());
    let cause = format!("stage {stage} would need {needed}, and the limit is {limit}; {remedy}");
    Error::setting("memory_limit_gib", cause)
}
