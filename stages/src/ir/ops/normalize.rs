//! LayerNorm and RMSNorm.

use super::{
    Backward, ELEMENT_COST, Op, Operands, Site, count, fixed_axis, require, require_same_floats,
};
use crate::{Type, ValueId};
use sternwheel_kernels::{self as kernels, Kernel};

/// `x [..., width], [weight [width]], [bias [width]]`, along the last axis.
#[derive(Clone, Copy, Debug)]
pub struct Normalize {
    /// Whether the mean is taken away first, as in LayerNorm but not RMSNorm.
    pub centers: bool,
    /// Added to the mean square.
    pub epsilon: f32,
    /// Added to each element of the weight.
    pub offset: f32,
}

impl Normalize {
    fn sizes(self, operands: &Operands) -> kernels::Normalize {
        let width = operands.inputs[0][operands.inputs[0].len() - 1];
        kernels::Normalize {
            width,
            centers: self.centers,
            epsilon: self.epsilon,
            offset: self.offset,
        }
    }
}

impl Op for Normalize {
    fn name(&self) -> &'static str {
        if self.centers { "layer_norm" } else { "rms_norm" }
    }

    fn attributes(&self) -> String {
        let offset =
            if self.offset == 0.0 { String::new() } else { format!(", weight + {}", self.offset) };
        format!("epsilon {:e}{offset}", self.epsilon)
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        require_same_floats(inputs)?;
        let width = fixed_axis(inputs[0], inputs[0].dims.len().saturating_sub(1))?;
        let fits = |ty: &&Type| **ty == Type::fixed(ty.dtype, &[width]);
        require(inputs[1..].iter().all(fits), "the weight and the bias must be [width]")?;
        require(
            self.epsilon.is_normal() && self.epsilon > 0.0,
            "epsilon must be finite and above 0",
        )?;
        Ok(inputs[0].clone())
    }

    fn lower(&self, operands: &Operands) -> Kernel {
        Kernel::Normalize(self.sizes(operands))
    }

    fn gradient(&self, site: &mut Site) -> ValueId {
        let (norm, mut inputs) = (*self, vec![site.input(0), site.upstream]);
        match site.wrt {
            0 => {
                let name = if self.centers { "layer_norm_grad" } else { "rms_norm_grad" };
                let op = site.backward(name, move |operands| {
                    Kernel::NormalizeGradient(norm.sizes(operands))
                });
                inputs.extend(site.inputs().get(1));
                site.emit(
                    Backward { cost: |operands| cost(operands).saturating_mul(2), ..op },
                    &inputs,
                )
            }
            1 => {
                let name =
                    if self.centers { "layer_norm_weight_grad" } else { "rms_norm_weight_grad" };
                let op = site.backward(name, move |operands| {
                    Kernel::NormalizeWeightGradient(norm.sizes(operands), operands.store)
                });
                site.emit(Backward { cost, accumulates: true, ..op }, &inputs)
            }
            _ => site.unbroadcast(site.upstream),
        }
    }

    fn cost(&self, operands: &Operands) -> usize {
        cost(operands)
    }
}

fn cost(operands: &Operands) -> usize {
    count(&operands.inputs[0]).saturating_mul(3 * ELEMENT_COST)
}
