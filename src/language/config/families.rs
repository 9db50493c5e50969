//! How each family of decoders differs from Llama.

use crate::language::folder::Json;
use serde_json::{Value, json};

/// Where a layer has its norms.
#[derive(Clone, Copy, PartialEq)]
pub enum Norms {
    /// On what attention and the MLP are given.
    Before,
    /// On their results.
    After,
    Both,
}

/// What the norms on queries and on keys take together.
#[derive(Clone, Copy, PartialEq)]
pub enum HeadNorms {
    EachHead,
    AllHeads,
}

/// Which layers have the window, unless `layer_types` says.
#[derive(Clone, Copy)]
pub enum Windows {
    Every,
    /// Those from `max_window_layers` on.
    Late,
    /// All but the last of every so many, or of every `sliding_window_pattern`.
    AllBut(usize),
    WithoutRope,
}

pub struct Family {
    /// Its `model_type`.
    pub name: &'static str,
    /// Those that `architectures` may name. The first has the head.
    pub classes: &'static [&'static str],
    /// The keys that it reads beyond [`common_keys`], and those whose defaults differ, each with its default.
    keys: fn() -> Value,
    pub norms: Norms,
    pub head_norms: Option<HeadNorms>,
    pub windows: Windows,
    /// Whether queries, keys and values have a bias, whatever the config says.
    pub has_qkv_bias: bool,
    /// Whether queries, keys and values are one dense layer, and the MLP's gate and factor another.
    pub is_fused: bool,
    /// Whether its norms multiply by `1 + weight`, and its lookups by the root of the width.
    pub is_rescaled: bool,
    /// Whether its configs name code of their own, which `transformers` has since taken in.
    pub has_own_code: bool,
    /// Old spellings in its configs, each with its meaning.
    pub spellings: &'static [[&'static str; 2]],
}

/// What every family reads, with Llama's defaults.
fn common_keys() -> Value {
    json!({
        "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": null, "head_dim": null, "hidden_act": "silu",
        "max_position_embeddings": 2048, "original_max_position_embeddings": null, "rms_norm_eps": 1e-6,
        "rope_theta": 1e4, "rope_scaling": null, "rope_parameters": null, "attention_dropout": 0,
        "initializer_range": 0.02, "tie_word_embeddings": false, "pad_token_id": null,
    })
}

const LLAMA: Family = Family {
    name: "llama",
    classes: &["LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"],
    keys: || json!({ "attention_bias": false, "mlp_bias": false }),
    norms: Norms::Before,
    head_norms: None,
    windows: Windows::Every,
    has_qkv_bias: false,
    is_fused: false,
    is_rescaled: false,
    has_own_code: false,
    spellings: &[],
};

pub static FAMILIES: [Family; 11] = [
    LLAMA,
    Family {
        name: "qwen2",
        classes: &["Qwen2ForCausalLM", "Qwen2Model"],
        keys: || {
            json!({
                "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32,
                "max_position_embeddings": 32768, "use_sliding_window": false, "sliding_window": 4096,
                "max_window_layers": 28, "layer_types": null,
            })
        },
        windows: Windows::Late,
        has_qkv_bias: true,
        ..LLAMA
    },
    Family {
        name: "qwen3",
        classes: &["Qwen3ForCausalLM", "Qwen3Model"],
        keys: || {
            json!({
                "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "head_dim": 128,
                "max_position_embeddings": 32768, "use_sliding_window": false, "sliding_window": 4096,
                "max_window_layers": 28, "layer_types": null, "attention_bias": false,
            })
        },
        head_norms: Some(HeadNorms::EachHead),
        windows: Windows::Late,
        ..LLAMA
    },
    Family {
        name: "mistral",
        classes: &["MistralForCausalLM", "MistralModel"],
        keys: || {
            json!({
                "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072,
                "sliding_window": 4096, "layer_types": null,
            })
        },
        ..LLAMA
    },
    Family {
        name: "gemma",
        classes: &["GemmaForCausalLM", "GemmaModel"],
        keys: || {
            json!({
                "vocab_size": 256000, "hidden_size": 3072, "intermediate_size": 24576, "num_hidden_layers": 28,
                "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 256,
                "hidden_act": "gelu_pytorch_tanh", "max_position_embeddings": 8192, "pad_token_id": 0,
                "tie_word_embeddings": true, "attention_bias": false,
            })
        },
        is_rescaled: true,
        spellings: &[["gelu", "gelu_pytorch_tanh"]],
        ..LLAMA
    },
    Family {
        name: "gemma2",
        classes: &["Gemma2ForCausalLM", "Gemma2Model"],
        keys: || {
            json!({
                "vocab_size": 256000, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
                "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
                "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 8192, "pad_token_id": 0,
                "tie_word_embeddings": true, "attention_bias": false, "query_pre_attn_scalar": 256,
                "sliding_window": 4096, "layer_types": null, "final_logit_softcapping": 30,
                "attn_logit_softcapping": 50,
            })
        },
        norms: Norms::Both,
        windows: Windows::AllBut(2),
        is_rescaled: true,
        ..LLAMA
    },
    Family {
        name: "gemma3_text",
        classes: &["Gemma3ForCausalLM", "Gemma3TextModel"],
        keys: || {
            json!({
                "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
                "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
                "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072, "pad_token_id": 0,
                "tie_word_embeddings": true, "attention_bias": false, "query_pre_attn_scalar": 256,
                "sliding_window": 4096, "sliding_window_pattern": null, "layer_types": null,
                "final_logit_softcapping": null, "rope_theta": 1e6, "rope_local_base_freq": 1e4,
            })
        },
        norms: Norms::Both,
        head_norms: Some(HeadNorms::EachHead),
        windows: Windows::AllBut(6),
        is_rescaled: true,
        ..LLAMA
    },
    Family {
        name: "phi3",
        classes: &["Phi3ForCausalLM", "Phi3Model"],
        keys: || {
            json!({
                "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "rms_norm_eps": 1e-5,
                "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
                "pad_token_id": 32000, "sliding_window": null, "partial_rotary_factor": 1, "resid_pdrop": 0,
            })
        },
        is_fused: true,
        has_own_code: true,
        spellings: &[["su", "longrope"], ["yarn", "longrope"]],
        ..LLAMA
    },
    Family {
        name: "smollm3",
        classes: &["SmolLM3ForCausalLM", "SmolLM3Model"],
        keys: || {
            json!({
                "vocab_size": 128256, "hidden_size": 2048, "num_hidden_layers": 36, "num_attention_heads": 16,
                "num_key_value_heads": 4, "max_position_embeddings": 32768, "pad_token_id": 128004,
                "tie_word_embeddings": true, "rope_theta": 2e6, "attention_bias": false, "mlp_bias": false,
                "use_sliding_window": false, "sliding_window": null, "layer_types": null,
                "no_rope_layers": null, "no_rope_layer_interval": 4,
            })
        },
        windows: Windows::WithoutRope,
        ..LLAMA
    },
    Family {
        name: "olmo2",
        classes: &["Olmo2ForCausalLM", "Olmo2Model"],
        keys: || json!({ "vocab_size": 50304, "pad_token_id": 1, "rms_norm_eps": 1e-5, "attention_bias": false }),
        norms: Norms::After,
        head_norms: Some(HeadNorms::AllHeads),
        ..LLAMA
    },
    Family {
        name: "granite",
        classes: &["GraniteForCausalLM", "GraniteModel"],
        keys: || {
            json!({
                "attention_bias": false, "mlp_bias": false, "embedding_multiplier": 1, "attention_multiplier": 1,
                "residual_multiplier": 1, "logits_scaling": 1,
            })
        },
        ..LLAMA
    },
];

impl Family {
    /// Exactly the keys that it reads: from a config, or else its defaults. A null stays one.
    pub fn keys_in(&self, config: &Json) -> Json {
        let defaults =
            [common_keys(), (self.keys)()].into_iter().flat_map(|keys| keys.as_object().cloned());
        let fields = defaults.flatten().map(|(key, usual)| {
            let value = config.fields.get(&key).cloned().unwrap_or(usual);
            (key, value)
        });
        Json { place: config.place.clone(), fields: fields.collect() }
    }

    /// What a value in one of its configs means.
    pub fn meaning<'a>(&self, word: &'a str) -> &'a str {
        self.spellings.iter().find(|pair| pair[0] == word).map_or(word, |pair| pair[1])
    }
}
