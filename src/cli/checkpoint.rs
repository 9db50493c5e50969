//! A job's `checkpoint` table, what the command line stores in a checkpoint, and when it may be resumed.

use crate::data::Samples;
use crate::facts::{self, Fact};
use crate::failure::Failure;
use crate::job::Job;
use crate::language::export::Export;
use crate::note;
use crate::settings::Settings;
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::time::Duration;
use sternwheel::{Checkpoint, Checkpoints};

const USUAL_EVERY: NonZeroU64 = NonZeroU64::new(500).unwrap();

pub struct CheckpointSpec {
    pub dir: Option<PathBuf>,
    every: Option<NonZeroU64>,
    pub every_s: Option<Duration>,
    keep: Option<NonZeroUsize>,
    pub takes_new_data: bool,
}

impl CheckpointSpec {
    pub fn read(settings: &mut Settings, autosaves: bool) -> Result<Self, Failure> {
        let dir = settings.path("checkpoint.dir")?;
        let mut this = Self { dir, every: None, every_s: None, keep: None, takes_new_data: false };
        if this.dir.is_some() || autosaves {
            this.every_s = settings.seconds("checkpoint.every_s")?;
        }
        if this.dir.is_some() {
            this.every = settings.get("checkpoint.every")?;
            this.keep = settings.get("checkpoint.keep")?;
            this.takes_new_data = settings.get("checkpoint.new_data")?.unwrap_or(false);
        }
        settings.check_used("checkpoint", "no `checkpoint.dir`").map(|()| this)
    }

    /// The steps between checkpoints, if they are saved by steps.
    pub fn every(&self) -> Option<NonZeroU64> {
        self.dir.as_ref().map(|_| self.every.unwrap_or(USUAL_EVERY))
    }

    pub fn has_own_every(&self) -> bool {
        self.every.is_some()
    }
}

/// What a job says of itself in its checkpoints.
pub struct Identity {
    /// These never change.
    fixed: Vec<Fact>,
    /// With the step, these fix each batch. They may change with `checkpoint.new_data`.
    data: Vec<Fact>,
    /// These may change while there are steps left for them to apply to.
    settings: Vec<Fact>,
    /// None until a checkpoint says, if the files that would show it are gone or have been replaced.
    pub base: Option<String>,
    has_chats: bool,
}

/// The settings that change the result by more than a layout's rounding. The first only start off some state, so
/// a resumed job could not follow a change to them. A default reads the same whether or not it is written.
fn settings_of(job: &Job) -> (Vec<Fact>, Vec<Fact>) {
    const OTHER_KEYS: [&str; 3] = ["train.precision", "train.allow_tf32", "parallel.allreduce"];
    let starts = |key, word: &str| job.settings.text(key).is_some_and(|own| own.starts_with(word));
    let usual = |key| match key {
        "optimizer.lr_schedule" => "constant",
        "optimizer.momentum" => "0.9",
        "optimizer.betas" => "[0.9, 0.999]",
        "optimizer.epsilon" if starts("optimizer.kind", "adagrad") => "0.000001",
        "optimizer.epsilon" => "0.00000001",
        "optimizer.weight_decay" if starts("optimizer.kind", "adamw") => "0.01",
        "optimizer.loss_scale" if starts("train.precision", "fp16") => "65536",
        "optimizer.weight_decay"
        | "optimizer.warmup_steps"
        | "optimizer.final_lr"
        | "optimizer.initial_accumulator" => "0",
        "optimizer.nesterov" | "train.allow_tf32" => "false",
        "train.precision" | "parallel.allreduce" => "f32",
        _ => "not set",
    };
    let setting = |key| match key {
        "optimizer.lr" => (key, job.optimizer.rate.to_string()),
        _ => (key, job.settings.text(key).unwrap_or(usual(key).into())),
    };
    let keys = crate::settings::all_keys();
    let all =
        keys.filter(|key| key.starts_with("optimizer.") || OTHER_KEYS.contains(key)).map(setting);
    // Loss scaling may be turned on or off, as the precision may.
    all.filter(|(key, value)| *key != "optimizer.loss_scale" || value != "not set").partition(
        |(key, _)| ["optimizer.initial_accumulator", "optimizer.loss_scale"].contains(key),
    )
}

fn with_facts(dir: &Path, facts: &[Fact]) -> Checkpoints {
    facts.iter().fold(Checkpoints::new(dir), |own, (name, value)| own.fact(*name, value))
}

impl Identity {
    pub fn new(job: &Job, training: &Samples, base: Option<String>) -> Result<Self, Failure> {
        let (language, mut fixed) = (job.model.language(), job.model.facts());
        fixed.push(("train.seed", job.seed.to_string()));
        fixed.extend(language.into_iter().flat_map(|own| own.training_facts()));
        let mut data = vec![
            ("data.batch_size", job.data.batch_size.to_string()),
            ("data.shuffle", job.data.shuffle.to_string()),
        ];
        data.extend(language.map(|own| ("data.seq_len", own.seq_len.to_string())));
        data.push(("training samples", training.dataset.samples().to_string()));
        data.push(("the training data", training.checksum()?));
        let (first_values, mut settings) = settings_of(job);
        fixed.extend(first_values);
        settings.extend(language.map(|own| ("the dropout", own.dropout())));
        Ok(Self { fixed, data, settings, base, has_chats: training.has_chats })
    }

    pub fn facts(&self) -> impl Iterator<Item = Fact> {
        let base = self.base.clone().map(|base| (facts::BASE, base));
        [&self.fixed, &self.data, &self.settings].into_iter().flatten().cloned().chain(base)
    }

    pub fn of_model_and_data(&self) -> impl Iterator<Item = Fact> {
        self.facts().filter(|fact| !self.settings.contains(fact))
    }

    /// The job's own folder, to resume from.
    pub fn to_resume(&self, dir: &Path) -> Checkpoints {
        with_facts(dir, &self.fixed)
    }

    /// Reads all that the job's checkpoints carry now, and gives a folder to save in once its path is known.
    pub fn to_save(&self, job: &Job) -> Result<impl Fn(&Path) -> Checkpoints + use<>, Failure> {
        let companions =
            job.model.language().map(|own| own.companions(Export::Model, self.has_chats));
        let (companions, facts) = (companions.transpose()?, Vec::from_iter(self.facts()));
        let keep = if job.checkpoint.dir.is_some() {
            job.checkpoint.keep
        } else {
            Some(NonZeroUsize::MIN)
        };
        Ok(move |dir: &Path| {
            let folder = with_facts(dir, &facts);
            let folder = companions.iter().fold(folder, |own, files| files.clone().attach_to(own));
            keep.iter().fold(folder, |own, keep| own.keep(keep.get()))
        })
    }

    /// Refuses a checkpoint of another job, which has `total` steps, and otherwise takes on its base.
    pub fn adopt(&mut self, job: &Job, checkpoint: &Checkpoint, total: u64) -> Result<(), Failure> {
        let (step, path, saved) =
            (checkpoint.step(), checkpoint.path(), |name: &str| checkpoint.fact(name));
        let base = Vec::from_iter(self.base.clone().map(|base| (facts::BASE, base)));
        let other_data = facts::difference(&self.data, saved);
        let cause = if let Some(difference) = facts::difference(&base, saved) {
            format!("{path:?} was trained on another base model: {difference}")
        } else if let Some(difference) =
            other_data.as_ref().filter(|_| !job.checkpoint.takes_new_data)
        {
            format!(
                "{path:?}: {difference}; the data, or how it is read, has changed, and \
                 `checkpoint.new_data = true` goes on over it all the same"
            )
        } else if step > total {
            format!("{path:?} is of step {step}, but the job has only {total} steps")
        } else if let Some(difference) =
            other_data.or(facts::difference(&self.settings, saved)).filter(|_| step == total)
        {
            format!(
                "{path:?} has finished all {total} steps, and {difference}; to train with that, \
                 make the job longer or give it a new folder"
            )
        } else {
            self.base = saved(facts::BASE).map(Into::into).or(self.base.take());
            return Ok(());
        };
        Err(job.settings.blame("checkpoint.dir", cause))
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

/// Opens a checkpoint for its weights alone.
pub fn open(path: &Path) -> Result<Checkpoint, Failure> {
    Ok(Checkpoint::open(path).inspect(warn_of_damage)?)
}
