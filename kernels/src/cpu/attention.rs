//! Causal attention, a band of queries at a time. A band meets only the keys up to its own end, so
//! nearly all of the masked half is skipped. The backward pass finds the weights again, and so
//! nothing of `sequence²` is ever kept.

use super::dropout::thin;
use super::math::{exp_of_negative, sum_of};
use super::matrix::{Left, MatrixMut, Multiply, Panels, Right, Start, pack_columns};
use super::scores::highest;
use super::threads::{Team, Workspace, blocks, floats};
use crate::tensor::simd::vectorized;
use crate::{Attention, PANEL, Tensor};
use pulp::Arch;
use std::ops::Range;

/// A whole number of tiles' rows, and of panels.
const BAND: usize = 48;

/// One sample's keys and values of one group.
struct Group<'a> {
    arch: Arch,
    sizes: &'a Attention,
    sample: &'a [f32],
    counter: Option<[i64; 2]>,
    keys: &'a [f32],
    values: &'a [f32],
    heads: Range<usize>,
    /// Where its products pack their right factors.
    packed: &'a mut Tensor,
}

fn by_rows(data: &[f32], row_stride: usize) -> Left<'_> {
    Left { data, row_stride, depth_stride: 1 }
}

fn by_columns(data: &[f32], depth_stride: usize) -> Left<'_> {
    Left { data, row_stride: 1, depth_stride }
}

impl<'a> Group<'a> {
    fn new(
        arch: Arch,
        sizes: &'a Attention,
        x: &'a [f32],
        counters: &[[i64; 2]],
        [sample, group]: [usize; 2],
        packed: &'a mut Tensor,
    ) -> Self {
        let (counter, sharing) = (counters.get(sample).copied(), sizes.heads / sizes.groups);
        let sample = &x[sample * sizes.sequence * sizes.pitches()[0]..];
        let [keys, values] = sizes.keys_and_values(group).map(|start| &sample[start..]);
        let heads = group * sharing..(group + 1) * sharing;
        Self { arch, sizes, sample, counter, keys, values, heads, packed }
    }

    /// Each head with each band, the last band first: it meets every key.
    fn bands(&self) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        let sequence = self.sizes.sequence;
        let band = move |index: usize| index * BAND..sequence.min((index + 1) * BAND);
        self.heads.clone().flat_map(move |head| {
            (0..sequence.div_ceil(BAND)).rev().map(move |index| (head, band(index)))
        })
    }

    /// The keys or the values, transposed.
    fn pack<'b>(&self, rows: &[f32], buffer: &'b mut Tensor) -> Right<'b> {
        let &Attention { sequence, width, .. } = self.sizes;
        let packed = floats(buffer, width * sequence.next_multiple_of(PANEL));
        pack_columns(rows, self.sizes.pitches()[0], width, sequence, packed);
        Right::Ready(Panels::packed(packed, width))
    }

    fn queries(&self, head: usize, band: &Range<usize>) -> &'a [f32] {
        &self.sample[band.start * self.sizes.pitches()[0] + head * self.sizes.width..]
    }

    fn multiply(&mut self, (left, right): (Left, Right), depth: usize, start: Start, y: MatrixMut) {
        Multiply { left, right, depth, start, activation: None }.run(self.arch, y, self.packed);
    }

    /// Fills `[band, band.end]` with each row's product with each packed position.
    fn meet(&mut self, factors: (Left, Right), band: &Range<usize>, y: &mut [f32]) {
        let y = MatrixMut::new(y, band.len(), band.end, band.end);
        self.multiply(factors, self.sizes.width, Start::Zero, y);
    }

    /// The attention weights, before dropout.
    fn weigh(&mut self, head: usize, band: &Range<usize>, keys: Right, y: &mut [f32]) {
        let queries = by_rows(self.queries(head, band), self.sizes.pitches()[0]);
        self.meet((queries, keys), band, y);
        let scale = self.sizes.scale();
        vectorized!(self.arch, {
            for (position, row) in band.clone().zip(y.chunks_exact_mut(band.end)) {
                row[position + 1..].fill(f32::NEG_INFINITY);
                let top = highest(row);
                row.iter_mut().for_each(|score| *score = exp_of_negative(scale * (*score - top)));
                let factor = sum_of(&row[..=position], f64::from).recip() as f32;
                row.iter_mut().for_each(|share| *share *= factor);
            }
        });
    }

    fn thin(&self, head: usize, band: &Range<usize>, y: &mut [f32]) {
        let Some((dropout, counter)) = self.sizes.dropout.zip(self.counter) else { return };
        for (position, row) in band.clone().zip(y.chunks_exact_mut(band.end)) {
            let line = position * self.sizes.heads + head;
            vectorized!(self.arch, thin(dropout, counter, line, &mut row[..=position]));
        }
    }
}

/// How many groups each thread takes.
fn share(team: &Team, sizes: &Attention) -> usize {
    let work = sizes.samples * sizes.sequence * sizes.sequence * sizes.pitches()[1];
    sizes.groups.div_ceil(team.threads_for(work))
}

pub fn forward(
    team: &mut Team,
    sizes: &Attention,
    x: &[f32],
    counters: &[[i64; 2]],
    y: &mut [f32],
) {
    let &Attention { samples, sequence, heads, groups, width, .. } = sizes;
    let (arch, [pitch, result_pitch], share) = (team.arch(), sizes.pitches(), share(team, sizes));
    let y = MatrixMut::new(y, samples * sequence, result_pitch, result_pitch);
    let parts = blocks(groups, share).zip(y.split_columns(share * heads / groups * width));
    team.run(parts, |(groups, (columns, mut y)), workspace| {
        let Workspace { packed, images, patches, .. } = workspace;
        for index in
            (0..samples).flat_map(|sample| groups.clone().map(move |group| [sample, group]))
        {
            let mut group = Group::new(arch, sizes, x, counters, index, packed);
            let first = index[0] * sequence;
            let keys = group.pack(group.keys, images);
            for (head, band) in group.bands() {
                let (weights, column) =
                    (floats(patches, band.len() * band.end), head * width - columns.start);
                group.weigh(head, &band, keys, weights);
                group.thin(head, &band, weights);
                let factors = (by_rows(weights, band.end), Right::Rows(group.values, pitch));
                let y = y.part(first + band.start..first + band.end, column..column + width);
                group.multiply(factors, band.end, Start::Zero, y);
            }
        }
    });
}

pub fn gradient(
    team: &mut Team,
    sizes: &Attention,
    x: &[f32],
    gradient: &[f32],
    counters: &[[i64; 2]],
    y: &mut [f32],
) {
    let &Attention { samples, sequence, heads, groups, width, .. } = sizes;
    let (arch, [pitch, result_pitch], share) = (team.arch(), sizes.pitches(), share(team, sizes));
    let (queries, rest) =
        MatrixMut::new(y, samples * sequence, pitch, pitch).split_at_column(result_pitch);
    let (keys, values) = rest.split_at_column(groups * width);
    let shared = keys.split_columns(share * width).zip(values.split_columns(share * width));
    let parts = blocks(groups, share)
        .zip(queries.split_columns(share * heads / groups * width).zip(shared));
    team.run(
        parts,
        |(groups, ((columns, mut of_queries), ((_, mut of_keys), (_, mut of_values)))),
         workspace| {
            let Workspace { packed, images, patches, features, .. } = workspace;
            for index in
                (0..samples).flat_map(|sample| groups.clone().map(move |group| [sample, group]))
            {
                let mut group = Group::new(arch, sizes, x, counters, index, packed);
                let first = index[0] * sequence;
                let (keys, values) =
                    (group.pack(group.keys, images), group.pack(group.values, features));
                let shared =
                    (index[1] - groups.start) * width..(index[1] - groups.start + 1) * width;
                for (turn, (head, band)) in group.bands().enumerate() {
                    let (len, column) = (band.len() * band.end, head * width - columns.start);
                    let (weights, slopes) = floats(patches, 2 * len).split_at_mut(len);
                    let upstream = &gradient[(first + band.start) * result_pitch + head * width..];
                    group.weigh(head, &band, keys, weights);
                    group.meet((by_rows(upstream, result_pitch), values), &band, slopes);
                    group.thin(head, &band, slopes);
                    vectorized!(arch, through_softmax(weights, slopes, &band, sizes.scale()));
                    group.thin(head, &band, weights);

                    let factors = (by_rows(slopes, band.end), Right::Rows(group.keys, pitch));
                    let y = of_queries
                        .part(first + band.start..first + band.end, column..column + width);
                    group.multiply(factors, band.end, Start::Zero, y);
                    let start = if turn == 0 { Start::Zero } else { Start::Output };
                    for (left, right, y) in [
                        (&*slopes, Right::Rows(group.queries(head, &band), pitch), &mut of_keys),
                        (&*weights, Right::Rows(upstream, result_pitch), &mut of_values),
                    ] {
                        let y = y.part(first..first + band.end, shared.clone());
                        group.multiply((by_columns(left, band.end), right), band.len(), start, y);
                    }
                }
            }
        },
    );
}

/// Turns the weights' gradient into that of the unscaled scores.
#[inline(always)]
fn through_softmax(weights: &[f32], slopes: &mut [f32], band: &Range<usize>, scale: f32) {
    let rows = weights.chunks_exact(band.end).zip(slopes.chunks_exact_mut(band.end));
    for (position, (weights, slopes)) in band.clone().zip(rows) {
        slopes.iter_mut().zip(weights).for_each(|(slope, weight)| *slope *= weight);
        let mean = sum_of(&slopes[..=position], f64::from) as f32;
        slopes
            .iter_mut()
            .zip(weights)
            .for_each(|(slope, weight)| *slope = scale * (*slope - weight * mean));
    }
}
