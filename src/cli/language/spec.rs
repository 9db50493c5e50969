//! What a job says of its language model.

use super::Language;
use super::config::{Config, Fresh, Kind, MAX_LAYERS, MAX_SIZE};
use super::folder::Folder;
use super::lora::Lora;
use super::pretrained::Pretrained;
use super::tokenizer::Tokenizer;
use crate::failure::Failure;
use crate::job::Reads;
use crate::settings::Settings;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use sternwheel::{DType, Precision};

/// What `seq_len` is at most, unless the job says.
const USUAL_SEQ_LEN: usize = 1024;

enum Start {
    /// As it was written, as a path, and the kind that the job expects.
    Pretrained(String, PathBuf, Option<Kind>),
    Fresh(Fresh),
}

enum Tokens {
    Bytes,
    File(PathBuf),
}

pub struct LanguageSpec {
    start: Start,
    tokens: Option<Tokens>,
    seq_len: Option<usize>,
    dropout: Option<f32>,
    lora: Option<Lora>,
}

fn size(settings: &mut Settings, key: &'static str, most: usize) -> Result<Option<usize>, Failure> {
    match settings.get(key)?.map(NonZeroUsize::get) {
        Some(size) if size > most => Err(settings.blame(key, format!("the limit is {most}"))),
        size => Ok(size),
    }
}

fn read_fresh(settings: &mut Settings, kind: Kind) -> Result<Fresh, Failure> {
    let mut require = |key, most| {
        size(settings, key, most)?
            .ok_or_else(|| settings.blame(key, "it is missing, and so is `model.pretrained`"))
    };
    let (layers, heads, width) = (
        require("model.layers", MAX_LAYERS)?,
        require("model.heads", MAX_SIZE)?,
        require("model.width", MAX_SIZE)?,
    );
    let (unit, rule) = if kind == Kind::Llama { (2 * heads, "twice ") } else { (heads, "") };
    if width % unit != 0 {
        return Err(settings
            .blame("model.width", format!("it must be a multiple of {rule}the {heads} heads")));
    }
    Ok(Fresh { kind, layers, heads, width })
}

impl LanguageSpec {
    /// Without `model.pretrained` there must be a kind.
    pub fn read(settings: &mut Settings, kind: Option<Kind>) -> Result<Self, Failure> {
        let (start, reason) =
            match (settings.get("model.pretrained")?.zip(settings.path("model.pretrained")?), kind)
            {
                (Some((name, path)), _) => (Start::Pretrained(name, path, kind), "`pretrained`"),
                (None, kind) => {
                    (Start::Fresh(read_fresh(settings, kind.expect("it is known"))?), "this `kind`")
                }
            };
        let tokens = match settings.get::<String>("data.tokenizer")?.as_deref() {
            Some("bytes") => Some(Tokens::Bytes),
            _ => settings.path("data.tokenizer")?.map(Tokens::File),
        };
        let dropout = settings.get("model.dropout")?;
        if dropout.is_some_and(|share| !(0.0..1.0).contains(&share)) {
            return Err(settings.blame("model.dropout", "it must be at least 0 and below 1"));
        }
        let spec = Self {
            start,
            tokens,
            dropout,
            seq_len: size(settings, "data.seq_len", MAX_SIZE)?,
            lora: Lora::read(settings)?,
        };
        settings.check_used("model", reason).map(|()| spec)
    }

    /// Reads the config and the tokenizer, which may take downloads.
    pub fn open(
        self,
        settings: &Settings,
        precision: Precision,
        reads: Reads,
    ) -> Result<Language, Failure> {
        let (mut config, tokenizer, pretrained) = match &self.start {
            Start::Fresh(fresh) => {
                let missing = || {
                    settings.blame(
                        "data.tokenizer",
                        "it is missing; a new model needs `bytes` or a tokenizer.json",
                    )
                };
                let tokenizer = self.own_tokenizer(None)?.ok_or_else(missing)?;
                let json = fresh.config(
                    tokenizer.vocabulary[1],
                    self.seq_len.unwrap_or(USUAL_SEQ_LEN),
                    self.dropout.unwrap_or(0.0),
                    tokenizer.end,
                );
                (Config::read(json)?, tokenizer, None)
            }
            Start::Pretrained(name, path, kind) => {
                let pretrained = Pretrained::open(name, path)
                    .map_err(|failure| failure.within(settings.place("model.pretrained")))?;
                let config = pretrained.config()?;
                if kind.is_some_and(|kind| kind != config.kind()) {
                    return Err(settings.blame("model.kind", format!("{name} is of another kind")));
                }
                let tokenizer = match reads {
                    Reads::Samples => self.own_tokenizer(Some(&config))?,
                    Reads::Sizes => Some(Tokenizer::bytes()),
                };
                let tokenizer = tokenizer
                    .map_or_else(|| pretrained.tokenizer(&config, "; set `data.tokenizer`"), Ok)?;
                (config, tokenizer, Some(pretrained))
            }
        };
        self.dropout.inspect(|&share| config.set_dropout(share));
        let seq_len = self.seq_len.unwrap_or(config.context.min(USUAL_SEQ_LEN));
        if seq_len > config.context {
            return Err(settings.blame(
                "data.seq_len",
                format!("the model sees at most {} tokens", config.context),
            ));
        }
        // A frozen weight has no master, so only declaring it in 16 bits keeps it so small.
        let dtype = match (precision, &self.lora) {
            (Precision::F16, Some(_)) => DType::F16,
            (Precision::BF16, Some(_)) => DType::BF16,
            _ => DType::F32,
        };
        let lora = self.lora.map(|lora| lora.for_kind(config.kind()));
        let language = Language { config, tokenizer, pretrained, lora, seq_len, dtype };
        if reads == Reads::Samples {
            language.check_vocabulary().map_err(|cause| settings.blame("data.tokenizer", cause))?;
        }
        check_lora(&language, settings).map(|()| language)
    }

    fn own_tokenizer(&self, config: Option<&Config>) -> Result<Option<Tokenizer>, Failure> {
        match &self.tokens {
            None => Ok(None),
            Some(Tokens::Bytes) => Ok(Some(Tokenizer::bytes())),
            Some(Tokens::File(path)) => {
                let folder = Folder::Local(path.parent().unwrap_or(Path::new("")).into());
                Tokenizer::read(path, &folder, config).map(Some)
            }
        }
    }

    pub fn tokenizer_path(&self) -> Option<&Path> {
        if let Some(Tokens::File(path)) = &self.tokens { Some(path) } else { None }
    }
}

fn check_lora(language: &Language, settings: &Settings) -> Result<(), Failure> {
    let Some(lora) = &language.lora else { return Ok(()) };
    if settings.has("output.adapter_dir")
        && (!language.has_adapter() || settings.has("model.weights"))
    {
        let cause = "an adapter names its base, so `model.pretrained` must be a whole model, with no `model.weights`";
        return Err(settings.blame("output.adapter_dir", cause));
    }
    let program = language.program(0).map_err(|error| settings.blame("model", error))?;
    let Some(target) =
        lora.idle_target(&Vec::from_iter(program.parameters().map(|(name, _)| name)))
    else {
        return Ok(());
    };
    let layers = match language.config.kind() {
        Kind::Gpt2 => "c_attn, c_proj and c_fc",
        Kind::Llama => "q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj and down_proj",
    };
    Err(settings.blame(
        "model.lora_targets",
        format!("no dense layer's name ends in `{target}`; there are {layers}"),
    ))
}
