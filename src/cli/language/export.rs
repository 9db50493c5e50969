//! Saves a trained model as the folders that `transformers` and `peft` load.

use super::config::EXPORT_MARK;
use super::folder::{Folder, Json};
use super::pretrained::{ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG};
use super::stored::{ADAPTER, INDEX, WEIGHTS, is_transposed, transposed};
use super::{LORA_SCALE, Language, hub, lora, tokenizer};
use crate::facts::{self, Fact};
use crate::failure::Failure;
use crate::outputs::write_whole;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::path::Path;
use sternwheel::{Checkpoint, Checkpoints, Tensor, Weights};

/// A checkpoint's attachments have no folders, so this one holds the files that are in one, by name.
const NESTED_FILES: &str = "nested-files.json";

/// What a folder is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Export {
    /// The whole model, with any LoRA merged.
    Model,
    Adapter,
}

/// A folder's files but for its weights.
#[derive(Clone)]
pub struct Companions(BTreeMap<String, String>);

impl Export {
    pub fn key(self) -> &'static str {
        if self == Self::Model { "output.model_dir" } else { "output.adapter_dir" }
    }

    pub fn weights_file(self) -> &'static str {
        if self == Self::Model { WEIGHTS } else { ADAPTER }
    }
}

/// All in a folder that a loader takes for a part of its model, with the weights first.
pub fn model_files() -> impl Iterator<Item = &'static str> {
    let own = [WEIGHTS, ADAPTER, INDEX, tokenizer::NAMED_TEMPLATES, GENERATION_CONFIG];
    own.into_iter().chain(tokenizer::FILES).chain([CONFIG, ADAPTER_CONFIG])
}

impl Export {
    /// Those of [`model_files`] that it writes or replaces.
    pub fn files(self) -> impl Iterator<Item = &'static str> {
        let others =
            if self == Self::Model { [ADAPTER, ADAPTER_CONFIG] } else { [WEIGHTS, CONFIG] };
        model_files().filter(move |name| !others.contains(name))
    }

    /// A file in the folder that is of a model which no such export wrote there.
    pub fn foreign_file(self, path: &Path) -> Option<&'static str> {
        let json = |name| Folder::Local(path.into()).json(name).ok().flatten();
        let (is_own, others) = match self {
            Self::Model => (
                json(CONFIG).is_some_and(|own| own.value(EXPORT_MARK).is_some()),
                [ADAPTER_CONFIG, INDEX],
            ),
            Self::Adapter => {
                (json(ADAPTER_CONFIG).as_ref().is_some_and(lora::is_exported), [CONFIG, INDEX])
            }
        };
        let present = model_files().filter(|name| path.join(name).exists());
        // Weights alone say nothing of who wrote them, and are set aside.
        present
            .filter(
                |name| if is_own { others.contains(name) } else { *name != self.weights_file() },
            )
            .last()
    }
}

impl Companions {
    /// None, unless the checkpoint is of a language model.
    pub fn attached_to(checkpoint: &Checkpoint) -> Result<Self, Failure> {
        let damaged = |name, cause: &dyn std::fmt::Display| {
            Failure::in_file(checkpoint.path(), format!("{name}: {cause}"))
        };
        let nested =
            checkpoint.attachment(NESTED_FILES)?.map(|bytes| serde_json::from_slice(&bytes));
        let mut files: BTreeMap<String, _> =
            nested.transpose().map_err(|cause| damaged(NESTED_FILES, &cause))?.unwrap_or_default();
        let is_template = |name: &str| {
            name.split_once('/').is_some_and(|(folder, own)| {
                folder == tokenizer::NAMED_TEMPLATES && hub::is_plain(own)
            })
        };
        if let Some(name) = files.keys().find(|name| !is_template(name)) {
            return Err(damaged(NESTED_FILES, &format!("{name:?} is no template's name")));
        }
        for name in tokenizer::FILES.into_iter().chain([CONFIG, GENERATION_CONFIG]) {
            let text = checkpoint.attachment(name)?.map(String::from_utf8).transpose();
            files.extend(
                text.map_err(|cause| damaged(name, &cause))?.map(|text| (name.into(), text)),
            );
        }
        Ok(Self(files))
    }

    /// Gives checkpoints all that it takes to export them.
    pub fn attach_to(self, folder: Checkpoints) -> Checkpoints {
        let (nested, mut files): (BTreeMap<_, _>, _) =
            self.0.into_iter().partition(|own| own.0.contains('/'));
        files
            .extend((!nested.is_empty()).then(|| (NESTED_FILES.into(), json!(nested).to_string())));
        files.into_iter().fold(folder, |own, (name, text)| own.attach(name, text))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn save(&self, folder: &Path) -> Result<(), Failure> {
        self.0.iter().try_for_each(|(name, text)| write_whole(&folder.join(name), text.as_bytes()))
    }
}

/// Puts an id into a key's list, first or last, unless it is there.
fn add_id(json: &mut Json, key: &str, id: u32, is_first: bool) -> Result<(), Failure> {
    let mut ids = json.ids(key)?;
    if !ids.contains(&id.into()) {
        ids.insert(if is_first { 0 } else { ids.len() }, id.into());
        json.fields.insert(key.into(), json!(ids));
    }
    Ok(())
}

impl Language {
    /// A model that has learned from chats must also stop at the end of its turn.
    pub fn companions(&self, export: Export, has_chats: bool) -> Result<Companions, Failure> {
        let mut files = self.tokenizer.files.clone();
        let mut add = |name: &str, json: Value| files.insert(name.into(), format!("{json:#}\n"));
        let base = self.pretrained.as_ref().map(|pretrained| &pretrained.base);
        match (export, &self.lora, base) {
            (Export::Model, ..) => {
                let [config, generation] = self.configs(base, has_chats)?;
                add(CONFIG, config.fields.into());
                add(GENERATION_CONFIG, generation.fields.into());
            }
            (Export::Adapter, Some(lora), Some(base)) => {
                let (name, revision) = match base {
                    Folder::Local(path) => {
                        let whole =
                            path.canonicalize().map_err(|cause| Failure::in_file(path, cause))?;
                        (whole.display().to_string(), None)
                    }
                    Folder::Hub(repository) => (repository.id.clone(), Some(&*repository.commit)),
                };
                add(ADAPTER_CONFIG, lora.exported(self.config.kind(), &name, revision));
            }
            (Export::Adapter, ..) => unreachable!("the job was refused"),
        }
        Ok(Companions(files))
    }

    /// The model's and generation's, with the tokenizer's special tokens, as `transformers` and TRL align them.
    fn configs(&self, base: Option<&Folder>, has_chats: bool) -> Result<[Json; 2], Failure> {
        let (mut config, tokenizer) = (self.config.exported(), &self.tokenizer);
        let mut generation =
            base.map_or(Ok(None), |base| base.json(GENERATION_CONFIG))?.unwrap_or_else(|| {
                let ids = config
                    .fields
                    .iter()
                    .filter(|(key, id)| key.ends_with("_token_id") && !id.is_null());
                Json {
                    fields: ids.map(|(key, id)| (key.clone(), id.clone())).collect(),
                    ..Json::default()
                }
            });
        let is_known = |id: &u32| (*id as usize) < self.config.vocabulary;
        for name in ["bos_token", "pad_token"] {
            for id in tokenizer.id_of(name).filter(is_known).iter() {
                for json in [&mut config, &mut generation] {
                    json.fields.insert(format!("{name}_id"), json!(id));
                }
            }
        }
        if let Some(end) = tokenizer.end.filter(is_known) {
            if config.value("eos_token_id").is_none_or(|own| !own.is_array()) {
                config.fields.insert("eos_token_id".into(), json!(end));
            }
            add_id(&mut config, "eos_token_id", end, true)?;
            add_id(&mut generation, "eos_token_id", end, true)?;
        }
        if let Some(end) = has_chats.then(|| tokenizer.turn_end()).flatten().filter(is_known) {
            add_id(&mut generation, "eos_token_id", end, false)?;
        }
        Ok([config, generation])
    }

    /// What an adapter must find in its base, whose weights have this checksum.
    pub fn base_facts(&self, checksum: Option<&str>) -> Vec<Fact> {
        let base = checksum.map(|own| (facts::BASE, own.into()));
        self.config.facts().into_iter().chain(base).collect()
    }

    pub fn lora_scale(&self) -> Option<f32> {
        self.lora.as_ref().map(|lora| lora.scale())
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

/// Turns trained weights into the layout of the files, or back.
pub fn transpose_for_files(mut weights: BTreeMap<String, Tensor>) -> BTreeMap<String, Tensor> {
    let turned = weights.iter_mut().filter(|(name, _)| is_transposed(name));
    turned.for_each(|(_, tensor)| *tensor = transposed(tensor));
    weights
}
