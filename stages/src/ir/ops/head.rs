//! A language model's last layer, fused with its loss.

use super::{Autocast, ELEMENT_COST, Linear, Op, Operands, Reshape, Site, count, require};
use crate::{Count, Program, ProgramError, Score, Source, Type, ValueId};
use sternwheel_kernels::{self as kernels, DType, Kernel};

/// `x [..., width], weight [classes, width], labels [...] →` the sum of the losses of the labels
/// that are not masked.
#[derive(Debug, Default)]
pub struct LinearCrossEntropy {
    /// Whether it also finds the gradient of `x`, and of the weight.
    gradients: [bool; 2],
    cap: Option<f32>,
}

impl LinearCrossEntropy {
    /// Declares its mean over the labels of the whole batch that are not masked. With a cap, a logit `z` is
    /// first made `cap · tanh(z / cap)`.
    pub fn mean(
        program: &mut Program,
        inputs @ [_, weight, labels]: [ValueId; 3],
        cap: Option<f32>,
        guard: Option<usize>,
    ) -> Result<Score, ProgramError> {
        let (Source::Parameter(_), Source::Input) =
            (program[weight].source, program[labels].source)
        else {
            let cause = "the weight must be a parameter, and the labels an input";
            return Err(program.refuse(Self::default().name(), &inputs, cause.into()));
        };
        program.add_term(
            Self { cap, ..Self::default() },
            &inputs,
            Count::Labels(program[labels].name.clone()),
            guard,
        )
    }
}

impl Op for LinearCrossEntropy {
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
        // Without a seed, no backward pass follows.
        let gradients = self.gradients.map(|is_found| is_found && operands.inputs.len() > 3);
        Kernel::Head(kernels::Head { width, classes, gradients, cap: self.cap })
    }

    /// Found with the loss, so that the logits need not be kept.
    fn gradient(&self, site: &mut Site) -> ValueId {
        let gradient = site
            .find_in_forward(Self { gradients: [site.is_wanted[0], site.is_wanted[1]], ..*self });
        match site.parameter {
            Some(_) => gradient,
            // Only a backward op's result can go to an earlier section.
            None => site.emit(Reshape(site.wanted().dims), &[gradient]),
        }
    }

    fn accumulates(&self) -> bool {
        true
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
