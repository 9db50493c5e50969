//! Writes a finished job's weights in each form that it asks for.

use crate::failure::Failure;
use crate::job::Job;
use crate::language::Stored;
use crate::language::export::{self, Companions, Export};
use crate::language::lora::is_lora;
use std::collections::BTreeMap;
use std::path::Path;
use sternwheel::{Tensor, Trainer};

/// All that saving needs but the trainer. It is gathered before step 1, so that files that move
/// during a long run cannot cost it its result.
pub struct Saver<'a> {
    job: &'a Job,
    pub folders: Vec<(Export, &'a Path, Companions)>,
    /// Where frozen weights come from, if training has rounded them.
    base: Option<Stored<'a>>,
}

impl<'a> Saver<'a> {
    /// `start` is what the trainer started from.
    pub fn new(job: &'a Job, start: Option<Stored<'a>>) -> Result<Self, Failure> {
        let (language, mut folders) = (job.model.language(), Vec::new());
        for (export, folder) in &job.exports {
            folders.push((
                *export,
                folder.as_path(),
                language.expect("only they export").companions(*export)?,
            ));
        }
        Ok(Self {
            job,
            folders,
            base: start.filter(|_| language.is_some_and(|own| own.rounds_frozen_weights())),
        })
    }

    /// `blame` makes the failure for a weight that is not finite, which no later loss would show.
    pub fn save(
        &self,
        trainer: &mut Trainer,
        blame: impl Fn(&str) -> Failure,
    ) -> Result<(), Failure> {
        let folder = |wanted| self.folders.iter().find(|own| own.0 == wanted);
        let (file, model, adapter) =
            (&self.job.final_weights, folder(Export::Model), folder(Export::Adapter));
        let is_whole = file.is_some() || model.is_some();
        if !is_whole && adapter.is_none() {
            return Ok(());
        }
        if trainer.rank() != 0 {
            return Ok(trainer.weights_where(|_| false).map(drop)?);
        }
        let trained =
            trainer.weights_where(|name| is_whole && self.base.is_none() || is_lora(name))?;
        let is_spoilt = |tensor: &Tensor| !tensor.as_slice::<f32>().iter().all(|x| x.is_finite());
        if let Some((name, _)) = trained.iter().find(|(_, tensor)| is_spoilt(tensor)) {
            return Err(blame(name));
        }
        let Some(language) = self.job.model.language() else {
            return Ok(file.iter().try_for_each(|path| trained.save(path))?);
        };
        let mut weights = BTreeMap::from_iter(trained);
        if let Some((export, folder, companions)) = adapter {
            companions.save_with(folder, *export, &export::adapter(&weights))?;
        }
        if let Some(base) = self.base.as_ref().filter(|_| is_whole) {
            for (name, _) in self.job.program(None)?.parameters().filter(|(name, _)| !is_lora(name))
            {
                let tensor = base.read(name).map_err(|cause| Failure::Run(cause.to_string()))?;
                weights.extend(tensor.map(|tensor| (name.to_owned(), tensor)));
            }
        }
        if let Some(path) = file {
            let own = if model.is_some() { weights.clone() } else { std::mem::take(&mut weights) };
            export::as_stored(own).save(path)?;
        }
        model.map_or(Ok(()), |(export, folder, companions)| {
            companions.save_with(
                folder,
                *export,
                &export::as_stored(export::merged(weights, language.lora_scale())),
            )
        })
    }

    /// What was saved, and where.
    pub fn summary(&self) -> impl Iterator<Item = String> {
        let folders = self.folders.iter().map(|(export, folder, _)| match export {
            Export::Model => format!("Model saved in {folder:?}"),
            Export::Adapter => format!("Adapter saved in {folder:?}"),
        });
        self.job
            .final_weights
            .iter()
            .map(|path| format!("Weights saved in {path:?}"))
            .chain(folders)
    }
}
