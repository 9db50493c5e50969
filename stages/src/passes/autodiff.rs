//! Reverse-mode differentiation.
//!
//! The order of every sum is fixed here, before any cut: a value with several readers gets explicit
//! adds, last reader first, and each use of a parameter gets an accumulator of its own.

use crate::ops::{Binary, Site, SumTo};
use crate::{Node, Program, ProgramError, Source, ValueId};
use std::collections::{HashMap, HashSet};
use sternwheel_kernels::{Binary as Function, DType};

/// Adds the ops that find the loss's gradient in every parameter that is not frozen.
pub fn differentiate(
    mut program: Program,
    frozen: &HashSet<String>,
) -> Result<Program, ProgramError> {
    let forward = program.nodes.clone();
    let trained = program
        .parameters()
        .filter(|&(id, value)| !frozen.contains(&value.name) && !program.is_constant(id));
    let trained: Vec<_> = trained.map(|(id, _)| id).collect();
    let mut parameters: HashMap<_, _> = trained.iter().map(|&id| (id, id)).collect();
    let mut needs_gradient = vec![false; program.values.len()];
    trained.iter().for_each(|id| needs_gradient[id.0] = true);
    for node in forward.iter().filter(|node| node.op.is_differentiable()) {
        needs_gradient[node.result().0] = node.inputs.iter().any(|input| needs_gradient[input.0]);
        if node.is_inserted && parameters.contains_key(&node.inputs[0]) {
            parameters.insert(node.result(), node.inputs[0]);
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
        let Some(upstream) = gradients[node.result().0] else { continue };
        let is_wanted = &Vec::from_iter(node.inputs.iter().map(|input| needs_gradient[input.0]));
        for (wrt, input) in node.inputs.iter().enumerate().filter(|&(wrt, _)| is_wanted[wrt]) {
            let (parameter, program) = (parameters.get(input).copied(), &mut program);
            let mut site =
                Site { program, forward: node, index, is_wanted, wrt, upstream, parameter };
            let mut gradient = node.op.gradient(&mut site);
            assert_eq!(site.ty(gradient), &site.wanted(), "the gradient of {}", node.op.name());
            if let Some(parameter) = parameter {
                accumulate(&mut site, gradient, parameter);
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

/// Makes `gradient` add to a new accumulator: directly if its op can, or else through a sum.
fn accumulate(site: &mut Site, gradient: ValueId, parameter: ValueId) {
    let makers = [site.program.nodes.len() - 1, site.index].map(|at| &site.program.nodes[at]);
    let adds_to_it = |node: &&Node| node.outputs.last() == Some(&gradient) && node.op.accumulates();
    let is_direct = gradient != site.upstream && makers.iter().any(adds_to_it);
    let total =
        if is_direct { gradient } else { site.emit(SumTo(site.wanted().dims), &[gradient]) };
    let value = &mut site.program.values[total.0];
    value.source = Source::Accumulator(parameter);
    value.ty.dtype = DType::F32;
}
