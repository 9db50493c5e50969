//! Which language model to open, and how.

use super::LanguageModel;
use super::adapter::Adapter;
use super::config::{Config, Fresh, Kind, MAX_SIZE};
use super::folder::Folder;
use super::lora::Lora;
use super::pretrained::Pretrained;
use super::tokenizer::{ChatTemplate, Tokenizer};
use crate::error::require;
use crate::{DType, Error, Precision, Result};
use std::path::{Path, PathBuf};
use sternwheel_kernels::expand_home;

/// What `seq_len` is at most, unless it is given.
const USUAL_SEQ_LEN: usize = 1024;

#[derive(Clone)]
pub(crate) enum Start {
    Pretrained {
        /// As it was written, and as a path.
        name: String,
        path: PathBuf,
        /// Where a job wrote it, and the kind that it expects.
        place: Option<String>,
        kind: Option<Kind>,
    },
    Fresh(Fresh),
}

#[derive(Clone)]
pub(crate) enum Tokens {
    /// The pretrained model's.
    Usual,
    Bytes,
    File(PathBuf),
}

/// What becomes of an adapter that a model starts from.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Adapters {
    /// Into its base, so that any LoRA is a new one.
    Merge,
    /// Its training goes on if it has the LoRA that is asked for, and else it is merged.
    ContinueIfAlike,
    Continue,
}

/// A [`LanguageModel`] that is yet to be opened.
#[derive(Clone)]
#[must_use]
pub struct LanguageSpec {
    start: Start,
    pub(crate) tokens: Tokens,
    pub(crate) seq_len: Option<usize>,
    pub(crate) dropout: Option<f32>,
    pub(crate) lora: Option<Lora>,
    pub(crate) adapters: Adapters,
    /// Weights that replace the pretrained ones, or an adapter for those.
    pub(crate) weights: Option<PathBuf>,
    /// As it was written, and as a path.
    pub(crate) chat_template: Option<(String, PathBuf)>,
    pub(crate) precision: Precision,
    pub(crate) quantize: Option<super::network::Quantize>,
    /// Without text, a pretrained model needs no tokenizer.
    pub(crate) reads_text: bool,
}

impl LanguageSpec {
    pub(crate) fn new(start: Start) -> Self {
        let (seq_len, dropout, lora, weights, chat_template, precision) = Default::default();
        let (tokens, adapters) = (Tokens::Usual, Adapters::Merge);
        Self {
            start,
            tokens,
            seq_len,
            dropout,
            lora,
            adapters,
            weights,
            chat_template,
            precision,
            quantize: None,
            reads_text: true,
        }
    }

    pub(super) fn pretrained(name: &str) -> Self {
        let path = expand_home(name.into());
        Self::new(Start::Pretrained { name: name.into(), path, place: None, kind: None })
    }

    /// Trains an adapter, and leaves the model's own weights as they are.
    pub fn lora(self, lora: Lora) -> Self {
        Self { lora: Some(lora), ..self }
    }

    /// If the model is an adapter, goes on training that, where it would otherwise be merged into its base.
    pub fn continue_adapter(self) -> Self {
        Self { adapters: Adapters::Continue, ..self }
    }

    /// The most tokens in a sample. The default is 1024, or the model's limit if that is lower.
    pub fn seq_len(self, tokens: usize) -> Self {
        Self { seq_len: Some(tokens), ..self }
    }

    /// Reads the config and the tokenizer, which may take downloads.
    pub fn open(self) -> Result<LanguageModel> {
        self.check()?;
        let (mut config, mut tokenizer, pretrained) = self.read_files()?;
        self.dropout.inspect(|&share| config.set_dropout(share));
        let seq_len = self.seq_len.unwrap_or(config.context.min(USUAL_SEQ_LEN));
        if seq_len > config.context {
            let cause = format!("the model sees at most {} tokens", config.context);
            return Err(Error::setting("seq_len", cause));
        }
        let given = self
            .weights
            .clone()
            .filter(|path| path.is_dir())
            .map(|path| Adapter::open(Folder::Local(path)));
        let given = given.transpose()?.and_then(Result::ok);
        let own = pretrained.as_ref().and_then(|pretrained| pretrained.adapter.as_ref());
        let adapter = if self.weights.is_some() {
            given.as_ref().filter(|_| pretrained.is_some())
        } else {
            own
        };
        let adapters_rows =
            adapter.or(own).map(|adapter| adapter.table_rows(&config)).transpose()?.flatten();
        config.grow(adapters_rows.unwrap_or(0).min(MAX_SIZE));
        let (tokens, rows) = (tokenizer.vocabulary[0], config.vocabulary);
        if self.reads_text && tokens > rows {
            let cause = format!("the tokenizer has {tokens} tokens, but the model only {rows}");
            return Err(Error::setting("tokenizer", cause));
        }
        let mut new_tokens = Vec::new();
        if let Some((name, path)) = self.chat_template.as_ref().filter(|_| self.reads_text) {
            let template = ChatTemplate::open(name, path)
                .map_err(|cause| Error::setting("chat_template", cause))?;
            (tokenizer, new_tokens) = tokenizer.with_template(template, Some(&config))?;
            config.grow(if new_tokens.is_empty() { 0 } else { tokenizer.vocabulary[1] });
        }
        let continued =
            adapter.map(|adapter| self.continued(adapter, &config)).transpose()?.flatten();
        let (continues_adapter, trains_table) = (
            continued.is_some(),
            !new_tokens.is_empty() || continued.is_some() && adapters_rows.is_some(),
        );
        let lora = continued.or(self.lora).map(|lora| lora.fitted_to(&config)).transpose()?;
        if lora.is_some() && !new_tokens.is_empty() {
            tracing::info!(
                "The model has yet to learn {}, so its table and head are trained beside LoRA",
                new_tokens.join(" ")
            );
        }
        if self.quantize.is_some() && (lora.is_none() || pretrained.is_none()) {
            let cause =
                "it is for frozen weights, so it needs `model.pretrained` and `model.lora_rank`";
            return Err(Error::setting("quantize", cause));
        }
        // A frozen weight has no master, so only declaring it in 16 bits keeps it so small.
        let dtype = match (self.precision, &lora) {
            (Precision::F16, Some(_)) => DType::F16,
            (Precision::BF16, Some(_)) => DType::BF16,
            _ => DType::F32,
        };
        let is_own_base =
            pretrained.as_ref().is_some_and(|own| own.adapter.is_none()) && self.weights.is_none();
        let products = self
            .precision
            .narrowing()
            .map(|pair| pair.0)
            .filter(|_| is_own_base || continues_adapter);
        let (trains_table, has_chats) = (trains_table || lora.is_none(), false.into());
        Ok(LanguageModel {
            config,
            tokenizer,
            pretrained,
            lora,
            continues_adapter,
            trains_table,
            seq_len,
            dtype,
            products,
            quantize: self.quantize,
            has_chats,
        })
    }

    /// The adapter's own LoRA, if its training is to go on.
    fn continued(&self, adapter: &Adapter, config: &Config) -> Result<Option<Lora>> {
        match self.adapters {
            Adapters::Continue => adapter.continued(self.lora.as_ref(), config)?.map(Some),
            Adapters::ContinueIfAlike if self.lora.is_some() => {
                let merging = |cause: &Error| {
                    tracing::info!(
                        "The adapter is merged into its base, and a new one is trained ({cause})"
                    )
                };
                Ok(adapter.continued(self.lora.as_ref(), config)?.inspect_err(merging).ok())
            }
            _ => Ok(None),
        }
    }

    /// What can be refused with no download.
    fn check(&self) -> Result<()> {
        if let Some(len) = self.seq_len {
            require("seq_len", len, len > 0, "at least 1")?;
            if len > MAX_SIZE {
                return Err(Error::setting("seq_len", format!("the limit is {MAX_SIZE}")));
            }
        }
        if self.dropout.is_some_and(|share| !(0.0..1.0).contains(&share)) {
            return Err(Error::setting("dropout", "it must be at least 0 and below 1"));
        }
        self.lora.as_ref().map_or(Ok(()), Lora::check)
    }

    fn read_files(&self) -> Result<(Config, Tokenizer, Option<Pretrained>)> {
        match &self.start {
            Start::Fresh(fresh) => {
                let cause = "it is missing; a new model needs `bytes` or a tokenizer.json";
                let tokenizer =
                    self.given_tokenizer(None)?.ok_or(Error::setting("tokenizer", cause))?;
                let (seq_len, dropout) =
                    (self.seq_len.unwrap_or(USUAL_SEQ_LEN), self.dropout.unwrap_or(0.0));
                let json = fresh.config(tokenizer.vocabulary[1], seq_len, dropout, tokenizer.end);
                Ok((Config::read(json)?, tokenizer, None))
            }
            Start::Pretrained { name, path, place, kind } => {
                let locate = |error| place.iter().fold(error, Error::within);
                let pretrained = Pretrained::open(name, path).map_err(locate)?;
                let config = pretrained.config()?;
                if kind.is_some_and(|kind| kind != config.kind()) {
                    return Err(Error::setting("model.kind", format!("{name} is of another kind")));
                }
                let advice = if place.is_some() { "; set `data.tokenizer`" } else { "" };
                let tokenizer = match self.reads_text {
                    true => self.given_tokenizer(Some(&config))?,
                    false => Some(Tokenizer::bytes()),
                };
                let tokenizer =
                    tokenizer.map_or_else(|| pretrained.tokenizer(&config, advice), Ok)?;
                Ok((config, tokenizer, Some(pretrained)))
            }
        }
    }

    fn given_tokenizer(&self, config: Option<&Config>) -> Result<Option<Tokenizer>> {
        match &self.tokens {
            Tokens::Usual => Ok(None),
            Tokens::Bytes => Ok(Some(Tokenizer::bytes())),
            Tokens::File(path) => {
                let folder = Folder::Local(path.parent().unwrap_or(Path::new("")).into());
                Tokenizer::read(path, &folder, config).map(Some)
            }
        }
    }
}
