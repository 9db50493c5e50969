//! What the ranks of a job must agree on.

pub use crate::train::ranks::first_error;

use crate::files::facts::Fact;
use crate::train::ranks::gather;
use crate::{Error, Result, Trainer};
use serde::{Serialize, de::DeserializeOwned};
use sternwheel_runtime::first_difference;

/// Refuses ranks that differ in any of these.
pub fn check_same(trainer: &mut Trainer, facts: impl IntoIterator<Item = Fact>) -> Result<()> {
    let mut facts = Vec::from_iter(facts.into_iter().map(|(name, value)| (name.to_owned(), value)));
    facts.sort();
    let all = gather(trainer, &facts)?;
    for (rank, other) in all.iter().enumerate() {
        if let Some([name, first, other]) = first_difference(&all[0], other) {
            return Err(Error::invalid(format!(
                "the ranks differ in `{name}`: it is {first} on rank 0, but {other} on rank {rank}"
            )));
        }
    }
    Ok(())
}

/// Only rank 0 writes outputs, so a key that only another rank has would have no effect.
pub fn check_outputs(trainer: &mut Trainer, keys: Vec<String>) -> Result<()> {
    let all = gather(trainer, &keys)?;
    let stray = |(rank, keys): (usize, &Vec<String>)| {
        Some((rank, keys.iter().find(|key| !all[0].contains(key))?.clone()))
    };
    all.iter().enumerate().find_map(stray).map_or(Ok(()), |(rank, key)| {
        Err(Error::invalid(format!(
            "rank {rank} sets `{key}`, but rank 0, which writes all outputs, does not"
        )))
    })
}

/// Rank 0's, on every rank.
pub fn from_first<T: Serialize + DeserializeOwned>(trainer: &mut Trainer, own: T) -> Result<T> {
    Ok(gather(trainer, &own)?.swap_remove(0))
}
