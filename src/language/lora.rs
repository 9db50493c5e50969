//! LoRA (Hu and others, 2021), as `peft` does it: a frozen layer gains `alpha / rank · B · A`.

use super::config::Kind;
use super::folder::Json;
use crate::{Error, Init, Linear, Program, Result, Tensor, Value};
use serde_json::json;
use std::num::NonZeroUsize;

/// What `peft` puts before a parameter's name in an adapter's file.
pub const PREFIX: &str = "base_model.model.";

const MAX_RANK: usize = 4096;

pub fn is_lora(parameter: &str) -> bool {
    parameter.ends_with(".lora_A.weight") || parameter.ends_with(".lora_B.weight")
}

/// The names of A and B, for a weight that may have them.
pub fn factors_of(weight: &str) -> Option<[String; 2]> {
    let layer = weight.strip_suffix(".weight")?;
    Some(["A", "B"].map(|factor| format!("{layer}.lora_{factor}.weight")))
}

fn ends_in(layer: &str, target: &str) -> bool {
    layer.strip_suffix(target).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// A low-rank adapter on some of a model's dense layers.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Lora {
    rank: usize,
    alpha: f64,
    /// None until the model's kind is known, which has defaults.
    targets: Option<Vec<String>>,
}

impl Lora {
    /// With `alpha` equal to the rank, on the layers that `peft` adapts by default.
    pub fn new(rank: usize) -> Self {
        Self { rank, alpha: rank as f64, targets: None }
    }

    /// The adapter's result is multiplied by `alpha / rank`.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// The ends of the names of the layers to adapt, such as `q_proj`.
    pub fn targets(self, layers: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { targets: Some(layers.into_iter().map(Into::into).collect()), ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        let (name, cause) = match self {
            Self { rank: 0, .. } => ("lora_rank", "it must be at least 1".into()),
            _ if self.rank > MAX_RANK => ("lora_rank", format!("the limit is {MAX_RANK}")),
            _ if !(self.alpha as f32).is_normal() || self.alpha < 0.0 => {
                ("lora_alpha", "it must be finite and above 0".into())
            }
            _ if self.targets == Some(Vec::new()) => ("lora_targets", "it is empty".into()),
            _ => return Ok(()),
        };
        Err(Error::Setting { name, cause })
    }

    /// Takes the default targets of `peft`, unless some were given.
    pub(super) fn for_kind(self, kind: Kind) -> Self {
        match (&self.targets, kind) {
            (Some(_), _) => self,
            (None, Kind::Gpt2) => self.targets(["c_attn"]),
            (None, Kind::Llama) => self.targets(["q_proj", "v_proj"]),
        }
    }

    /// Refuses a target that adapts no layer.
    pub(super) fn check_targets(&self, kind: Kind, program: &Program) -> Result<()> {
        let layers =
            || program.parameters().filter_map(|(name, _)| name.strip_suffix(".lora_A.weight"));
        let is_idle = |target: &&String| !layers().any(|layer| ends_in(layer, target));
        let Some(target) = self.targets.iter().flatten().find(is_idle) else { return Ok(()) };
        let layers = match kind {
            Kind::Gpt2 => "c_attn, c_proj and c_fc",
            Kind::Llama => "q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj and down_proj",
        };
        let cause = format!("no dense layer's name ends in `{target}`; there are {layers}");
        Err(Error::setting("lora_targets", cause))
    }

    pub(crate) fn adapts(&self, layer: &str) -> bool {
        self.targets.iter().flatten().any(|target| ends_in(layer, target))
    }

    /// What to add to a layer's result. It starts as zero.
    pub(crate) fn change<'a>(
        &self,
        x: Value<'a>,
        layer: &str,
        [inputs, outputs]: [usize; 2],
    ) -> Value<'a> {
        let factor = |outputs, init| Linear::new(outputs).init(init).bias(None);
        let narrow = x.linear(
            &format!("{layer}.lora_A"),
            factor(self.rank, Init::Uniform((inputs as f32).sqrt().recip())),
        );
        (narrow * self.scale())
            .linear(&format!("{layer}.lora_B"), factor(outputs, Init::Constant(0.0)))
    }

    pub(crate) fn scale(&self) -> f32 {
        (self.alpha / self.rank as f64) as f32
    }

    /// Its `adapter_config.json`.
    pub(crate) fn exported(
        &self,
        kind: Kind,
        base: &str,
        revision: Option<&str>,
    ) -> serde_json::Value {
        json!({
            "peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base, "revision": revision,
            "r": self.rank, "lora_alpha": self.alpha, "target_modules": self.targets,
            "fan_in_fan_out": kind == Kind::Gpt2, "lora_dropout": 0.0, "bias": "none", "inference_mode": true,
        })
    }
}

/// Whether an `adapter_config.json` is one that [`Lora::exported`] made. `peft` writes many more keys.
pub fn is_exported(config: &Json) -> bool {
    let own = Lora::new(1).exported(Kind::Llama, "", None);
    let has_key = |key: &&String| *key != "revision";
    own.as_object()
        .is_some_and(|ours| ours.keys().filter(has_key).eq(config.fields.keys().filter(has_key)))
}

/// What an `adapter_config.json` multiplies `B · A` by.
pub fn stored_scale(config: &Json) -> Result<f32> {
    config.only(json!({
        "peft_type": "LORA", "use_rslora": false, "use_dora": false, "rank_pattern": {}, "alpha_pattern": {},
        "layer_replication": null, "alora_invocation_tokens": null, "modules_to_save": [], "bias": "none",
        "lora_bias": false, "trainable_token_indices": null, "target_parameters": [], "use_qalora": false,
    }))?;
    let starts = config.value("init_lora_weights");
    // The other ways of starting also change the base weights.
    if starts.is_some_and(|way| way.is_string() && way != "gaussian") {
        return Err(config.unimplemented("init_lora_weights"));
    }
    let rank = config.get("r")?.map_or(8, NonZeroUsize::get);
    Ok(config.get::<f32>("lora_alpha")?.unwrap_or(8.0) / rank as f32)
}

/// Adds `scale · B · A` to a weight of `[outputs, inputs]`. All are `f32`.
pub fn merge(
    name: &str,
    weight: &mut Tensor,
    [a, b]: [&Tensor; 2],
    scale: f32,
) -> Result<(), String> {
    let (rank, inputs) = match (a.shape(), b.shape()) {
        (&[rank, inputs], &[outputs, same])
            if rank == same && !a.is_empty() && weight.shape() == [outputs, inputs] =>
        {
            (rank, inputs)
        }
        (a, b) => {
            return Err(format!(
                "LoRA factors of {a:?} and {b:?} do not fit `{name}`, of {:?}",
                weight.shape()
            ));
        }
    };
    let mut change = vec![0.0f32; inputs];
    for (row, shares) in
        weight.as_mut_slice::<f32>().chunks_mut(inputs).zip(b.as_slice::<f32>().chunks(rank))
    {
        change.fill(0.0);
        for (share, terms) in shares.iter().zip(a.as_slice::<f32>().chunks(inputs)) {
            change.iter_mut().zip(terms).for_each(|(total, term)| *total += share * term);
        }
        row.iter_mut().zip(&change).for_each(|(weight, change)| *weight += scale * change);
    }
    Ok(())
}
