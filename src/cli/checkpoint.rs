//! A job's `checkpoint` table, and what the command line stores in a checkpoint.

use crate::failure::Failure;
use crate::job::Job;
use crate::model::Model;
use crate::note;
use crate::settings::Settings;
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::{Path, PathBuf};
use sternwheel::{Checkpoint, Checkpoints, Dataset, Trainer};

const USUAL_EVERY: NonZeroU64 = NonZeroU64::new(500).unwrap();

pub struct CheckpointSpec {
    pub dir: PathBuf,
    pub every: NonZeroU64,
    keep: Option<NonZeroUsize>,
}

impl CheckpointSpec {
    pub fn read(settings: &mut Settings) -> Result<Option<Self>, Failure> {
        let Some(dir) = settings.path("checkpoint.dir")? else {
            return settings.check_used("checkpoint", "no `checkpoint.dir`").map(|()| None);
        };
        let every = settings.get("checkpoint.every")?.unwrap_or(USUAL_EVERY);
        Ok(Some(Self { dir, every, keep: settings.get("checkpoint.keep")? }))
    }

    /// Stored facts are compared as text in every later release, so none may change its spelling.
    pub fn folder(&self, job: &Job, training: &Dataset) -> Result<Checkpoints, Failure> {
        // With the step, these fix the place in the data and the dropout.
        let mut folder = Checkpoints::new(&self.dir)
            .fact("data.batch_size", job.data.batch_size)
            .fact("data.shuffle", job.data.shuffle)
            .fact("train.seed", job.seed)
            .fact("training samples", training.samples());
        folder = model_facts(&job.model)
            .into_iter()
            .fold(folder, |own, (name, value)| own.fact(name, value));
        if let Some(language) = job.model.language() {
            folder = language.attach_to(folder)?;
        }
        Ok(self.keep.iter().fold(folder, |own, keep| own.keep(keep.get())))
    }
}

/// What tells apart models whose parameters have the same shapes.
fn model_facts(model: &Model) -> Vec<(&'static str, String)> {
    match model {
        Model::Classifier(classifier) => classifier.facts(),
        Model::Language(language) => language.facts(),
    }
}

/// Whether a path is a checkpoint or a folder of them, and not some other kind of weights.
pub fn is_at(path: &Path) -> bool {
    path.join("manifest.json").exists() || !Checkpoints::new(path).is_empty()
}

pub fn warn_of_damage(checkpoint: &Checkpoint) {
    for error in checkpoint.passed_over() {
        note(format_args!(
            "warning: a damaged checkpoint is passed over: {}",
            Failure::from(error)
        ));
    }
}

/// Opens a checkpoint of this model, for its weights alone.
pub fn open(path: &Path, model: &Model) -> Result<Checkpoint, Failure> {
    let checkpoint = Checkpoint::open(path)?;
    warn_of_damage(&checkpoint);
    for (name, own) in model_facts(model) {
        if let Some(saved) = checkpoint.fact(name).filter(|&saved| saved != own) {
            return Err(Failure::in_file(
                checkpoint.path(),
                format!("it was saved with `{name}` {saved}, but here that is {own}"),
            ));
        }
    }
    Ok(checkpoint)
}

/// Each rank opens the newest for itself, and a job that is saving there may add one in between.
pub fn check_same_on_all_ranks(
    checkpoint: &Checkpoint,
    trainer: &mut Trainer,
) -> Result<(), Failure> {
    for is_set in (0..u64::BITS).map(|bit| checkpoint.step() >> bit & 1 == 1) {
        if trainer.on_any_rank(is_set)? & trainer.on_any_rank(!is_set)? {
            let cause = "another rank found another step to be the newest; name one step's folder";
            return Err(Failure::in_file(checkpoint.path(), cause));
        }
    }
    Ok(())
}
