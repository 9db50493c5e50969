//! Predicts the time and the memory of one arrangement.

use super::machine::Machine;
use super::parameters::ParameterSizes;
use super::profile::{Division, Load, Profile};
use crate::compile::{Arrangement, Compiled};
use crate::error::require;
use crate::{Error, Result};
use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;
use sternwheel_runtime::schedule::{
    Checked, Costs, Pass, Schedule, SectionCosts, StageCosts, Tie, simulate,
};
use sternwheel_runtime::{BUCKET_ELEMENTS, MAX_MICROBATCHES, Microbatches, PREFETCH};
use sternwheel_stages::{self as stages, Dims, Work};

/// What an action costs its stage beside its launches.
const ACTION_SECONDS: f64 = 1e-6;

/// A schedule's table for the job's microbatches.
pub struct Frame {
    pub placement: Vec<usize>,
    pub table: Checked,
    /// For each section, the most microbatches between their I and their W, and the share that have a W.
    postponed: Vec<(usize, f64)>,
}

impl Frame {
    /// What a section with this load holds.
    pub fn bytes(&self, section: usize, load: &Load) -> f64 {
        load.resident_bytes
            + load.stash_bytes * self.table.in_flight(section) as f64
            + load.carry_bytes * self.postponed[section].0 as f64
    }
}

/// A step's time, and each stage's part in it.
#[derive(Clone)]
pub struct Timing {
    pub costs: Costs,
    pub step: f64,
    pub busy: Vec<f64>,
}

impl Timing {
    /// The idle share of the step.
    pub fn bubble(&self) -> f64 {
        (1.0 - self.busy.iter().sum::<f64>() / self.busy.len() as f64 / self.step).max(0.0)
    }
}

/// One job on one machine.
pub struct Forecaster<'a> {
    pub compiled: &'a Compiled<'a>,
    pub machine: &'a Machine,
    pub division: Division,
    pub profile: Profile,
    weights: ParameterSizes<'a>,
}

impl<'a> Forecaster<'a> {
    /// For batches of this size. `seconds` bounds a round of any timing that it needs.
    pub fn new(
        compiled: &'a Compiled,
        machine: &'a mut Machine,
        whole: Dims,
        seconds: f64,
    ) -> Result<Self> {
        let (layout, weights) = (compiled.layout, ParameterSizes::new(compiled, whole));
        let samples = whole.batch.div_ceil(layout.replicas);
        let count = layout.microbatches.count(samples);
        require(
            "microbatch_size",
            count,
            count <= MAX_MICROBATCHES,
            &format!("large enough to make at most {MAX_MICROBATCHES} microbatches"),
        )?;
        let batch = match layout.microbatches {
            Microbatches::Count(_) => samples.div_ceil(count),
            Microbatches::Size(size) => size.min(samples),
        };
        let division = Division { whole, samples, count, dims: Dims { batch, ..whole } };
        let profile = Profile::new(compiled, &weights, division, &mut machine.timer, seconds)?;
        Ok(Self { compiled, machine, division, profile, weights })
    }

    pub fn frame(&self, schedule: &Schedule) -> Result<Frame> {
        let (stages, count) = (self.compiled.layout.stages, self.division.count);
        let placement = schedule.placement(stages);
        let table = Checked::new(schedule.table(stages, count), &placement, count, true)
            .map_err(|cause| Error::setting("schedule", cause))?;
        let mut postponed =
            Vec::from_iter((0..placement.len()).map(|section| (table.postponed(section), 0.0)));
        for (_, action) in table.in_order().filter(|entry| entry.1.pass == Pass::WeightGradient) {
            postponed[action.section].1 += 1.0 / count as f64;
        }
        Ok(Frame { placement, table, postponed })
    }

    /// The layers of a section, where the later ones start at these.
    pub fn layers(&self, starts: &[usize], section: usize) -> Range<usize> {
        let start = section.checked_sub(1).map_or(0, |before| starts[before]);
        start..starts.get(section).copied().unwrap_or(self.profile.layers())
    }

    pub fn timing(&self, frame: &Frame, starts: &[usize], recomputed: &[usize]) -> Timing {
        let (layout, Machine { timer, link, shares_memory, .. }) =
            (self.compiled.layout, self.machine);
        let (mut loads, mut busy) =
            (vec![Load::default(); layout.stages], vec![0.0; layout.stages]);
        let mut sections = Vec::with_capacity(frame.placement.len());
        for (section, &stage) in frame.placement.iter().enumerate() {
            let layers = self.layers(starts, section);
            let across = [layers.start, layers.end].map(|layer| self.profile.bytes_across[layer]);
            // What is sent has often been copied first, and what arrives is not in the cache.
            let handling = ACTION_SECONDS + (across[0] + across[1]) / timer.rates.bytes_per_second;
            let stays = frame.placement.get(section + 1).is_none_or(|&next| next == stage);
            // An activation that is cut off from its product needs a launch, much like its gradient's.
            let first = self.profile.load(layers.start..layers.start + 1, 0);
            let unfused = if first.forward == 0.0 { first.input_gradient } else { 0.0 };
            let load = self.profile.section(layers, recomputed[section]);
            // What I keeps for W has left the cache by then.
            let splitting = ACTION_SECONDS + load.carry_bytes / timer.rates.bytes_per_second;
            let costs = SectionCosts {
                prepare: load.prepare,
                forward: load.forward + unfused + handling,
                input_gradient: load.input_gradient + handling,
                weight_gradient: load.weight_gradient + frame.postponed[section].1 * splitting,
                transfer: if stays { 0.0 } else { link.seconds(across[1]) },
            };
            let passes = costs.forward + costs.input_gradient + costs.weight_gradient;
            busy[stage] += load.prepare + passes * self.division.count as f64 + load.update;
            loads[stage] = loads[stage] + load;
            sections.push(costs);
        }
        let away = 1.0 - 1.0 / layout.replicas as f64;
        let ending = |load: &Load| {
            let messages = if away > 0.0 { 2.0 } else { 0.0 };
            let whole =
                messages * link.latency_seconds + away * load.reduced_bytes / link.bytes_per_second;
            // Buckets leave as the last microbatch's gradients become final. A CPU has no core to spare.
            let hidden = if timer.is_cpu { 0.0 } else { load.weight_gradient };
            StageCosts { reduction: (whole - hidden).max(0.0), update: load.update }
        };
        let stage_of = |layer| frame.placement[starts.partition_point(|&start| start <= layer)];
        let ties = self.profile.shared.iter().flat_map(|shared| {
            let (owner, holders) = (
                stage_of(shared.layers[0]),
                BTreeSet::from_iter(shared.layers.iter().copied().map(stage_of)),
            );
            let transfer = link.seconds(if *shares_memory { 0.0 } else { shared.bytes });
            let borrowers = holders.into_iter().filter(move |&stage| stage != owner);
            borrowers.map(move |borrower| Tie { owner, borrower, transfer, update: shared.update })
        });
        let costs = Costs {
            sections,
            stages: loads.iter().map(ending).collect(),
            ties: ties.collect(),
            has_barrier: self.weights.has_norm,
        };
        let period = simulate(&frame.table, &costs, self.division.count).period;
        let crowded = busy.iter().sum::<f64>() / busy.len() as f64 * self.machine.crowding(layout);
        Timing { costs, step: period.max(crowded), busy }
    }

    /// Each stage's tensor memory, from the plans that its sections would run.
    pub fn bytes(&self, frame: &Frame, arrangement: &Arrangement) -> Vec<f64> {
        let (Compiled { program, layout, .. }, weights) = (self.compiled, &self.weights);
        let surveys = stages::survey(
            &arrangement.apply(program.clone()),
            self.division.dims,
            self.machine.timer.is_cpu,
        );
        let share = Dims { batch: self.division.samples, ..self.division.whole };
        let feeds = program.objective().feeds.into_iter();
        let feeds = HashMap::<_, _>::from_iter(feeds.map(|feed| {
            (feed.name, share.count(&feed.ty.dims) as f64 * feed.ty.dtype.size() as f64)
        }));
        let sends = surveys.iter().enumerate().flat_map(|(section, survey)| {
            survey.sends.iter().map(move |(name, bytes)| (name, (section, *bytes as f64)))
        });
        let (sends, mut owned) = (HashMap::<_, _>::from_iter(sends), HashSet::new());

        let mut totals = vec![0.0; layout.stages];
        // Scratch, the update's stand-in and the messages to replicas each grow to the largest need.
        let mut largest = vec![[0.0f64; 3]; layout.stages];
        for (section, (survey, &stage)) in surveys.iter().zip(&frame.placement).enumerate() {
            let kept = |works: &[Work]| works.iter().map(|work| work.kept_bytes as f64).sum();
            let mut load = Load {
                resident_bytes: kept(&survey.prepare),
                stash_bytes: kept(&survey.forward),
                carry_bytes: kept(&survey.input_gradient),
                ..Load::default()
            };
            let [scratch, stand_in, message] = &mut largest[stage];
            let mut reduced = 0.0;
            for spec in &survey.signature.parameters {
                load.resident_bytes += weights.held_bytes(spec);
                if owned.insert(&spec.name) {
                    load.resident_bytes += weights.state_bytes(spec);
                    *stand_in = stand_in.max(weights.stand_in_bytes(spec));
                    *message = message.max(weights.reduced_bytes(spec) / 2.0);
                    reduced += weights.reduced_bytes(spec) / 2.0;
                }
            }
            *message = message.max(f64::min(reduced, (4 * BUCKET_ELEMENTS) as f64));
            let split_share = frame.postponed[section].1;
            let needs = [
                (split_share < 0.999).then_some(survey.whole_scratch_bytes),
                (split_share > 0.0).then_some(survey.split_scratch_bytes),
            ];
            *scratch = scratch.max(needs.into_iter().flatten().max().unwrap_or(0) as f64);
            totals[stage] += frame.bytes(section, &load);

            for name in
                survey.signature.forward.receives.iter().chain(&survey.signature.backward.receives)
            {
                let Some(&(from, bytes)) = sends.get(name) else {
                    totals[stage] += PREFETCH as f64 * feeds[name];
                    continue;
                };
                let (sender, bytes) =
                    (frame.placement[from], bytes * frame.table.buffers(from, section) as f64);
                totals[sender] += bytes;
                if sender != stage && !self.machine.shares_memory {
                    totals[stage] += bytes;
                }
            }
        }
        for (stage, total) in totals.iter_mut().enumerate() {
            let own = (0..surveys.len()).filter(|&section| frame.placement[section] == stage);
            let layers = own.flat_map(|section| self.layers(&arrangement.starts, section));
            *total +=
                largest[stage].iter().sum::<f64>() + self.profile.workspace_bytes(layers) as f64;
        }
        totals
    }
}
