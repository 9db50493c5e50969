//! LoRA (Hu and others, 2021), as `peft` does it: a frozen layer gains `alpha / rank · B · A`.

use super::config::Kind;
use super::folder::Json;
use crate::failure::Failure;
use crate::settings::Settings;
use serde_json::json;
use std::num::NonZeroUsize;
use sternwheel::{Init, Linear, Tensor, Value};

/// What `peft` puts before a parameter's name in an adapter's file.
pub const PREFIX: &str = "base_model.model.";

const MAX_RANK: usize = 4096;

pub struct Lora {
    rank: usize,
    alpha: f64,
    /// The ends of the names of the layers to adapt. Empty until the kind's defaults are known.
    targets: Vec<String>,
}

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

impl Lora {
    pub fn read(settings: &mut Settings) -> Result<Option<Self>, Failure> {
        let Some(rank) = settings.get("model.lora_rank")?.map(NonZeroUsize::get) else {
            let stray = ["model.lora_alpha", "model.lora_targets", "output.adapter_dir"]
                .into_iter()
                .find(|key| settings.has(key));
            return stray
                .map_or(Ok(None), |key| Err(settings.blame(key, "it needs `model.lora_rank`")));
        };
        if rank > MAX_RANK {
            return Err(settings.blame("model.lora_rank", format!("the limit is {MAX_RANK}")));
        }
        let alpha = settings.get("model.lora_alpha")?.unwrap_or(rank as f64);
        if !(alpha as f32).is_normal() || alpha < 0.0 {
            return Err(settings.blame("model.lora_alpha", "it must be finite and above 0"));
        }
        match settings.get::<Vec<String>>("model.lora_targets")? {
            Some(targets) if targets.is_empty() => {
                Err(settings.blame("model.lora_targets", "it is empty"))
            }
            targets => Ok(Some(Self { rank, alpha, targets: targets.unwrap_or_default() })),
        }
    }

    /// Takes the default targets of `peft`, unless some were given.
    pub fn for_kind(mut self, kind: Kind) -> Self {
        if self.targets.is_empty() {
            let usual: &[&str] =
                if kind == Kind::Gpt2 { &["c_attn"] } else { &["q_proj", "v_proj"] };
            self.targets = usual.iter().map(|&name| name.into()).collect();
        }
        self
    }

    pub fn adapts(&self, layer: &str) -> bool {
        self.targets.iter().any(|target| ends_in(layer, target))
    }

    /// A target that adapts no layer of a model with these parameters.
    pub fn idle_target(&self, parameters: &[&str]) -> Option<&String> {
        let layers = || parameters.iter().filter_map(|name| name.strip_suffix(".lora_A.weight"));
        self.targets.iter().find(|target| !layers().any(|layer| ends_in(layer, target)))
    }

    /// What to add to a layer's result. It starts as zero.
    pub fn change<'a>(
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

    pub fn scale(&self) -> f32 {
        (self.alpha / self.rank as f64) as f32
    }

    /// Its `adapter_config.json`.
    pub fn exported(&self, kind: Kind, base: &str, revision: Option<&str>) -> serde_json::Value {
        json!({
            "peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base, "revision": revision,
            "r": self.rank, "lora_alpha": self.alpha, "target_modules": self.targets,
            "fan_in_fan_out": kind == Kind::Gpt2, "lora_dropout": 0.0, "bias": "none", "inference_mode": true,
        })
    }
}

/// Whether an `adapter_config.json` is one that [`Lora::exported`] made. `peft` writes many more keys.
pub fn is_exported(config: &Json) -> bool {
    let own = Lora { rank: 1, alpha: 1.0, targets: Vec::new() }.exported(Kind::Llama, "", None);
    let has_key = |key: &&String| *key != "revision";
    own.as_object()
        .is_some_and(|own| own.keys().filter(has_key).eq(config.fields.keys().filter(has_key)))
}

/// What an `adapter_config.json` multiplies `B · A` by.
pub fn stored_scale(config: &Json) -> Result<f32, Failure> {
    config.only(json!({
        "peft_type": "LORA", "use_rslora": false, "use_dora": false, "rank_pattern": {}, "alpha_pattern": {},
        "layer_replication": null, "alora_invocation_tokens": null, "modules_to_save": [], "bias": "none",
        "lora_bias": false, "trainable_token_indices": null, "target_parameters": [], "use_qalora": false,
    }))?;
    let starts = config.value("init_lora_weights");
    // The other ways of starting also change the base weights.
    if starts.is_some_and(|own| own.is_string() && own != "gaussian") {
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
