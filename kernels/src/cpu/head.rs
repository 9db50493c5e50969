//! A language model's last layer with its loss and both gradients. Masked rows are skipped.
//!
//! Each block of classes has a softmax of its own, found while its logits are in the cache. The blocks are then
//! merged in a fixed order, so neither the threads nor the stages that share them change a bit.

use super::math::{exp_of_negative, sum_of, tanh};
use super::matrix::{Left, MatrixMut, Multiply, Right, Start, pair_up};
use super::product::is_paired;
use super::scores::highest;
use super::threads::{BlockScore, HeadBuffers, Team, Workspace, even_blocks, floats};
use crate::tensor::convert::{narrow, widen};
use crate::tensor::simd::vectorized;
use crate::tensor::span::{Input, Output};
use crate::{Head, HeadOperands, MASKED, PANEL, RightLayout, Stray};
use bytemuck::{cast_slice, cast_slice_mut};
use pulp::Arch;
use std::ops::Range;

type Tally = [f32; Head::TALLY];

/// Some scored rows. Their logits lie as `[blocks, rows, pitch]`.
struct Run<'a> {
    arch: Arch,
    head: &'a Head,
    weight: Input<'a>,
    is_paired: bool,
    labels: &'a [i64],
    /// Where each row is, among all.
    positions: &'a [usize],
}

pub fn run(
    team: &mut Team,
    head: &Head,
    operands: HeadOperands<Input, &mut Output>,
) -> Result<(), Stray> {
    let HeadOperands {
        x,
        weight,
        labels,
        tally,
        seed,
        so_far,
        sum,
        mut of_x,
        mut new_tally,
        mut of_weight,
    } = operands;
    let (labels, &Head { width, classes, .. }): (&[i64], _) = (cast_slice(labels.bytes), head);
    let mut buffers = std::mem::take(&mut team.head);
    let HeadBuffers { scored, blocks: scores, rows, sums, logits } = &mut buffers;
    scored.clear();
    for (position, &label) in labels.iter().enumerate().filter(|pair| *pair.1 != MASKED) {
        if !(0..classes as i64).contains(&label) {
            return Err(Stray::Label { position, label, classes });
        }
        scored.push(position);
    }
    [&mut of_x, &mut new_tally].into_iter().flatten().for_each(|y| y.bytes.fill(0));
    let (arch, mut loss) = (team.arch(), 0.0);
    for positions in even_blocks(scored.len(), Head::CPU_RUN).map(|run| &scored[run]) {
        let run = Run {
            arch,
            head,
            weight,
            is_paired: is_paired(arch, x.dtype, weight.dtype),
            labels,
            positions,
        };
        let (count, block_count) = (positions.len(), head.own.len().div_ceil(Head::BLOCK));
        let (rows, sums) = (floats(rows, count * width), floats(sums, count * width));
        let logits = floats(logits, block_count * count * run.pitch());
        scores.resize(block_count * count, BlockScore::default());
        run.gather(x, rows);
        // `sums` is free until the gradient is found.
        sums.copy_from_slice(rows);
        run.score(team, run.left(sums, width, width), logits, scores);

        let mut tallies = [[f32::NEG_INFINITY, 0.0, 0.0, 0.0]; Head::CPU_RUN];
        for (row, (own, &position)) in tallies.iter_mut().zip(positions).enumerate() {
            tally.inspect(|&all| widen(all, position * Head::TALLY, own));
            if !head.goes_back() {
                *own = scores[row..].iter().step_by(count).fold(*own, merge);
            }
            new_tally.iter_mut().for_each(|all| narrow(own, all, position * Head::TALLY));
            loss += total(own).ln() + (f64::from(own[0]) - f64::from(own[3]));
        }
        let Some(seed) = seed.map(|seed| *bytemuck::from_bytes(seed.bytes)) else { continue };
        let of_weight = of_weight.as_mut().map(|y| cast_slice_mut(y.bytes));
        run.find_slopes(team, seed, &tallies, scores, rows, logits, of_weight);
        let Some(of_x) = &mut of_x else { continue };
        match so_far {
            Some(so_far) => run.gather(so_far, sums),
            None => sums.fill(0.0),
        }
        run.pull(team, logits, sums);
        vectorized!(arch, {
            for (row, position) in sums.chunks_exact(width).zip(positions) {
                narrow(row, of_x, position * width);
            }
        });
    }
    sum.into_iter().for_each(|sum| narrow(&[loss as f32], sum, 0));
    team.head = buffers;
    Ok(())
}

fn total(tally: &Tally) -> f64 {
    f64::from(tally[1]) + f64::from(tally[2])
}

/// It is rounded after every block, so that another stage can go on from there.
fn merge(tally: Tally, block: &BlockScore) -> Tally {
    let top = tally[0].max(block.top);
    let shrink = |lower: f32| (f64::from(lower) - f64::from(top)).exp();
    let total = total(&tally) * shrink(tally[0]) + block.total * shrink(block.top);
    [top, total as f32, (total - f64::from(total as f32)) as f32, tally[3] + block.chosen]
}

/// The slope of any cap, where it gives this logit.
#[inline(always)]
fn bend(cap: Option<f32>, logit: f32) -> f32 {
    let unit = logit * cap.map_or(0.0, f32::recip);
    1.0 - unit * unit
}

impl Run<'_> {
    /// Rows that are a power of two apart would compete for the same sets of the cache.
    fn pitch(&self) -> usize {
        self.head.classes.min(Head::BLOCK) + PANEL
    }

    fn classes(&self, block: usize) -> Range<usize> {
        let start = self.head.own.start + block * Head::BLOCK;
        start..self.head.own.end.min(start + Head::BLOCK)
    }

    /// A row's label as a place in a block, if it is there.
    fn label(&self, row: usize, classes: &Range<usize>) -> Option<usize> {
        let label = self.labels[self.positions[row]] as usize;
        classes.contains(&label).then(|| label - classes.start)
    }

    fn gather(&self, all: Input, rows: &mut [f32]) {
        vectorized!(self.arch, {
            for (row, position) in rows.chunks_exact_mut(self.head.width).zip(self.positions) {
                widen(all, position * self.head.width, row);
            }
        });
    }

    /// Makes rows of `len` a left factor. Pairs take the place of the first half of each.
    fn left<'a>(&self, rows: &'a mut [f32], len: usize, pitch: usize) -> Left<'a> {
        for row in rows.chunks_exact_mut(pitch).filter(|_| self.is_paired) {
            vectorized!(self.arch, {
                for start in (0..len).step_by(2 * PANEL) {
                    let mut own = [0.0; 2 * PANEL];
                    match row[start..len].first_chunk() {
                        Some(whole) => own = *whole,
                        None => own[..len - start].copy_from_slice(&row[start..len]),
                    }
                    let pairs: [f32; PANEL] =
                        std::array::from_fn(|at| pair_up(own[2 * at], own[2 * at + 1]));
                    row[start / 2..].iter_mut().zip(pairs).for_each(|(slot, pair)| *slot = pair);
                }
            });
        }
        Left { data: rows, row_stride: pitch, depth_stride: 1 }
    }

    /// With a block of the weight, whose `[depth, columns]` lie as `layout` says.
    fn product<'a>(
        &'a self,
        left: Left<'a>,
        classes: &Range<usize>,
        layout: RightLayout,
        sizes: [usize; 2],
    ) -> Multiply<'a> {
        let right =
            Right::of(self.weight, classes.start * self.head.width, layout, sizes, self.is_paired);
        let depth = sizes[0].div_ceil(1 + usize::from(self.is_paired));
        Multiply { left, right, depth, start: Start::Zero, activation: None }
    }

    /// How many blocks each thread takes.
    fn share(&self, team: &Team) -> usize {
        let work = self.positions.len() * self.head.own.len() * self.head.width;
        self.head.own.len().div_ceil(Head::BLOCK).div_ceil(team.threads_for(work))
    }

    /// Leaves each logit's power below its block's highest, times the slope of any cap.
    fn score(&self, team: &mut Team, rows: Left, logits: &mut [f32], scores: &mut [BlockScore]) {
        let (count, pitch, share, cap) =
            (self.positions.len(), self.pitch(), self.share(team), self.head.cap);
        let parts = logits.chunks_mut(share * count * pitch).zip(scores.chunks_mut(share * count));
        team.run(parts.enumerate(), |(part, (logits, scores)), workspace| {
            let own = logits.chunks_mut(count * pitch).zip(scores.chunks_mut(count));
            for (classes, (logits, scores)) in
                (part * share..).map(|block| self.classes(block)).zip(own)
            {
                let product = self.product(
                    rows,
                    &classes,
                    RightLayout::Transposed,
                    [self.head.width, classes.len()],
                );
                product.run(
                    self.arch,
                    MatrixMut::new(logits, count, classes.len(), pitch),
                    &mut workspace.packed,
                );
                vectorized!(self.arch, {
                    for (row, (logits, score)) in logits.chunks_mut(pitch).zip(scores).enumerate() {
                        let logits = &mut logits[..classes.len()];
                        let powers = floats(&mut workspace.patches, classes.len());
                        if let Some(cap) = cap {
                            logits.iter_mut().for_each(|logit| *logit = cap * tanh(*logit / cap));
                        }
                        let (top, chosen) = (
                            highest(logits),
                            self.label(row, &classes).map_or(0.0, |at| logits[at]),
                        );
                        for (logit, power) in logits.iter_mut().zip(&mut *powers) {
                            *power = exp_of_negative(*logit - top);
                            *logit = *power * bend(cap, *logit);
                        }
                        // An f32 sum would cost the loss its fourth decimal.
                        *score = BlockScore { top, total: sum_of(powers, f64::from), chosen };
                    }
                });
            }
        });
    }

    /// Turns those into the logits' gradient, as the left factor of [`pull`](Self::pull), and adds to the weight's.
    #[allow(clippy::too_many_arguments, reason = "each is another of the run's buffers")]
    fn find_slopes(
        &self,
        team: &mut Team,
        seed: f32,
        tallies: &[Tally],
        scores: &[BlockScore],
        rows: &[f32],
        logits: &mut [f32],
        of_weight: Option<&mut [f32]>,
    ) {
        let (count, pitch, share, width) =
            (self.positions.len(), self.pitch(), self.share(team), self.head.width);
        let own =
            of_weight.map(|all| &mut all[self.head.own.start * width..self.head.own.end * width]);
        let mut of_weight = own.unwrap_or_default().chunks_mut(share * Head::BLOCK * width);
        let parts = logits
            .chunks_mut(share * count * pitch)
            .map(|logits| (logits, of_weight.next().unwrap_or_default()));
        team.run(parts.enumerate(), |(part, (logits, of_weight)), workspace| {
            let mut of_weight = of_weight.chunks_mut(Head::BLOCK * width);
            for (block, logits) in (part * share..).zip(logits.chunks_mut(count * pitch)) {
                let classes = self.classes(block);
                for (row, (slopes, tally)) in logits.chunks_mut(pitch).zip(tallies).enumerate() {
                    let shrink =
                        (f64::from(scores[block * count + row].top) - f64::from(tally[0])).exp();
                    let (factor, slopes) = (
                        (f64::from(seed) * shrink / total(tally)) as f32,
                        &mut slopes[..classes.len()],
                    );
                    vectorized!(self.arch, slopes.iter_mut().for_each(|power| *power *= factor));
                    if let Some(at) = self.label(row, &classes) {
                        slopes[at] -= seed * bend(self.head.cap, tally[3]);
                    }
                }
                if let Some(of_weight) = of_weight.next() {
                    let left = Left { data: logits, row_stride: 1, depth_stride: pitch };
                    let product = Multiply {
                        left,
                        right: Right::Rows(rows, width),
                        depth: count,
                        start: Start::Output,
                        activation: None,
                    };
                    product.run(
                        self.arch,
                        MatrixMut::new(of_weight, classes.len(), width, width),
                        &mut workspace.packed,
                    );
                }
                self.left(logits, classes.len(), pitch);
            }
        });
    }

    /// Adds each block's part of the input's gradient. The last is first, as on the way back through the stages.
    fn pull(&self, team: &mut Team, slopes: &[f32], sums: &mut [f32]) {
        let (count, pitch, width) = (self.positions.len(), self.pitch(), self.head.width);
        let share = width.div_ceil(team.threads_for(slopes.len() * width)).next_multiple_of(PANEL);
        let parts = MatrixMut::new(sums, count, width, width).split_columns(share);
        team.run(parts, |(columns, mut sums), Workspace { packed, patches, .. }| {
            for (block, data) in slopes.chunks(count * pitch).enumerate().rev() {
                let (left, classes) =
                    (Left { data, row_stride: pitch, depth_stride: 1 }, self.classes(block));
                let product =
                    self.product(left, &classes, RightLayout::Plain, [classes.len(), width]);
                let terms = MatrixMut::new(
                    floats(patches, count * columns.len()),
                    count,
                    columns.len(),
                    columns.len(),
                );
                let add = &mut |row, column, terms: &mut [f32]| {
                    let pairs = sums.row(row)[column..].iter_mut().zip(terms);
                    vectorized!(self.arch, pairs.for_each(|(sum, term)| *sum += *term));
                };
                Multiply { right: product.right.from(0, columns.start), ..product }.run_then(
                    self.arch,
                    terms,
                    packed,
                    Some(add),
                );
            }
        });
    }
}
