//! Finds the best cut for a schedule, and the least recomputation that fits.
//!
//! From the cut with the evenest sections, it tries small seeded changes in the simulator. Its effort is
//! counted in simulated actions and not by the clock, so the same timings give the same plan.

use super::forecast::{Forecaster, Frame, Timing};
use crate::compile::Arrangement;
use crate::{Recompute, Result};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use sternwheel_runtime::schedule::Schedule;
use sternwheel_stages::{self as stages, Border, Cut};

const MAX_TRIALS: usize = 4000;
/// How much worse than the current cut the first trials may be and still be taken, to leave a dip.
const TOLERANCE: f64 = 0.02;
/// How often a choice is made again with what the exact count of memory has shown.
const CORRECTIONS: usize = 3;

pub struct Candidate {
    pub arrangement: Arrangement,
    pub frame: Frame,
    pub timing: Timing,
    /// For each stage.
    pub bytes: Vec<f64>,
    pub fits: bool,
}

impl Candidate {
    pub fn peak(&self) -> f64 {
        self.bytes.iter().copied().fold(0.0, f64::max)
    }
}

pub struct Search<'a> {
    pub forecaster: &'a Forecaster<'a>,
    pub recompute: Recompute,
    pub limit: Option<f64>,
    /// The most actions to simulate for one schedule.
    pub effort: usize,
}

/// The search for one schedule.
struct Climb<'a> {
    search: &'a Search<'a>,
    frame: &'a Frame,
    /// The layers that start a block or follow one.
    block_edges: Vec<usize>,
    /// For each stage, what the exact count has above the sum of its layers.
    margins: Vec<f64>,
}

impl Search<'_> {
    /// The best arrangement with this schedule, and with this cut if one is given. There is none if
    /// the model has too few layers.
    pub fn best(&self, schedule: &Schedule, cut: Option<&[usize]>) -> Result<Option<Candidate>> {
        let (forecaster, frame) = (self.forecaster, self.forecaster.frame(schedule)?);
        let (program, sections) = (&forecaster.compiled.program, frame.placement.len());
        let costs = Vec::from_iter((0..forecaster.profile.layers()).map(|layer| {
            let load = forecaster.profile.load(layer..layer + 1, 0);
            load.forward + load.input_gradient + load.weight_gradient
        }));
        let sharers = forecaster.compiled.head_sharers();
        let even = || stages::starts(program, Cut::Weighed(sections, &costs), sharers).ok();
        let Some(mut starts) = cut.map(Vec::from).or_else(even) else { return Ok(None) };

        let blocks = Vec::from_iter(program.blocks());
        let block_edges = (1..blocks.len()).filter(|&at| blocks[at] != blocks[at - 1]).collect();
        let margins = vec![0.0; forecaster.compiled.layout.stages];
        let mut climb = Climb { search: self, frame: &frame, block_edges, margins };
        if self.limit.is_some() {
            // This only finds the margins.
            climb.settle(schedule, &starts);
        }
        let mut round = 1;
        let (arrangement, bytes) = loop {
            if cut.is_none() {
                starts = climb.improve(
                    starts,
                    &stages::borders(program, sections, sharers),
                    self.effort / round,
                );
            }
            let seemed_to_fit = self.fits(&climb.fit(&starts).1);
            let (arrangement, bytes) = climb.settle(schedule, &starts);
            if self.fits(&bytes) || !seemed_to_fit || round == CORRECTIONS {
                break (arrangement, bytes);
            }
            round += 1;
        };
        let timing = forecaster.timing(&frame, &arrangement.starts, &arrangement.recomputed);
        Ok(Some(Candidate { fits: self.fits(&bytes), arrangement, frame, timing, bytes }))
    }

    fn fits(&self, bytes: &[f64]) -> bool {
        self.limit.is_none_or(|limit| bytes.iter().all(|&bytes| bytes <= limit))
    }
}

impl Climb<'_> {
    /// A cut with its recomputation, and the exact count of its memory, which widens the margins.
    fn settle(&mut self, schedule: &Schedule, starts: &[usize]) -> (Arrangement, Vec<f64>) {
        let mut round = 1;
        loop {
            let (recomputed, rough) = self.fit(starts);
            let arrangement =
                Arrangement { schedule: schedule.clone(), starts: starts.into(), recomputed };
            let bytes = self.search.forecaster.bytes(self.frame, &arrangement);
            for ((margin, exact), rough) in self.margins.iter_mut().zip(&bytes).zip(&rough) {
                *margin += (exact - rough).max(0.0);
            }
            if self.search.fits(&bytes) || !self.search.fits(&rough) || round == CORRECTIONS {
                return (arrangement, bytes);
            }
            round += 1;
        }
    }

    /// Where recomputation ends in each section, and roughly what each stage then holds.
    fn fit(&self, starts: &[usize]) -> (Vec<usize>, Vec<f64>) {
        let Search { forecaster, recompute, limit, .. } = *self.search;
        let held = |section, end| {
            self.frame
                .bytes(section, &forecaster.profile.load(forecaster.layers(starts, section), end))
        };
        let end = if recompute == Recompute::Block { usize::MAX } else { 0 };
        let (mut ends, mut bytes) = (vec![end; self.frame.placement.len()], self.margins.clone());
        let sections = || self.frame.placement.iter().copied().enumerate();
        sections().for_each(|(section, stage)| bytes[stage] += held(section, end));
        let Some(limit) = limit.filter(|_| recompute == Recompute::Auto) else {
            return (ends, bytes);
        };
        // Earlier sections hold more microbatches, so recomputing them saves more.
        for (section, stage) in sections() {
            let (layers, others) =
                (forecaster.layers(starts, section), bytes[stage] - held(section, 0));
            if bytes[stage] > limit && held(section, layers.end) < held(section, 0) {
                let is_short =
                    |&end: &usize| end < layers.end && others + held(section, end) > limit;
                let enough = self.block_edges.get(self.block_edges.partition_point(is_short));
                ends[section] = enough.map_or(layers.end, |&end| end.min(layers.end));
                bytes[stage] = others + held(section, ends[section]);
            }
        }
        (ends, bytes)
    }

    /// Lower is better. Evenness counts a little, since most changes leave the step's time as it is.
    fn score(&self, starts: &[usize]) -> f64 {
        let (recomputed, bytes) = self.fit(starts);
        let Timing { step, busy, .. } =
            self.search.forecaster.timing(self.frame, starts, &recomputed);
        let over =
            |limit: f64| bytes.iter().map(|bytes| (bytes / limit - 1.0).max(0.0)).sum::<f64>();
        let excess = self.search.limit.map_or(0.0, over);
        let spread = (busy.iter().map(|time| time * time).sum::<f64>() / busy.len() as f64).sqrt();
        (step + 0.1 * spread) * if excess > 0.0 { 2.0 + 100.0 * excess } else { 1.0 }
    }

    fn improve(&self, starts: Vec<usize>, borders: &[Border], effort: usize) -> Vec<usize> {
        let actions = 3 * self.frame.placement.len() * self.search.forecaster.division.count;
        let trials = (effort / actions).min(MAX_TRIALS).min(20 * starts.len() * borders.len());
        let (mut rng, reach) = (ChaCha8Rng::seed_from_u64(0), borders.len() / (starts.len() + 1));
        let mut current = (self.score(&starts), starts);
        let mut best = current.clone();
        for trial in 0..trials {
            let mut starts = current.1.clone();
            let shifts = rng.random_range(1..=2);
            if (0..shifts).any(|_| shift(&mut rng, &mut starts, borders, reach).is_none()) {
                continue;
            }
            let (score, tolerance) =
                (self.score(&starts), TOLERANCE * (1.0 - trial as f64 / trials as f64).powi(3));
            if score <= current.0 * (1.0 + tolerance / (starts.len() as f64)) {
                current = (score, starts);
            }
            if current.0 < best.0 {
                best = current.clone();
            }
        }
        best.1
    }
}

/// Moves one start, or a run of them, by some borders. It fails if that would leave no cut.
fn shift(
    rng: &mut ChaCha8Rng,
    starts: &mut [usize],
    borders: &[Border],
    reach: usize,
) -> Option<()> {
    let first = rng.random_range(0..starts.len());
    let last = if rng.random() { first } else { rng.random_range(first..starts.len()) };
    let longest = if rng.random() { reach.max(2) } else { 2 };
    let by = rng.random_range(1..=longest as i64) as isize * if rng.random() { 1 } else { -1 };
    for start in &mut starts[first..=last] {
        let from = borders.partition_point(|border| border.layer < *start);
        let to = borders.get(from.checked_add_signed(by)?)?;
        let mut passed =
            from.min(from.wrapping_add_signed(by))..=from.max(from.wrapping_add_signed(by));
        *start = passed.all(|at| !borders[at].required).then_some(to.layer)?;
    }
    starts.is_sorted_by(|before, after| before < after).then_some(())
}
