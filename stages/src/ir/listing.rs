//! A program as people and scripts read it.

use super::ops::Operands;
use crate::{Dims, Node, Program, Role, Source, ValueId};
use serde::Serialize;
use std::collections::HashSet;
use std::fmt;

/// One op of any role.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Listed<'a> {
    pub name: &'a str,
    pub attributes: String,
    pub role: Role,
    pub section: usize,
    pub inputs: &'a [ValueId],
    pub outputs: Vec<ValueId>,
}

/// Every op, in program order.
pub fn list(program: &Program) -> impl Iterator<Item = Listed<'_>> {
    let passes = program.nodes.iter().map(|node| Listed {
        name: node.op.name(),
        attributes: node.op.attributes(),
        role: node.role,
        section: node.section,
        inputs: &node.inputs,
        outputs: node.outputs.to_vec(),
    });
    passes.chain(program.updates.iter().map(|node| Listed {
        name: node.op.name(),
        attributes: node.op.attributes(),
        role: Role::Update,
        section: node.section,
        inputs: &node.inputs,
        outputs: vec![node.output],
    }))
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        serde::Serialize::serialize(self, f)
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_sections(f, |_| true)
    }
}

impl Program {
    /// All that decides what it computes: its listing, and each op's kernel and place.
    pub fn fingerprint(&self) -> impl Serialize {
        let kernel = |node: &Node| node.op.lower(&Operands::of(self, node, Dims::TYPICAL));
        let nodes =
            self.nodes.iter().map(|node| (kernel(node), node.anchor, node.guard, node.block));
        (self.to_string(), Vec::from_iter(nodes))
    }

    /// Lists the ops of some sections, after the inputs and parameters that are not the others' alone.
    pub fn write_sections(
        &self,
        f: &mut fmt::Formatter<'_>,
        is_shown: impl Fn(usize) -> bool,
    ) -> fmt::Result {
        let (mut ops, others): (Vec<_>, Vec<_>) = list(self).partition(|op| is_shown(op.section));
        let [read, elsewhere] = [&ops, &others]
            .map(|ops| HashSet::<&ValueId>::from_iter(ops.iter().flat_map(|op| op.inputs)));
        for (_, value) in
            self.values().filter(|(id, _)| read.contains(id) || !elsewhere.contains(id))
        {
            match value.source {
                Source::Input => writeln!(f, "input      {}: {}", value.name, value.ty)?,
                Source::Parameter(_) => writeln!(f, "parameter  {}: {}", value.name, value.ty)?,
                _ => {}
            }
        }

        ops.sort_by_key(|op| op.section);
        for section in ops.chunk_by(|a, b| a.section == b.section) {
            writeln!(f, "\nsection {}", section[0].section)?;
            for op in section {
                let result = |&id: &ValueId| format!("{}: {}", self[id].name, self[id].ty);
                let outputs: Vec<_> = op.outputs.iter().map(result).collect();
                let sign = if matches!(self[op.outputs[0]].source, Source::Accumulator(_)) {
                    "+="
                } else {
                    "="
                };
                let inputs: Vec<_> = op.inputs.iter().map(|&id| self[id].name.as_str()).collect();
                write!(f, "  {:15}  {} {sign} ", op.role, outputs.join(", "))?;
                match op.attributes.as_str() {
                    "" => writeln!(f, "{}({})", op.name, inputs.join(", "))?,
                    attributes => writeln!(f, "{}({}; {attributes})", op.name, inputs.join(", "))?,
                }
            }
        }
        Ok(())
    }
}
