//! What ranks tell each other between their trainers' calls.

use super::Trainer;
use crate::{Error, Result};
use serde::{Serialize, de::DeserializeOwned};

pub fn gather<T: Serialize + DeserializeOwned>(trainer: &mut Trainer, own: &T) -> Result<Vec<T>> {
    let unreadable =
        |cause| Error::start(format!("the ranks do not understand each other: {cause}"));
    let all = trainer.from_all_ranks(serde_json::to_string(own).map_err(unreadable)?)?;
    all.iter().map(|text| serde_json::from_str(text).map_err(unreadable)).collect()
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
