//! Dense layers and matrix products.

use super::{Autocast, Op, Operands, Site, broadcast, count, require, require_same_floats};
use crate::{Dim, Type, ValueId};
use sternwheel_kernels::{Kernel, Product, RightLayout};

/// `x [..., in] · weightᵀ [out, in] + bias [out]`, with the bias optional.
#[derive(Debug)]
pub struct Linear;

impl Op for Linear {
    fn name(&self) -> &'static str {
        "linear"
    }

    fn is_unbounded(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        require_same_floats(inputs)?;
        let [outputs @ Dim::Fixed(_), Dim::Fixed(_)] = inputs[1].dims[..] else {
            return Err("the weight must be [outputs, inputs]".into());
        };
        require(
            inputs.get(2).is_none_or(|bias| bias.dims == [outputs]),
            "the bias must be [outputs]",
        )?;
        Matmul::RIGHT_TRANSPOSED.infer(&inputs[..2])
    }

    fn autocast(&self) -> Autocast {
        Autocast::Narrow
    }

    fn lower(&self, operands: &Operands) -> Kernel {
        Matmul::RIGHT_TRANSPOSED.lower(operands)
    }

    fn gradient(&self, site: &mut Site) -> ValueId {
        match site.wrt {
            2 => site.unbroadcast(site.upstream),
            _ => Matmul::RIGHT_TRANSPOSED.gradient(site),
        }
    }

    fn cost(&self, operands: &Operands) -> usize {
        Matmul::RIGHT_TRANSPOSED.cost(operands)
    }
}

/// A [`Linear`] whose weight is a constant. That may be held in another type than the input's, or in the
/// words of [`nf4`](sternwheel_kernels::nf4).
#[derive(Clone, Copy, Debug)]
pub struct HeldLinear {
    /// The weight's `[outputs, inputs]`.
    shape: [usize; 2],
    /// The layer itself, or its input's gradient.
    form: Matmul,
}

impl HeldLinear {
    /// For a weight of `[outputs, inputs]`.
    pub fn new(shape: [usize; 2]) -> Self {
        Self { shape, form: Matmul::RIGHT_TRANSPOSED }
    }

    /// With the weight as the product sees it.
    fn plain(&self, operands: &Operands) -> Operands {
        let inputs = vec![operands.inputs[0].clone(), self.shape[..].into()];
        Operands { inputs, output: operands.output.clone(), packed: None, ..*operands }
    }
}

impl Op for HeldLinear {
    fn name(&self) -> &'static str {
        if self.form == Matmul::PLAIN { "matmul" } else { "linear" }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        let weight = Type::fixed(inputs[0].dtype, &self.shape);
        match self.form {
            Matmul::PLAIN => self.form.infer(&[inputs[0], &weight]),
            _ => Linear.infer(&[&[inputs[0], &weight], &inputs[2..]].concat()),
        }
    }

    fn autocast(&self) -> Autocast {
        Autocast::Narrow
    }

    fn lower(&self, operands: &Operands) -> Kernel {
        self.form.lower(&self.plain(operands))
    }

    fn gradient(&self, site: &mut Site) -> ValueId {
        match site.wrt {
            0 => site.emit(Self { form: Matmul::PLAIN, ..*self }, &[site.upstream, site.input(1)]),
            2 => site.unbroadcast(site.upstream),
            _ => unreachable!("a constant has no gradient"),
        }
    }

    fn cost(&self, operands: &Operands) -> usize {
        self.form.cost(&self.plain(operands))
    }
}

/// A product of matrices, or of two equal stacks of them. A stack on the left may also share one
/// matrix on the right.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matmul {
    form: Form,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Form {
    /// `a · b`
    Plain,
    /// `a · bᵀ`
    RightTransposed,
    /// `aᵀ · b`, for each pair of two stacks.
    LeftTransposed,
    /// `aᵀ · b`, with each stack taken as one tall matrix: the gradient of a shared factor.
    LeftTransposedJoined,
}

impl Matmul {
    /// `a · b`
    pub const PLAIN: Self = Self { form: Form::Plain };
    const RIGHT_TRANSPOSED: Self = Self { form: Form::RightTransposed };

    fn sizes(&self, operands: &Operands) -> Product {
        let (left, right, output) = (&operands.inputs[0], &operands.inputs[1], &operands.output);
        let is_stacked = right.len() > 2 && self.form != Form::LeftTransposedJoined;
        let stack = if is_stacked { output.len() - 2 } else { 0 };
        let left_transposed =
            matches!(self.form, Form::LeftTransposed | Form::LeftTransposedJoined);
        let (left_rows, left_columns) = (count(&left[stack..left.len() - 1]), left[left.len() - 1]);
        Product {
            count: count(&output[..stack]),
            rows: if left_transposed { left_columns } else { left_rows },
            depth: if left_transposed { left_rows } else { left_columns },
            columns: output[output.len() - 1],
            left_transposed,
            right: match self.form {
                Form::RightTransposed => RightLayout::Transposed,
                _ => RightLayout::Plain,
            },
            activation: None,
            store: operands.store,
        }
    }
}

/// The axes to which each factor must be expanded so that their stacks agree.
pub fn broadcast_stacks(left: &Type, right: &Type) -> Result<[Vec<Dim>; 2], String> {
    require(left.dims.len() >= 2 && right.dims.len() >= 2, "each factor needs at least two axes")?;
    if right.dims.len() == 2 {
        return Ok([left.dims.clone(), right.dims.clone()]);
    }
    let [left, right] = [left, right].map(|ty| ty.dims.split_at(ty.dims.len() - 2));
    let stack = broadcast(left.0, right.0)?;
    Ok([left.1, right.1].map(|matrix| [&stack, matrix].concat()))
}

impl Op for Matmul {
    fn name(&self) -> &'static str {
        "matmul"
    }

    fn attributes(&self) -> String {
        match self.form {
            Form::Plain => "",
            Form::RightTransposed => "right transposed",
            Form::LeftTransposed | Form::LeftTransposedJoined => "left transposed",
        }
        .into()
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        require_same_floats(inputs)?;
        let (left, right) = (&inputs[0].dims, &inputs[1].dims);
        let (&left_columns, left_rows) = left.split_last().ok_or("a factor has no axes")?;
        let (&right_columns, right_rows) = right.split_last().ok_or("a factor has no axes")?;
        let stack = &right[..right.len().saturating_sub(2)];
        let dims = match self.form {
            Form::LeftTransposedJoined => vec![left_columns, right_columns],
            Form::LeftTransposed => [stack, &[left_columns, right_columns]].concat(),
            Form::Plain | Form::RightTransposed => {
                let &last_row = right_rows.last().ok_or("the right factor needs two axes")?;
                let (depth, columns) = match self.form {
                    Form::Plain => (last_row, right_columns),
                    _ => (right_columns, last_row),
                };
                if depth != left_columns {
                    return Err(format!("the inner axes differ: {left_columns} and {depth}"));
                }
                let stacks_agree = left.len() == right.len() && left.starts_with(stack);
                require(stack.is_empty() || stacks_agree, "the stacks differ")?;
                [left_rows, &[columns]].concat()
            }
        };
        Ok(Type::new(inputs[0].dtype, dims))
    }

    fn autocast(&self) -> Autocast {
        Autocast::Narrow
    }

    fn lower(&self, operands: &Operands) -> Kernel {
        Kernel::Product(self.sizes(operands))
    }

    fn gradient(&self, site: &mut Site) -> ValueId {
        let (left, right, upstream) = (site.input(0), site.input(1), site.upstream);
        let is_shared = site.ty(right).dims.len() == 2;
        let transposed = if is_shared { Form::LeftTransposedJoined } else { Form::LeftTransposed };
        let (form, factors) = match (self.form, site.wrt) {
            (Form::Plain, 0) => (Form::RightTransposed, [upstream, right]),
            (Form::Plain, _) => (transposed, [left, upstream]),
            (Form::RightTransposed, 0) => (Form::Plain, [upstream, right]),
            (Form::RightTransposed, _) => (transposed, [upstream, left]),
            _ => unreachable!("only gradients transpose their left factor"),
        };
        site.emit(Self { form }, &factors)
    }

    fn cost(&self, operands: &Operands) -> usize {
        count(&operands.output).saturating_mul(self.sizes(operands).depth)
    }

    fn accumulates(&self) -> bool {
        true
    }
}
