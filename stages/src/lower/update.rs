//! What gradient actors execute. It is read from the update ops and from nothing else, so what a
//! listing shows is what runs.

use crate::ir::UpdateOp;
use crate::passes::{Reduction, add_updates, compress_gradients};
use crate::{Init, LossScaling, Optimizer, ParameterSpec, Program, Rate, Source, Type};
use std::collections::{HashMap, HashSet};
use sternwheel_kernels::{DType, Update};

/// What happens to one parameter, once its uses' gradients are summed.
#[derive(Clone, Debug, PartialEq)]
pub struct ParameterUpdate {
    /// The parameter.
    pub name: String,
    /// The type in which its gradient crosses between replicas, if it is reduced.
    pub wire: Option<DType>,
    /// The rule and the decay.
    pub update: Update,
    /// Whether an `f32` copy of a 16-bit parameter is kept from step to step.
    pub has_master: bool,
}

/// All that gradient actors execute.
#[derive(Clone, Debug, PartialEq)]
pub struct UpdatePlan {
    /// In program order, which is the order of the global norm's terms.
    pub parameters: Vec<ParameterUpdate>,
    /// What replicas do together.
    pub reduction: Reduction,
    /// The limit on the global norm.
    pub clip_norm: Option<f64>,
    /// The rule of the loss scale, if the loss is scaled.
    pub loss_scaling: Option<LossScaling>,
    /// The learning rate.
    pub rate: Rate,
    /// Whether gradients are divided by the count in the sections' tallies.
    pub divides_late: bool,
    /// Whether a parameter that no tally names is left as it is, with its state.
    pub skips_unused: bool,
}

impl UpdatePlan {
    /// Whether the update waits for the sections' tallies.
    pub fn has_tally(&self) -> bool {
        self.divides_late || self.skips_unused
    }

    /// Lowers a program's update ops.
    pub fn lower(program: &Program, rate: Rate) -> Self {
        let mut plan = Self {
            parameters: Vec::new(),
            reduction: Reduction::None,
            clip_norm: None,
            loss_scaling: None,
            rate,
            divides_late: false,
            skips_unused: false,
        };
        let mut wires = HashMap::new();
        for node in &program.updates {
            match node.op {
                // Sums follow from the sections' signatures, norms from the decisions that read
                // them, and gathers from the sharding.
                UpdateOp::SumUses | UpdateOp::Norm | UpdateOp::AllGather => {}
                // The reduction takes the type of the first, and runs both as it packs and unpacks.
                UpdateOp::Cast => {}
                UpdateOp::Reduce { is_sharded } => {
                    plan.reduction =
                        if is_sharded { Reduction::Sharded } else { Reduction::AllReduce };
                    wires.insert(node.parameter, program[node.output].ty.dtype);
                }
                UpdateOp::Clip(limit) => plan.clip_norm = Some(limit),
                UpdateOp::ScaleLoss(scaling) => plan.loss_scaling = Some(scaling),
                UpdateOp::Apply { rule, decay, has_master } => {
                    plan.parameters.push(ParameterUpdate {
                        name: program[node.inputs[0]].name.clone(),
                        wire: wires.get(&node.parameter).copied(),
                        update: decay.with(rule),
                        has_master,
                    });
                }
            }
        }
        plan
    }

    /// The plan for sections that have no program, by the same passes. A tied parameter may be
    /// listed more than once. `wire` is the type to compress `f32` gradients to, if any.
    pub fn for_parameters<'a>(
        parameters: impl IntoIterator<Item = &'a ParameterSpec>,
        optimizer: &Optimizer,
        reduction: Reduction,
        wire: Option<DType>,
    ) -> Self {
        let (mut program, mut seen) = (Program::default(), HashSet::new());
        for spec in
            parameters.into_iter().filter(|spec| !spec.uses.is_empty() && seen.insert(&spec.name))
        {
            let source = Source::Parameter(Init::Constant(0.0));
            let id = program.add_value(&spec.name, Type::fixed(spec.dtype, &spec.shape), source);
            let gradient = Type::fixed(DType::F32, &spec.shape);
            program.add_value(&format!("{}@GRAD", spec.name), gradient, Source::Accumulator(id));
        }
        let program =
            wire.into_iter().fold(add_updates(program, optimizer, reduction), compress_gradients);
        Self::lower(&program, optimizer.rate.clone())
    }
}
