//! Causal attention, a band of queries at a time. A band meets only the keys from its window's start to
//! its own end, so nearly all that is masked is skipped. The backward pass finds the weights again, and so
//! nothing of `sequence²` is ever kept.

use super::dropout::thin;
use super::math::{exp_of_negative, sum_of, tanh};
use super::matrix::{Left, MatrixMut, Multiply, Panels, Right, Start, pack_columns};
use super::scores::highest;
use super::threads::{Team, Workspace, blocks, floats};
use crate::tensor::simd::vectorized;
use crate::{Attention, PANEL, Scoring, Tensor};
use pulp::Arch;
use std::ops::Range;

/// A whole number of tiles' rows, and of panels.
const BAND: usize = 48;

/// Some queries of one head. Their scores have a column for each position up to the last query's, of which
/// only those of `keys` are used.
struct Band {
    head: usize,
    queries: Range<usize>,
    keys: Range<usize>,
}

impl Band {
    fn scores_len(&self) -> usize {
        self.queries.len() * self.keys.end
    }

    /// Each query's position, and its scores for `keys`.
    #[inline(always)]
    fn rows<'a>(&self, scores: &'a mut [f32]) -> impl Iterator<Item = (usize, &'a mut [f32])> {
        let rows = scores.chunks_exact_mut(self.keys.end).map(|row| &mut row[self.keys.start..]);
        self.queries.clone().zip(rows)
    }

    fn by_queries<'a>(&self, scores: &'a [f32]) -> Left<'a> {
        by_rows(&scores[self.keys.start..], self.keys.end)
    }

    fn by_keys<'a>(&self, scores: &'a [f32]) -> Left<'a> {
        Left { data: &scores[self.keys.start..], row_stride: 1, depth_stride: self.keys.end }
    }
}

/// One sample's keys and values of one group.
struct Group<'a> {
    arch: Arch,
    sizes: &'a Attention,
    sample: &'a [f32],
    sequence: usize,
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
        let rows = sizes.samples.rows(sample);
        let (sample, sequence) = (&x[rows.start * sizes.pitches()[0]..], rows.len());
        let [keys, values] = sizes.keys_and_values(group).map(|start| &sample[start..]);
        let heads = group * sharing..(group + 1) * sharing;
        Self { arch, sizes, sample, sequence, counter, keys, values, heads, packed }
    }

    fn bands(&self) -> impl Iterator<Item = Band> + use<> {
        let (sequence, scoring) = (self.sequence, self.sizes.scoring);
        let band = move |head, start| {
            let (first, end) =
                (scoring.first_seen(start) / PANEL * PANEL, sequence.min(start + BAND));
            Band { head, queries: start..end, keys: first..end }
        };
        let of_head =
            move |head| (0..sequence).step_by(BAND).rev().map(move |start| band(head, start));
        self.heads.clone().flat_map(of_head)
    }

    /// The keys or the values, transposed.
    fn pack<'b>(&self, rows: &[f32], buffer: &'b mut Tensor) -> Right<'b> {
        let (sequence, width) = (self.sequence, self.sizes.width);
        let packed = floats(buffer, width * sequence.next_multiple_of(PANEL));
        pack_columns(rows, self.sizes.pitches()[0], width, sequence, packed);
        Right::Ready(Panels::packed(packed, width))
    }

    fn queries(&self, band: &Band) -> &'a [f32] {
        &self.sample[band.queries.start * self.sizes.pitches()[0] + band.head * self.sizes.width..]
    }

    fn multiply(&mut self, (left, right): (Left, Right), depth: usize, start: Start, y: MatrixMut) {
        Multiply { left, right, depth, start, activation: None }.run(self.arch, y, self.packed);
    }

    /// Fills a band's scores with each row's product with each packed position.
    fn meet(&mut self, (left, right): (Left, Right), band: &Band, y: &mut [f32]) {
        let mut y = MatrixMut::new(y, band.queries.len(), band.keys.end, band.keys.end);
        let y = y.part(0..band.queries.len(), band.keys.clone());
        self.multiply((left, right.from(0, band.keys.start)), self.sizes.width, Start::Zero, y);
    }

    /// `y = scores · shared`, for the keys or the values.
    fn collect(&mut self, band: &Band, scores: &[f32], shared: &[f32], y: MatrixMut) {
        let pitch = self.sizes.pitches()[0];
        let factors =
            (band.by_queries(scores), Right::Rows(&shared[band.keys.start * pitch..], pitch));
        self.multiply(factors, band.keys.len(), Start::Zero, y);
    }

    /// The attention weights, before dropout. `bends` gets the slopes of any cap, unless it is empty.
    fn weigh(&mut self, band: &Band, keys: Right, y: &mut [f32], bends: &mut [f32]) {
        self.meet((by_rows(self.queries(band), self.sizes.pitches()[0]), keys), band, y);
        let (scoring, mut bends) = (self.sizes.scoring, band.rows(bends));
        vectorized!(self.arch, {
            for (position, row) in band.rows(y) {
                cap(scoring, row, bends.next().unwrap_or_default().1);
                let [first, own] =
                    [scoring.first_seen(position), position].map(|at| at - band.keys.start);
                row[..first].fill(f32::NEG_INFINITY);
                row[own + 1..].fill(f32::NEG_INFINITY);
                softmax(scoring, row, own + 1);
            }
        });
    }

    fn thin(&self, band: &Band, y: &mut [f32]) {
        let Some((dropout, counter)) = self.sizes.dropout.zip(self.counter) else { return };
        for (position, row) in band.queries.clone().zip(y.chunks_exact_mut(band.keys.end)) {
            let line = position * self.sizes.heads + band.head;
            vectorized!(self.arch, thin(dropout, counter, line, &mut row[..=position]));
        }
    }
}

/// Changes products so that scaling them gives the capped scores.
#[inline(always)]
pub fn cap(Scoring { scale, cap, .. }: Scoring, products: &mut [f32], bends: &mut [f32]) {
    let Some(cap) = cap else { return };
    products.iter_mut().for_each(|product| *product = tanh(*product * (scale / cap)));
    bends.iter_mut().zip(&*products).for_each(|(bend, unit)| *bend = 1.0 - unit * unit);
    products.iter_mut().for_each(|unit| *unit *= cap / scale);
}

/// Turns products into weights. Those from `len` on must be masked.
#[inline(always)]
pub fn softmax(Scoring { scale, .. }: Scoring, row: &mut [f32], len: usize) {
    let top = highest(row);
    row.iter_mut().for_each(|score| *score = exp_of_negative(scale * (*score - top)));
    let factor = sum_of(&row[..len], f64::from).recip() as f32;
    row.iter_mut().for_each(|share| *share *= factor);
}

/// How many groups each thread takes.
fn share(team: &Team, sizes: &Attention) -> usize {
    let work = sizes.samples.total() * sizes.longest() * sizes.pitches()[1];
    sizes.groups.div_ceil(team.threads_for(work))
}

pub fn forward(
    team: &mut Team,
    sizes: &Attention,
    x: &[f32],
    counters: &[[i64; 2]],
    y: &mut [f32],
) {
    let &Attention { ref samples, heads, groups, width, .. } = sizes;
    let (arch, [_, result_pitch], share) = (team.arch(), sizes.pitches(), share(team, sizes));
    let y = MatrixMut::new(y, samples.total(), result_pitch, result_pitch);
    let parts = blocks(groups, share).zip(y.split_columns(share * heads / groups * width));
    team.run(parts, |(groups, (columns, mut y)), workspace| {
        let Workspace { packed, images, patches, .. } = workspace;
        for index in
            (0..samples.count()).flat_map(|sample| groups.clone().map(move |group| [sample, group]))
        {
            let mut group = Group::new(arch, sizes, x, counters, index, packed);
            let first = samples.start(index[0]);
            let keys = group.pack(group.keys, images);
            for band in group.bands() {
                let (weights, column) =
                    (floats(patches, band.scores_len()), band.head * width - columns.start);
                group.weigh(&band, keys, weights, &mut []);
                group.thin(&band, weights);
                let rows = first + band.queries.start..first + band.queries.end;
                group.collect(&band, weights, group.values, y.part(rows, column..column + width));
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
    let &Attention { ref samples, heads, groups, width, .. } = sizes;
    let (arch, [pitch, result_pitch], share) = (team.arch(), sizes.pitches(), share(team, sizes));
    let (queries, rest) =
        MatrixMut::new(y, samples.total(), pitch, pitch).split_at_column(result_pitch);
    let (keys, values) = rest.split_at_column(groups * width);
    let shared = keys.split_columns(share * width).zip(values.split_columns(share * width));
    let parts = blocks(groups, share)
        .zip(queries.split_columns(share * heads / groups * width).zip(shared));
    team.run(
        parts,
        |(groups, ((columns, mut of_queries), ((_, mut of_keys), (_, mut of_values)))),
         workspace| {
            let Workspace { packed, images, patches, features, .. } = workspace;
            for index in (0..samples.count())
                .flat_map(|sample| groups.clone().map(move |group| [sample, group]))
            {
                let mut group = Group::new(arch, sizes, x, counters, index, packed);
                let first = samples.start(index[0]);
                let (keys, values) =
                    (group.pack(group.keys, images), group.pack(group.values, features));
                let shared =
                    (index[1] - groups.start) * width..(index[1] - groups.start + 1) * width;
                for row in samples.rows(index[0]) {
                    of_keys.row(row)[shared.clone()].fill(0.0);
                    of_values.row(row)[shared.clone()].fill(0.0);
                }
                for band in group.bands() {
                    let (len, column) = (band.scores_len(), band.head * width - columns.start);
                    let matrices = 2 + usize::from(sizes.scoring.cap.is_some());
                    let (weights, rest) = floats(patches, matrices * len).split_at_mut(len);
                    let (slopes, bends) = rest.split_at_mut(len);
                    let [queries, seen] =
                        [&band.queries, &band.keys].map(|own| first + own.start..first + own.end);
                    let upstream = &gradient[queries.start * result_pitch + band.head * width..];
                    group.weigh(&band, keys, weights, bends);
                    group.meet((by_rows(upstream, result_pitch), values), &band, slopes);
                    group.thin(&band, slopes);
                    vectorized!(
                        arch,
                        through_softmax(&band, [weights, slopes, bends], sizes.scoring.scale)
                    );
                    group.thin(&band, weights);

                    group.collect(
                        &band,
                        slopes,
                        group.keys,
                        of_queries.part(queries, column..column + width),
                    );
                    for (left, right, y) in [
                        (&*slopes, Right::Rows(group.queries(&band), pitch), &mut of_keys),
                        (&*weights, Right::Rows(upstream, result_pitch), &mut of_values),
                    ] {
                        let y = y.part(seen.clone(), shared.clone());
                        group.multiply(
                            (band.by_keys(left), right),
                            band.queries.len(),
                            Start::Output,
                            y,
                        );
                    }
                }
            }
        },
    );
}

/// Turns the weights' gradient into that of the products.
#[inline(always)]
fn through_softmax(band: &Band, [weights, slopes, bends]: [&mut [f32]; 3], scale: f32) {
    let mut bends = band.rows(bends);
    for ((position, weights), (_, slopes)) in band.rows(weights).zip(band.rows(slopes)) {
        slopes.iter_mut().zip(&*weights).for_each(|(slope, weight)| *slope *= weight);
        let mean = sum_of(&slopes[..=position - band.keys.start], f64::from) as f32;
        slopes
            .iter_mut()
            .zip(&*weights)
            .for_each(|(slope, weight)| *slope = scale * (*slope - weight * mean));
        let bends = bends.next().unwrap_or_default().1;
        slopes.iter_mut().zip(&*bends).for_each(|(slope, bend)| *slope *= bend);
    }
}
