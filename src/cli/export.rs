//! `export`: a checkpoint as one plain model.

use crate::checkpoint;
use crate::classifier::ACTIVATION;
use crate::failure::Failure;
use crate::language::export::{self, Companions, Export};
use crate::outputs::{check_foreign, check_replaceable};
use crate::save::Output;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Request {
    /// A job's `checkpoint.dir`, for its newest sound checkpoint, or one step's folder in it
    #[arg(value_parser = crate::path())]
    checkpoint_dir: PathBuf,
    /// Where model.safetensors goes, with a language model's config and tokenizer
    #[arg(value_parser = crate::path())]
    out_dir: PathBuf,
}

pub fn export(Request { checkpoint_dir, out_dir }: &Request) -> Result<String, Failure> {
    let checkpoint = checkpoint::open(checkpoint_dir)?;
    let companions = Companions::attached_to(&checkpoint)?;
    let is_language = companions.names().next().is_some();
    // A language model's config says all this.
    let facts = checkpoint.fact(ACTIVATION).map(|own| (ACTIVATION, own.into()));
    let output =
        Output::folder(out_dir.clone(), Export::Model, companions, facts.into_iter().collect());
    check_foreign(&output).map_err(Failure::Job)?;
    for path in output.files() {
        check_replaceable(&path, &[])
            .map_err(|cause| Failure::Job(format!("cannot write {}: {cause}", path.display())))?;
    }
    let mut weights = checkpoint.weights()?;
    if is_language {
        let merged =
            export::merged(weights.into_iter().collect(), export::lora_scale(&checkpoint)?);
        weights = export::transpose_for_files(merged).into_iter().collect();
    }
    let aside = output.stage(&weights)?.install(None)?;
    let aside = aside.map_or(String::new(), |own| format!("\nWhat was there is kept in {own:?}"));
    Ok(format!("The model of step {} is saved in {out_dir:?}{aside}", checkpoint.step()))
}
