//! `export`: a checkpoint as one plain model.

use crate::checkpoint::warn_of_damage;
use crate::failure::Failure;
use crate::language::export::{self, Companions, Export};
use crate::outputs::check_replaceable;
use std::path::PathBuf;
use sternwheel::Checkpoint;

#[derive(clap::Args)]
pub struct Request {
    /// A job's `checkpoint.dir`, for its newest sound checkpoint, or one step's folder in it
    checkpoint_dir: PathBuf,
    /// Where model.safetensors goes, with a language model's config and tokenizer
    out_dir: PathBuf,
}

pub fn export(Request { checkpoint_dir, out_dir }: &Request) -> Result<String, Failure> {
    let checkpoint = Checkpoint::open(checkpoint_dir)?;
    warn_of_damage(&checkpoint);
    let companions = Companions::attached_to(&checkpoint)?;
    if let Some(name) = companions.foreign_file(out_dir) {
        return Err(Failure::in_file(
            out_dir,
            format!("it holds another model's {name}; choose another folder"),
        ));
    }
    for path in
        companions.names().chain([Export::Model.weights_file()]).map(|name| out_dir.join(name))
    {
        check_replaceable(&path, &[])
            .map_err(|cause| Failure::Job(format!("cannot write {}: {cause}", path.display())))?;
    }
    let weights = match companions.names().next() {
        Some(_) => export::as_stored(export::merged(
            checkpoint.weights()?.into_iter().collect(),
            export::lora_scale(&checkpoint)?,
        )),
        None => checkpoint.weights()?,
    };
    companions.save_with(out_dir, Export::Model, &weights)?;
    Ok(format!("The model of step {} is saved in {out_dir:?}", checkpoint.step()))
}
