//! Evaluates the newest weights that a job names.

use super::base::Base;
use super::ranks;
use super::spec::{NonFinite, Spec};
use crate::files::facts;
use crate::{Checkpoint, Evaluation, Result};

pub fn evaluate(job: &Spec) -> Result<Evaluation> {
    let missing =
        || job.settings.blame("data.eval_path", "it is missing, so there is no held-out data");
    let samples = job.held_out()?.ok_or_else(missing)?;
    let program = job.program(Some(&samples.dataset))?;
    let data = job.check(&program, &samples, false).map(|_| samples.dataset)?;
    let saved = job.output.weights.as_deref().filter(|path| path.exists());
    let exported = job.output.exports.iter().find(|(export, folder)| export.is_in(folder));
    let checkpoints = job.checkpoint.dir.as_deref().filter(|dir| Checkpoint::is_at(dir));
    let result = saved.or(exported.map(|(_, folder)| folder.as_path()));
    // The newest checkpoint need not be the best.
    let newest =
        if job.checkpoint.keeps_best { result.or(checkpoints) } else { checkpoints.or(result) };
    let weights = job.initial_weights.as_deref().or(newest);
    let base = Base::open(&job.model, &program, weights)?;
    let mut trainer = job.start(&program, &data, Some(&base), true)?;
    if trainer.on_any_rank(trainer.rank() > 0)? {
        let weights = (facts::BASE, base.checksum()?);
        ranks::check_same(&mut trainer, job.model.facts().into_iter().chain([weights]))?;
    }
    let batches = data.batches(job.data.batch_size);
    trainer.check(&batches).map_err(|error| job.explain(error))?;
    job.data.announce();
    match weights {
        Some(path) => tracing::info!("Evaluating the weights in {path:?}"),
        None if job.model.language().is_some_and(|model| model.pretrained.is_some()) => {
            tracing::info!("Evaluating the pretrained weights")
        }
        None => tracing::info!(
            "Evaluating untrained weights; set `model.weights` to a file of trained ones"
        ),
    }
    let evaluation = trainer.evaluate(batches)?;
    if !evaluation.loss.is_finite() {
        return Err(job.not_finite(&data, None, NonFinite::HeldOutLoss));
    }
    Ok(evaluation)
}
