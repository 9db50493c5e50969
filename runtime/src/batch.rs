//! The samples of one step.

use std::ops::Range;
use sternwheel_kernels::{MASKED, Tensor};
use sternwheel_stages::{Count, Dim, Dims, Feed, Objective};

/// A tensor for each of a model's inputs, all with the sample as their first axis.
///
/// ```
/// # use {sternwheel_kernels::Tensor, sternwheel_runtime::Batch};
/// // Two sequences, of which the second is one token and its padding.
/// let batch = Batch::new()
///     .with("ids", Tensor::new(&[2, 2], &[5i64, 8, 3, 0])?)
///     .with("next", Tensor::new(&[2, 2], &[8, 1, 4, Batch::MASKED])?)
///     .with_lengths([2, 1]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Batch {
    tensors: Vec<(String, Tensor)>,
    lengths: Option<Vec<usize>>,
}

impl Batch {
    /// The label of a position that is not scored, as in PyTorch.
    pub const MASKED: i64 = -100;

    /// A batch with no inputs yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets one input.
    #[must_use]
    pub fn with(mut self, name: &str, tensor: Tensor) -> Self {
        self.insert(name, tensor);
        self
    }

    /// Says how many positions of each sample are not padding, at least 1. The padding must change no
    /// score. A transformer's microbatches then hold none of it, and others are cut to their own longest sample.
    #[must_use]
    pub fn with_lengths(self, lengths: impl Into<Vec<usize>>) -> Self {
        Self { lengths: Some(lengths.into()), ..self }
    }

    /// Those lengths, if it has them.
    pub fn lengths(&self) -> Option<&[usize]> {
        self.lengths.as_deref()
    }

    /// Sets one input, and returns any that it replaces.
    pub fn insert(&mut self, name: &str, tensor: Tensor) -> Option<Tensor> {
        if let Some(old) = self.get_mut(name) {
            return Some(std::mem::replace(old, tensor));
        }
        self.tensors.push((name.into(), tensor));
        None
    }

    /// One input.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.iter().find(|(given, _)| *given == name).map(|(_, tensor)| tensor)
    }

    /// One input, for refilling in place.
    pub fn get_mut(&mut self, name: &str) -> Option<&mut Tensor> {
        self.tensors.iter_mut().find(|(given, _)| given == name).map(|(_, tensor)| tensor)
    }

    /// Each input with its name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }
}

const _: () = assert!(Batch::MASKED == MASKED);

/// A batch that fits a model.
pub(crate) struct Bound<'a> {
    /// Each feed's tensor, but for the counters.
    pub tensors: Vec<Option<&'a Tensor>>,
    pub whole: Dims,
    /// For each term, the items that it scores.
    pub counts: Vec<u64>,
    pub lengths: Option<&'a [usize]>,
}

impl<'a> Bound<'a> {
    pub fn new(batch: &'a Batch, objective: &Objective) -> Result<Self, String> {
        let described: Vec<_> =
            batch.iter().map(|(name, tensor)| (name, tensor.dtype(), tensor.shape())).collect();
        let (whole, lengths) = (objective.bind(&described)?, batch.lengths.as_deref());
        let tensor = |feed: &Feed| {
            let checked = |tensor| objective.check_indices(feed, tensor).map(|()| tensor);
            batch.get(&feed.name).map(checked).transpose()
        };
        let tensors = objective.feeds.iter().map(tensor).collect::<Result<_, _>>()?;
        let mut this = Self { tensors, whole, counts: Vec::new(), lengths };
        this.check_lengths()?;
        for term in &objective.terms {
            this.counts.push(this.count(term, objective)?);
        }
        Ok(this)
    }

    /// The axes of a microbatch of these samples.
    pub fn dims(&self, samples: Range<usize>) -> Dims {
        let longest = self.lengths.and_then(|lengths| lengths[samples.clone()].iter().max());
        Dims { batch: samples.len(), sequence: *longest.unwrap_or(&self.whole.sequence) }
    }

    fn check_lengths(&self) -> Result<(), String> {
        let (Some(lengths), Dims { batch, sequence }) = (self.lengths, self.whole) else {
            return Ok(());
        };
        if lengths.len() != batch {
            return Err(format!("the batch has {batch} samples, but {} lengths", lengths.len()));
        }
        match lengths.iter().position(|len| !(1..=sequence).contains(len)) {
            Some(at) => Err(format!(
                "the length of sample {at} is {}, outside 1 to {sequence}",
                lengths[at]
            )),
            None => Ok(()),
        }
    }

    fn count(&self, term: &Count, objective: &Objective) -> Result<u64, String> {
        let padded = self.lengths.unwrap_or_default().iter().enumerate();
        let mut padded = padded.filter(|(_, len)| **len < self.whole.sequence);
        match term {
            Count::Elements(dims) if dims.contains(&Dim::Sequence) && padded.next().is_some() => {
                Err("the batch has lengths, but the model takes a mean over every position".into())
            }
            Count::Elements(dims) => Ok(self.whole.count(dims) as u64),
            Count::Reported => Ok(self.whole.batch.min(1) as u64),
            Count::Labels(name) => {
                let mut feeds = objective.feeds.iter().zip(&self.tensors);
                let found = feeds.find_map(|(feed, tensor)| {
                    Some((feed, (*tensor)?)).filter(|_| feed.name == *name)
                });
                let (feed, labels) = found.expect("a term counts a feed");
                let (labels, is_scored) =
                    (labels.as_slice::<i64>(), |label: &&i64| **label != MASKED);
                let count = |batch, sequence| Dims { batch, sequence }.count(&feed.ty.dims);
                for (sample, &len) in padded {
                    let own = &labels[count(sample, self.whole.sequence)
                        ..count(sample + 1, self.whole.sequence)];
                    if own[count(1, len)..].iter().any(|label| is_scored(&label)) {
                        return Err(format!(
                            "`{name}` of sample {sample} is not masked after its length of {len}"
                        ));
                    }
                }
                Ok(labels.iter().filter(is_scored).count() as u64)
            }
        }
    }
}
