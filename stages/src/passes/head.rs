//! Divides a language model's head among the sections that a cut has left its classes in.
//!
//! Today's vocabularies make the head more work than a stage's share (Yeung and others, "Balancing Pipeline
//! Parallelism with Vocabulary Parallelism", 2025). The last section finds its gradients in the forward pass, as a
//! whole head does. The earlier ones find their logits again in the backward pass, and so keep none.

use crate::ir::{UpdateNode, UpdateOp};
use crate::ops::{HeadBlock, LinearCrossEntropy, Reshape};
use crate::{Dim, Node, Program, Role, Source, Type, ValueId};
use smallvec::{SmallVec, smallvec};
use std::ops::Range;
use std::sync::Arc;
use sternwheel_kernels::{DType, Head};

/// The layers among which a head's classes can be cut.
#[derive(Clone, Debug)]
pub struct HeadLayers {
    /// The last is the head itself.
    pub layers: Range<usize>,
    /// Each one's share of its work.
    pub shares: Vec<f64>,
    /// What a part costs before a cut, in the forward pass, beside its whole cost again in the backward pass.
    pub forward_share: f64,
}

/// Each head that has blocks before it, and those.
fn divisible(program: &Program) -> impl Iterator<Item = (&Node, Vec<(&Node, Range<usize>)>)> {
    let mut blocks = Vec::new();
    program.layers().filter_map(move |node| match node.op_as::<HeadBlock>() {
        Some(HeadBlock(classes)) => {
            blocks.push((node, classes.clone()));
            None
        }
        None => Some((node, std::mem::take(&mut blocks))).filter(|found| !found.1.is_empty()),
    })
}

/// Those of each head that can be divided.
pub fn heads(program: &Program) -> Vec<HeadLayers> {
    let describe = |(head, blocks): (&Node, Vec<(&Node, Range<usize>)>)| {
        let classes = program[head.inputs[1]].ty.fixed_shape()[0];
        let own = blocks
            .iter()
            .map(|block| block.1.len())
            .chain([classes - blocks[blocks.len() - 1].1.end]);
        HeadLayers {
            layers: blocks[0].0.anchor..head.anchor + 1,
            shares: own.map(|len| len as f64 / classes as f64).collect(),
            forward_share: 1.0 / head.op_as().map_or(1, LinearCrossEntropy::products) as f64,
        }
    };
    divisible(program).map(describe).collect()
}

/// One earlier section's classes, with the last of its blocks.
type Part = (Node, Range<usize>);

pub(super) fn divide_heads(program: &mut Program) {
    let parts = |(head, blocks): (&Node, Vec<(&Node, Range<usize>)>)| {
        let runs = blocks.chunk_by(|one, other| one.0.section == other.0.section);
        let earlier = runs.filter(|run| run[0].0.section != head.section);
        let part = |run: &[(&Node, Range<usize>)]| {
            let (last, classes) = &run[run.len() - 1];
            (
                Node { is_inserted: true, block: None, ..(*last).clone() },
                run[0].1.start..classes.end,
            )
        };
        (head.clone(), Vec::from_iter(earlier.map(part)))
    };
    for (head, parts) in
        Vec::from_iter(divisible(program).map(parts).filter(|found| !found.1.is_empty()))
    {
        let op = head.op_as::<LinearCrossEntropy>().expect("blocks stand before a head").clone();
        Division { program, op, head }.divide(&parts);
    }
}

struct Division<'a> {
    program: &'a mut Program,
    /// As they were.
    head: Node,
    op: LinearCrossEntropy,
}

impl Division<'_> {
    fn position(&self, result: ValueId) -> usize {
        self.program.nodes.iter().position(|node| node.result() == result).expect("an op makes it")
    }

    /// A value of the same kind as another.
    fn another(&mut self, like: ValueId) -> ValueId {
        let like = self.program[like].clone();
        self.program.add_value(&like.name, like.ty, like.source)
    }

    fn tally(&mut self) -> ValueId {
        let dims = self.program[self.head.inputs[2]]
            .ty
            .dims
            .iter()
            .copied()
            .chain([Dim::Fixed(Head::TALLY)]);
        let (name, ty) = (
            format!("{}@TALLY", self.program[self.head.result()].name),
            Type::new(DType::F32, dims),
        );
        self.program.add_value(&name, ty, Source::Computed)
    }

    fn divide(mut self, parts: &[Part]) {
        let (mut tally, mut operands) = (None, Vec::new());
        for (block, own) in parts {
            let (mut weight, mut nodes) = (self.head.inputs[1], Vec::new());
            // In mixed precision, each use has a cast of its own.
            if self.program[weight].source == Source::Computed {
                let cast = self.program.nodes[self.position(weight)].clone();
                weight = self.another(weight);
                nodes.push(Node {
                    op: cast.op,
                    inputs: cast.inputs,
                    outputs: smallvec![weight],
                    ..block.clone()
                });
            }
            let (given, new) = (vec![block.result(), weight, self.head.inputs[2]], self.tally());
            let op = Arc::new(LinearCrossEntropy {
                own: Some(own.clone()),
                gradients: [false; 2],
                ..self.op.clone()
            });
            let inputs = given.iter().copied().chain(tally.replace(new)).collect();
            nodes.push(Node { op, inputs, outputs: smallvec![new], ..block.clone() });
            let after = self.position(block.result()) + 1;
            self.program.nodes.splice(after..after, nodes);
            operands.push(given);
        }
        let (at, classes) = (
            self.position(self.head.result()),
            self.program[self.head.inputs[1]].ty.fixed_shape()[0],
        );
        let last = &mut self.program.nodes[at];
        last.op = Arc::new(LinearCrossEntropy {
            own: Some(parts[parts.len() - 1].1.end..classes),
            ..self.op.clone()
        });
        last.inputs.insert(3, tally.expect("there is a part"));
        if self.op.gradients.contains(&true) {
            self.go_back(at, parts, operands);
        }
    }

    /// Adds the earlier parts' gradients, in place of the op that hands on the whole head's.
    fn go_back(&mut self, at: usize, parts: &[Part], operands: Vec<Vec<ValueId>>) {
        let ([finds_x, finds_weight], outputs) = (self.op.gradients, self.head.outputs.clone());
        let (of_x, of_weight) =
            (finds_x.then(|| outputs[1]), finds_weight.then(|| outputs[outputs.len() - 1]));
        let tally = self.tally();
        self.program.nodes[at].outputs.insert(1 + usize::from(finds_x), tally);
        let handing =
            self.program.nodes.iter().position(|node| of_x.is_some_and(|own| node.inputs == [own]));
        let whole = handing.map(|at| self.program.nodes.remove(at).result());
        of_x.inspect(|own| self.program.values[own.0].ty.dtype = DType::F32);

        // Only a backward op's result can go to an earlier section.
        let mut nodes = Vec::new();
        let [mut so_far, tally] = [of_x, Some(tally)].map(|value| {
            let (value, sent) = (value?, self.another(value?));
            let op = Arc::new(Reshape(self.program[value].ty.dims.clone()));
            nodes.push(Node {
                op,
                inputs: vec![value],
                outputs: smallvec![sent],
                role: Role::InputGradient,
                ..self.head.clone()
            });
            Some(sent)
        });
        for (number, ((block, own), mut inputs)) in parts.iter().zip(operands).enumerate().rev() {
            inputs.extend(tally.into_iter().chain([self.head.inputs[3]]).chain(so_far));
            so_far = if number == 0 { whole } else { so_far.map(|like| self.another(like)) };
            let outputs = SmallVec::from_iter(
                so_far.into_iter().chain(of_weight.map(|like| self.accumulator(like))),
            );
            let op = Arc::new(LinearCrossEntropy { own: Some(own.clone()), ..self.op.clone() });
            nodes.push(Node {
                op,
                inputs,
                outputs,
                role: Role::InputGradient,
                is_inserted: false,
                ..block.clone()
            });
        }
        let at = handing
            .unwrap_or(self.program.nodes.partition_point(|node| node.role == Role::Forward));
        self.program.nodes.splice(at..at, nodes);
    }

    /// One more use of the weight, as with a tie. Its other classes stay zero, so the sum changes no bit.
    fn accumulator(&mut self, like: ValueId) -> ValueId {
        let own = self.another(like);
        let at = self
            .program
            .updates
            .iter()
            .position(|node| node.inputs.contains(&like))
            .expect("it is updated");
        if !matches!(self.program.updates[at].op, UpdateOp::SumUses) {
            let (name, ty) =
                (format!("{}.sum", self.program[like].name), self.program[like].ty.clone());
            let output = self.program.add_value(&name, ty, Source::Computed);
            let readers = self.program.updates.iter_mut().flat_map(|node| &mut node.inputs);
            readers.filter(|input| **input == like).for_each(|input| *input = output);
            let sum = UpdateNode {
                op: UpdateOp::SumUses,
                inputs: vec![like],
                output,
                ..self.program.updates[at].clone()
            };
            self.program.updates.insert(at, sum);
        }
        self.program.updates[at].inputs.push(own);
        own
    }
}
