//! Reverse-mode differentiation.
//!
//! The order of every sum is fixed here, before any cut: a value with several readers gets explicit
//! adds, last reader first, and each use of a parameter gets an accumulator of its own.

use crate::ops::{Binary, Op, Reshape, SumTo};
use crate::{Node, Program, ProgramError, Role, Source, Type, ValueId};
use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use sternwheel_kernels::{Binary as Function, DType};

/// A forward op whose gradient is being written, as its rule sees it.
pub struct Site<'a> {
    program: &'a mut Program,
    forward: &'a Node,
    /// The input whose gradient is wanted.
    pub wrt: usize,
    /// The gradient of the op's result.
    pub upstream: ValueId,
    /// The parameter that the wanted input is, or is an inserted cast of.
    parameter: Option<ValueId>,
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
        self.forward.output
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
        let node = self.program.nodes.iter().rfind(|node| node.output == gradient);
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
            output,
            byproducts: Vec::new(),
            role,
            is_inserted: false,
            ..*self.forward
        });
        output
    }

    /// Sums a gradient over the axes along which the wanted input was broadcast.
    pub fn unbroadcast(&mut self, gradient: ValueId) -> ValueId {
        let dims = self.wanted().dims;
        if self.ty(gradient).dims == dims { gradient } else { self.emit(SumTo(dims), &[gradient]) }
    }

    /// The rows that a sparse gradient of the wanted input has, if the feeder can find them: the
    /// input must be a parameter, and `ids` must be inputs or rearrangements of inputs.
    pub fn touched_rows(&mut self, ids: ValueId) -> Option<ValueId> {
        let (parameter, program) = (self.parameter?, &mut *self.program);
        let mut sources = BTreeSet::from([ids]);
        for node in program.nodes.iter().rev() {
            if sources.remove(&node.output) {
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

    /// Makes the wanted gradient a byproduct of the forward op, which is this one of the program's.
    fn byproduct(&mut self, node: usize) -> ValueId {
        let name =
            format!("{}@GRAD", self.program[self.parameter.unwrap_or(self.input(self.wrt))].name);
        let gradient = self.program.add_value(&name, self.wanted(), Source::Computed);
        self.program.nodes[node].byproducts.push(gradient);
        // Only a backward op's result can go to an earlier section.
        if self.parameter.is_some() {
            gradient
        } else {
            self.emit(Reshape(self.wanted().dims), &[gradient])
        }
    }

    /// Makes `gradient` add to a new accumulator: directly if its op can, or else through a sum.
    fn accumulate(&mut self, gradient: ValueId, parameter: ValueId, is_byproduct: bool) {
        let last = self.program.nodes.last().expect("there is a forward op");
        let direct = gradient != self.upstream && last.output == gradient && last.op.accumulates();
        let total = if direct || is_byproduct {
            gradient
        } else {
            self.emit(SumTo(self.wanted().dims), &[gradient])
        };
        let value = &mut self.program.values[total.0];
        value.source = Source::Accumulator(parameter);
        value.ty.dtype = DType::F32;
    }
}

/// Adds the ops that find the loss's gradient in every parameter that is not frozen.
pub fn differentiate(
    mut program: Program,
    frozen: &HashSet<String>,
) -> Result<Program, ProgramError> {
    let forward = program.nodes.clone();
    let trained = program.parameters().filter(|(_, value)| !frozen.contains(&value.name));
    let trained: Vec<_> = trained.map(|(id, _)| id).collect();
    let mut parameters: HashMap<_, _> = trained.iter().map(|&id| (id, id)).collect();
    let mut needs_gradient = vec![false; program.values.len()];
    trained.iter().for_each(|id| needs_gradient[id.0] = true);
    for node in forward.iter().filter(|node| node.op.is_differentiable()) {
        needs_gradient[node.output.0] = node.inputs.iter().any(|input| needs_gradient[input.0]);
        if node.is_inserted && parameters.contains_key(&node.inputs[0]) {
            parameters.insert(node.output, node.inputs[0]);
        }
    }

    let mut gradients: Vec<Option<ValueId>> = vec![None; program.values.len()];
    for (index, term) in program.terms.clone().into_iter().enumerate() {
        if program.loss.includes(index) && needs_gradient[term.sum.0] {
            let (name, ty) =
                (format!("{}@GRAD", program[term.sum].name), program[term.sum].ty.clone());
            gradients[term.sum.0] = Some(program.add_value(&name, ty, Source::Seed(index)));
        }
    }
    if gradients.iter().all(Option::is_none) {
        return Err(ProgramError::NothingToTrain);
    }

    for (index, node) in forward.iter().enumerate().rev() {
        let Some(upstream) = gradients[node.output.0] else { continue };
        let wanted: Vec<_> = node.inputs.iter().map(|input| needs_gradient[input.0]).collect();
        let eager = node.op.with_gradients(&wanted);
        if let Some(op) = &eager {
            program.nodes[index].op = op.clone();
            program.nodes[index].inputs.push(upstream);
        }
        for (wrt, input) in node.inputs.iter().enumerate().filter(|(_, id)| needs_gradient[id.0]) {
            let parameter = parameters.get(input).copied();
            let mut site = Site { program: &mut program, forward: node, wrt, upstream, parameter };
            let mut gradient =
                if eager.is_some() { site.byproduct(index) } else { node.op.gradient(&mut site) };
            assert_eq!(site.ty(gradient), &site.wanted(), "the gradient of {}", node.op.name());
            if let Some(parameter) = parameter {
                site.accumulate(gradient, parameter, eager.is_some());
            } else if let Some(so_far) = gradients[input.0] {
                gradient = site.emit(Binary(Function::Add), &[so_far, gradient]);
            }
            gradients[parameter.unwrap_or(*input).0] = Some(gradient);
        }
    }

    let unreached = trained.into_iter().find(|id| gradients[id.0].is_none());
    match unreached.map(|id| program[id].name.clone()) {
        Some(name) => {
            Err(ProgramError::Parameter { name, cause: "the loss does not depend on it" })
        }
        None => Ok(program),
    }
}
