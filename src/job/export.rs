//! Writes a checkpoint as one plain model.

use super::Outcome;
use super::tables::classifier::ACTIVATION;
use crate::files::export::Export;
use crate::files::output::{Companions, Output};
use crate::files::writable::check_replaceable;
use crate::language::export::{self, check_foreign};
use crate::{Checkpoint, Error, Result};
use std::path::Path;

/// Writes a checkpoint, or the newest sound one of a folder of them, as `model.safetensors` in a folder. A
/// language model also gets its config and its tokenizer.
pub fn export(checkpoint: impl AsRef<Path>, folder: impl AsRef<Path>) -> Result<Outcome> {
    let (checkpoint, out_dir) = (Checkpoint::open(checkpoint)?, folder.as_ref().to_owned());
    let companions = Companions::attached_to(&checkpoint)?;
    let is_language = !companions.0.is_empty();
    // A language model's config says all this.
    let facts = checkpoint.fact(ACTIVATION).map(|name| (ACTIVATION, name.into()));
    let output =
        Output::folder(out_dir.clone(), Export::Model, companions, facts.into_iter().collect());
    check_foreign(&output).map_err(Error::invalid)?;
    for path in output.files() {
        check_replaceable(&path, &[])
            .map_err(|cause| Error::invalid(format!("cannot write {}: {cause}", path.display())))?;
    }
    let mut weights = checkpoint.weights()?;
    if is_language {
        let merged =
            export::merged(weights.into_iter().collect(), export::lora_scale(&checkpoint)?);
        weights = export::transpose_for_files(merged).into_iter().collect();
    }
    let aside = output.stage(&weights)?.install(None)?;
    let set_aside = Vec::from_iter(aside.map(|aside| (out_dir.clone(), aside)));
    Ok(Outcome {
        steps: checkpoint.step(),
        model_dir: Some(out_dir),
        set_aside,
        ..Outcome::default()
    })
}
