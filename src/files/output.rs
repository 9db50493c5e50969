//! One result, with all the files that go with its weights.

use super::export::Export;
use super::facts::Fact;
use super::place::{Place, Staged};
use super::write_whole;
use crate::{Error, Result, Tensor, Trainer, Weights};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// A folder's files but for its weights.
#[derive(Clone, Default)]
pub struct Companions(pub BTreeMap<String, String>);

/// One result. It is made ready before step 1, so that files that move during a long run cannot cost it.
pub struct Output {
    pub place: Place,
    companions: Companions,
    /// For the header of its weights.
    facts: Vec<Fact>,
}

impl Output {
    pub fn file(path: PathBuf, facts: Vec<Fact>) -> Self {
        Self { place: Place::File(path), companions: Companions::default(), facts }
    }

    pub fn folder(path: PathBuf, export: Export, companions: Companions, facts: Vec<Fact>) -> Self {
        Self { place: Place::Folder(path, export), companions, facts }
    }

    pub fn export(&self) -> Option<Export> {
        if let Place::Folder(_, export) = self.place { Some(export) } else { None }
    }

    pub fn key(&self) -> &'static str {
        self.export().map_or("output.weights", Export::key)
    }

    fn weights_file(&self, at: &Path) -> PathBuf {
        self.export().map_or(at.into(), |export| at.join(export.weights_file()))
    }

    /// Every file that it writes.
    pub fn files(&self) -> Vec<PathBuf> {
        let (path, names) = (self.place.path(), self.companions.0.keys());
        // One in a folder of its own would have that made, which then looks like another model's.
        names
            .filter(|name| !name.contains('/'))
            .map(|name| path.join(name))
            .chain([self.weights_file(path)])
            .collect()
    }

    pub fn stage(&self, weights: &Weights) -> Result<Staged> {
        let metadata =
            self.facts.iter().map(|(name, value)| (name.to_string(), value.clone())).collect();
        self.place.stage(|spare| {
            weights.save_with(self.weights_file(spare), metadata)?;
            let mut texts = self.companions.0.iter();
            texts.try_for_each(|(name, text)| write_whole(&spare.join(name), text.as_bytes()))
        })
    }
}

/// A copy of the chosen weights. `blame` makes the error for one that is not finite, which no later loss would show.
pub fn finite_weights(
    trainer: &mut Trainer,
    is_chosen: impl Fn(&str) -> bool,
    blame: impl Fn(&str) -> Error,
) -> Result<Weights> {
    let weights = trainer.weights_where(is_chosen)?;
    let is_finite = |tensor: &Tensor| tensor.as_slice::<f32>().iter().all(|x| x.is_finite());
    let culprit =
        weights.iter().find(|(_, tensor)| !is_finite(tensor)).map(|(name, _)| blame(name));
    culprit.map_or(Ok(weights), Err)
}
