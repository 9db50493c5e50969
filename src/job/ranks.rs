//! What the ranks of a command tell each other, beyond what their trainers do.

use crate::files::facts::Fact;
use crate::{Error, Result, Trainer};
use serde::{Serialize, de::DeserializeOwned};
use sternwheel_runtime::first_difference;

fn gather<T: Serialize + DeserializeOwned>(trainer: &mut Trainer, own: &T) -> Result<Vec<T>> {
    let unreadable =
        |cause| Error::start(format!("the ranks do not understand each other: {cause}"));
    let all = trainer.from_all_ranks(serde_json::to_string(own).map_err(unreadable)?)?;
    all.iter().map(|text| serde_json::from_str(text).map_err(unreadable)).collect()
}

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

/// The error of the first rank that has one, on every rank.
pub fn first_error(trainer: &mut Trainer, here: Option<Error>) -> Result<()> {
    let told = here.as_ref().map(|error| (error.is_bad_input(), error.to_string()));
    let all = gather(trainer, &told).map_err(|lost| here.clone().unwrap_or(lost))?;
    match all.into_iter().enumerate().find_map(|(rank, error)| Some((rank, error?))) {
        Some((rank, (true, message))) if rank != trainer.rank() => Err(Error::Invalid { message }),
        Some((rank, (_, message))) if rank != trainer.rank() => Err(Error::Unfinished { message }),
        _ => here.map_or(Ok(()), Err),
    }
}
