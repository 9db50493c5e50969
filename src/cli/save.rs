//! Writes a finished job's weights in each form that it asks for.

use crate::failure::Failure;
use crate::job::Job;
use crate::language::export::{self, Export};
use crate::language::lora::is_lora;
use std::collections::BTreeMap;
use sternwheel::{Trainer, Weights};

/// `blame` makes the failure for a weight that is not finite, which no later loss would show.
pub fn save(
    job: &Job,
    trainer: &mut Trainer,
    blame: impl Fn(&str) -> Failure,
) -> Result<(), Failure> {
    if job.final_weights.is_none() && job.exports.is_empty() {
        return Ok(());
    }
    // Frozen weights come from their files, where 16-bit training has not rounded them.
    let base = match job.model.language().filter(|language| language.has_lora()) {
        Some(language) => language.weights(job.initial_weights.as_deref(), &job.program(None)?)?,
        None => None,
    };
    let trained = trainer.weights_where(|name| base.is_none() || is_lora(name))?;
    let is_spoilt =
        |tensor: &sternwheel::Tensor| !tensor.as_slice::<f32>().iter().all(|x| x.is_finite());
    if let Some((name, _)) = trained.iter().find(|(_, tensor)| is_spoilt(tensor)) {
        return Err(blame(name));
    }
    let Some(language) = job.model.language() else {
        return Ok(job.final_weights.iter().try_for_each(|path| trained.save(path))?);
    };
    let folder =
        |wanted| job.exports.iter().find(|(export, _)| *export == wanted).map(|(_, folder)| folder);
    let mut weights = BTreeMap::from_iter(trained);
    if let Some(folder) = folder(Export::Adapter) {
        language.companions(Export::Adapter)?.save_with(
            folder,
            Export::Adapter,
            &export::adapter(&weights),
        )?;
    }
    if let Some(base) =
        base.filter(|_| job.final_weights.is_some() || folder(Export::Model).is_some())
    {
        for (name, _) in job.program(None)?.parameters().filter(|(name, _)| !is_lora(name)) {
            let tensor = base.read(name).map_err(|cause| Failure::Run(cause.to_string()))?;
            weights.extend(tensor.map(|tensor| (name.to_owned(), tensor)));
        }
    }
    if let Some(path) = &job.final_weights {
        let own = if folder(Export::Model).is_some() {
            weights.clone()
        } else {
            std::mem::take(&mut weights)
        };
        language.as_stored(own).save(path)?;
    }
    if let Some(folder) = folder(Export::Model) {
        let merged: Weights = language.as_stored(language.merged(weights));
        language.companions(Export::Model)?.save_with(folder, Export::Model, &merged)?;
    }
    Ok(())
}

/// What was saved, and where.
pub fn summary(job: &Job) -> impl Iterator<Item = String> {
    let folders = job.exports.iter().map(|(export, folder)| match export {
        Export::Model => format!("Model saved in {folder:?}"),
        Export::Adapter => format!("Adapter saved in {folder:?}"),
    });
    job.final_weights.iter().map(|path| format!("Weights saved in {path:?}")).chain(folders)
}
