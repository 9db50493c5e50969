//! Names and texts that saved files carry, so that one thing is never taken for another.
//!
//! They are compared as text in every later release, so none may change its spelling.

pub use sternwheel_runtime::checkpoint::facts_difference as difference;

use crate::{Dataset, Result};
use std::collections::BTreeMap;
use xxhash_rust::xxh3::Xxh3Default;

pub type Fact = (&'static str, String);

/// The weights that a job started from.
pub const BASE: &str = "the base model";

pub fn checksum(hash: u128) -> String {
    format!("of checksum {:016x}", hash as u64)
}

/// From each tensor's name and checksum, in order of name.
pub fn of_tensors(tensors: impl Iterator<Item = Result<(String, u128)>>) -> Result<String> {
    let mut hash = Xxh3Default::new();
    for tensor in tensors {
        let (name, sum) = tensor?;
        hash.update(&[name.as_bytes(), &sum.to_le_bytes()].concat());
    }
    Ok(checksum(hash.digest128()))
}

/// Of the samples as a model gets them, however their files hold them.
pub fn of_samples(data: &Dataset) -> Result<String> {
    let mut hash = Xxh3Default::new();
    for batch in data.batches(64) {
        let batch = batch?;
        BTreeMap::from_iter(batch.iter())
            .values()
            .for_each(|tensor| hash.update(tensor.as_bytes()));
    }
    Ok(checksum(hash.digest128()))
}
