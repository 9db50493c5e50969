//! Language models: GPT-2 and the families of Llama, their files on the Hugging Face Hub, and text and chats as their data.
//!
//! [`LanguageModel`] opens a model, reads its data, starts a [`Trainer`] and saves the result. What it has to
//! say on the way, such as that it is downloading a file, it says in `tracing` events.

// It may import `files`, `train` and all that lies below them.

mod adapter;
mod chat;
pub(crate) mod checkpoint;
pub(crate) mod config;
pub(crate) mod corpus;
pub(crate) mod export;
mod folder;
mod generate;
mod hub;
pub(crate) mod lora;
mod network;
mod pretrained;
pub(crate) mod save;
pub(crate) mod spec;
mod stored;
mod tokenizer;

pub use generate::Prompt;
pub use lora::Lora;
pub use spec::LanguageSpec;
pub(crate) use stored::Stored;

use crate::files::export::{CONFIG, INDEX, TOKENIZER, WEIGHTS};
use crate::files::facts::{self, Fact};
use crate::{
    BoxError, Checkpoint, DType, Dataset, Error, Optimizer, Program, Result, Strategy, Tensor,
    Trainer,
};
use adapter::Adapter;
use corpus::{Corpus, paths};
use folder::Folder;
pub(crate) use network::Held;
use network::Quantize;
use pretrained::Pretrained;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use sternwheel_kernels::nf4;

const LORA_SCALE: &str = "model.lora_alpha / model.lora_rank";

/// A model whose config and tokenizer have been read. Its weights are fetched only when they are needed.
pub struct LanguageModel {
    config: config::Config,
    tokenizer: tokenizer::Tokenizer,
    pub(crate) pretrained: Option<Pretrained>,
    lora: Option<lora::Lora>,
    /// Whether that starts from an adapter's factors.
    pub(crate) continues_adapter: bool,
    /// And its head. With LoRA, only new tokens call for that.
    trains_table: bool,
    pub(crate) seq_len: usize,
    /// Of the parameters.
    pub(crate) dtype: DType,
    /// That of mixed precision, if frozen weights may be rounded to it, since the pretrained files keep them.
    products: Option<DType>,
    pub(crate) quantize: Option<Quantize>,
    /// Whether [`dataset`](Self::dataset) has read any, so that the saved model must stop at a turn's end.
    has_chats: AtomicBool,
}

impl LanguageModel {
    /// A model's or an adapter's folder, or else an id on the Hugging Face Hub.
    pub fn pretrained(name: &str) -> LanguageSpec {
        LanguageSpec::pretrained(name)
    }

    /// The samples of a file, a folder or a pattern such as `data/*.parquet`. Of a chat, only the assistant's
    /// turns are scored.
    pub fn dataset(&self, path: impl AsRef<Path>) -> Result<Dataset> {
        let files = paths::files(&[path.as_ref().into()], paths::Split::Training)?;
        let corpus = Corpus::open(&files, &Default::default(), self)?.announced();
        self.has_chats.fetch_or(corpus.has_chats(), Relaxed);
        corpus.clone().dataset(self, corpus.samples(), |index| index)
    }

    /// Starts a trainer from the pretrained weights. With LoRA, those are frozen.
    pub fn trainer(&self, optimizer: &Optimizer, strategy: &Strategy) -> Result<Trainer> {
        let program = self.program(0)?;
        let (stored, optimizer) = (self.weights(None, &program)?, optimizer.clone());
        let held = self.held(stored.as_ref());
        let read = |name: &str| {
            self.hold(held, name, stored.as_ref().map_or(Ok(None), |stored| stored.read(name))?)
        };
        Trainer::from_weights(
            &self.held_program(0, held)?,
            &optimizer.freeze(self.frozen(&program)),
            strategy,
            read,
        )
    }

    /// Whether it can be prompted with [`Prompt::chat`].
    pub fn has_chat_template(&self) -> bool {
        self.tokenizer.templates.chat(Default::default()).is_ok()
    }

    /// The parameters that LoRA leaves as they are.
    pub(crate) fn frozen<'a>(&self, program: &'a Program) -> Vec<&'a str> {
        let names = program.parameters().map(|(name, _)| name);
        names.filter(|name| self.is_frozen(name)).collect()
    }

    pub(crate) fn is_frozen(&self, name: &str) -> bool {
        let is_trained_table =
            self.trains_table && [self.config.table(), network::HEAD].contains(&name);
        self.has_lora() && !lora::is_lora(name) && !is_trained_table
    }

    pub(crate) fn decode(&self, ids: &[u32]) -> Result<String> {
        self.tokenizer.decode(ids).map_err(Error::invalid)
    }

    fn network(&self) -> network::Network<'_> {
        let &Self { ref config, ref lora, dtype, trains_table, seq_len: longest, .. } = self;
        network::Network {
            config,
            lora: lora.as_ref(),
            dtype,
            trains_table,
            longest,
            is_cached: false,
            held: None,
        }
    }

    /// With every parameter as a matrix or a vector of its own shape.
    pub(crate) fn program(&self, seed: u64) -> Result<Program> {
        self.network().program(seed)
    }

    /// How LoRA's frozen matrices are held: in the type of their files, unless the precision or quantization makes
    /// them narrower.
    pub(crate) fn held(&self, stored: Option<&Stored>) -> Held {
        let held = self.held_as(
            stored.map_or(DType::F32, |stored| stored.dtype_of(|name| self.is_frozen(name))),
        );
        // Rounding what has LoRA merged into it would give a model that was neither trained nor saved.
        Held { quantize: held.quantize.filter(|_| !stored.is_some_and(Stored::is_merged)), ..held }
    }

    pub(crate) fn held_as(&self, stored: DType) -> Held {
        let dtype = if self.dtype == DType::F32 { stored } else { self.dtype };
        Held { dtype, dense: self.products, quantize: self.quantize }
    }

    /// As it runs.
    pub(crate) fn held_program(&self, seed: u64, held: Held) -> Result<Program> {
        network::Network { held: self.has_lora().then_some(held), ..self.network() }.program(seed)
    }

    /// What the config says that the files' type is, for a plan that reads no weights.
    pub(crate) fn declared_dtype(&self) -> DType {
        let said = ["dtype", "torch_dtype"]
            .into_iter()
            .find_map(|key| self.config.json.value(key)?.as_str());
        match said.filter(|_| self.has_adapter()) {
            Some("bfloat16") => DType::BF16,
            Some("float16") => DType::F16,
            _ => DType::F32,
        }
    }

    /// Makes a parameter in `f32` what that program takes.
    pub(crate) fn hold(
        &self,
        held: Held,
        name: &str,
        tensor: Option<Tensor>,
    ) -> Result<Option<Tensor>, BoxError> {
        let is_dense =
            || self.config.dense_layers().any(|layer| name.strip_suffix(".weight") == Some(&layer));
        match (tensor, held.quantize) {
            (Some(tensor), Some(Quantize::Nf4)) if is_dense() => {
                Ok(Some(nf4::quantize(tensor.as_slice())?))
            }
            (tensor, _) => Ok(tensor),
        }
    }

    /// Whether it has LoRA on a base that an adapter can name.
    pub(crate) fn has_adapter(&self) -> bool {
        self.has_lora()
            && self
                .pretrained
                .as_ref()
                .is_some_and(|origin| origin.adapter.is_none() || self.continues_adapter)
    }

    pub(crate) fn has_lora(&self) -> bool {
        self.lora.is_some()
    }

    /// What tells it from another model whose parameters have the same shapes.
    pub(crate) fn facts(&self) -> Vec<Fact> {
        let scale = self.lora_scale().map(|scale| (LORA_SCALE, scale.to_string()));
        self.config.facts().into_iter().chain(scale).chain([self.tokenizer.fact()]).collect()
    }

    /// What of its config changes how it is trained, and not what its weights mean.
    pub(crate) fn training_facts(&self) -> Vec<Fact> {
        let padding = self.config.padding.map_or("none".into(), |id| id.to_string());
        vec![("pad_token_id", padding)]
    }

    /// Its shares, whether the job or the config sets them.
    pub(crate) fn dropout(&self) -> String {
        let of_lora = self.lora.as_ref().and_then(|lora| lora.dropout).filter(|&share| share > 0.0);
        self.config.dropout()
            + &of_lora.map_or(String::new(), |share| format!(" and {share} in LoRA"))
    }

    /// Whether the pretrained model's weights are to be had.
    pub(crate) fn has_weights(&self) -> Result<bool> {
        let Some(pretrained) = &self.pretrained else { return Ok(true) };
        Ok(pretrained.base.first_of(&[WEIGHTS, INDEX])?.is_some())
    }

    /// The weights in a file or a saved folder, or else the pretrained ones, if there are any.
    pub(crate) fn weights(
        &self,
        path: Option<&Path>,
        program: &Program,
    ) -> Result<Option<Stored<'_>>> {
        let stored = match (path, &self.pretrained) {
            (Some(path), _) if path.is_dir() => self.weights_in_folder(path)?,
            (Some(path), _) => {
                if let Some(folder) = path.parent().filter(|_| path.ends_with(WEIGHTS)) {
                    self.check_folder(&Folder::Local(folder.into()))?;
                }
                let stored = Stored::in_file(&self.config, path)?;
                stored.check(&self.facts()).map(|()| stored)?
            }
            (None, Some(pretrained)) => {
                self.weights_of(&pretrained.base, pretrained.adapter.as_ref())?
            }
            (None, None) => return Ok(None),
        };
        stored.fitted_to(program).map(Some)
    }

    /// The pretrained weights, without any adapter.
    pub(crate) fn base_weights(&self, program: &Program) -> Result<Option<Stored<'_>>> {
        self.pretrained
            .as_ref()
            .map(|pretrained| self.weights_of(&pretrained.base, None)?.fitted_to(program))
            .transpose()
    }

    /// As in `peft`, an adapter goes on the base that it is given, and only failing that on the one it names.
    fn weights_in_folder(&self, path: &Path) -> Result<Stored<'_>> {
        if let (Ok(adapter), Some(given)) =
            (Adapter::open(Folder::Local(path.into()))?, &self.pretrained)
        {
            self.check_folder(&adapter.folder)?;
            return self.weights_of(&given.base, Some(&adapter));
        }
        let saved = Pretrained::open("", path)?;
        saved.folders().try_for_each(|folder| self.check_folder(folder))?;
        let mut stored = self.weights_of(&saved.base, saved.adapter.as_ref())?;
        stored.is_result = saved.adapter.is_none();
        Ok(stored)
    }

    fn weights_of(&self, base: &Folder, adapter: Option<&Adapter>) -> Result<Stored<'_>> {
        let stored = Stored::in_folder(&self.config, base)?;
        adapter.into_iter().try_fold(stored, |stored, adapter| {
            stored.with_adapter(adapter, !self.continues_adapter)
        })
    }

    /// Refuses weights from a folder whose config or tokenizer makes another model of them.
    fn check_folder(&self, folder: &Folder) -> Result<()> {
        let config = folder.json(CONFIG)?.map(config::Config::read).transpose()?;
        let mut saved = config.as_ref().map_or(Vec::new(), config::Config::facts);
        if let Some(path) = folder.file(TOKENIZER)? {
            saved.push(tokenizer::Tokenizer::read(&path, folder, config.as_ref())?.fact());
        }
        let saved = |name: &str| Some(saved.iter().find(|fact| fact.0 == name)?.1.as_str());
        facts::difference(&self.facts(), saved)
            .map_or(Ok(()), |cause| Err(Error::invalid(format!("{folder}: {cause}"))))
    }

    /// Refuses a checkpoint whose frozen weights did not come from these files, in any precision.
    pub(crate) fn check_base(&self, base: &Stored, checkpoint: &Checkpoint) -> Result<()> {
        for name in self.frozen(&self.program(0)?) {
            let own = base.read(name).map_err(Error::invalid)?;
            let (own, saved) = (own.unwrap_or_default(), checkpoint.weight(name)?);
            let is_saved = |dtype| own.cast(dtype).cast(DType::F32) == saved;
            if ![DType::F32, DType::BF16, DType::F16].into_iter().any(is_saved) {
                let cause = format!("it was trained on another base model, whose `{name}` differs");
                return Err(Error::read(checkpoint.path(), cause));
            }
        }
        Ok(())
    }

    /// The folders that it is read from.
    pub(crate) fn folders(&self) -> impl Iterator<Item = PathBuf> {
        self.pretrained
            .iter()
            .flat_map(|pretrained| pretrained.folders())
            .map(|folder| folder.path())
    }
}
