//! Language models: GPT-2 and Llama, their files on the Hugging Face Hub, and text as their data.

mod chat;
mod config;
mod corpus;
pub mod export;
mod folder;
pub mod generate;
mod hub;
mod jsonl;
pub mod lora;
mod network;
mod pretrained;
mod spec;
mod stored;
mod text;
mod tokenizer;

pub use config::Kind;
pub use corpus::Format;
pub use spec::LanguageSpec;
pub use stored::Stored;

use crate::failure::Failure;
use std::path::{Path, PathBuf};
use sternwheel::{Checkpoint, DType, Dataset, Program};

const NOT_UTF8: &str = "it is not UTF-8 text; save it as UTF-8";

/// A model whose config and tokenizer have been read. Its weights are fetched only when they are needed.
pub struct Language {
    config: config::Config,
    tokenizer: tokenizer::Tokenizer,
    pretrained: Option<pretrained::Pretrained>,
    lora: Option<lora::Lora>,
    pub seq_len: usize,
    /// Of the parameters.
    dtype: DType,
}

impl Language {
    pub fn program(&self, seed: u64) -> sternwheel::Result<Program> {
        network::Network { config: &self.config, lora: self.lora.as_ref(), dtype: self.dtype }
            .program(seed)
    }

    pub fn has_lora(&self) -> bool {
        self.lora.is_some()
    }

    /// Whether training holds the frozen weights with fewer bits than their files may have.
    pub fn rounds_frozen_weights(&self) -> bool {
        self.dtype != DType::F32
    }

    pub fn dataset(&self, path: &Path, format: Format) -> Result<Dataset, Failure> {
        let corpus = corpus::Corpus::open(path, format, &self.tokenizer, self.seq_len)?;
        corpus.describe(path)?;
        Ok(corpus.into_dataset(self.config.kind())?)
    }

    /// The weights in a file or an exported folder, or else the pretrained ones, if there are any.
    pub fn weights(
        &self,
        path: Option<&Path>,
        program: &Program,
    ) -> Result<Option<Stored<'_>>, Failure> {
        let stored = match (path, &self.pretrained) {
            (Some(path), _) if path.is_dir() => {
                pretrained::Pretrained::open("", path)?.weights(&self.config)?
            }
            (Some(path), _) => Stored::in_file(&self.config, path)?,
            (None, Some(pretrained)) => pretrained.weights(&self.config)?,
            (None, None) => return Ok(None),
        };
        stored.fitted_to(program).map(Some)
    }

    /// Refuses a checkpoint whose frozen weights did not come from these files.
    pub fn check_base(&self, base: &Stored, checkpoint: &Checkpoint) -> Result<(), Failure> {
        for (name, _) in self.program(0)?.parameters().filter(|(name, _)| !lora::is_lora(name)) {
            let own = base.read(name).map_err(|cause| Failure::Job(cause.to_string()))?;
            if own.map(|own| own.cast(self.dtype))
                != Some(checkpoint.weight(name)?.cast(self.dtype))
            {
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
        match (self.tokenizer.vocabulary(), self.config.vocabulary) {
            (tokens, rows) if tokens > rows => {
                Err(format!("the tokenizer has {tokens} tokens, but the model only {rows}"))
            }
            _ => Ok(()),
        }
    }
}
