//! Writes a job's weights in each form that it asks for.

use crate::facts::Fact;
use crate::failure::Failure;
use crate::job::Job;
use crate::language::Stored;
use crate::language::export::{self, Companions, Export};
use crate::language::lora::is_lora;
use crate::place::{Place, Staged};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use sternwheel::{Tensor, Trainer, Weights};

/// One result. It is made ready before step 1, so that files that move during a long run cannot cost it.
pub struct Output {
    pub place: Place,
    /// Unless it is one file of all the weights.
    companions: Option<Companions>,
    /// For the header of its weights.
    facts: Vec<Fact>,
}

impl Output {
    pub fn file(path: PathBuf, facts: Vec<Fact>) -> Self {
        Self { place: Place::File(path), companions: None, facts }
    }

    pub fn folder(path: PathBuf, export: Export, companions: Companions, facts: Vec<Fact>) -> Self {
        Self { place: Place::Folder(path, export), companions: Some(companions), facts }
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
        let (path, names) = (self.place.path(), self.companions.iter().flat_map(Companions::names));
        // One in a folder of its own would have that made, which then looks like another model's.
        names
            .filter(|name| !name.contains('/'))
            .map(|name| path.join(name))
            .chain([self.weights_file(path)])
            .collect()
    }

    pub fn stage(&self, weights: &Weights) -> Result<Staged, Failure> {
        let metadata =
            self.facts.iter().map(|(name, own)| (name.to_string(), own.clone())).collect();
        self.place.stage(|spare| {
            weights.save_with(self.weights_file(spare), metadata)?;
            self.companions.iter().try_for_each(|companions| companions.save(spare))
        })
    }

    pub fn summary(&self) -> String {
        let what = match self.export() {
            None => "Weights",
            Some(Export::Model) => "Model",
            Some(Export::Adapter) => "Adapter",
        };
        format!("{what} saved in {:?}", self.place.path())
    }
}

pub struct Saver<'a> {
    pub job: &'a Job,
    /// Where frozen weights come from, since training may have rounded them.
    pub base: Option<&'a Stored<'a>>,
}

impl Saver<'_> {
    /// Every rank must call it, with the outputs that it writes. Each of those is tried, whatever becomes of
    /// the others. `blame` makes the failure for a weight that is not finite, which no later loss would show.
    pub fn stage(
        &self,
        trainer: &mut Trainer,
        outputs: &[Output],
        blame: impl Fn(&str) -> Failure,
    ) -> Result<Vec<Result<Staged, Failure>>, Failure> {
        let is_whole = outputs.iter().any(|own| own.export() != Some(Export::Adapter));
        let trained = trainer.weights_where(|name| {
            is_whole && self.base.is_none() || !outputs.is_empty() && is_lora(name)
        })?;
        let is_spoilt = |tensor: &Tensor| !tensor.as_slice::<f32>().iter().all(|x| x.is_finite());
        if let Some((name, _)) = trained.iter().find(|(_, tensor)| is_spoilt(tensor)) {
            return Err(blame(name));
        }
        let Some(language) = self.job.model.language() else {
            return Ok(outputs.iter().map(|output| output.stage(&trained)).collect());
        };
        // One copy of the weights passes through each form, so that saving needs room for no more.
        let mut weights = Ok(BTreeMap::from_iter(trained));
        let mut staged = Vec::new();
        for output in outputs {
            let export = output.export();
            if export != Some(Export::Adapter) {
                weights = weights.and_then(|own| self.with_frozen(own));
            }
            staged.push(weights.as_mut().map_err(|failure| failure.clone()).and_then(|weights| {
                if export == Some(Export::Adapter) {
                    return output.stage(&export::adapter(weights));
                }
                let own = std::mem::take(weights);
                let own = export::transpose_for_files(if export.is_some() {
                    export::merged(own, language.lora_scale())
                } else {
                    own
                });
                let own = Weights::from_iter(own);
                let staged = output.stage(&own);
                if export.is_none() && outputs.len() > 1 {
                    *weights = export::transpose_for_files(own.into_iter().collect());
                }
                staged
            }));
        }
        Ok(staged)
    }

    fn with_frozen(
        &self,
        mut weights: BTreeMap<String, Tensor>,
    ) -> Result<BTreeMap<String, Tensor>, Failure> {
        let Some(base) = self.base else { return Ok(weights) };
        for (name, _) in self.job.program(None)?.parameters() {
            if !weights.contains_key(name) {
                let tensor = base.read(name).map_err(|cause| Failure::Run(cause.to_string()))?;
                weights.extend(tensor.map(|tensor| (name.to_owned(), tensor)));
            }
        }
        Ok(weights)
    }
}
