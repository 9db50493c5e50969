//! The ops that run once a step.

use crate::{Decay, LossScaling, ValueId};
use sternwheel_kernels::Rule;

#[derive(Clone, Debug)]
pub(crate) enum UpdateOp {
    /// Adds the accumulators of a parameter's uses, in program order.
    SumUses,
    /// To or from the wire's type, with a power-of-two scale.
    Cast,
    /// Adds the gradients of all replicas in replica order. Its result has the wire's type.
    Reduce {
        is_sharded: bool,
    },
    Norm,
    /// From all the norms: whether to skip the step, and the next scale.
    ScaleLoss(LossScaling),
    /// Turns all the norms into the factor that keeps their total within this limit.
    Clip(f64),
    Apply {
        rule: Rule,
        decay: Decay,
        has_master: bool,
    },
    AllGather,
}

impl UpdateOp {
    pub fn name(&self) -> &'static str {
        match *self {
            Self::SumUses => "sum_uses",
            Self::Cast => "cast",
            Self::Reduce { is_sharded: false } => "allreduce",
            Self::Reduce { is_sharded: true } => "reduce_scatter",
            Self::Norm => "norm",
            Self::ScaleLoss(_) => "update_loss_scale",
            Self::Clip(_) => "clip_by_global_norm",
            Self::AllGather => "allgather",
            Self::Apply { rule: Rule::Adam { .. }, decay: Decay::Decoupled(_), .. } => "adamw",
            Self::Apply { rule, .. } => rule.name(),
        }
    }

    pub fn attributes(&self) -> String {
        match *self {
            Self::Clip(limit) => format!("limit {limit}"),
            Self::ScaleLoss(scaling) => format!("from {}", scaling.initial),
            Self::Apply {
                decay: Decay::L2(decay) | Decay::Decoupled(decay), has_master, ..
            } => {
                let decay = (decay != 0.0).then(|| format!("weight decay {decay}"));
                let parts: Vec<_> =
                    decay.into_iter().chain(has_master.then(|| "f32 master".into())).collect();
                parts.join(", ")
            }
            _ => String::new(),
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct UpdateNode {
    pub op: UpdateOp,
    /// The parameter whose owner runs the op, unless it concerns them all.
    pub parameter: Option<ValueId>,
    pub inputs: Vec<ValueId>,
    pub output: ValueId,
    pub section: usize,
}
