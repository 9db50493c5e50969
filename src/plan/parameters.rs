//! What one parameter costs under a job's update plan.

use crate::compile::Compiled;
use std::collections::HashMap;
use sternwheel_kernels::DType;
use sternwheel_stages::{Dims, ParameterSpec, ParameterUpdate, Reduction, Usage};

const F32: f64 = 4.0;

pub struct ParameterSizes<'a> {
    updates: HashMap<&'a str, &'a ParameterUpdate>,
    /// For each table, the most rows that a batch can touch.
    touched_rows: HashMap<String, usize>,
    /// Among how many replicas the state is divided.
    shards: usize,
    is_replicated: bool,
    /// Whether the norm of all gradients is taken, which every update waits for.
    pub has_norm: bool,
}

fn len(spec: &ParameterSpec) -> usize {
    spec.shape.iter().product()
}

impl<'a> ParameterSizes<'a> {
    pub fn new(Compiled { program, update, layout, .. }: &'a Compiled, batch: Dims) -> Self {
        let objective = program.objective();
        let touched = objective.tables.iter().map(|table| {
            let ids = table.feeds.iter().map(|&feed| batch.count(&objective.feeds[feed].ty.dims));
            (table.parameter.clone(), ids.fold(0, usize::saturating_add).min(table.height))
        });
        Self {
            updates: update.parameters.iter().map(|entry| (entry.name.as_str(), entry)).collect(),
            touched_rows: touched.collect(),
            shards: if update.reduction == Reduction::Sharded { layout.replicas } else { 1 },
            is_replicated: layout.replicas > 1,
            has_norm: update.clip_norm.is_some() || update.loss_scaling.is_some(),
        }
    }

    fn update(&self, spec: &ParameterSpec) -> Option<&ParameterUpdate> {
        self.updates.get(spec.name.as_str()).copied()
    }

    fn accumulator_len(&self, spec: &ParameterSpec, usage: Usage) -> usize {
        match usage {
            Usage::Dense => len(spec),
            Usage::Sparse => self.touched_rows[&spec.name] * (len(spec) / spec.shape[0]),
        }
    }

    /// Of the sum of its uses' gradients.
    pub fn gradient_len(&self, spec: &ParameterSpec) -> usize {
        spec.uses.iter().map(|&usage| self.accumulator_len(spec, usage)).max().unwrap_or(0)
    }

    /// The elements that one replica's update visits.
    pub fn updated_len(&self, spec: &ParameterSpec) -> usize {
        let visits = |entry: &ParameterUpdate| match entry.update.keeps_idle_rows() {
            true => self.gradient_len(spec),
            false => len(spec),
        };
        self.update(spec).map_or(0, visits).div_ceil(self.shards)
    }

    /// The memory traffic around its update: the norm, packing for the wire, and a tie's sum and copy.
    pub fn moved_bytes(&self, spec: &ParameterSpec) -> f64 {
        let passes = usize::from(self.has_norm)
            + if self.is_replicated { 8 } else { 0 }
            + if spec.uses.len() > 1 { 2 } else { 0 };
        (passes * self.gradient_len(spec)) as f64 * F32
    }

    /// What goes to the replicas in its two exchanges, if it all went.
    pub fn reduced_bytes(&self, spec: &ParameterSpec) -> f64 {
        let Some(wire) = self.update(spec).and_then(|update| update.wire) else { return 0.0 };
        let back = if self.shards > 1 { spec.dtype } else { wire };
        self.gradient_len(spec) as f64 * (wire.size() + back.size()) as f64
    }

    /// In each section that reads it: itself, its accumulators, and a table's ids.
    pub fn held_bytes(&self, spec: &ParameterSpec) -> f64 {
        let gradients: usize =
            spec.uses.iter().map(|&usage| self.accumulator_len(spec, usage)).sum();
        let ids = self.touched_rows.get(&spec.name).map_or(0, |rows| rows * DType::I64.size());
        (len(spec) * spec.dtype.size() + ids) as f64 + gradients as f64 * F32
    }

    /// At its owner: the optimizer's state, and any master.
    pub fn state_bytes(&self, spec: &ParameterSpec) -> f64 {
        let tensors = |entry: &ParameterUpdate| {
            entry.update.rule.state().len() + usize::from(entry.has_master)
        };
        (self.update(spec).map_or(0, tensors) * len(spec).div_ceil(self.shards)) as f64 * F32
    }

    /// The `f32` copy through which a 16-bit weight with no master is updated.
    pub fn stand_in_bytes(&self, spec: &ParameterSpec) -> f64 {
        let needs_one =
            spec.dtype != DType::F32 && self.update(spec).is_some_and(|entry| !entry.has_master);
        if needs_one { len(spec).div_ceil(self.shards) as f64 * F32 } else { 0.0 }
    }
}
