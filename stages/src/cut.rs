//! Divides a program into sections.
//!
//! A section is a run of forward ops, with the backward ops that follow them and the updates of the
//! parameters that it reads first. The automatic cut makes the costliest section as cheap as it can
//! be, and among cuts nearly as good takes the one that sends the fewest bytes.

use crate::ops::Operands;
use crate::{Dims, Node, Program, Role, Source};
use std::cmp::Ordering;

/// Costs are compared at one fixed size, so that the cut does not depend on the data.
const TYPICAL: Dims = Dims { batch: 32, sequence: 128 };

/// How much costlier the slowest section may become for the sake of less traffic.
const SLACK: f64 = 1.03;

/// Where sections start.
#[derive(Clone, Copy, Debug)]
pub enum Cut<'a> {
    /// This many, balanced by cost. Fewer than the guards merges them; more subdivides them.
    Balanced(usize),
    /// At the ops whose results have these names, and at the first op.
    At(&'a [String]),
}

/// Why a program cannot be cut as asked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum CutError {
    #[error("this model can be cut into at most {most} stages, not {asked}")]
    TooMany { asked: usize, most: usize },
    #[error("the model has no layer `{name}`; it has {}", .known.join(", "))]
    UnknownLayer { name: String, known: Vec<String> },
    #[error("`{0}` is the first layer, or is not after the layer listed before it")]
    OutOfOrder(String),
}

/// Gives each op its section.
pub fn cut(mut program: Program, cut: Cut) -> Result<Program, CutError> {
    let starts = match cut {
        Cut::Balanced(count) => balanced(&program, count)?,
        Cut::At(names) => named(&program, names)?,
    };
    let mut first_readers = vec![0; program.values.len()];
    for node in program.nodes.iter_mut().rev() {
        node.section = starts.partition_point(|&start| start <= node.anchor);
        if node.role == Role::Forward {
            node.inputs.iter().for_each(|input| first_readers[input.0] = node.section);
        }
    }
    for node in &mut program.updates {
        node.section = node.parameter.map_or(0, |parameter| first_readers[parameter.0]);
    }
    Ok(program)
}

/// The user's own ops, by anchor.
fn layers(program: &Program) -> Vec<&Node> {
    program.nodes.iter().filter(|node| node.role == Role::Forward && !node.is_inserted).collect()
}

/// The first op of every section but the first, here and below.
fn named(program: &Program, names: &[String]) -> Result<Vec<usize>, CutError> {
    let layers = layers(program).into_iter().map(|node| &program[node.output].name);
    let mut starts = Vec::new();
    for name in names {
        let start = layers.clone().position(|layer| layer == name).ok_or_else(|| {
            CutError::UnknownLayer { name: name.clone(), known: layers.clone().cloned().collect() }
        })?;
        if start <= starts.last().copied().unwrap_or(0) {
            return Err(CutError::OutOfOrder(name.clone()));
        }
        starts.push(start);
    }
    Ok(starts)
}

/// A place where a section may start or end.
struct Border {
    op: usize,
    cost_before: f64,
    bytes_across: f64,
    /// No section may span it.
    required: bool,
}

fn borders(program: &Program, sections: usize) -> Vec<Border> {
    let forward = layers(program);
    let mut costs = vec![0.0; forward.len()];
    for node in &program.nodes {
        costs[node.anchor] += node.op.cost(&Operands::of(program, node, TYPICAL)) as f64;
    }
    // A value crosses every border between its first appearance and its last reader.
    let mut spans = vec![None; program.values.len()];
    for node in program.nodes.iter().filter(|node| node.role == Role::Forward) {
        for value in node.inputs.iter().chain([&node.output]) {
            spans[value.0].get_or_insert((node.anchor, node.anchor)).1 = node.anchor;
        }
    }
    let mut byte_changes = vec![0.0; forward.len()];
    for (value, span) in program.values.iter().zip(spans) {
        if let Some((first, last)) = span.filter(|_| value.source != Source::Input) {
            let bytes = TYPICAL.count(&value.ty.dims) as f64 * value.ty.dtype.size() as f64;
            byte_changes[first] += bytes;
            byte_changes[last] -= bytes;
        }
    }

    let against_guards = sections.cmp(&program.guard_count());
    let mut borders = vec![Border { op: 0, cost_before: 0.0, bytes_across: 0.0, required: true }];
    let (mut cost_before, mut bytes_across) = (0.0, 0.0);
    for op in 1..=forward.len() {
        cost_before += costs[op - 1];
        bytes_across += byte_changes[op - 1];
        let next = forward.get(op);
        let guarded = next.is_none_or(|next| next.guard != forward[op - 1].guard);
        // A reshape or a score's final sum is too slight to start a section.
        let is_sum =
            |node: &Node| node.inputs.len() == 1 && program[node.output].ty.dims.is_empty();
        let substantial = next.is_some_and(|next| !next.op.is_alias() && !is_sum(next));
        if guarded || (substantial && against_guards == Ordering::Greater) {
            let required = guarded && against_guards != Ordering::Less;
            borders.push(Border { op, cost_before, bytes_across, required });
        }
    }
    borders
}

fn balanced(program: &Program, sections: usize) -> Result<Vec<usize>, CutError> {
    let borders = borders(program, sections);
    if sections >= borders.len() {
        return Err(CutError::TooMany { asked: sections, most: borders.len() - 1 });
    }
    let (slowest, _) = best_path(&borders, sections, |before, cost, _, best| {
        (cost <= best).then_some(before.max(cost))
    });
    let (_, path) = best_path(&borders, sections, |before, cost, start, _| {
        (cost <= slowest * SLACK).then_some(before + start.bytes_across)
    });
    Ok(path.into_iter().map(|border| borders[border].op).collect())
}

/// The way through the borders, in exactly `sections` hops, with the lowest score.
///
/// `extend(score so far, section's cost, its start, best score yet at its end)` scores one more
/// section. `None` rules it out, and every longer one with the same end.
fn best_path(
    borders: &[Border],
    sections: usize,
    extend: impl Fn(f64, f64, &Border, f64) -> Option<f64>,
) -> (f64, Vec<usize>) {
    // For each number of hops and each border: the best score, and the border before.
    let mut table = vec![vec![(f64::INFINITY, 0); borders.len()]; sections + 1];
    table[0][0].0 = 0.0;
    for hops in 1..=sections {
        for end in 1..borders.len() {
            for start in (0..end).rev() {
                let cost = borders[end].cost_before - borders[start].cost_before;
                let (before, best) = (table[hops - 1][start].0, table[hops][end].0);
                let Some(score) = extend(before, cost, &borders[start], best) else { break };
                if score < best {
                    table[hops][end] = (score, start);
                }
                if borders[start].required {
                    break;
                }
            }
        }
    }
    let mut path = vec![borders.len() - 1];
    for hops in (2..=sections).rev() {
        path.push(table[hops][path[path.len() - 1]].1);
    }
    (table[sections][path[0]].0, path[1..].iter().rev().copied().collect())
}
