//! What a job stores in a checkpoint, and when it may resume one.

use super::record::Record;
use crate::files::facts::{self, Fact};
use crate::job::spec::{CONTINUES, Spec};
use crate::job::tables::data::Samples;
use crate::job::tables::optimizer;
use crate::{Checkpoint, Checkpoints, Result};
use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::path::Path;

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
    pub has_chats: bool,
    /// The frozen weights that its checkpoints leave to the pretrained model's files.
    pub omitted: BTreeSet<String>,
}

/// The settings that change the result by more than a layout's rounding. The first only start off some state, so
/// a resumed job could not follow a change to them. A default reads the same whether or not it is written.
fn settings_of(job: &Spec) -> (Vec<Fact>, Vec<Fact>) {
    let of_optimizer = optimizer::KEYS
        .split_whitespace()
        .map(|key| (key, job.optimizer.spell(&job.settings, key)));
    let others = [
        ("parallel.allreduce", "f32"),
        ("train.precision", "f32"),
        ("train.allow_tf32", "false"),
        ("model.quantize", "not set"),
    ];
    let others = others.map(|(key, usual)| (key, job.settings.text(key).unwrap_or(usual.into())));
    let scales = matches!(job.strategy.precision.narrowing(), Some((crate::DType::F16, _)));
    let all = of_optimizer.chain(others).filter_map(|(key, value)| match key {
        // Loss scaling may be turned on or off, as the precision may.
        "optimizer.loss_scale" if !job.settings.has(key) => scales.then(|| (key, "65536".into())),
        _ => Some((key, value)),
    });
    all.partition(|(key, _)| {
        ["optimizer.initial_accumulator", "optimizer.loss_scale"].contains(key)
    })
}

fn with_facts(dir: &Path, facts: &[Fact]) -> Checkpoints {
    facts.iter().fold(Checkpoints::new(dir), |store, (name, value)| store.fact(*name, value))
}

impl Identity {
    pub fn new(job: &Spec, training: &Samples, base: Option<String>) -> Result<Self> {
        let (language, mut fixed) = (job.model.language(), job.model.facts());
        fixed.push(("train.seed", job.train.seed.to_string()));
        fixed.extend(language.into_iter().flat_map(|model| model.training_facts()));
        fixed.extend(
            language.filter(|model| model.continues_adapter).map(|_| (CONTINUES, "true".into())),
        );
        let mut data = vec![
            ("data.batch_size", job.data.batch_size.to_string()),
            ("data.shuffle", job.data.shuffle.to_string()),
        ];
        data.extend(language.map(|model| ("data.seq_len", model.seq_len.to_string())));
        data.push(("training samples", training.dataset.samples().to_string()));
        data.push(("the training data", training.checksum()?));
        let (first_values, mut settings) = settings_of(job);
        fixed.extend(first_values);
        settings.extend(language.map(|model| ("the dropout", model.dropout())));
        Ok(Self {
            fixed,
            data,
            settings,
            base,
            has_chats: training.has_chats,
            omitted: BTreeSet::new(),
        })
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
        with_facts(dir, &self.fixed).sparing(None, self.omitted.clone())
    }

    /// Reads all that the job's checkpoints carry now, and gives a folder to save in once its path is known.
    pub fn to_save(&self, job: &Spec) -> Result<impl Fn(&Path, &Record) -> Checkpoints + use<>> {
        let companions = job
            .model
            .language()
            .map(|model| model.all_companions(!self.omitted.is_empty(), self.has_chats));
        let (companions, facts) = (companions.transpose()?, Vec::from_iter(self.facts()));
        let keep = if job.checkpoint.dir.is_some() {
            job.checkpoint.keep
        } else {
            Some(NonZeroUsize::MIN)
        };
        let (keeps_best, omitted) = (job.checkpoint.keeps_best, self.omitted.clone());
        Ok(move |dir: &Path, record: &Record| {
            let best = record.best.filter(|_| keeps_best).map(|best| best.0);
            let folder = record.attach_to(with_facts(dir, &facts)).sparing(best, omitted.clone());
            let folder =
                companions.iter().fold(folder, |store, files| files.clone().attach_to(store));
            keep.iter().fold(folder, |store, keep| store.keep(keep.get()))
        })
    }

    /// Refuses a checkpoint of another job, which has `total` steps, and otherwise takes on its base.
    pub fn adopt(&mut self, job: &Spec, checkpoint: &Checkpoint, total: u64) -> Result<()> {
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
