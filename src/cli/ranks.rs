//! What the ranks of a command tell each other, beyond what their trainers do.

use crate::facts::Fact;
use crate::failure::Failure;
use std::collections::BTreeMap;
use sternwheel::Trainer;

fn gather<T>(trainer: &mut Trainer, own: &T) -> Result<Vec<T>, Failure>
where
    T: serde::Serialize + serde::de::DeserializeOwned,
{
    let unreadable =
        |cause| Failure::Run(format!("the ranks do not understand each other: {cause}"));
    let all = trainer.from_all_ranks(serde_json::to_string(own).map_err(unreadable)?)?;
    all.iter().map(|text| serde_json::from_str(text).map_err(unreadable)).collect()
}

/// Refuses ranks that differ in any of these.
pub fn check_same(
    trainer: &mut Trainer,
    facts: impl IntoIterator<Item = Fact>,
) -> Result<(), Failure> {
    let own = BTreeMap::from_iter(facts.into_iter().map(|(name, own)| (name.to_owned(), own)));
    let all = gather(trainer, &own)?;
    for (rank, other) in all.iter().enumerate() {
        if let Some(name) =
            all[0].keys().chain(other.keys()).find(|name| all[0].get(*name) != other.get(*name))
        {
            let [first, other] =
                [&all[0], other].map(|own| own.get(name).map_or("missing", String::as_str));
            return Err(Failure::Job(format!(
                "the ranks differ in `{name}`: it is {first} on rank 0, but {other} on rank {rank}"
            )));
        }
    }
    Ok(())
}

/// Only rank 0 writes outputs, so a key that only another rank has would have no effect.
pub fn check_outputs(trainer: &mut Trainer, keys: Vec<String>) -> Result<(), Failure> {
    let all = gather(trainer, &keys)?;
    let stray = |(rank, keys): (usize, &Vec<String>)| {
        Some((rank, keys.iter().find(|key| !all[0].contains(key))?.clone()))
    };
    all.iter().enumerate().find_map(stray).map_or(Ok(()), |(rank, key)| {
        Err(Failure::Job(format!(
            "rank {rank} sets `{key}`, but rank 0, which writes all outputs, does not"
        )))
    })
}

/// Rank 0's, on every rank.
pub fn from_first<T>(trainer: &mut Trainer, own: T) -> Result<T, Failure>
where
    T: serde::Serialize + serde::de::DeserializeOwned,
{
    Ok(gather(trainer, &own)?.swap_remove(0))
}

/// The failure of the first rank that has one, on every rank.
pub fn first_failure(trainer: &mut Trainer, own: Option<Failure>) -> Option<Failure> {
    match gather(trainer, &own) {
        Ok(all) => all.into_iter().flatten().next(),
        Err(lost) => own.or(Some(lost)),
    }
}
