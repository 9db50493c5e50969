//! What a model is fed, and what it reports.
//!
//! Sections report only sums. The runtime divides them by counts over the whole batch, so every
//! scored item weighs the same however the batch is divided.

use crate::{Dim, Dims, Type};
use sternwheel_kernels::{DType, MASKED, Tensor};

/// An input that the feeder supplies.
#[derive(Clone, Debug, PartialEq)]
pub struct Feed {
    /// The name by which batches give it and sections receive it.
    pub name: String,
    /// Its type, with the batch as the first axis.
    pub ty: Type,
    /// For integers that index something: they must lie in `0..limit`.
    pub limit: Option<usize>,
    /// Whether any axes may follow the batch, whatever the type says.
    pub is_free: bool,
}

impl Feed {
    /// The name of the feed that the feeder makes itself: each sample's step, which is 0 in an
    /// evaluation, and its place in the batch.
    pub const COUNTERS: &str = "@COUNTERS";
}

/// What a term's sum is divided by.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub enum Count {
    /// The elements along these axes.
    Elements(Vec<Dim>),
    /// The labels in the feed of this name that are not masked.
    Labels(String),
    /// Nothing. Its score has a divisor, or it is one.
    Reported,
}

/// A parameter with sparse gradients. They have a row for each distinct id that these feeds hold
/// anywhere in the batch, so they line up across microbatches, uses and replicas.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "described above")]
pub struct Table {
    pub parameter: String,
    pub height: usize,
    pub feeds: Vec<usize>,
}

/// A weighted sum of terms' means.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize)]
pub struct Score {
    /// Each term's number and weight.
    pub parts: Vec<(usize, f64)>,
    /// The term whose sum is the count of its one part, if the sections report that.
    pub divisor: Option<usize>,
}

impl Score {
    /// The mean of one term.
    pub fn term(index: usize) -> Self {
        Self { parts: vec![(index, 1.0)], divisor: None }
    }

    /// The total weight of one term.
    pub fn weight(&self, term: usize) -> f64 {
        self.parts.iter().filter(|part| part.0 == term).map(|part| part.1).sum()
    }

    /// Whether a term is part of the score.
    pub fn includes(&self, term: usize) -> bool {
        self.parts.iter().any(|part| part.0 == term)
    }

    /// The score, from each term's sum and count. A term that counts nothing adds nothing, and if
    /// none counts anything the score is NaN.
    pub fn value(&self, sums: &[f64], counts: &[u64]) -> f64 {
        if let Some(divisor) = self.divisor {
            let count = sums[divisor];
            return if count == 0.0 { f64::NAN } else { sums[self.parts[0].0] / count };
        }
        let counted = self.parts.iter().filter(|part| counts[part.0] > 0);
        let means = counted.map(|&(term, weight)| weight * sums[term] / counts[term] as f64);
        means.reduce(|total, mean| total + mean).unwrap_or(f64::NAN)
    }
}

/// A model's inputs and scores.
#[derive(Clone, Debug, Default)]
pub struct Objective {
    /// The inputs.
    pub feeds: Vec<Feed>,
    /// The parameters with sparse gradients.
    pub tables: Vec<Table>,
    /// What each term counts.
    pub terms: Vec<Count>,
    /// What training lowers.
    pub loss: Score,
    /// What is reported beside it.
    pub metrics: Vec<(String, Score)>,
    /// Whether samples of uneven lengths can be [packed](crate::Packed).
    pub can_pack: bool,
}

impl Objective {
    /// Names the first sample, of a tensor of a feed's type, that holds an index out of range.
    pub fn check_indices(
        &self,
        Feed { name, limit, .. }: &Feed,
        tensor: &Tensor,
    ) -> Result<(), String> {
        let Some(limit) = *limit else { return Ok(()) };
        let masks = self.terms.iter().any(|term| matches!(term, Count::Labels(own) if own == name));
        let fits = |index: i64| (0..limit as i64).contains(&index) || masks && index == MASKED;
        let mut indices = tensor.as_slice::<i64>().iter().enumerate();
        let Some((at, index)) = indices.find(|entry| !fits(*entry.1)) else { return Ok(()) };
        let sample = at / (tensor.len() / tensor.shape()[0]);
        Err(format!("`{name}` of sample {sample} is {index}, outside 0 to {}", limit - 1))
    }

    /// The most labels that any term scored, if the objective has a term that counts them.
    pub fn scored_labels(&self, counts: &[u64]) -> Option<u64> {
        let terms = self.terms.iter().zip(counts);
        terms.filter(|(term, _)| matches!(term, Count::Labels(_))).map(|(_, &count)| count).max()
    }

    /// What the symbolic axes stand for, if these names, types and shapes are those of the feeds.
    pub fn bind(&self, given: &[(&str, DType, &[usize])]) -> Result<Dims, String> {
        let feeds = || self.feeds.iter().filter(|feed| feed.name != Feed::COUNTERS);
        if let Some((name, ..)) =
            given.iter().find(|entry| feeds().all(|feed| feed.name != entry.0))
        {
            let known: Vec<_> = feeds().map(|feed| format!("`{}`", feed.name)).collect();
            return Err(format!("the model has no input `{name}`; it has {}", known.join(", ")));
        }
        let (mut samples, mut sequence) = (None, None);
        for Feed { name, ty, is_free, .. } in feeds() {
            let own = given.iter().find(|entry| entry.0 == name);
            let &(_, dtype, shape) = own.ok_or_else(|| format!("the batch has no `{name}`"))?;
            let mismatch = || format!("`{name}` is {dtype}{shape:?}, but the model takes {ty}");
            let is_longer = *is_free && shape.len() > ty.dims.len() && !shape[1..].contains(&0);
            if dtype != ty.dtype || shape.len() != ty.dims.len() && !is_longer {
                return Err(mismatch());
            }
            for (&len, dim) in shape.iter().zip(&ty.dims) {
                let bound = match dim {
                    Dim::Fixed(fixed) if len == *fixed => continue,
                    Dim::Batch => &mut samples,
                    Dim::Sequence if len > 0 => &mut sequence,
                    _ => return Err(mismatch()),
                };
                let (other, expected) = *bound.get_or_insert((name, len));
                if len != expected {
                    return Err(format!(
                        "the {dim} axis is {len} long in `{name}`, but {expected} in `{other}`"
                    ));
                }
            }
        }
        let [batch, sequence] = [samples, sequence].map(|bound| bound.map_or(0, |(_, len)| len));
        Ok(Dims { batch, sequence })
    }
}
