//! What a `config.json` says of a GPT-2 or a Llama, with the defaults of `transformers`.

use super::folder::Json;
use crate::Result;
use crate::files::facts::{self, Fact};
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::f64::consts::TAU;
use std::num::NonZeroUsize;
use xxhash_rust::xxh3::xxh3_128;

pub const MAX_LAYERS: usize = 1000;
/// For any width, vocabulary or context.
pub const MAX_SIZE: usize = 1 << 24;

/// The key by which we know a folder that we wrote, and may write again.
pub const EXPORT_MARK: &str = "sternwheel_version";

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Gpt2,
    Llama,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    #[serde(rename = "gelu_new", alias = "gelu_pytorch_tanh", alias = "gelu_fast")]
    #[serde(alias = "gelu_python_tanh", alias = "gelu_accurate")]
    GeluTanh,
    #[serde(alias = "gelu_python")]
    Gelu,
    Relu,
}

pub enum Family {
    Gpt2 { activation: Activation, embedding_dropout: f32, residual_dropout: f32 },
    Llama { frequencies: Vec<f64>, attention_bias: bool, mlp_bias: bool },
}

pub struct Config {
    pub json: Json,
    pub family: Family,
    pub layers: usize,
    pub heads: usize,
    pub key_value_heads: usize,
    pub head_width: usize,
    pub width: usize,
    pub inner_width: usize,
    pub vocabulary: usize,
    pub context: usize,
    pub epsilon: f32,
    pub attention_dropout: f32,
    /// Of new weights.
    pub deviation: f32,
    pub is_tied: bool,
    /// The row of the table that its lookup gives no gradient.
    pub padding: Option<usize>,
}

/// The sizes of a model that starts from nothing.
#[derive(Clone, Copy)]
pub struct Fresh {
    pub kind: Kind,
    pub layers: usize,
    pub heads: usize,
    pub width: usize,
}

impl Fresh {
    pub fn config(self, vocabulary: usize, context: usize, dropout: f32, end: Option<u32>) -> Json {
        let Self { kind, layers, heads, width } = self;
        let fields = match kind {
            Kind::Gpt2 => json!({
                "model_type": "gpt2", "n_layer": layers, "n_head": heads, "n_embd": width, "n_positions": context,
                "embd_pdrop": dropout, "attn_pdrop": dropout, "resid_pdrop": dropout,
            }),
            Kind::Llama => json!({
                "model_type": "llama", "num_hidden_layers": layers, "num_attention_heads": heads,
                "hidden_size": width, "intermediate_size": (8 * width).div_ceil(3).next_multiple_of(16),
                "max_position_embeddings": context, "attention_dropout": dropout,
            }),
        };
        let shared = json!({ "vocab_size": vocabulary, "tie_word_embeddings": true, "bos_token_id": end, "eos_token_id": end });
        let fields =
            [fields, shared].into_iter().flat_map(|part| part.as_object().cloned()).flatten();
        Json { place: "the new model".into(), fields: fields.collect() }
    }
}

fn size(json: &Json, key: &str, usual: usize, most: usize) -> Result<usize> {
    match json.get(key)?.map_or(usual, NonZeroUsize::get) {
        size if size > most => Err(json.blame(key, format!("the limit is {most}"))),
        size => Ok(size),
    }
}

fn share(json: &Json, key: &str, usual: f32) -> Result<f32> {
    match json.get(key)?.unwrap_or(usual) {
        share if (0.0..1.0).contains(&share) => Ok(share),
        _ => Err(json.blame(key, "it must be at least 0 and below 1")),
    }
}

impl Config {
    /// What tells it from another model whose parameters have the same shapes.
    pub fn facts(&self) -> Vec<Fact> {
        let mut facts = vec![
            ("model.heads", self.heads.to_string()),
            ("the norms' epsilon", format!("{:e}", self.epsilon)),
        ];
        match &self.family {
            Family::Gpt2 { activation, .. } => {
                facts.extend(
                    json!(activation).as_str().map(|name| ("activation_function", name.into())),
                );
            }
            Family::Llama { frequencies, .. } => {
                // Few digits, because the last ones depend on the system's `pow`.
                let all =
                    Vec::from_iter(frequencies.iter().map(|frequency| format!("{frequency:.4e}")));
                let checksum = facts::checksum(xxh3_128(all.join(" ").as_bytes()));
                facts.extend(all.last().map(|last| ("the lowest rotary frequency", last.clone())));
                facts.push(("the rotary frequencies", checksum));
            }
        }
        facts
    }

    pub fn read(json: Json) -> Result<Self> {
        let name: String = json.require("model_type")?;
        let unknown = format!("{} is not implemented; `gpt2` and `llama` are", json!(name));
        let kind = json.require("model_type").map_err(|_| json.blame("model_type", unknown))?;
        let known =
            ["GPT2LMHeadModel", "GPT2Model", "LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"];
        let architectures: Vec<String> = json.get("architectures")?.unwrap_or_default();
        if !architectures.iter().all(|name| known.contains(&name.as_str())) {
            return Err(json.unimplemented("architectures"));
        }
        json.only(json!({ "quantization_config": null, "auto_map": {}, "pruned_heads": {}, "is_causal": true, "add_cross_attention": false }))?;
        json.only(
            json!({ "per_layer_config": {}, "transformers_weights": crate::files::export::WEIGHTS }),
        )?;
        match kind {
            Kind::Gpt2 => Self::gpt2(json),
            Kind::Llama => Self::llama(json),
        }
    }

    fn gpt2(json: Json) -> Result<Self> {
        json.only(json!({ "scale_attn_weights": true, "scale_attn_by_inverse_layer_idx": false }))?;
        // The names that other models use are taken too, and win.
        let either = |common, gpt2| if json.value(common).is_some() { common } else { gpt2 };
        let (width, heads) = (
            size(&json, either("hidden_size", "n_embd"), 768, MAX_SIZE)?,
            size(&json, either("num_attention_heads", "n_head"), 12, MAX_SIZE)?,
        );
        if width % heads != 0 {
            return Err(json.blame("n_head", format!("it must divide the width of {width}")));
        }
        let activation = json
            .get("activation_function")
            .map_err(|_| json.unimplemented("activation_function"))?;
        Ok(Self {
            family: Family::Gpt2 {
                activation: activation.unwrap_or(Activation::GeluTanh),
                embedding_dropout: share(&json, "embd_pdrop", 0.1)?,
                residual_dropout: share(&json, "resid_pdrop", 0.1)?,
            },
            layers: size(&json, either("num_hidden_layers", "n_layer"), 12, MAX_LAYERS)?,
            heads,
            key_value_heads: heads,
            head_width: width / heads,
            width,
            inner_width: size(&json, "n_inner", 4 * width, MAX_SIZE)?,
            vocabulary: size(&json, "vocab_size", 50257, MAX_SIZE)?,
            context: size(&json, either("max_position_embeddings", "n_positions"), 1024, MAX_SIZE)?,
            epsilon: json.get("layer_norm_epsilon")?.unwrap_or(1e-5),
            attention_dropout: share(&json, "attn_pdrop", 0.1)?,
            deviation: json.get("initializer_range")?.unwrap_or(0.02),
            is_tied: json.get("tie_word_embeddings")?.unwrap_or(true),
            padding: None,
            json,
        })
    }

    fn llama(json: Json) -> Result<Self> {
        json.only(json!({ "hidden_act": "swish" }))
            .or_else(|_| json.only(json!({ "hidden_act": "silu" })))?;
        json.only(json!({ "rope_interleaved": false, "partial_rotary_factor": 1, "sliding_window": null }))?;
        let (width, heads) = (
            size(&json, "hidden_size", 4096, MAX_SIZE)?,
            size(&json, "num_attention_heads", 32, MAX_SIZE)?,
        );
        let (head_width, key_value_heads) = (
            size(&json, "head_dim", width / heads, 512)?,
            size(&json, "num_key_value_heads", heads, heads)?,
        );
        if head_width == 0 || head_width % 2 != 0 {
            return Err(json.blame(
                "head_dim",
                format!("a head's width must be even and above 0, not {head_width}"),
            ));
        }
        if heads % key_value_heads != 0 {
            return Err(
                json.blame("num_key_value_heads", format!("it must divide the {heads} heads"))
            );
        }
        let vocabulary = size(&json, "vocab_size", 32000, MAX_SIZE)?;
        let context = size(&json, "max_position_embeddings", 2048, MAX_SIZE)?;
        // PyTorch counts a negative row from the end.
        let padding = json
            .get::<i64>("pad_token_id")?
            .map(|id| if id < 0 { id + vocabulary as i64 } else { id });
        Ok(Self {
            family: Family::Llama {
                frequencies: frequencies(&json, head_width, context)?,
                attention_bias: json.get("attention_bias")?.unwrap_or(false),
                mlp_bias: json.get("mlp_bias")?.unwrap_or(false),
            },
            layers: size(&json, "num_hidden_layers", 32, MAX_LAYERS)?,
            heads,
            key_value_heads,
            head_width,
            width,
            inner_width: size(&json, "intermediate_size", 11008, MAX_SIZE)?,
            vocabulary,
            padding: padding.and_then(|id| usize::try_from(id).ok()).filter(|&id| id < vocabulary),
            context,
            epsilon: json.get("rms_norm_eps")?.unwrap_or(1e-6),
            attention_dropout: share(&json, "attention_dropout", 0.0)?,
            deviation: json.get("initializer_range")?.unwrap_or(0.02),
            is_tied: json.get("tie_word_embeddings")?.unwrap_or(false),
            json,
        })
    }

    pub fn kind(&self) -> Kind {
        if matches!(self.family, Family::Gpt2 { .. }) { Kind::Gpt2 } else { Kind::Llama }
    }

    pub fn set_dropout(&mut self, share: f32) {
        self.attention_dropout = share;
        if let Family::Gpt2 { embedding_dropout, residual_dropout, .. } = &mut self.family {
            (*embedding_dropout, *residual_dropout) = (share, share);
        }
    }

    /// The name of the token embedding's table.
    pub fn table(&self) -> &'static str {
        match self.kind() {
            Kind::Gpt2 => "transformer.wte.weight",
            Kind::Llama => "model.embed_tokens.weight",
        }
    }

    /// The file for weights that are saved in `f32` with their head.
    pub fn exported(&self) -> Json {
        let mut fields = self.json.fields.clone();
        let architecture =
            if self.kind() == Kind::Gpt2 { "GPT2LMHeadModel" } else { "LlamaForCausalLM" };
        fields.insert("architectures".into(), json!([architecture]));
        fields.extend(["dtype", "torch_dtype"].map(|key| (key.into(), json!("float32"))));
        fields.insert(EXPORT_MARK.into(), env!("CARGO_PKG_VERSION").into());
        Json { place: self.json.place.clone(), fields }
    }
}

/// The rotary embedding's, in radians a position. `transformers` 5 renamed the keys.
fn frequencies(json: &Json, head_width: usize, context: usize) -> Result<Vec<f64>> {
    let older = json.inner("rope_scaling")?.filter(|table| !table.fields.is_empty());
    let rope = older.or(json.inner("rope_parameters")?).unwrap_or_default();
    if let Some((by_layer, _)) = rope.fields.iter().find(|(_, value)| value.is_object()) {
        return Err(rope.unimplemented(by_layer));
    }
    rope.only(json!({ "partial_rotary_factor": 1 }))?;
    let positive = |json: &Json, key| match json.require(key)? {
        number if number > 0.0 => Ok::<f64, _>(number),
        _ => Err(json.blame(key, "it must be above 0")),
    };
    let holder = [&rope, json].into_iter().find(|table| table.value("rope_theta").is_some());
    let base = holder.map_or(Ok(10_000.0), |holder| positive(holder, "rope_theta"))?;
    let plain = (0..head_width / 2).map(|pair| base.powf(-2.0 * pair as f64 / head_width as f64));
    let key = if rope.value("rope_type").is_some() { "rope_type" } else { "type" };
    match rope.get::<String>(key)?.as_deref() {
        None | Some("default") => Ok(plain.collect()),
        Some("linear") => positive(&rope, "factor")
            .map(|factor| plain.map(|frequency| frequency / factor).collect()),
        Some("llama3") => {
            let original = "original_max_position_embeddings";
            let holder = [json, &rope].into_iter().find(|table| table.value(original).is_some());
            let context = holder.map_or(Ok(context as f64), |holder| positive(holder, original))?;
            let factor = positive(&rope, "factor")?;
            let (low, high) =
                (positive(&rope, "low_freq_factor")?, positive(&rope, "high_freq_factor")?);
            // Pairs that turn few times in the original context are slowed, and those that turn often are not.
            let scaled = |frequency: f64| {
                let kept = ((frequency * context / TAU - low) / (high - low)).clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / factor)
            };
            Ok(plain.map(scaled).collect())
        }
        Some(_) => Err(rope.unimplemented(key)),
    }
}
