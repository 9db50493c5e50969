//! Saves a trained model as the folders that `transformers` and `peft` load.

use super::config::EXPORT_MARK;
use super::folder::Folder;
use super::pretrained::{ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG};
use super::stored::{ADAPTER, INDEX, WEIGHTS, is_transposed, transposed};
use super::{Language, lora, tokenizer};
use crate::failure::Failure;
use crate::outputs::write_whole;
use std::collections::BTreeMap;
use std::path::Path;
use sternwheel::{Checkpoint, Checkpoints, Tensor, Weights};

const LORA_SCALE: &str = "model.lora_alpha / model.lora_rank";

/// What a folder is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Export {
    /// The whole model, with any LoRA merged.
    Model,
    Adapter,
}

/// A folder's files but for its weights.
pub struct Companions(BTreeMap<&'static str, String>);

impl Export {
    pub fn key(self) -> &'static str {
        if self == Self::Model { "output.model_dir" } else { "output.adapter_dir" }
    }

    pub fn weights_file(self) -> &'static str {
        if self == Self::Model { WEIGHTS } else { ADAPTER }
    }
}

impl Companions {
    /// None, unless the checkpoint is of a language model.
    pub fn attached_to(checkpoint: &Checkpoint) -> Result<Self, Failure> {
        let mut files = BTreeMap::new();
        for name in tokenizer::FILES.into_iter().chain([CONFIG, GENERATION_CONFIG]) {
            let text = checkpoint.attachment(name)?.map(String::from_utf8).transpose();
            let text = text
                .map_err(|cause| Failure::in_file(checkpoint.path(), format!("{name}: {cause}")))?;
            files.extend(text.map(|text| (name, text)));
        }
        Ok(Self(files))
    }

    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.0.keys().copied()
    }

    /// A file in the folder that is not ours to replace, or that would stay and make a loader mix two
    /// models up.
    pub fn foreign_file(&self, folder: &Path) -> Option<&'static str> {
        let config = Folder::Local(folder.into()).json(CONFIG);
        if !config
            .is_ok_and(|config| config.is_none_or(|config| config.value(EXPORT_MARK).is_some()))
        {
            return Some(CONFIG);
        }
        let mut telling =
            tokenizer::FILES.into_iter().chain([CONFIG, ADAPTER_CONFIG, GENERATION_CONFIG, INDEX]);
        telling.find(|name| !self.0.contains_key(name) && folder.join(name).exists())
    }

    /// The weights come first, so that a new folder has a config only once it is whole.
    pub fn save_with(
        &self,
        folder: &Path,
        export: Export,
        weights: &Weights,
    ) -> Result<(), Failure> {
        weights.save(folder.join(export.weights_file()))?;
        self.0.iter().rev().try_for_each(|(name, text)| {
            let path = folder.join(name);
            write_whole(&path, text.as_bytes()).map_err(|cause| Failure::cannot_write(&path, cause))
        })
    }
}

impl Language {
    pub fn companions(&self, export: Export) -> Result<Companions, Failure> {
        let mut files = self.tokenizer.files.clone();
        let base = self.pretrained.as_ref().map(|pretrained| &pretrained.base);
        match (export, &self.lora, base) {
            (Export::Model, ..) => {
                files.insert(CONFIG, format!("{:#}\n", self.config.exported()));
                let generation = base.map_or(Ok(None), |base| base.text(GENERATION_CONFIG))?;
                files.extend(generation.map(|text| (GENERATION_CONFIG, text)));
            }
            (Export::Adapter, Some(lora), Some(base)) => {
                let name = match base {
                    Folder::Local(path) => path
                        .canonicalize()
                        .map_err(|cause| Failure::in_file(path, cause))?
                        .display()
                        .to_string(),
                    Folder::Hub(repository) => repository.id.clone(),
                };
                files.insert(
                    ADAPTER_CONFIG,
                    format!("{:#}\n", lora.exported(self.config.kind(), &name)),
                );
            }
            (Export::Adapter, ..) => unreachable!("the job was refused"),
        }
        Ok(Companions(files))
    }

    pub fn lora_scale(&self) -> Option<f32> {
        self.lora.as_ref().map(|lora| lora.scale())
    }

    /// What tells it from another model whose parameters have the same shapes.
    pub fn facts(&self) -> Vec<(&'static str, String)> {
        let mut facts = self.config.facts();
        facts.extend(self.lora_scale().map(|scale| (LORA_SCALE, scale.to_string())));
        facts
    }

    /// Gives checkpoints all that it takes to export them.
    pub fn attach_to(&self, folder: Checkpoints) -> Result<Checkpoints, Failure> {
        let folder = folder.fact("data.seq_len", self.seq_len);
        Ok(self
            .companions(Export::Model)?
            .0
            .into_iter()
            .fold(folder, |own, (name, text)| own.attach(name, text)))
    }
}

pub fn lora_scale(checkpoint: &Checkpoint) -> Result<Option<f32>, Failure> {
    let parsed = checkpoint.fact(LORA_SCALE).map(str::parse).transpose();
    parsed.map_err(|cause| Failure::in_file(checkpoint.path(), format!("`{LORA_SCALE}`: {cause}")))
}

/// Folds LoRA's factors into the weights that they adapt.
pub fn merged(
    mut weights: BTreeMap<String, Tensor>,
    scale: Option<f32>,
) -> BTreeMap<String, Tensor> {
    let factors: BTreeMap<_, _> = weights.extract_if(.., |name, _| lora::is_lora(name)).collect();
    for (name, weight) in &mut weights {
        let own =
            lora::factors_of(name).and_then(|[a, b]| Some([factors.get(&a)?, factors.get(&b)?]));
        if let Some((own, scale)) = own.zip(scale) {
            lora::merge(name, weight, own, scale).expect("the model gave them their shapes");
        }
    }
    weights
}

/// LoRA's factors, under the names that `peft` saves them by.
pub fn adapter(weights: &BTreeMap<String, Tensor>) -> Weights {
    let factors = weights.iter().filter(|(name, _)| lora::is_lora(name));
    factors.map(|(name, tensor)| (format!("{}{name}", lora::PREFIX), tensor.clone())).collect()
}

/// Trained weights in the layout of the files.
pub fn as_stored(weights: BTreeMap<String, Tensor>) -> Weights {
    let stored = |(name, tensor): (String, Tensor)| {
        let tensor = if is_transposed(&name) { transposed(&tensor) } else { tensor };
        (name, tensor)
    };
    weights.into_iter().map(stored).collect()
}
