//! What an op's gradient rule is given.

use super::Op;
use crate::{Node, Program, Role, Source, Type, ValueId};
use smallvec::smallvec;
use std::collections::BTreeSet;
use std::sync::Arc;
use sternwheel_kernels::DType;

/// A forward op whose gradient is being written, as its rule sees it.
pub struct Site<'a> {
    pub(crate) program: &'a mut Program,
    pub(crate) forward: &'a Node,
    /// Its place in the program.
    pub(crate) index: usize,
    /// For each of its inputs, whether a gradient is wanted.
    pub is_wanted: &'a [bool],
    /// The input whose gradient is wanted.
    pub wrt: usize,
    /// The gradient of the op's result.
    pub upstream: ValueId,
    /// The parameter that the wanted input is, or is an inserted cast of.
    pub(crate) parameter: Option<ValueId>,
}

impl Site<'_> {
    /// One of the forward op's inputs.
    pub fn input(&self, index: usize) -> ValueId {
        self.forward.inputs[index]
    }

    /// All of them.
    pub fn inputs(&self) -> &[ValueId] {
        &self.forward.inputs
    }

    /// The forward op's result.
    pub fn output(&self) -> ValueId {
        self.forward.result()
    }

    /// A value's type.
    pub fn ty(&self, value: ValueId) -> &Type {
        &self.program[value].ty
    }

    /// The type of the input whose gradient is wanted, which is that gradient's too.
    pub fn wanted(&self) -> Type {
        self.ty(self.input(self.wrt)).clone()
    }

    /// Whether most of a gradient is zero, whatever the data.
    pub fn is_mostly_zero(&self, gradient: ValueId) -> bool {
        let node = self.program.nodes.iter().rfind(|node| node.result() == gradient);
        node.is_some_and(|node| node.op.is_mostly_zero(&|at| self.is_mostly_zero(node.inputs[at])))
    }

    /// Adds a backward op.
    pub fn emit(&mut self, op: impl Op + 'static, inputs: &[ValueId]) -> ValueId {
        let ty = op.infer(&self.program.types(inputs)).expect("a gradient rule is well typed");
        let of = &self.program[self.parameter.unwrap_or(self.input(self.wrt))];
        let role = if of.ty.is_batched() { Role::InputGradient } else { Role::WeightGradient };
        let output = self.program.add_value(&format!("{}@GRAD", of.name), ty, Source::Computed);
        let (op, inputs) = (Arc::new(op), inputs.to_vec());
        self.program.nodes.push(Node {
            op,
            inputs,
            outputs: smallvec![output],
            role,
            is_inserted: false,
            ..*self.forward
        });
        output
    }

    /// The rows that a sparse gradient of the wanted input has, if the feeder can find them: the
    /// input must be a parameter, and `ids` must be inputs or rearrangements of inputs.
    pub fn touched_rows(&mut self, ids: ValueId) -> Option<ValueId> {
        let (parameter, program) = (self.parameter?, &mut *self.program);
        let mut sources = BTreeSet::from([ids]);
        for node in program.nodes.iter().rev() {
            if sources.remove(&node.result()) {
                sources.extend(&node.inputs);
            }
            if sources.iter().any(|&source| program[source].ty.dtype != DType::I64) {
                return None;
            }
        }
        if !program.tables.contains_key(&parameter) {
            let name = format!("{}@ROWS", program[parameter].name);
            let ty = Type::new(DType::I64, [program[parameter].ty.dims[0]]);
            let rows = program.add_value(&name, ty, Source::Rows(parameter));
            program.tables.insert(parameter, (rows, BTreeSet::new()));
        }
        let (rows, known) = program.tables.get_mut(&parameter)?;
        known.extend(sources);
        Some(*rows)
    }

    /// Has the forward pass find the wanted gradient, as one more result. `op` takes the forward op's
    /// place, with the upstream gradient as a last input, which must therefore be a loss's seed.
    pub fn find_in_forward(&mut self, op: impl Op + 'static) -> ValueId {
        let of = &self.program[self.parameter.unwrap_or(self.input(self.wrt))];
        let (name, ty) = (format!("{}@GRAD", of.name), self.wanted());
        let gradient = self.program.add_value(&name, ty, Source::Computed);
        let node = &mut self.program.nodes[self.index];
        (node.op, node.inputs) =
            (Arc::new(op), [&self.forward.inputs[..], &[self.upstream]].concat());
        node.outputs.push(gradient);
        gradient
    }
}
