//! Saves a trained model as the folders that `transformers` and `peft` load.

use super::config::EXPORT_MARK;
use super::folder::{Folder, Json};
use super::{LanguageModel, hub, lora};
use crate::files::export::{
    ADAPTER_CONFIG, CONFIG, Export, GENERATION_CONFIG, INDEX, NAMED_TEMPLATES, TOKENIZER_FILES,
    model_files,
};
use crate::files::facts::{self, Fact};
use crate::files::output::{Companions, Output};
use crate::{Checkpoint, Checkpoints, Error, Result};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::path::Path;

/// A checkpoint's attachments have no folders, so this one holds the files that are in one, by name.
const NESTED_FILES: &str = "nested-files.json";

impl Companions {
    /// None, unless the checkpoint is of a language model.
    pub fn attached_to(checkpoint: &Checkpoint) -> Result<Self> {
        let damaged = |name, cause: &dyn std::fmt::Display| {
            Error::read(checkpoint.path(), format!("{name}: {cause}"))
        };
        let nested =
            checkpoint.attachment(NESTED_FILES)?.map(|bytes| serde_json::from_slice(&bytes));
        let mut files: BTreeMap<String, _> =
            nested.transpose().map_err(|cause| damaged(NESTED_FILES, &cause))?.unwrap_or_default();
        let is_template = |name: &str| {
            name.split_once('/')
                .is_some_and(|(folder, file)| folder == NAMED_TEMPLATES && hub::is_plain(file))
        };
        if let Some(name) = files.keys().find(|name| !is_template(name)) {
            return Err(damaged(NESTED_FILES, &format!("{name:?} is no template's name")));
        }
        for name in TOKENIZER_FILES.into_iter().chain([CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG]) {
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
            self.0.into_iter().partition(|file| file.0.contains('/'));
        files
            .extend((!nested.is_empty()).then(|| (NESTED_FILES.into(), json!(nested).to_string())));
        files.into_iter().fold(folder, |store, (name, text)| store.attach(name, text))
    }
}

/// Puts an id into a key's list, first or last, unless it is there.
fn add_id(json: &mut Json, key: &str, id: u32, is_first: bool) -> Result<()> {
    let mut ids = json.ids(key)?;
    if !ids.contains(&id.into()) {
        ids.insert(if is_first { 0 } else { ids.len() }, id.into());
        json.fields.insert(key.into(), json!(ids));
    }
    Ok(())
}

impl LanguageModel {
    /// A model that has learned from chats must also stop at the end of its turn.
    pub(crate) fn companions(&self, export: Export, has_chats: bool) -> Result<Companions> {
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
                            path.canonicalize().map_err(|cause| Error::read(path, cause))?;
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

    /// The files of both kinds of folder, where it can be saved as either.
    pub(crate) fn all_companions(&self, has_adapter: bool, has_chats: bool) -> Result<Companions> {
        let mut files = self.companions(Export::Model, has_chats)?;
        if has_adapter {
            files.0.extend(self.companions(Export::Adapter, has_chats)?.0);
        }
        Ok(files)
    }

    /// The model's and generation's, with the tokenizer's special tokens, as `transformers` and TRL align them.
    fn configs(&self, base: Option<&Folder>, has_chats: bool) -> Result<[Json; 2]> {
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
            if config.value("eos_token_id").is_none_or(|ids| !ids.is_array()) {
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
    pub(crate) fn base_facts(&self, checksum: Option<&str>) -> Vec<Fact> {
        let base = checksum.map(|sum| (facts::BASE, sum.into()));
        self.config.facts().into_iter().chain(base).collect()
    }

    pub(crate) fn lora_scale(&self) -> Option<f32> {
        self.lora.as_ref().map(|lora| lora.scale())
    }
}

/// Refuses a folder that holds a model which sternwheel did not write.
pub fn check_foreign(output: &Output) -> Result<(), String> {
    let folder = output.place.path();
    match output.export().and_then(|export| foreign_file(export, folder)) {
        Some(name) => {
            Err(format!("{folder:?} holds another model's {name}; choose another folder"))
        }
        None => Ok(()),
    }
}

/// A file in the folder that is of a model which no such export wrote there.
fn foreign_file(export: Export, path: &Path) -> Option<&'static str> {
    let json = |name| Folder::Local(path.into()).json(name).ok().flatten();
    let (is_own, others) = match export {
        Export::Model => (
            json(CONFIG).is_some_and(|config| config.value(EXPORT_MARK).is_some()),
            &[ADAPTER_CONFIG][..],
        ),
        Export::Adapter => {
            (json(ADAPTER_CONFIG).as_ref().is_some_and(lora::is_exported), &[CONFIG, INDEX][..])
        }
    };
    let present = model_files().filter(|name| path.join(name).exists());
    // Weights alone say nothing of who wrote them, and are set aside.
    present
        .filter(|name| if is_own { others.contains(name) } else { *name != export.weights_file() })
        .last()
}
