//! The batches of a data set. Which samples a step gets follows from its number alone.

use super::stream::first_cause;
use super::{Column, Dataset, Values};
use crate::error::require;
use crate::{Batch, Error, Result, Tensor};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use std::ops::Range;
use sternwheel_kernels::Shape;
use sternwheel_runtime::{Error as Runtime, Layout, MAX_MICROBATCHES, Source};
use sternwheel_stages::Objective;

/// A run of batches from a [`Dataset`], for a [`Trainer`](crate::Trainer).
///
/// ```
/// let (digits, _) = sternwheel::Dataset::mnist_sample();
/// assert_eq!(digits.batches(64).shuffled(0).epochs(2).count(), 188);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Batches<'a> {
    dataset: &'a Dataset,
    size: usize,
    seed: Option<u64>,
    steps: Range<u64>,
}

impl<'a> Batches<'a> {
    pub(super) fn new(dataset: &'a Dataset, size: usize) -> Self {
        Self { dataset, size, seed: None, steps: 0..0 }.epochs(1)
    }

    /// Takes the samples in another order in each epoch, which depends only on it and the seed.
    pub fn shuffled(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// This many passes over the samples.
    pub fn epochs(self, epochs: u64) -> Self {
        let end = epochs.saturating_mul(self.per_epoch());
        self.steps(0..end)
    }

    /// These batches of an endless run of epochs, counted from 0.
    pub fn steps(self, steps: Range<u64>) -> Self {
        Self { steps, ..self }
    }

    /// How many batches there are.
    pub fn count(&self) -> u64 {
        self.steps.end.saturating_sub(self.steps.start)
    }

    fn per_epoch(&self) -> u64 {
        self.dataset.samples().div_ceil(self.size.max(1)) as u64
    }

    fn check_size(&self) -> Result<()> {
        require("batch_size", self.size, self.size > 0, "at least 1")
    }

    pub(crate) fn check(&self, layout: &Layout, objective: &Objective) -> Result<()> {
        self.check_size()?;
        let share = self.size.min(self.dataset.samples()).div_ceil(layout.replicas);
        let count = layout.microbatches.count(share);
        if count > MAX_MICROBATCHES {
            let cause = format!(
                "it makes {count} microbatches of a batch; the limit is {MAX_MICROBATCHES}"
            );
            return Err(Error::setting("microbatch_size", cause));
        }
        let columns @ [first, ..] = &self.dataset.columns[..] else { return Ok(()) };
        let described: Vec<_> = columns
            .iter()
            .map(|column| (column.name.as_str(), column.dtype(), &column.shape[..]))
            .collect();
        objective.bind(&described).map_err(|cause| first.fault(cause))?;
        for column in columns {
            let feed = objective
                .feeds
                .iter()
                .find(|feed| feed.name == column.name)
                .expect("it was just checked");
            if let Values::Tensor(tensor) = &column.values {
                objective.check_indices(feed, tensor).map_err(|cause| column.fault(cause))?;
            }
        }
        Ok(())
    }

    /// Lends the batches to a run of the pipeline.
    pub(crate) fn read(
        self,
        run: impl FnOnce(&mut dyn Source) -> Result<(), Runtime>,
    ) -> Result<()> {
        let mut reader = Reader::new(self);
        first_cause(run(&mut reader), reader.fault)
    }
}

/// For a loop of your own around [`Trainer::step`](crate::Trainer::step).
impl<'a> IntoIterator for Batches<'a> {
    type Item = Result<Batch>;
    type IntoIter = Box<dyn Iterator<Item = Result<Batch>> + Send + 'a>;

    fn into_iter(self) -> Self::IntoIter {
        if let Err(refusal) = self.check_size() {
            return Box::new(std::iter::once(Err(refusal)));
        }
        let mut reader = Reader::new(self);
        Box::new(std::iter::from_fn(move || match reader.next_batch() {
            Some(_) => Some(Ok(std::mem::take(&mut reader.batch))),
            None => reader.fault.take().map(Err),
        }))
    }
}

struct Reader<'a> {
    batches: Batches<'a>,
    /// The epoch that `order` is for.
    epoch: Option<u64>,
    order: Vec<usize>,
    batch: Batch,
    /// Why the batches ended early.
    fault: Option<Error>,
}

impl<'a> Reader<'a> {
    fn new(batches: Batches<'a>) -> Self {
        Self { batches, epoch: None, order: Vec::new(), batch: Batch::new(), fault: None }
    }
}

impl Source for Reader<'_> {
    fn next_batch(&mut self) -> Option<&Batch> {
        let step = self.batches.steps.next()?;
        let Batches { dataset, size, seed, .. } = self.batches;
        let (epoch, index) = (step / self.batches.per_epoch(), step % self.batches.per_epoch());
        if self.epoch.replace(epoch) != Some(epoch) {
            self.order.clear();
            self.order.extend(0..dataset.samples());
            seed.inspect(|&seed| shuffle(&mut self.order, seed, epoch));
        }
        let samples = self.order.chunks(size).nth(index as usize)?;
        if let Some(gather) = &dataset.gather {
            let gathered = gather(samples).map_err(Error::mismatch);
            self.batch = gathered.map_err(|fault| self.fault = Some(fault)).ok()?;
        }
        for column in &dataset.columns {
            let mut rows = self.batch.get_mut(&column.name).map(std::mem::take).unwrap_or_default();
            gather(column, samples, &mut rows);
            self.batch.insert(&column.name, rows);
        }
        if let Some(lengths) = &dataset.lengths {
            let lengths = Vec::from_iter(samples.iter().map(|&sample| lengths[sample]));
            self.batch = std::mem::take(&mut self.batch).with_lengths(lengths);
        }
        Some(&self.batch)
    }
}

/// Fisher-Yates on the generator's raw words. A library's shuffle may change between its releases,
/// and with it the samples of every step.
fn shuffle(order: &mut [usize], seed: u64, epoch: u64) {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    rng.set_stream(epoch);
    for last in (1..order.len()).rev() {
        order.swap(last, ((u128::from(rng.next_u64()) * (last as u128 + 1)) >> 64) as usize);
    }
}

fn gather(column: &Column, samples: &[usize], batch: &mut Tensor) {
    let mut shape = Shape::from_slice(&column.shape);
    shape[0] = samples.len();
    let dtype = column.dtype();
    batch.resize(dtype, &shape).unwrap_or_else(|error| panic!("{error}"));
    let len: usize = shape[1..].iter().product();
    match &column.values {
        Values::Tensor(tensor) => {
            let bytes = len * dtype.size();
            for (row, sample) in batch.as_mut_bytes().chunks_exact_mut(bytes).zip(samples) {
                row.copy_from_slice(&tensor.as_bytes()[sample * bytes..][..bytes]);
            }
        }
        Values::Pixels(pixels) => {
            for (row, sample) in batch.as_mut_slice::<f32>().chunks_exact_mut(len).zip(samples) {
                for (value, &pixel) in row.iter_mut().zip(&pixels[sample * len..]) {
                    *value = f32::from(pixel) / 255.0 * 2.0 - 1.0;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drawn(batches: Batches) -> Vec<Vec<i64>> {
        let mut drawn = Vec::new();
        let next =
            |source: &mut dyn Source| Some(source.next_batch()?.get("n")?.as_slice().to_vec());
        batches
            .read(|source| {
                drawn.extend(std::iter::from_fn(|| next(source)));
                Ok(())
            })
            .unwrap();
        drawn
    }

    #[test]
    fn each_epoch_has_every_sample_once_and_a_step_can_be_drawn_alone() {
        let numbers: Vec<i64> = (0..10).collect();
        let dataset =
            Dataset::new(Batch::new().with("n", Tensor::new(&[10], &numbers).unwrap())).unwrap();
        assert_eq!(drawn(dataset.batches(4)), [&numbers[..4], &numbers[4..8], &numbers[8..]]);
        let run = drawn(dataset.batches(4).shuffled(1).epochs(2));
        let epochs = [run[..3].concat(), run[3..].concat()];
        assert!(epochs[0] != epochs[1] && epochs[0] != numbers);
        for mut epoch in epochs {
            epoch.sort_unstable();
            assert_eq!(epoch, numbers);
        }
        assert_eq!(drawn(dataset.batches(4).shuffled(1).steps(2..5)), run[2..5]);
    }
}
