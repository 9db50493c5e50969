//! The files of a model's folder and of an adapter's, as `transformers` and `peft` name them.

use std::collections::BTreeSet;
use std::path::Path;

pub const WEIGHTS: &str = "model.safetensors";
pub const ADAPTER: &str = "adapter_model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";
pub const CONFIG: &str = "config.json";
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const TEMPLATE: &str = "chat_template.jinja";
/// The folder of the templates that have names.
pub const NAMED_TEMPLATES: &str = "additional_chat_templates";
/// Every other file that `transformers` takes a part of a tokenizer from.
pub const TOKENIZER_FILES: [&str; 5] =
    [TOKENIZER, TOKENIZER_SETTINGS, SPECIAL_TOKENS, TEMPLATE, ADDED_TOKENS];
pub const TOKENIZER_SETTINGS: &str = "tokenizer_config.json";
pub const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub const ADDED_TOKENS: &str = "added_tokens.json";

/// What a folder is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Export {
    /// The whole model, with any LoRA merged.
    Model,
    Adapter,
}

impl Export {
    pub fn key(self) -> &'static str {
        if self == Self::Model { "output.model_dir" } else { "output.adapter_dir" }
    }

    pub fn weights_file(self) -> &'static str {
        if self == Self::Model { WEIGHTS } else { ADAPTER }
    }

    /// Whether a folder has such weights.
    pub fn is_in(self, folder: &Path) -> bool {
        folder.join(self.weights_file()).exists()
            || self == Self::Model && folder.join(INDEX).exists()
    }

    /// Those of [`model_files`] that it writes or replaces.
    pub fn files(self) -> impl Iterator<Item = &'static str> {
        let others =
            if self == Self::Model { [ADAPTER, ADAPTER_CONFIG] } else { [WEIGHTS, CONFIG] };
        model_files().filter(move |name| !others.contains(name))
    }
}

/// The name of one of so many shards, from 1.
pub fn shard(number: usize, shards: usize) -> String {
    format!("model-{number:05}-of-{shards:05}.safetensors")
}

/// The shards in a folder, in order.
pub fn shards_in(folder: &Path) -> Vec<String> {
    let is_shard = |name: &String| {
        let numbers = name
            .strip_prefix("model-")
            .and_then(|rest| rest.strip_suffix(".safetensors")?.split_once("-of-"));
        numbers
            .and_then(|(number, all)| Some(shard(number.parse().ok()?, all.parse().ok()?)))
            .as_ref()
            == Some(name)
    };
    let names = folder
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok());
    Vec::from_iter(BTreeSet::from_iter(names.filter(is_shard)))
}

/// All in a folder that a loader takes for a part of its model, but for shards, with the weights first.
pub fn model_files() -> impl Iterator<Item = &'static str> {
    let first = [WEIGHTS, ADAPTER, INDEX, NAMED_TEMPLATES, GENERATION_CONFIG];
    first.into_iter().chain(TOKENIZER_FILES).chain([CONFIG, ADAPTER_CONFIG])
}
