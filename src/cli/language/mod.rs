//! Language models: GPT-2 and Llama, their files on the Hugging Face Hub, and text as their data.

mod chat;
mod config;
mod corpus;
pub mod export;
mod folder;
mod format;
pub mod generate;
mod hub;
mod hub_cache;
mod jinja;
mod jsonl;
pub mod lora;
mod message;
mod network;
mod pretrained;
mod preview;
mod spec;
mod specials;
mod stored;
mod template;
mod text;
mod token_cache;
mod token_file;
mod tokenizer;

pub use config::Kind;
pub use corpus::Corpus;
pub use format::Format;
pub use spec::LanguageSpec;
pub use stored::Stored;

use crate::facts::{self, Fact};
use crate::failure::Failure;
use folder::Folder;
use pretrained::{ADAPTER_CONFIG, CONFIG, Pretrained};
use std::path::{Path, PathBuf};
use sternwheel::{Checkpoint, DType, Dataset, Program};

const LORA_SCALE: &str = "model.lora_alpha / model.lora_rank";
const NOT_UTF8: &str = "it is not UTF-8 text; save it as UTF-8";

/// A model whose config and tokenizer have been read. Its weights are fetched only when they are needed.
pub struct Language {
    config: config::Config,
    tokenizer: tokenizer::Tokenizer,
    pretrained: Option<Pretrained>,
    lora: Option<lora::Lora>,
    pub seq_len: usize,
    /// Of the parameters.
    dtype: DType,
}

impl Language {
    fn network(&self) -> network::Network<'_> {
        let Self { config, lora, dtype, .. } = self;
        network::Network {
            config,
            lora: lora.as_ref(),
            dtype: *dtype,
            trains_table: lora.is_none(),
        }
    }

    pub fn program(&self, seed: u64) -> sternwheel::Result<Program> {
        self.network().program(seed)
    }

    /// Whether it has LoRA on a base that an adapter can name.
    pub fn has_adapter(&self) -> bool {
        self.has_lora() && self.pretrained.as_ref().is_some_and(|own| own.adapter.is_none())
    }

    pub fn has_lora(&self) -> bool {
        self.lora.is_some()
    }

    /// Whether training holds the frozen weights with fewer bits than their files may have.
    pub fn rounds_frozen_weights(&self) -> bool {
        self.dtype != DType::F32
    }

    pub fn dataset(&self, corpus: Corpus) -> Result<Dataset, Failure> {
        Ok(corpus.into_dataset(self.network().inputs())?)
    }

    /// What tells it from another model whose parameters have the same shapes.
    pub fn facts(&self) -> Vec<Fact> {
        let scale = self.lora_scale().map(|scale| (LORA_SCALE, scale.to_string()));
        self.config.facts().into_iter().chain(scale).chain([self.tokenizer.fact()]).collect()
    }

    /// What of its config changes how it is trained, and not what its weights mean.
    pub fn training_facts(&self) -> Vec<Fact> {
        let padding = self.config.padding.map_or("none".into(), |id| id.to_string());
        vec![("pad_token_id", padding)]
    }

    /// Its shares, whether the job or the config sets them.
    pub fn dropout(&self) -> String {
        let attention = self.config.attention_dropout;
        match self.config.family {
            config::Family::Gpt2 { embedding_dropout, residual_dropout, .. } => {
                format!("[{embedding_dropout}, {attention}, {residual_dropout}]")
            }
            _ => attention.to_string(),
        }
    }

    /// Whether the pretrained model's weights are to be had.
    pub fn has_weights(&self) -> Result<bool, Failure> {
        let Some(pretrained) = &self.pretrained else { return Ok(true) };
        Ok(pretrained.base.first_of(&[stored::WEIGHTS, stored::INDEX])?.is_some())
    }

    /// The weights in a file or a saved folder, or else the pretrained ones, if there are any.
    pub fn weights(
        &self,
        path: Option<&Path>,
        program: &Program,
    ) -> Result<Option<Stored<'_>>, Failure> {
        let stored = match (path, &self.pretrained) {
            (Some(path), _) if path.is_dir() => self.weights_in_folder(path)?,
            (Some(path), _) => {
                if let Some(folder) = path.parent().filter(|_| path.ends_with(stored::WEIGHTS)) {
                    self.check_folder(&Folder::Local(folder.into()))?;
                }
                let stored = Stored::in_file(&self.config, path)?;
                stored.check(&self.facts()).map(|()| stored)?
            }
            (None, Some(pretrained)) => pretrained.weights(&self.config)?,
            (None, None) => return Ok(None),
        };
        stored.fitted_to(program).map(Some)
    }

    /// As in `peft`, an adapter goes on the base that it is given, and only failing that on the one it names.
    fn weights_in_folder(&self, path: &Path) -> Result<Stored<'_>, Failure> {
        let folder = Folder::Local(path.into());
        if let Some((adapter, given)) = folder.json(ADAPTER_CONFIG)?.zip(self.pretrained.as_ref()) {
            self.check_folder(&folder)?;
            let base = Stored::in_folder(&self.config, &given.base)?;
            return base.with_adapter(&folder, lora::stored_scale(&adapter)?);
        }
        let saved = Pretrained::open("", path)?;
        saved.folders().try_for_each(|folder| self.check_folder(folder))?;
        saved.weights(&self.config)
    }

    /// Refuses weights from a folder whose config or tokenizer makes another model of them.
    fn check_folder(&self, folder: &Folder) -> Result<(), Failure> {
        let config = folder.json(CONFIG)?.map(config::Config::read).transpose()?;
        let mut saved = config.as_ref().map_or(Vec::new(), config::Config::facts);
        if let Some(path) = folder.file(tokenizer::FILE)? {
            saved.push(tokenizer::Tokenizer::read(&path, folder, config.as_ref())?.fact());
        }
        let saved = |name: &str| Some(saved.iter().find(|own| own.0 == name)?.1.as_str());
        facts::difference(&self.facts(), saved)
            .map_or(Ok(()), |cause| Err(Failure::Job(format!("{folder}: {cause}"))))
    }

    /// Refuses a checkpoint whose frozen weights did not come from these files, in any precision.
    pub fn check_base(&self, base: &Stored, checkpoint: &Checkpoint) -> Result<(), Failure> {
        for (name, _) in self.program(0)?.parameters().filter(|(name, _)| !lora::is_lora(name)) {
            let own = base.read(name).map_err(|cause| Failure::Job(cause.to_string()))?;
            let (own, saved) = (own.unwrap_or_default(), checkpoint.weight(name)?);
            let is_saved = |dtype| own.cast(dtype).cast(DType::F32) == saved;
            if ![DType::F32, DType::BF16, DType::F16].into_iter().any(is_saved) {
                let cause = format!("it was trained on another base model, whose `{name}` differs");
                return Err(Failure::in_file(checkpoint.path(), cause));
            }
        }
        Ok(())
    }

    /// The folders that it is read from.
    pub fn folders(&self) -> impl Iterator<Item = PathBuf> {
        self.pretrained
            .iter()
            .flat_map(|pretrained| pretrained.folders())
            .map(|folder| folder.path())
    }

    pub fn is_pretrained(&self) -> bool {
        self.pretrained.is_some()
    }

    fn check_vocabulary(&self) -> Result<(), String> {
        match (self.tokenizer.vocabulary[0], self.config.vocabulary) {
            (tokens, rows) if tokens > rows => {
                Err(format!("the tokenizer has {tokens} tokens, but the model only {rows}"))
            }
            _ => Ok(()),
        }
    }
}
