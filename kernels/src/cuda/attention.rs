//! Causal attention as stacks of products, a band of queries at a time. A stack has one head of
//! each group. A band meets only the keys from its window's start to its own end, and the backward
//! pass finds the weights again. The usual heads in 16 bits go to `fused_attention` instead.

use super::product::{Stack, multiply_stacks};
use super::stream::launch::{Words, packed};
use super::{Buffer, Cuda, Result, cast, dropout, fused_attention};
use crate::{Attention, DType, Product, RightLayout, Scoring, Store};
use std::ops::Range;

/// Enough queries to fill a GPU, and few enough to skip much of the masked half.
const BAND: usize = 256;

/// Some queries of one sample, for one head of each group.
struct Band<'a> {
    sizes: &'a Attention,
    sample: usize,
    head: usize,
    queries: Range<usize>,
    keys: Range<usize>,
}

/// As the kernels' `Scoring`.
pub fn describe(Scoring { scale, cap, window }: Scoring) -> Words {
    packed(&[&scale, &cap.unwrap_or(0.0), &window.unwrap_or(0)])
}

fn bands(sizes: &Attention, sample: usize) -> impl Iterator<Item = Band<'_>> {
    let sequence = sizes.samples.rows(sample).len();
    let band = move |head, first| Band {
        sizes,
        sample,
        head,
        queries: first..sequence.min(first + BAND),
        keys: sizes.scoring.first_seen(first) / 8 * 8..sequence.min(first + BAND),
    };
    let of_head = move |head| (0..sequence).step_by(BAND).map(move |first| band(head, first));
    (0..sizes.heads / sizes.groups).flat_map(of_head)
}

/// One sample of an operand that has this many elements at each position.
fn sample_of(sizes: &Attention, whole: Buffer, pitch: usize, sample: usize) -> Buffer {
    let rows = sizes.samples.rows(sample);
    whole.floats(sizes.samples.total() * pitch).slice(rows.start * pitch..rows.end * pitch)
}

/// The elements of a stack of the widest band's scores.
fn scores_len(sizes: &Attention) -> usize {
    sizes.groups * sizes.longest().min(BAND) * sizes.longest().next_multiple_of(8)
}

impl Band<'_> {
    /// Its heads' columns of a sample: of the queries, the result, or either's gradient.
    fn own(&self, sample: Buffer) -> Stack {
        let &Attention { heads, groups, width, .. } = self.sizes;
        let pitch = sample.len / self.sizes.samples.rows(self.sample).len();
        let buffer = sample.slice(self.queries.start * pitch + self.head * width..sample.len);
        Stack { buffer, pitch, stride: heads / groups * width }
    }

    /// The keys and the values of a sample, or their gradients.
    fn shared(&self, sample: Buffer) -> [Stack; 2] {
        let (pitch, stride) = (self.sizes.pitches()[0], self.sizes.width);
        self.sizes.keys_and_values(0).map(|start| Stack {
            buffer: sample.slice(self.keys.start * pitch + start..sample.len),
            pitch,
            stride,
        })
    }

    /// `[queries, keys]` for each head.
    fn scores(&self, buffer: Buffer) -> Stack {
        let pitch = self.keys.len().next_multiple_of(8);
        Stack { buffer, pitch, stride: self.queries.len() * pitch }
    }

    /// One for each group.
    fn products(&self, sizes: [usize; 3]) -> Product {
        Product::plain(self.sizes.groups, sizes)
    }

    /// `scores = own · sharedᵀ`
    fn meet(&self, cuda: &mut Cuda, own: Stack, shared: Stack, scores: Buffer) -> Result {
        let sizes = self.products([self.queries.len(), self.sizes.width, self.keys.len()]);
        let sizes = Product { right: RightLayout::Transposed, ..sizes };
        multiply_stacks(cuda, &sizes, [own, shared, self.scores(scores)], None)
    }

    /// `own = scores · shared`
    fn collect(&self, cuda: &mut Cuda, scores: Buffer, shared: Stack, own: Stack) -> Result {
        let sizes = self.products([self.queries.len(), self.keys.len(), self.sizes.width]);
        multiply_stacks(cuda, &sizes, [self.scores(scores), shared, own], None)
    }

    /// `shared += scoresᵀ · own`
    fn spread(&self, cuda: &mut Cuda, scores: Buffer, own: Stack, shared: Stack) -> Result {
        let sizes = self.products([self.keys.len(), self.queries.len(), self.sizes.width]);
        let sizes = Product { left_transposed: true, store: Store::Add, ..sizes };
        multiply_stacks(cuda, &sizes, [self.scores(scores), own, shared], None)
    }

    /// Takes the scores, the pulls, the weights and the slopes.
    fn weigh(&self, cuda: &mut Cuda, matrices: [Buffer; 4], dropout: &Words) -> Result {
        let (&Attention { heads, groups, .. }, queries) = (self.sizes, &self.queries);
        let pitch = self.scores(matrices[0]).pitch;
        let band = [
            groups,
            queries.len(),
            queries.start,
            self.keys.start,
            pitch,
            self.sample,
            self.head,
            heads / groups,
            heads,
        ];
        let grid = cuda.block_per_row(groups * queries.len(), self.keys.len());
        cuda.run(
            c"attention_weights",
            grid,
            &[&matrices, &band, &describe(self.sizes.scoring), dropout],
        )
    }
}

pub fn forward(
    cuda: &mut Cuda,
    sizes: &Attention,
    x: Buffer,
    counters: Option<Buffer>,
    y: Buffer,
) -> Result {
    if fused_attention::takes(cuda, sizes, &[x, y]) {
        return fused_attention::forward(cuda, sizes, x, counters, y);
    }
    let (dropout, [pitch, result_pitch]) =
        (dropout::describe(sizes.dropout.zip(counters), sizes.samples.count()), sizes.pitches());
    let [scores, weights] =
        cuda.workspace([DType::F32, x.dtype].map(|dtype| (dtype, scores_len(sizes))))?;
    for band in (0..sizes.samples.count()).flat_map(|sample| bands(sizes, sample)) {
        let [x, y] = [(x, pitch), (y, result_pitch)]
            .map(|(whole, pitch)| sample_of(sizes, whole, pitch, band.sample));
        let [keys, values] = band.shared(x);
        band.meet(cuda, band.own(x), keys, scores)?;
        band.weigh(cuda, [scores, Buffer::NULL, weights, Buffer::NULL], &dropout)?;
        band.collect(cuda, weights, values, band.own(y))?;
    }
    Ok(())
}

/// A sample's gradient is summed in `f32` and rounded once.
pub fn gradient(
    cuda: &mut Cuda,
    sizes: &Attention,
    [x, gradient, result]: [Buffer; 3],
    counters: Option<Buffer>,
    y: Buffer,
) -> Result {
    if fused_attention::takes(cuda, sizes, &[x, gradient, result, y]) {
        return fused_attention::gradient(cuda, sizes, [x, gradient, result], counters, y, None);
    }
    let (dropout, [pitch, result_pitch]) =
        (dropout::describe(sizes.dropout.zip(counters), sizes.samples.count()), sizes.pitches());
    let [wide, narrow] = [DType::F32, x.dtype].map(|dtype| (dtype, scores_len(sizes)));
    let [scores, pulls, weights, slopes, sums] =
        cuda.workspace([wide, wide, narrow, narrow, (DType::F32, sizes.longest() * pitch)])?;
    for sample in 0..sizes.samples.count() {
        let [x, gradient, y] = [(x, pitch), (gradient, result_pitch), (y, pitch)]
            .map(|(whole, pitch)| sample_of(sizes, whole, pitch, sample));
        let sums = sums.slice(0..x.len);
        cast::zero(cuda, sums)?;
        for band in bands(sizes, sample) {
            let ([keys, values], [of_keys, of_values]) = (band.shared(x), band.shared(sums));
            band.meet(cuda, band.own(x), keys, scores)?;
            band.meet(cuda, band.own(gradient), values, pulls)?;
            band.weigh(cuda, [scores, pulls, weights, slopes], &dropout)?;
            band.collect(cuda, slopes, keys, band.own(sums))?;
            band.spread(cuda, slopes, band.own(x), of_keys)?;
            band.spread(cuda, weights, band.own(gradient), of_values)?;
        }
        cast::convert(cuda, sums, y)?;
    }
    Ok(())
}
