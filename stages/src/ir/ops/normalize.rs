//! LayerNorm and RMSNorm.

use super::{ELEMENT_COST, Op, Operands, Site, count, fixed_axis, require, require_same_floats};
use crate::{Type, ValueId};
use sternwheel_kernels::{self as kernels, Kernel};

/// `x [..., width], [weight [width]], [bias [width]]`, along the last axis.
#[derive(Clone, Copy, Debug)]
pub struct Normalize {
    /// Whether the mean is taken away first, as in LayerNorm but not RMSNorm.
    pub centers: bool,
    /// Added to the mean square.
    pub epsilon: f32,
}

impl Normalize {
    fn sizes(self, operands: &Operands) -> kernels::Normalize {
        let width = operands.inputs[0][operands.inputs[0].len() - 1];
        kernels::Normalize { width, centers: self.centers, epsilon: self.epsilon }
    }
}

impl Op for Normalize {
    fn name(&self) -> &'static str {
        if self.centers { "layer_norm" } else { "rms_norm" }
    }

    fn attributes(&self) -> String {
        format!("epsilon {:e}", self.epsilon)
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
        let (x, upstream) = (site.input(0), site.upstream);
        match site.wrt {
            0 if site.inputs().len() == 1 => site.emit(Gradient(*self), &[x, upstream]),
            0 => site.emit(Gradient(*self), &[x, upstream, site.input(1)]),
            1 => site.emit(WeightGradient(*self), &[x, upstream]),
            _ => site.unbroadcast(upstream),
        }
    }

    fn cost(&self, operands: &Operands) -> usize {
        count(&operands.output).saturating_mul(3 * ELEMENT_COST)
    }
}

#[derive(Debug)]
struct Gradient(Normalize);

impl Op for Gradient {
    fn name(&self) -> &'static str {
        if self.0.centers { "layer_norm_grad" } else { "rms_norm_grad" }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        Ok(inputs[0].clone())
    }

    fn lower(&self, operands: &Operands) -> Kernel {
        Kernel::NormalizeGradient(self.0.sizes(operands))
    }

    fn cost(&self, operands: &Operands) -> usize {
        self.0.cost(operands).saturating_mul(2)
    }
}

#[derive(Debug)]
struct WeightGradient(Normalize);

impl Op for WeightGradient {
    fn name(&self) -> &'static str {
        if self.0.centers { "layer_norm_weight_grad" } else { "rms_norm_weight_grad" }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        Ok(Type::new(inputs[0].dtype, inputs[0].dims.last().copied()))
    }

    fn lower(&self, operands: &Operands) -> Kernel {
        Kernel::NormalizeWeightGradient(self.0.sizes(operands), operands.store)
    }

    fn cost(&self, operands: &Operands) -> usize {
        count(&operands.inputs[0]).saturating_mul(3 * ELEMENT_COST)
    }

    fn accumulates(&self) -> bool {
        true
    }
}
