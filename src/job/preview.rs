//! A job's training samples, as its language model will see them.

use super::spec::Spec;
use super::tables::model::Model;
use crate::Result;
use crate::language::LanguageModel;
use crate::language::corpus::Corpus;

/// A language model's training samples, from [`Job::preview`](super::Job::preview).
pub struct Preview {
    model: Box<LanguageModel>,
    corpus: Corpus,
}

impl Preview {
    pub(super) fn new(job: Spec) -> Result<Self> {
        let Model::Language(model) = job.model else {
            return Err(job
                .settings
                .blame("model.kind", "`preview` shows a language model's tokens"));
        };
        Ok(Self { corpus: job.data.training_corpus(&model)?, model })
    }

    /// Each sample's ids, with whether the loss predicts them.
    pub fn samples(&self) -> impl Iterator<Item = Vec<(u32, bool)>> {
        (0..self.corpus.samples()).map(|index| self.corpus.sample(index))
    }

    /// The text of some ids.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.model.decode(ids)
    }

    /// A line on what the file holds, and then a warning for each part of it that is not used.
    pub fn describe(&self) -> Vec<String> {
        self.corpus.describe()
    }
}
