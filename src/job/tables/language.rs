//! What a job says of its language model.

use super::kind::Kind;
use crate::Result;
use crate::job::settings::{Settings, apply};
use crate::language::config::{self, Fresh, MAX_LAYERS, MAX_SIZE};
use crate::language::spec::{Adapters, Start, Tokens};
use crate::language::{LanguageSpec, Lora};
use std::num::NonZeroUsize;

pub const KEYS: &str = "
    model.width model.pretrained model.layers model.heads model.dropout model.lora_rank
    model.lora_alpha model.lora_targets model.lora_dropout model.quantize data.seq_len data.tokenizer data.chat_template";

pub fn read(settings: &mut Settings, kind: Kind) -> Result<LanguageSpec> {
    let family = if kind == Kind::Llama { config::Kind::Llama } else { config::Kind::Gpt2 };
    let pretrained = settings.get("model.pretrained")?.zip(settings.path("model.pretrained")?);
    let reason = if pretrained.is_some() { "`pretrained`" } else { "this `kind`" };
    let mut spec = LanguageSpec::new(match pretrained {
        Some((name, path)) => {
            let kind = (kind != Kind::Pretrained).then_some(family);
            Start::Pretrained { name, path, place: Some(settings.place("model.pretrained")), kind }
        }
        None => Start::Fresh(read_fresh(settings, family)?),
    });
    spec.tokens = match settings.get::<String>("data.tokenizer")?.as_deref() {
        Some("bytes") => Tokens::Bytes,
        _ => settings.path("data.tokenizer")?.map_or(Tokens::Usual, Tokens::File),
    };
    spec.dropout = settings.get("model.dropout")?;
    spec.seq_len = settings.get("data.seq_len")?.map(NonZeroUsize::get);
    spec.lora = read_lora(settings)?;
    spec.quantize = settings.get("model.quantize")?;
    spec.weights = settings.path("model.weights")?;
    spec.adapters = if settings.has("output.adapter_dir") {
        Adapters::Continue
    } else {
        Adapters::ContinueIfAlike
    };
    spec.chat_template =
        settings.get("data.chat_template")?.zip(settings.path("data.chat_template")?);
    spec.precision = settings.get("train.precision")?.unwrap_or_default();
    settings.check_used("model", reason).map(|()| spec)
}

fn read_fresh(settings: &mut Settings, kind: config::Kind) -> Result<Fresh> {
    let mut size = |key, most| match settings.get(key)?.map(NonZeroUsize::get) {
        None => Err(settings.blame(key, "it is missing, and so is `model.pretrained`")),
        Some(size) if size > most => Err(settings.blame(key, format!("the limit is {most}"))),
        Some(size) => Ok(size),
    };
    let layers = size("model.layers", MAX_LAYERS)?;
    let (heads, width) = (size("model.heads", MAX_SIZE)?, size("model.width", MAX_SIZE)?);
    let (unit, rule) =
        if kind == config::Kind::Llama { (2 * heads, "twice ") } else { (heads, "") };
    if width % unit != 0 {
        let cause = format!("it must be a multiple of {rule}the {heads} heads");
        return Err(settings.blame("model.width", cause));
    }
    Ok(Fresh { kind, layers, heads, width })
}

fn read_lora(settings: &mut Settings) -> Result<Option<Lora>> {
    let Some(rank) = settings.get("model.lora_rank")?.map(NonZeroUsize::get) else {
        let needy = ["model.lora_alpha", "model.lora_targets", "model.lora_dropout"];
        let stray = needy.into_iter().find(|key| settings.has(key));
        return stray
            .map_or(Ok(None), |key| Err(settings.blame(key, "it needs `model.lora_rank`")));
    };
    let mut lora = Lora::new(rank);
    apply!(settings, lora, "model.lora_alpha" => Lora::alpha, "model.lora_dropout" => Lora::dropout);
    if let Some(layers) = settings.list::<String>("model.lora_targets")? {
        lora = lora.targets(layers);
    }
    Ok(Some(lora))
}
