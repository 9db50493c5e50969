//! A language model's last layer, fused with its loss.

use super::{Autocast, ELEMENT_COST, Linear, Op, Operands, Reshape, Site, count, require};
use crate::{Count, Program, ProgramError, Score, Source, Type, ValueId};
use std::ops::Range;
use sternwheel_kernels::{DType, Head, Kernel};

/// A head can be cut into at most so many parts, of at least so many classes.
const MOST_PARTS: usize = 16;
const FEWEST_CLASSES: usize = 4 * Head::BLOCK;

/// `x [..., width], weight [classes, width], labels [...] →` the sum of the losses of the labels
/// that are not masked.
#[derive(Clone, Debug, Default)]
pub struct LinearCrossEntropy {
    /// Whether it also finds the gradient of `x`, and of the weight.
    pub(crate) gradients: [bool; 2],
    pub(crate) cap: Option<f32>,
    /// Its classes, if a cut has left the others to other ops. Its operands are then as in [`Head`].
    pub(crate) own: Option<Range<usize>>,
}

impl LinearCrossEntropy {
    pub(crate) fn products(&self) -> usize {
        1 + self.gradients.iter().filter(|&&is_found| is_found).count()
    }

    /// Declares its mean over the labels of the whole batch that are not masked. With a cap, a logit `z` is
    /// first made `cap · tanh(z / cap)`.
    pub fn mean(
        program: &mut Program,
        inputs @ [mut x, weight, labels]: [ValueId; 3],
        cap: Option<f32>,
        guard: Option<usize>,
    ) -> Result<Score, ProgramError> {
        let (Source::Parameter(_), Source::Input) =
            (program[weight].source, program[labels].source)
        else {
            let cause = "the weight must be a parameter, and the labels an input";
            return Err(program.refuse(Self::default().name(), &inputs, cause.into()));
        };
        if program[x].ty.dtype != program[weight].ty.dtype && !program.is_constant(weight) {
            return Err(program.refuse(
                Self::default().name(),
                &inputs,
                "the element types differ".into(),
            ));
        }
        let whole = Self { cap, ..Self::default() };
        whole
            .infer(&program.types(&inputs))
            .map_err(|cause| program.refuse(whole.name(), &inputs, cause))?;
        let classes = program[weight].ty.fixed_shape()[0];
        let (blocks, parts) =
            (classes.div_ceil(Head::BLOCK), MOST_PARTS.min(classes / FEWEST_CLASSES));
        for part in 1..parts {
            let [start, end] = [part - 1, part].map(|part| part * blocks / parts * Head::BLOCK);
            x = program.push(HeadBlock(start..end), &[x], guard)?;
            // A cut before the whole head is at the same name, however large that is.
            if part == 1 {
                program.rename(x, &format!("{}.{}", whole.name(), program.nodes().len() - 1))?;
            }
        }
        program.add_term(
            whole,
            &[x, weight, labels],
            Count::Labels(program[labels].name.clone()),
            guard,
        )
    }
}

impl Op for LinearCrossEntropy {
    fn name(&self) -> &'static str {
        "linear_cross_entropy"
    }

    fn attributes(&self) -> String {
        self.own
            .as_ref()
            .map_or(String::new(), |own| format!("classes {} to {}", own.start, own.end - 1))
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        let weight = Type { dtype: inputs[0].dtype, ..inputs[1].clone() };
        let mut logits = Linear.infer(&[inputs[0], &weight])?.dims;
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
        let own = self.own.clone().unwrap_or(0..classes);
        // Without a seed, no backward pass follows.
        let is_seeded = operands.inputs.len() > 3 + usize::from(own.start > 0);
        let gradients = self.gradients.map(|is_found| is_found && is_seeded);
        Kernel::Head(Head { width, classes, own, gradients, cap: self.cap })
    }

    /// Found with the loss, so that the logits need not be kept.
    fn gradient(&self, site: &mut Site) -> ValueId {
        let gradient = site.find_in_forward(Self {
            gradients: [site.is_wanted[0], site.is_wanted[1]],
            ..self.clone()
        });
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
        let classes = self.own.as_ref().map_or(operands.inputs[1][0], Range::len);
        let logits = count(&operands.inputs[2]).saturating_mul(classes);
        logits.saturating_mul(self.products() * operands.inputs[1][1] + 4 * ELEMENT_COST)
    }

    fn index_limit(&self, inputs: &[&Type]) -> Option<(usize, usize)> {
        Some((2, inputs[1].fixed_shape()[0]))
    }
}

/// Stands before a head for some of its classes, so that a cut can fall among those. It only passes `x` on.
#[derive(Debug)]
pub(crate) struct HeadBlock(pub Range<usize>);

impl Op for HeadBlock {
    fn name(&self) -> &'static str {
        "head_block"
    }

    fn attributes(&self) -> String {
        format!("classes {} to {}", self.0.start, self.0.end - 1)
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        Ok(inputs[0].clone())
    }

    fn autocast(&self) -> Autocast {
        Autocast::Narrow
    }

    fn lower(&self, _: &Operands) -> Kernel {
        Kernel::Cast
    }

    fn gradient(&self, site: &mut Site) -> ValueId {
        site.upstream
    }

    fn cost(&self, _: &Operands) -> usize {
        0
    }

    fn is_alias(&self) -> bool {
        true
    }
}
