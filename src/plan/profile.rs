//! What each layer costs in time and memory, so that any run of layers can be priced at once.

use super::bench::probe;
use super::parameters::ParameterSizes;
use super::timer::Timer;
use crate::Result;
use crate::compile::Compiled;
use std::collections::BTreeMap;
use std::ops::{Add, Range, Sub};
use sternwheel_kernels::{DType, Kernel, Update, UpdateScalars};
use sternwheel_stages::{self as stages, Dims, HeadLayers, Role, Source, Survey, Work};

/// The most elements on which the optimizer is timed. More than that come from memory alike.
const UPDATE_PROBE: usize = 1 << 22;

/// What some layers cost. The passes are for one microbatch.
#[derive(Clone, Copy, Default)]
pub struct Load {
    pub prepare: f64,
    pub forward: f64,
    pub input_gradient: f64,
    pub weight_gradient: f64,
    pub update: f64,
    /// What their gradients are on the wire, with their weights if those are gathered.
    pub reduced_bytes: f64,
    /// Weights, their copies, their gradients and the optimizer's state.
    pub resident_bytes: f64,
    /// For each microbatch in flight.
    pub stash_bytes: f64,
    /// For each whose weight pass is postponed.
    pub carry_bytes: f64,
}

impl Load {
    fn zip(self, other: Self, join: fn(f64, f64) -> f64) -> Self {
        Self {
            prepare: join(self.prepare, other.prepare),
            forward: join(self.forward, other.forward),
            input_gradient: join(self.input_gradient, other.input_gradient),
            weight_gradient: join(self.weight_gradient, other.weight_gradient),
            update: join(self.update, other.update),
            reduced_bytes: join(self.reduced_bytes, other.reduced_bytes),
            resident_bytes: join(self.resident_bytes, other.resident_bytes),
            stash_bytes: join(self.stash_bytes, other.stash_bytes),
            carry_bytes: join(self.carry_bytes, other.carry_bytes),
        }
    }
}

impl Add for Load {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        self.zip(other, f64::add)
    }
}

impl Sub for Load {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        self.zip(other, f64::sub)
    }
}

/// A trained weight that several layers read.
pub struct Shared {
    /// In order.
    pub layers: Vec<usize>,
    pub bytes: f64,
    pub update: f64,
    /// What one more section's copy costs: adding its gradient, clearing that, and copying the weight back.
    borrowing: f64,
}

pub struct Profile {
    /// The load of all the layers before each, as they are and recomputed.
    before: [Vec<Load>; 2],
    heads: Vec<HeadLayers>,
    /// The activations that cross just before each layer.
    pub bytes_across: Vec<f64>,
    pub shared: Vec<Shared>,
    /// For each layer, what it needs in each of the device's own buffers.
    workspaces: Vec<Vec<usize>>,
    /// The part of the time that was measured, and not worked out.
    pub measured_share: f64,
}

/// The microbatches of the replica with the most samples.
#[derive(Clone, Copy)]
pub struct Division {
    /// Of the whole batch.
    pub whole: Dims,
    pub samples: usize,
    pub count: usize,
    /// Of the largest.
    pub dims: Dims,
}

fn launches(survey: &Survey) -> impl Iterator<Item = &Work> {
    [&survey.prepare, &survey.forward, &survey.input_gradient, &survey.weight_gradient]
        .into_iter()
        .flatten()
}

fn raise_each(most: &mut Vec<usize>, needs: &[usize]) {
    most.resize(most.len().max(needs.len()), 0);
    most.iter_mut().zip(needs).for_each(|(most, need)| *most = *need.max(most));
}

impl Profile {
    /// It spends about twice `seconds` on launches that the timer has not seen.
    pub fn new(
        compiled: &Compiled,
        weights: &ParameterSizes,
        division: Division,
        timer: &mut Timer,
        seconds: f64,
    ) -> Result<Self> {
        let (whole, dims) = (stages::cut(compiled.program.clone(), &[]), division.dims);
        let again = stages::recompute_blocks(whole.clone(), &[usize::MAX]);
        let surveys =
            [&whole, &again].map(|program| stages::survey(program, dims, timer.is_cpu).remove(0));

        let specs = &surveys[0].signature.parameters;
        let len = specs
            .iter()
            .map(|spec| weights.updated_len(spec))
            .sum::<usize>()
            .clamp(1, UPDATE_PROBE);
        let update = Update { sparse: None, ..compiled.update.parameters[0].update };
        let state = vec![(DType::F32, len); 2 + update.rule.state().len()];
        let update = probe(Kernel::Update(update), vec![(DType::F32, UpdateScalars::LEN)], state);
        timer.measure([&update].into_iter().chain(surveys.iter().flat_map(launches)), seconds)?;
        let timer = &*timer;
        let update_seconds = |spec| {
            timer.seconds(&update) / len as f64 * weights.updated_len(spec) as f64
                + weights.moved_bytes(spec) / timer.rates.bytes_per_second
        };

        let (layers, heads) = (whole.blocks().count(), stages::heads(&whole));
        let spanned = |layer: usize| {
            heads
                .iter()
                .find(|head| head.layers.end == layer + 1)
                .map_or(layer..layer + 1, |head| head.layers.clone())
        };
        // Later microbatches may be smaller than the first.
        let fill = division.samples as f64 / (division.count * dims.batch) as f64;
        let before = surveys.each_ref().map(|survey| {
            let mut loads = vec![Load::default(); layers + 1];
            for work in &survey.prepare {
                loads[work.layer + 1].prepare += timer.seconds(work);
                loads[work.layer + 1].resident_bytes += work.kept_bytes as f64;
            }
            for work in &survey.forward {
                loads[work.layer + 1].forward += fill * timer.seconds(work);
                loads[work.layer + 1].stash_bytes += work.kept_bytes as f64;
            }
            for work in &survey.input_gradient {
                loads[work.layer + 1].input_gradient += fill * timer.seconds(work);
                loads[work.layer + 1].carry_bytes += work.kept_bytes as f64;
            }
            for work in &survey.weight_gradient {
                loads[work.layer + 1].weight_gradient += fill * timer.seconds(work);
            }
            for (spec, reader) in specs.iter().zip(&surveys[0].first_readers) {
                let load = &mut loads[spanned(*reader).start + 1];
                load.update += update_seconds(spec);
                load.reduced_bytes += weights.reduced_bytes(spec);
                load.resident_bytes += weights.held_bytes(spec) + weights.state_bytes(spec);
            }
            for HeadLayers { layers, shares, .. } in &heads {
                let whole = loads[layers.end].forward;
                layers
                    .clone()
                    .zip(shares)
                    .for_each(|(layer, share)| loads[layer + 1].forward = share * whole);
            }
            (1..=layers).for_each(|layer| loads[layer] = loads[layer] + loads[layer - 1]);
            loads
        });

        let mut readers = BTreeMap::<&String, Vec<usize>>::new();
        for node in whole.nodes().iter().filter(|node| node.role == Role::Forward) {
            for &id in
                node.inputs.iter().filter(|&&id| matches!(whole[id].source, Source::Parameter(_)))
            {
                readers.entry(&whole[id].name).or_default().extend(spanned(node.anchor));
            }
        }
        let tied =
            specs.iter().filter(|spec| !spec.uses.is_empty() && readers[&spec.name].len() > 1);
        let shared = tied.map(|spec| Shared {
            layers: readers[&spec.name].clone(),
            bytes: weights.gradient_len(spec) as f64 * DType::F32.size() as f64,
            update: update_seconds(spec),
            borrowing: 6.0 * (weights.gradient_len(spec) * DType::F32.size()) as f64
                / timer.rates.bytes_per_second,
        });

        let (mut workspaces, mut times) = (vec![Vec::new(); layers], [0.0; 2]);
        for work in launches(&surveys[0]) {
            spanned(work.layer)
                .for_each(|layer| raise_each(&mut workspaces[layer], &timer.workspaces(work)));
            times[usize::from(timer.is_measured(work))] += timer.seconds(work);
        }
        Ok(Self {
            before,
            bytes_across: stages::bytes_across(&whole, dims, |source| source == Source::Computed),
            shared: shared.collect(),
            heads,
            workspaces,
            measured_share: times[1] / (times[0] + times[1]),
        })
    }

    pub fn layers(&self) -> usize {
        self.workspaces.len()
    }

    /// With the blocks before layer `recomputed` recomputed.
    pub fn load(&self, layers: Range<usize>, recomputed: usize) -> Load {
        let ([plain, again], turn) = (&self.before, recomputed.clamp(layers.start, layers.end));
        (again[turn] - again[layers.start]) + (plain[layers.end] - plain[turn])
    }

    /// The same for a whole section. If that ends inside a head, it finds its part's gradients on the way back.
    pub fn section(&self, layers: Range<usize>, recomputed: usize) -> Load {
        let mut load = self.load(layers.clone(), recomputed);
        for head in self.heads.iter().filter(|head| head.layers.contains(&layers.end)) {
            let part = self.load(head.layers.start.max(layers.start)..layers.end, 0).forward;
            load.forward -= part * (1.0 - head.forward_share);
            load.input_gradient += part;
            let tie = self.shared.iter().find(|shared| shared.layers.contains(&layers.end));
            load.update += tie.map_or(0.0, |shared| shared.borrowing);
        }
        load
    }

    /// What a device's own buffers come to after these layers.
    pub fn workspace_bytes(&self, layers: impl Iterator<Item = usize>) -> usize {
        let mut most = Vec::new();
        layers.for_each(|layer| raise_each(&mut most, &self.workspaces[layer]));
        most.iter().sum()
    }
}
