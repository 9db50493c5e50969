//! Mixed precision: a pass over the forward ops that inserts casts, by Paddle's rules.
//!
//! An activation is narrowed beside the op that makes it and widened beside the op that needs it,
//! so it crosses any cut in 16 bits. A parameter is cast afresh for each use, and its gradient
//! skips that cast and goes straight into the use's `f32` accumulator.

use crate::ops::{Autocast, Cast};
use crate::{Node, Program, Source, Type, ValueId};
use smallvec::smallvec;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use sternwheel_kernels::DType;

/// Paddle's two levels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    /// O1: products are in 16 bits, and parameters stay as they are.
    Products,
    /// O2: trained parameters other than tables are in 16 bits too, and so is nearly every op.
    Weights,
}

/// Makes a finished forward program compute in `narrow`. A frozen parameter has no master to keep
/// its value, so it stays as it is.
pub fn mix_precision(
    mut program: Program,
    narrow: DType,
    level: Level,
    frozen: &HashSet<String>,
) -> Program {
    let nodes = std::mem::take(&mut program.nodes);
    if level == Level::Weights {
        let lookups = nodes.iter().filter(|node| node.op.autocast() == Autocast::Table);
        let tables: HashSet<_> = lookups.map(|node| node.inputs[0]).collect();
        for (index, value) in program.values.iter_mut().enumerate() {
            let stays = tables.contains(&ValueId(index)) || frozen.contains(&value.name);
            if matches!(value.source, Source::Parameter(_)) && !stays {
                value.ty.dtype = narrow;
            }
        }
    }
    let mut makers: HashMap<ValueId, Node> = HashMap::new();
    let mut narrowed: HashMap<ValueId, ValueId> = HashMap::new();
    for mut node in nodes {
        let mut floats = program
            .types(&node.inputs)
            .into_iter()
            .map(|ty| ty.dtype)
            .filter(|dtype| dtype.is_float());
        let is_mixed = floats.next().is_some_and(|first| floats.any(|dtype| dtype != first));
        let target = match (node.op.autocast(), level) {
            (Autocast::Narrow, _) => Some(narrow),
            (Autocast::Wide, _) => Some(DType::F32),
            (Autocast::Follow, Level::Products) => is_mixed.then_some(DType::F32),
            (Autocast::Follow, Level::Weights) => is_mixed.then_some(narrow),
            (Autocast::Table, _) => None,
        };
        for index in 0..node.inputs.len() {
            let (input, dtype) = (node.inputs[index], program[node.inputs[index]].ty.dtype);
            let Some(target) = target.filter(|&target| dtype.is_float() && target != dtype) else {
                continue;
            };
            node.inputs[index] = match makers.get(&input).filter(|_| target == narrow) {
                Some(maker) => *narrowed
                    .entry(input)
                    .or_insert_with(|| cast(&mut program, input, target, maker)),
                None => cast(&mut program, input, target, &node),
            };
        }
        let ty = node.op.infer(&program.types(&node.inputs)).expect("casts keep an op well typed");
        program.values[node.result().0].ty = ty;
        makers.insert(node.result(), node.clone());
        program.nodes.push(node);
    }
    program.nodes.sort_by_key(|node| node.anchor);
    program
}

/// The part of a cast's name that says what it is to, as Paddle spells it.
pub(crate) fn cast_name(value: &str, to: DType) -> String {
    let to = to.to_string();
    format!("{value}.cast_{}", to.strip_prefix('f').map_or(to.clone(), |bits| format!("fp{bits}")))
}

fn cast(program: &mut Program, value: ValueId, to: DType, beside: &Node) -> ValueId {
    let (name, ty) =
        (cast_name(&program[value].name, to), Type::new(to, program[value].ty.dims.clone()));
    let output = program.add_value(&name, ty, Source::Computed);
    program.nodes.push(Node {
        op: Arc::new(Cast(to)),
        inputs: vec![value],
        outputs: smallvec![output],
        is_inserted: true,
        ..*beside
    });
    output
}
