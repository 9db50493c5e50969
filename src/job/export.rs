//! Writes a checkpoint as one plain model, or as an adapter.

use super::Outcome;
use super::tables::classifier::ACTIVATION;
use crate::error::require;
use crate::files::export::Export;
use crate::files::output::{Companions, Encoding, Output};
use crate::files::writable::check_replaceable;
use crate::language::{self, export::check_foreign};
use crate::{Checkpoint, DType, Error, Result};
use std::path::{Path, PathBuf};

/// Writes a checkpoint, or the newest sound one of a folder of them, as `model.safetensors` in a folder. A
/// language model also gets its config and its tokenizer.
pub fn export(checkpoint: impl AsRef<Path>, folder: impl AsRef<Path>) -> Result<Outcome> {
    Exporter::default().export(checkpoint, folder)
}

/// Does what [`export`] does, with other settings.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Exporter {
    /// Whether to write LoRA's adapter, and not the model with that merged in.
    pub adapter: bool,
    /// The type of the weights. The default is `f32`.
    pub dtype: DType,
    /// The folder of the model that LoRA started from, if that has moved.
    pub base: Option<PathBuf>,
}

impl Default for Exporter {
    fn default() -> Self {
        Self { adapter: false, dtype: DType::F32, base: None }
    }
}

fn check_place(output: &Output) -> Result<()> {
    check_foreign(output).map_err(Error::invalid)?;
    output.files().iter().try_for_each(|path| {
        check_replaceable(path, &[])
            .map_err(|cause| Error::invalid(format!("cannot write {}: {cause}", path.display())))
    })
}

impl Exporter {
    /// Writes a checkpoint, or the newest sound one of a folder of them, into a folder.
    pub fn export(
        &self,
        checkpoint: impl AsRef<Path>,
        folder: impl AsRef<Path>,
    ) -> Result<Outcome> {
        require("dtype", self.dtype, self.dtype.is_float(), "a floating-point type")?;
        let (checkpoint, folder) = (Checkpoint::open(checkpoint)?, folder.as_ref());
        let (files, encoding) = (
            Companions::attached_to(&checkpoint)?,
            Encoding { dtype: self.dtype, ..Encoding::default() },
        );
        let export = if self.adapter { Export::Adapter } else { Export::Model };
        let staged = if !files.0.is_empty() || self.adapter || self.base.is_some() {
            language::checkpoint::stage(
                &checkpoint,
                files,
                (folder, export, encoding),
                self.base.as_deref(),
                check_place,
            )?
        } else {
            let facts = checkpoint.fact(ACTIVATION).map(|name| (ACTIVATION, name.into()));
            let output = Output::folder(folder.into(), export, files, facts.into_iter().collect())
                .encoded(encoding);
            let shapes =
                checkpoint.parameters().map(|(name, shape)| (name.into(), shape.into())).collect();
            check_place(&output)
                .and_then(|()| output.stage(&shapes, &mut |name| checkpoint.weight(name)))?
        };
        let set_aside = Vec::from_iter(staged.install(None)?.map(|aside| (folder.into(), aside)));
        let [model_dir, adapter_dir] =
            [!self.adapter, self.adapter].map(|is_it| is_it.then(|| folder.into()));
        Ok(Outcome {
            steps: checkpoint.step(),
            model_dir,
            adapter_dir,
            set_aside,
            ..Outcome::default()
        })
    }
}
