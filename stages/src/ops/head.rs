//! A language model's last layer, fused with its loss.

use super::{Autocast, ELEMENT_COST, Linear, Op, Operands, count, require};
use crate::Type;
use std::sync::Arc;
use sternwheel_kernels::{self as kernels, DType, Kernel};

/// `x [..., width], weight [classes, width], labels [...] →` the sum of the losses of the labels
/// that are not masked.
#[derive(Debug, Default)]
pub struct Head {
    /// Whether it also finds the gradient of `x`, and of the weight.
    gradients: [bool; 2],
}

impl Op for Head {
    fn name(&self) -> &'static str {
        "linear_cross_entropy"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        let mut logits = Linear.infer(&inputs[..2])?.dims;
        logits.pop();
        let expected = Type::new(DType::I64, logits);
        require(*inputs[2] == expected, &format!("the labels must be {expected}"))?;
        Ok(Type::fixed(DType::F32, &[]))
    }

    fn autocast(&self) -> Autocast {
        Autocast::Narrow
    }

    fn lower(&self, operands: &Operands) -> Kernel {
        let (classes, width) = (operands.inputs[1][0], operands.inputs[1][1]);
        Kernel::Head(kernels::Head { width, classes, gradients: self.gradients })
    }

    fn with_gradients(&self, wanted: &[bool]) -> Option<Arc<dyn Op>> {
        Some(Arc::new(Self { gradients: [wanted[0], wanted[1]] }))
    }

    fn cost(&self, operands: &Operands) -> usize {
        let products = 1 + self.gradients.iter().filter(|&&is_found| is_found).count();
        let logits = count(&operands.inputs[2]).saturating_mul(operands.inputs[1][0]);
        logits.saturating_mul(products * operands.inputs[1][1] + 4 * ELEMENT_COST)
    }

    fn index_limit(&self, inputs: &[&Type]) -> Option<(usize, usize)> {
        Some((2, inputs[1].fixed_shape()[0]))
    }
}
