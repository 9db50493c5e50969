//! Reads the config of any family that is like Llama.

use super::families::{Family, Windows};
use super::rope::{self, Rope};
use super::{Activation, Body, Config, MAX_LAYERS, MAX_SIZE, positive, share, size};
use crate::Result;
use crate::files::facts::{self, Fact};
use crate::language::folder::Json;
use serde::Deserialize;
use serde_json::json;
use std::num::NonZeroUsize;
use sternwheel_kernels::{Gate, Scoring};
use xxhash_rust::xxh3::xxh3_128;

pub struct Decoder {
    pub family: &'static Family,
    pub layers: Vec<Layer>,
    pub gate: Gate,
    pub has_qkv_bias: bool,
    pub has_output_bias: bool,
    pub has_mlp_bias: bool,
    /// What the lookups are multiplied by, the results of attention and the MLP, and the logits.
    pub lookup_factor: f32,
    pub branch_factor: f32,
    pub logit_factor: f32,
    pub logit_cap: Option<f32>,
    /// None if the family has no such dropout.
    pub residual_dropout: Option<f32>,
}

/// What may differ from one layer to the next.
pub struct Layer {
    pub scoring: Scoring,
    pub rope: Option<Rope>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    FullAttention,
    SlidingAttention,
}

pub fn read(json: Json, family: &'static Family) -> Result<Config> {
    let keys = family.keys_in(&json);
    json.only(json!({ "rope_interleaved": false, "use_bidirectional_attention": false }))?;
    for (key, neutral) in [("partial_rotary_factor", json!(1)), ("sliding_window", json!(null))] {
        if !keys.fields.contains_key(key) {
            json.only(json!({ key: neutral }))?;
        }
    }
    let required = |key, most| size(&keys, key, keys.require::<NonZeroUsize>(key)?.get(), most);
    let (width, heads) =
        (required("hidden_size", MAX_SIZE)?, required("num_attention_heads", MAX_SIZE)?);
    let head_width = size(&keys, "head_dim", width / heads, 512)?;
    if head_width == 0 || head_width % 2 != 0 {
        return Err(keys.blame(
            "head_dim",
            format!("a head's width must be even and above 0, not {head_width}"),
        ));
    }
    let key_value_heads = size(&keys, "num_key_value_heads", heads, heads)?;
    if heads % key_value_heads != 0 {
        return Err(keys.blame("num_key_value_heads", format!("it must divide the {heads} heads")));
    }
    let (vocabulary, layers) =
        (required("vocab_size", MAX_SIZE)?, required("num_hidden_layers", MAX_LAYERS)?);
    // PyTorch counts a negative row from the end.
    let padding =
        keys.get::<i64>("pad_token_id")?.map(|id| if id < 0 { id + vocabulary as i64 } else { id });
    let factor = |key| positive(&keys, key).map(|factor| factor.unwrap_or(1.0));
    let has_output_bias = keys.get("attention_bias")?.unwrap_or(false);
    let decoder = Decoder {
        family,
        layers: read_layers(&keys, family, layers, head_width)?,
        gate: read_gate(&keys, family)?,
        has_qkv_bias: family.has_qkv_bias || has_output_bias,
        has_output_bias,
        has_mlp_bias: keys.get("mlp_bias")?.unwrap_or(false),
        lookup_factor: if family.is_rescaled {
            (width as f64).sqrt()
        } else {
            factor("embedding_multiplier")?
        } as f32,
        branch_factor: factor("residual_multiplier")? as f32,
        logit_factor: factor("logits_scaling")?.recip() as f32,
        logit_cap: positive(&keys, "final_logit_softcapping")?.map(|cap| cap as f32),
        residual_dropout: keys
            .value("resid_pdrop")
            .map(|_| share(&keys, "resid_pdrop", 0.0))
            .transpose()?,
    };
    Ok(Config {
        body: Body::Decoder(decoder),
        layers,
        heads,
        key_value_heads,
        head_width,
        width,
        inner_width: required("intermediate_size", MAX_SIZE)?,
        vocabulary,
        grown_from: None,
        padding: padding.and_then(|id| usize::try_from(id).ok()).filter(|&id| id < vocabulary),
        context: required("max_position_embeddings", MAX_SIZE)?,
        epsilon: keys.require("rms_norm_eps")?,
        attention_dropout: share(&keys, "attention_dropout", 0.0)?,
        deviation: keys.get("initializer_range")?.unwrap_or(0.02),
        is_tied: keys.get("tie_word_embeddings")?.unwrap_or(false),
        json,
    })
}

fn read_gate(keys: &Json, family: &Family) -> Result<Gate> {
    let key = if keys.fields.contains_key("hidden_activation") {
        "hidden_activation"
    } else {
        "hidden_act"
    };
    let name: String = keys.require(key)?;
    match (name.as_str(), Activation::deserialize(json!(family.meaning(&name)))) {
        ("silu" | "swish", _) => Ok(Gate::Silu),
        (_, Ok(Activation::GeluTanh)) => Ok(Gate::GeluTanh),
        (_, Ok(Activation::Gelu)) => Ok(Gate::Gelu),
        _ => Err(keys.unimplemented(key)),
    }
}

fn read_layers(
    keys: &Json,
    family: &Family,
    layers: usize,
    head_width: usize,
) -> Result<Vec<Layer>> {
    let count = |key| keys.get(key).map(|count| count.map(NonZeroUsize::get));
    let (types, with_rope) =
        (keys.get::<Vec<LayerType>>("layer_types")?, keys.get::<Vec<u8>>("no_rope_layers")?);
    for (key, len) in [
        ("layer_types", types.as_ref().map(Vec::len)),
        ("no_rope_layers", with_rope.as_ref().map(Vec::len)),
    ] {
        if len.is_some_and(|len| len < layers) {
            return Err(
                keys.blame(key, format!("it must have an item for each of the {layers} layers"))
            );
        }
    }
    let window = if keys
        .get("use_sliding_window")?
        .unwrap_or(!keys.fields.contains_key("use_sliding_window"))
    {
        count("sliding_window")?
    } else {
        None
    };
    let (interval, pattern) = (count("no_rope_layer_interval")?, count("sliding_window_pattern")?);
    let (first_late, ropes) =
        (keys.get("max_window_layers")?.unwrap_or(0), rope::read(keys, family, head_width)?);
    let scale = positive(keys, "query_pre_attn_scalar")?.map(|scalar| scalar.sqrt().recip());
    let scale = scale
        .or(positive(keys, "attention_multiplier")?)
        .map_or(Scoring::plain(head_width).scale, |scale| scale as f32);
    let cap = positive(keys, "attn_logit_softcapping")?.map(|cap| cap as f32);
    let layer = |index: usize| {
        let is_last_of = |run: usize| (index + 1).is_multiple_of(run);
        // Despite its name, that list has 1 for a layer with a rope.
        let has_rope =
            with_rope.as_ref().map_or(!interval.is_some_and(is_last_of), |list| list[index] != 0);
        let slides = match (&types, family.windows) {
            (Some(types), _) => types[index] == LayerType::SlidingAttention,
            (_, Windows::Every) => true,
            (_, Windows::Late) => index >= first_late,
            (_, Windows::AllBut(usual)) => !is_last_of(pattern.unwrap_or(usual)),
            (_, Windows::WithoutRope) => !has_rope,
        };
        let scoring = Scoring { scale, cap, window: window.filter(|_| slides) };
        Layer { scoring, rope: has_rope.then(|| ropes[usize::from(slides)].clone()) }
    };
    Ok((0..layers).map(layer).collect())
}

/// Few digits, because the last ones depend on the system's `pow`.
fn spelled(numbers: &[f64]) -> Vec<String> {
    numbers.iter().map(|number| format!("{number:.4e}")).collect()
}

fn checksum(words: &[String]) -> String {
    facts::checksum(xxh3_128(words.join(" ").as_bytes()))
}

impl Decoder {
    /// The most tokens that a batch's longest sample may have before its ropes change.
    pub fn short_tokens(&self) -> Option<usize> {
        self.layers.iter().find_map(|layer| Some(layer.rope.as_ref()?.long.as_ref()?.0))
    }

    pub fn facts(&self) -> Vec<Fact> {
        let first = self.layers.iter().find_map(|layer| layer.rope.as_ref());
        let frequencies = spelled(first.map_or(&[], |rope| &rope.frequencies));
        let mut facts = Vec::from_iter(
            frequencies.last().map(|last| ("the lowest rotary frequency", last.clone())),
        );
        let factors = [
            self.lookup_factor,
            self.branch_factor,
            self.logit_factor,
            self.logit_cap.unwrap_or(0.0),
        ];
        let mut numbers = Vec::from(factors.map(f64::from));
        for Layer { scoring: Scoring { scale, cap, window }, rope } in &self.layers {
            numbers.extend([
                f64::from(*scale),
                cap.unwrap_or(0.0).into(),
                window.unwrap_or(0) as f64,
            ]);
            if let Some(Rope { frequencies, long, factor }) = rope {
                numbers.extend(
                    frequencies.iter().chain(long.iter().flat_map(|long| &long.1)).chain([factor]),
                );
            }
        }
        let gate = match self.gate {
            Gate::Silu => "silu",
            Gate::Gelu => "gelu",
            Gate::GeluTanh => "gelu_pytorch_tanh",
        };
        facts.extend([
            ("the rotary frequencies", checksum(&frequencies)),
            ("model_type", self.family.name.into()),
            ("hidden_act", gate.into()),
            ("the windows, ropes, factors and caps", checksum(&spelled(&numbers))),
        ]);
        facts
    }
}
