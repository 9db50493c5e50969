//! Trades time for memory: a block's backward pass starts by running its forward ops again.
//!
//! This pass follows the cut, and takes each section's part of a block by itself, so nothing more
//! crosses between sections. The same ops meet the same operands, so no bit changes.

use crate::{Node, Program, Role, Source, ValueId};
use std::collections::{BTreeSet, HashMap};

/// A block's number, and a section's.
fn part(node: &Node) -> Option<(usize, usize)> {
    Some((node.block?, node.section))
}

/// Makes blocks keep only what they were given, and what they gave to others. In each section, that
/// is done to the layers before its own of `ends`.
pub fn recompute_blocks(mut program: Program, ends: &[usize]) -> Program {
    let part = |node: &Node| part(node).filter(|_| node.anchor < ends[node.section]);
    let nodes = std::mem::take(&mut program.nodes);
    let (forward, backward) =
        nodes.split_at(nodes.partition_point(|node| node.role == Role::Forward));
    // What is made from weights alone does not grow with the microbatches in flight.
    let is_activation =
        |node: &Node| part(node).is_some() && program[node.result()].ty.is_batched();
    let numbered = forward.iter().enumerate().filter(|(_, node)| is_activation(node));
    let mut inner: HashMap<_, _> = numbered.map(|(at, node)| (node.result(), at)).collect();
    for reader in forward {
        for input in &reader.inputs {
            if inner.get(input).is_some_and(|&maker| part(&forward[maker]) != part(reader)) {
                inner.remove(input);
            }
        }
    }

    program.nodes = forward.to_vec();
    let mut again: HashMap<ValueId, ValueId> = HashMap::new();
    for node in backward {
        // Each is made just before its first reader, in the order in which it first was.
        let (mut missing, mut pending) = (BTreeSet::new(), node.inputs.clone());
        while let Some(value) = pending.pop() {
            if let Some(&maker) = inner.get(&value)
                && !again.contains_key(&value)
                && missing.insert(maker)
            {
                pending.extend(&forward[maker].inputs);
            }
        }
        for maker in missing.into_iter().map(|at| &forward[at]) {
            let (name, ty) = (
                format!("{}@AGAIN", program[maker.result()].name),
                program[maker.result()].ty.clone(),
            );
            again.insert(maker.result(), program.add_value(&name, ty, Source::Computed));
            program.nodes.push(Node { role: Role::Recompute, ..renamed(maker, &again) });
        }
        program.nodes.push(renamed(node, &again));
    }
    program
}

fn renamed(node: &Node, names: &HashMap<ValueId, ValueId>) -> Node {
    let rename = |value: &ValueId| *names.get(value).unwrap_or(value);
    Node {
        inputs: node.inputs.iter().map(rename).collect(),
        outputs: node.outputs.iter().map(rename).collect(),
        ..node.clone()
    }
}
