//! Divides a program into sections.
//!
//! A section is a run of forward ops, with the backward ops that follow them and the updates of the
//! parameters that it reads first. The automatic cut makes the costliest section as cheap as it can
//! be, and among cuts nearly as good takes the one that sends the fewest bytes.

use super::head::{HeadLayers, divide_heads, heads};
use crate::ops::{HeadBlock, Operands};
use crate::{Dims, Node, Program, Role, Source};
use std::cmp::Ordering;
use std::collections::VecDeque;

/// How much costlier the slowest section may become for the sake of less traffic.
const SLACK: f64 = 1.03;
/// How much costlier than a stage's share a head must be, to make up for more work and another copy of its weight.
const DIVIDING_GAIN: f64 = 1.15;

/// Where sections start.
#[derive(Clone, Copy, Debug)]
pub enum Cut<'a> {
    /// This many, balanced by cost. Fewer than the guards merges them; more subdivides them.
    Balanced(usize),
    /// The same with a cost for each layer, in place of the ops' own.
    Weighed(usize, &'a [f64]),
    /// At the ops whose results have these names, or else at the first that the user named `NAME.…`.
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

/// The first layer of every section but the first. Layers are the user's ops, counted in order.
/// `sharers` is as for [`borders`].
pub fn starts(program: &Program, cut: Cut, sharers: usize) -> Result<Vec<usize>, CutError> {
    match cut {
        Cut::Balanced(count) => balanced(program, count, sharers, &costs(program)),
        Cut::Weighed(count, costs) => balanced(program, count, sharers, costs),
        Cut::At(names) => named(program, names),
    }
}

/// Gives each op its section.
pub fn cut(mut program: Program, starts: &[usize]) -> Program {
    for node in &mut program.nodes {
        node.section = starts.partition_point(|&start| start <= node.anchor);
    }
    divide_heads(&mut program);
    let mut first_readers = vec![0; program.values.len()];
    for node in program.nodes.iter().rev().filter(|node| node.role == Role::Forward) {
        node.inputs.iter().for_each(|input| first_readers[input.0] = node.section);
    }
    for node in &mut program.updates {
        node.section = node.parameter.map_or(0, |parameter| first_readers[parameter.0]);
    }
    program
}

/// The name of each layer's result.
pub fn layer_names(program: &Program) -> Vec<&str> {
    program.layers().map(|node| program[node.result()].name.as_str()).collect()
}

fn named(program: &Program, names: &[String]) -> Result<Vec<usize>, CutError> {
    let results = Vec::from_iter(program.layers().map(|node| node.result()));
    let mut starts = Vec::new();
    for name in names {
        let prefix = format!("{name}.");
        let is_inside =
            |id| program.named.contains_key(id) && program[*id].name.starts_with(&prefix);
        let exact = results.iter().find(|&&id| program[id].name == *name);
        let found = exact.or_else(|| results.iter().find(|&id| is_inside(id)));
        let first = found.map(|id| program.named.get(id).unwrap_or(id));
        let start = results.iter().position(|id| Some(id) == first).ok_or_else(|| {
            let known = layer_names(program).into_iter().map(Into::into).collect();
            CutError::UnknownLayer { name: name.clone(), known }
        })?;
        if start <= starts.last().copied().unwrap_or(0) {
            return Err(CutError::OutOfOrder(name.clone()));
        }
        starts.push(start);
    }
    Ok(starts)
}

/// A place where a section may start or end.
#[derive(Clone, Copy, Debug)]
pub struct Border {
    /// The layer after it.
    pub layer: usize,
    /// Whether no section may span it.
    pub required: bool,
}

fn costs(program: &Program) -> Vec<f64> {
    let mut costs = vec![0.0; program.layers().count()];
    for node in &program.nodes {
        costs[node.anchor] += node.op.cost(&Operands::of(program, node, Dims::TYPICAL)) as f64;
    }
    for HeadLayers { layers, shares, .. } in heads(program) {
        let whole = costs[layers.end - 1];
        layers.zip(shares).for_each(|(layer, share)| costs[layer] = share * whole);
    }
    costs
}

/// For each layer, and for the program's end, the bytes of the chosen values that cross just before it.
pub fn bytes_across(program: &Program, dims: Dims, is_chosen: fn(Source) -> bool) -> Vec<f64> {
    // A value crosses every border between its first appearance and its last reader.
    let mut spans = vec![None; program.values.len()];
    for node in program.nodes.iter().filter(|node| node.role == Role::Forward) {
        for value in node.inputs.iter().chain(&node.outputs[..1]) {
            spans[value.0].get_or_insert((node.anchor, node.anchor)).1 = node.anchor;
        }
    }
    let mut across = vec![0.0; program.layers().count() + 1];
    for (value, span) in program.values.iter().zip(spans) {
        if let Some((first, last)) = span.filter(|_| is_chosen(value.source)) {
            let bytes = dims.count(&value.ty.dims) as f64 * value.ty.dtype.size() as f64;
            across[first + 1] += bytes;
            across[last + 1] -= bytes;
        }
    }
    (1..across.len()).for_each(|layer| across[layer] += across[layer - 1]);
    across
}

/// The borders that a cut into this many sections may use, with the program's start and end. Those inside a
/// head count only if that is too much for one of `sharers` stages.
pub fn borders(program: &Program, sections: usize, sharers: usize) -> Vec<Border> {
    let (mut whole, costs) = (heads(program), costs(program));
    let share = costs.iter().sum::<f64>() / sharers as f64;
    whole.retain(|head| costs[head.layers.clone()].iter().sum::<f64>() <= share * DIVIDING_GAIN);
    let forward = Vec::from_iter(program.layers());
    let against_guards = sections.cmp(&program.guard_count());
    let mut borders = vec![Border { layer: 0, required: true }];
    for op in 1..=forward.len() {
        let next = forward.get(op);
        let guarded = next.is_none_or(|next| next.guard != forward[op - 1].guard);
        // A reshape or a score's final sum is too slight to start a section.
        let is_sum =
            |node: &Node| node.inputs.len() == 1 && program[node.result()].ty.dims.is_empty();
        let substantial = next.is_some_and(|next| {
            !next.op.is_alias() && !is_sum(next) || next.op_as::<HeadBlock>().is_some()
        });
        let is_inside =
            whole.iter().any(|head| head.layers.contains(&op) && head.layers.start != op);
        if guarded || (substantial && !is_inside && against_guards == Ordering::Greater) {
            let required = next.is_none() || (guarded && against_guards != Ordering::Less);
            borders.push(Border { layer: op, required });
        }
    }
    borders
}

fn balanced(
    program: &Program,
    sections: usize,
    sharers: usize,
    costs: &[f64],
) -> Result<Vec<usize>, CutError> {
    let (borders, mut costs) = (borders(program, sections, sharers), costs.to_vec());
    let even = costs.iter().sum::<f64>() / sections as f64;
    let is_divisible =
        |head: &HeadLayers| borders.iter().any(|border| border.layer + 1 == head.layers.end);
    for HeadLayers { layers, forward_share, .. } in heads(program).into_iter().filter(is_divisible)
    {
        // What the last section cannot take of a head costs more in another.
        let mut left = even * DIVIDING_GAIN;
        for cost in costs[layers].iter_mut().rev() {
            left -= *cost;
            *cost *= if left < 0.0 { 1.0 + forward_share } else { 1.0 };
        }
    }
    if sections >= borders.len() {
        return Err(CutError::TooMany { asked: sections, most: borders.len() - 1 });
    }
    let mut before = vec![0.0];
    costs.iter().for_each(|cost| before.push(before[before.len() - 1] + cost));
    let before = Vec::from_iter(borders.iter().map(|border| before[border.layer]));
    let limit = least_slowest(&borders, &before, sections) * SLACK;
    let across = bytes_across(program, Dims::TYPICAL, |source| source != Source::Input);
    let path = thinnest_path(&borders, &before, &across, sections, limit);
    Ok(path.into_iter().map(|border| borders[border].layer).collect())
}

/// The cost of the slowest section in the best cut. `before` is the cost up to each border.
fn least_slowest(borders: &[Border], before: &[f64], sections: usize) -> f64 {
    // Any cut into fewer sections can be cut further, so it is enough to fill each in turn.
    let fits = |limit: f64| {
        let (mut start, mut count) = (0, 0);
        for end in 1..borders.len() {
            if end == 1 || borders[end - 1].required || before[end] - before[start] > limit {
                (start, count) = (end - 1, count + 1);
            }
            if count > sections || before[end] - before[start] > limit {
                return false;
            }
        }
        true
    };
    // Positive floats are in the order of their bits, so this finds the very number.
    let (mut low, mut high) = (0, f64::INFINITY.to_bits());
    while low < high {
        let middle = low.midpoint(high);
        (low, high) = if fits(f64::from_bits(middle)) { (low, middle) } else { (middle + 1, high) };
    }
    f64::from_bits(low)
}

/// The inner borders of the cut that sends the fewest bytes, with no section's cost above `limit`.
fn thinnest_path(
    borders: &[Border],
    before: &[f64],
    across: &[f64],
    sections: usize,
    limit: f64,
) -> Vec<usize> {
    // For each number of hops and each border: the fewest bytes, and the border before.
    let mut table = vec![vec![(f64::INFINITY, 0); borders.len()]; sections + 1];
    table[0][0].0 = 0.0;
    for hops in 1..=sections {
        // The starts that may yet be the best for some end, best first. Of equal ones the latest wins.
        let mut starts = VecDeque::<(f64, usize)>::new();
        for end in 1..borders.len() {
            let (last, border) = (end - 1, borders[end - 1]);
            let bytes = table[hops - 1][last].0 + across[border.layer];
            while starts.pop_back_if(|start| start.0 >= bytes || border.required).is_some() {}
            starts.push_back((bytes, last));
            while starts.pop_front_if(|start| before[end] - before[start.1] > limit).is_some() {}
            table[hops][end] = starts.front().copied().unwrap_or((f64::INFINITY, 0));
        }
    }
    let mut path = vec![borders.len() - 1];
    for hops in (2..=sections).rev() {
        path.push(table[hops][path[path.len() - 1]].1);
    }
    path[1..].iter().rev().copied().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use rand::{RngExt, SeedableRng};

    #[test]
    fn the_cut_is_the_best_of_all_that_there_are() {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        for _ in 0..2000 {
            let last = rng.random_range(1..10);
            let border =
                |layer| Border { layer, required: layer % last == 0 || rng.random_bool(0.1) };
            let borders = Vec::from_iter((0..=last).map(border));
            let mut draw = || Vec::from_iter((0..=last).map(|_| f64::from(rng.random_range(0..9))));
            let (mut before, across) = (draw(), draw());
            before.sort_by(f64::total_cmp);
            let sections = rng
                .random_range(borders.iter().filter(|border| border.required).count() - 1..=last);
            let slowest = |cut: &Vec<usize>| {
                let ends = [&[0], &cut[..], &[last]].concat();
                ends.array_windows()
                    .map(|&[start, end]| before[end] - before[start])
                    .fold(0.0, f64::max)
            };
            let bytes = |cut: &Vec<usize>| cut.iter().map(|&at| across[at]).sum::<f64>();
            let all = (0..1 << (last - 1))
                .map(|bits| Vec::from_iter((1..last).filter(|at| bits >> (at - 1) & 1 == 1)));
            let all = Vec::from_iter(all.filter(|cut| {
                cut.len() + 1 == sections
                    && (1..last).all(|at| !borders[at].required || cut.contains(&at))
            }));
            let least = all.iter().map(slowest).fold(f64::MAX, f64::min);
            assert_eq!(least_slowest(&borders, &before, sections), least);
            let found = thinnest_path(&borders, &before, &across, sections, least + 1.0);
            let fitting = || all.iter().filter(|cut| slowest(cut) <= least + 1.0);
            assert!(
                fitting().any(|cut| *cut == found)
                    && fitting().all(|cut| bytes(cut) >= bytes(&found))
            );
        }
    }
}
