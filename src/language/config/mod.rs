//! What a `config.json` says of a model, with the defaults of `transformers`.
//!
//! It may import `folder`.

mod decoder;
mod families;
mod rope;

pub use decoder::{Decoder, Layer};
pub use families::{HeadNorms, Norms};
pub use rope::Rope;

use super::folder::Json;
use crate::Result;
use crate::files::facts::Fact;
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::num::NonZeroUsize;

pub const MAX_LAYERS: usize = 1000;
/// For any width, vocabulary or context.
pub const MAX_SIZE: usize = 1 << 24;

const GPT2_CLASSES: [&str; 2] = ["GPT2LMHeadModel", "GPT2Model"];

/// The key by which we know a folder that we wrote, and may write again.
pub const EXPORT_MARK: &str = "sternwheel_version";

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Gpt2,
    /// Or any family that differs from it only in its row.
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

pub enum Body {
    Gpt2 { activation: Activation, embedding_dropout: f32, residual_dropout: f32 },
    Decoder(Decoder),
}

pub struct Config {
    pub json: Json,
    pub body: Body,
    pub layers: usize,
    pub heads: usize,
    pub key_value_heads: usize,
    pub head_width: usize,
    pub width: usize,
    pub inner_width: usize,
    pub vocabulary: usize,
    /// The rows that the pretrained table has, if new tokens have added to those.
    pub grown_from: Option<usize>,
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

fn positive(json: &Json, key: &str) -> Result<Option<f64>> {
    match json.get::<f64>(key)? {
        Some(number) if number <= 0.0 || !(number as f32).is_normal() => {
            Err(json.blame(key, "it must be above 0"))
        }
        number => Ok(number),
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
        match &self.body {
            Body::Gpt2 { activation, .. } => {
                facts.extend(
                    json!(activation).as_str().map(|name| ("activation_function", name.into())),
                );
            }
            Body::Decoder(decoder) => facts.extend(decoder.facts()),
        }
        facts
    }

    pub fn read(json: Json) -> Result<Self> {
        let name: String = json.require("model_type")?;
        let family = families::FAMILIES.iter().find(|family| family.name == name);
        if family.is_none() && name != "gpt2" {
            let known =
                Vec::from_iter(families::FAMILIES.iter().map(|family| family.name)).join(", ");
            let cause = format!(
                "{} is not implemented; the types are gpt2, {known}. The Python package trains any other, \
                 and those with experts: see docs/pytorch.md",
                json!(name)
            );
            return Err(json.blame("model_type", cause));
        }
        let classes = family.map_or(&GPT2_CLASSES[..], |family| family.classes);
        let architectures: Vec<String> = json.get("architectures")?.unwrap_or_default();
        if !architectures.iter().all(|name| classes.contains(&name.as_str())) {
            return Err(json.unimplemented("architectures"));
        }
        json.only(json!({ "quantization_config": null, "pruned_heads": {}, "is_causal": true, "add_cross_attention": false }))?;
        json.only(json!({ "per_layer_config": {}, "transformers_weights": crate::files::export::WEIGHTS }))?;
        if !family.is_some_and(|family| family.has_own_code) {
            json.only(json!({ "auto_map": {} }))?;
        }
        match family {
            Some(family) => decoder::read(json, family),
            None => Self::gpt2(json),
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
            body: Body::Gpt2 {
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
            grown_from: None,
            json,
        })
    }

    pub fn kind(&self) -> Kind {
        if matches!(self.body, Body::Gpt2 { .. }) { Kind::Gpt2 } else { Kind::Llama }
    }

    pub fn set_dropout(&mut self, share: f32) {
        self.attention_dropout = share;
        match &mut self.body {
            Body::Gpt2 { embedding_dropout, residual_dropout, .. } => {
                (*embedding_dropout, *residual_dropout) = (share, share)
            }
            Body::Decoder(decoder) => {
                decoder.residual_dropout = decoder.residual_dropout.and(Some(share))
            }
        }
    }

    /// Its shares, as checkpoints record them.
    pub fn dropout(&self) -> String {
        let attention = self.attention_dropout;
        match self.body {
            Body::Gpt2 { embedding_dropout, residual_dropout, .. } => {
                format!("[{embedding_dropout}, {attention}, {residual_dropout}]")
            }
            Body::Decoder(Decoder { residual_dropout: Some(residual), .. }) => {
                format!("[{attention}, {residual}]")
            }
            Body::Decoder(_) => attention.to_string(),
        }
    }

    /// Gives the table at least this many rows.
    pub fn grow(&mut self, rows: usize) {
        if rows > self.vocabulary {
            self.grown_from = self.grown_from.or(Some(self.vocabulary));
            self.vocabulary = rows;
            self.json.fields.insert("vocab_size".into(), rows.into());
        }
    }

    /// The ends of the names of a layer's dense layers, and how many of the first `peft` adapts by default.
    pub fn dense_parts(&self) -> (&'static [&'static str], usize) {
        match &self.body {
            Body::Gpt2 { .. } => (&["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"], 1),
            Body::Decoder(decoder) if decoder.family.is_fused => (
                &["self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj"],
                1,
            ),
            Body::Decoder(_) => (
                &[
                    "self_attn.q_proj",
                    "self_attn.v_proj",
                    "self_attn.k_proj",
                    "self_attn.o_proj",
                    "mlp.gate_proj",
                    "mlp.up_proj",
                    "mlp.down_proj",
                ],
                2,
            ),
        }
    }

    /// The whole name of a part of a layer.
    pub fn part(&self, layer: usize, part: &str) -> String {
        match self.kind() {
            Kind::Gpt2 => format!("transformer.h.{layer}.{part}"),
            Kind::Llama => format!("model.layers.{layer}.{part}"),
        }
    }

    /// The names of all dense layers but the head.
    pub fn dense_layers(&self) -> impl Iterator<Item = String> {
        (0..self.layers).flat_map(move |layer| {
            self.dense_parts().0.iter().map(move |part| self.part(layer, part))
        })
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
        let architecture = match &self.body {
            Body::Gpt2 { .. } => GPT2_CLASSES[0],
            Body::Decoder(decoder) => decoder.family.classes[0],
        };
        // The code that it names is not saved.
        fields.remove("auto_map");
        fields.insert("architectures".into(), json!([architecture]));
        fields.extend(["dtype", "torch_dtype"].map(|key| (key.into(), json!("float32"))));
        fields.insert(EXPORT_MARK.into(), env!("CARGO_PKG_VERSION").into());
        Json { place: self.json.place.clone(), fields }
    }
}
