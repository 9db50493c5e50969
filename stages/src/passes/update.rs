//! The passes that add the ops which run once a step: reductions, clipping and the optimizer.

use super::precision::cast_name;
use crate::ir::{UpdateNode, UpdateOp};
use crate::{Decay, Optimizer, Program, Source, Type, Value, ValueId};
use std::collections::HashMap;
use sternwheel_kernels::DType;

/// What the replicas of a stage do together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub enum Reduction {
    /// Nothing.
    None,
    /// Each gets the whole sum of the gradients, and updates every weight.
    AllReduce,
    /// Each gets one piece of the sum and updates that piece, and then they gather the weights.
    Sharded,
}

impl Program {
    /// Adds an op for one parameter. Its result has that parameter's shape, and its name with an ending.
    fn push_update(
        &mut self,
        op: UpdateOp,
        parameter: ValueId,
        inputs: &[ValueId],
        ending: &str,
        dtype: DType,
    ) -> ValueId {
        let Value { name, ty, .. } = &self[parameter];
        let dims = if matches!(op, UpdateOp::Norm) { Vec::new() } else { ty.dims.clone() };
        let name = format!("{name}{ending}");
        let output = self.add_value(&name, Type::new(dtype, dims), Source::Computed);
        let (parameter, inputs) = (Some(parameter), inputs.to_vec());
        self.updates.push(UpdateNode { op, parameter, inputs, output, section: 0 });
        output
    }

    /// Adds a decision about the whole model.
    fn push_decision(&mut self, op: UpdateOp, inputs: Vec<ValueId>, name: &str) -> ValueId {
        let output = self.add_value(name, Type::fixed(DType::F32, &[]), Source::Computed);
        self.updates.push(UpdateNode { op, parameter: None, inputs, output, section: 0 });
        output
    }
}

/// Adds the ops that turn accumulated gradients into new weights.
pub fn add_updates(mut program: Program, optimizer: &Optimizer, reduction: Reduction) -> Program {
    // Accumulators were made last use first.
    let mut uses: HashMap<ValueId, Vec<ValueId>> = HashMap::new();
    for (index, value) in program.values.iter().enumerate().rev() {
        if let Source::Accumulator(parameter) = value.source {
            uses.entry(parameter).or_default().push(ValueId(index));
        }
    }
    let trained = program.parameters().filter(|(id, _)| uses.contains_key(id));
    let trained: Vec<_> =
        trained.map(|(id, value)| (id, value.name.clone(), value.ty.dtype)).collect();
    let is_sharded = reduction == Reduction::Sharded;
    let (mut gradients, mut norms) = (Vec::new(), Vec::new());
    for &(id, _, dtype) in &trained {
        let mut gradient = uses[&id][0];
        if uses[&id].len() > 1 {
            gradient =
                program.push_update(UpdateOp::SumUses, id, &uses[&id], "@GRAD.sum", DType::F32);
        }
        // As in Paddle, a 16-bit parameter's gradient crosses the wire in that type.
        if reduction != Reduction::None {
            let op = UpdateOp::Reduce { is_sharded };
            gradient = program.push_update(op, id, &[gradient], "@GRAD.mean", dtype);
        }
        if optimizer.clip_norm.is_some() || optimizer.loss_scaling.is_some() {
            norms.push(program.push_update(
                UpdateOp::Norm,
                id,
                &[gradient],
                "@GRAD.norm",
                DType::F32,
            ));
        }
        gradients.push(gradient);
    }
    let scaling =
        optimizer.loss_scaling.map(|scaling| (UpdateOp::ScaleLoss(scaling), "@LOSS_SCALE"));
    let decisions = scaling
        .into_iter()
        .chain(optimizer.clip_norm.map(|limit| (UpdateOp::Clip(limit), "@CLIP")));
    let decisions: Vec<_> =
        decisions.map(|(op, name)| program.push_decision(op, norms.clone(), name)).collect();
    for ((id, name, dtype), gradient) in trained.into_iter().zip(gradients) {
        let decay = match optimizer.decay {
            Decay::L2(_) if optimizer.exempt.contains(&name) => Decay::L2(0.0),
            Decay::Decoupled(_) if optimizer.exempt.contains(&name) => Decay::Decoupled(0.0),
            decay => decay,
        };
        let has_master = optimizer.keeps_masters && dtype != DType::F32;
        let op = UpdateOp::Apply { rule: optimizer.rule, decay, has_master };
        let inputs = [&[id, gradient], &decisions[..]].concat();
        let next = program.push_update(op, id, &inputs, "@NEXT", dtype);
        if is_sharded {
            program.push_update(UpdateOp::AllGather, id, &[next], "@NEXT.all", dtype);
        }
    }
    program
}

/// Casts each `f32` gradient to `wire` before its reduction, and back after it.
pub fn compress_gradients(mut program: Program, wire: DType) -> Program {
    let mut restored = HashMap::new();
    for mut node in std::mem::take(&mut program.updates) {
        node.inputs.iter_mut().for_each(|input| *input = *restored.get(input).unwrap_or(input));
        let (UpdateOp::Reduce { .. }, Some(parameter), DType::F32) =
            (&node.op, node.parameter, program[node.output].ty.dtype)
        else {
            program.updates.push(node);
            continue;
        };
        let (ending, sum) = (cast_name("@GRAD", wire), node.output);
        node.inputs =
            vec![program.push_update(UpdateOp::Cast, parameter, &node.inputs, &ending, wire)];
        program.values[sum.0].ty.dtype = wire;
        program.updates.push(node);
        let ending = cast_name(&ending, DType::F32);
        let wide = program.push_update(UpdateOp::Cast, parameter, &[sum], &ending, DType::F32);
        restored.insert(sum, wide);
    }
    program
}

/// With one replica, a reduction is only there for its casts. This removes the others, which would
/// round a 16-bit parameter's gradient for nothing.
pub fn drop_lone_reductions(mut program: Program) -> Program {
    let mut unreduced = HashMap::new();
    for mut node in std::mem::take(&mut program.updates) {
        node.inputs.iter_mut().for_each(|input| *input = *unreduced.get(input).unwrap_or(input));
        let is_narrow = node.parameter.is_some_and(|id| program[id].ty.dtype != DType::F32);
        if is_narrow && matches!(node.op, UpdateOp::Reduce { .. }) {
            unreduced.insert(node.output, node.inputs[0]);
        } else {
            program.updates.push(node);
        }
    }
    program
}
