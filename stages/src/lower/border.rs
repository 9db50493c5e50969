//! What each section receives, sends and is lent.

use super::place::Place;
use crate::{ParameterSpec, Program, Role, Signature, Source, Usage, ValueId};
use foldhash::{HashMap, HashSet, HashSetExt};

#[derive(Clone, Default)]
pub struct Border {
    /// The section's ops, as indices into the program's.
    pub nodes: Vec<usize>,
    pub signature: Signature,
    /// The values that live outside the section's own memory.
    pub places: HashMap<ValueId, Place>,
    pub forward_sends: Vec<ValueId>,
    pub backward_sends: Vec<ValueId>,
}

pub fn borders(program: &Program) -> Vec<Border> {
    let mut borders: Vec<Border> =
        (0..program.section_count()).map(|_| Border::default()).collect();
    let producers: HashMap<_, _> = program
        .nodes
        .iter()
        .flat_map(|node| node.outputs.iter().map(move |&output| (output, node)))
        .collect();
    let mut sent = HashSet::new();
    for (index, node) in program.nodes.iter().enumerate() {
        borders[node.section].nodes.push(index);
        for &input in &node.inputs {
            let producer = producers.get(&input);
            if producer.is_some_and(|producer| producer.section == node.section) {
                continue;
            }
            let is_forward = producer.is_none_or(|producer| producer.role == Role::Forward);
            borders[node.section].admit(program, input, is_forward);
            if let Some(producer) = producer.filter(|_| sent.insert(input)) {
                borders[producer.section].send(program, input, is_forward);
            }
        }
    }
    // Accumulators are numbered in program order. Those of one op were made last use first.
    let accumulators = program.values().filter_map(|(id, value)| match value.source {
        Source::Accumulator(parameter) => Some((producers[&id], id, parameter)),
        _ => None,
    });
    let mut accumulators = Vec::from_iter(accumulators);
    accumulators.sort_by_key(|&(node, id, _)| (node.anchor, std::cmp::Reverse(id)));
    for (node, id, parameter) in accumulators {
        let is_sparse =
            node.inputs.iter().any(|&input| matches!(program[input].source, Source::Rows(_)));
        let usage = if is_sparse { Usage::Sparse } else { Usage::Dense };
        borders[node.section].add_accumulator(parameter, id, usage);
    }
    if let Some(result) = program.result {
        borders[producers[&result].section].send(program, result, true);
    }
    for (index, term) in program.terms.iter().enumerate() {
        let border = &mut borders[producers[&term.sum].section];
        border.signature.terms.push(index);
        border.places.insert(term.sum, Place::Sum(index));
    }
    borders
}

impl Border {
    /// Gives a place to a value that comes from outside.
    fn admit(&mut self, program: &Program, id: ValueId, is_forward: bool) {
        if let Source::Rows(table) = program[id].source {
            self.places.insert(id, Place::Rows(self.position(table)));
        }
        let (value, signature) = (&program[id], &mut self.signature);
        self.places.entry(id).or_insert_with(|| match value.source {
            Source::Seed(term) => Place::Seed(term),
            Source::Parameter(_) => {
                let (name, shape) = (value.name.clone(), value.ty.fixed_shape());
                signature.parameters.push(ParameterSpec {
                    name,
                    dtype: value.ty.dtype,
                    shape,
                    uses: Vec::new(),
                });
                Place::Weight(signature.parameters.len() - 1)
            }
            _ if is_forward => {
                signature.forward.receives.push(value.name.clone());
                Place::Input(signature.forward.receives.len() - 1)
            }
            _ => {
                signature.backward.receives.push(value.name.clone());
                Place::Gradient(signature.backward.receives.len() - 1)
            }
        });
    }

    fn send(&mut self, program: &Program, id: ValueId, is_forward: bool) {
        let (ports, sends) = match is_forward {
            true => (&mut self.signature.forward, &mut self.forward_sends),
            false => (&mut self.signature.backward, &mut self.backward_sends),
        };
        ports.sends.push(program[id].name.clone());
        sends.push(id);
    }

    /// Where the signature lists a parameter that has a gradient here.
    fn position(&self, parameter: ValueId) -> usize {
        let Place::Weight(index) = self.places[&parameter] else {
            unreachable!("a gradient is in the section of the op that read the parameter")
        };
        index
    }

    fn add_accumulator(&mut self, parameter: ValueId, accumulator: ValueId, usage: Usage) {
        let index = self.position(parameter);
        let uses = &mut self.signature.parameters[index].uses;
        self.places.insert(accumulator, Place::Accumulator(index, uses.len()));
        uses.push(usage);
    }
}
