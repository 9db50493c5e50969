//! LoRA (Hu and others, 2021), as `peft` does it: a frozen layer gains `alpha / rank · B · A`.

use super::config::{Config, Kind};
use super::folder::Json;
use crate::{Error, Init, Linear, Result, Tensor, Value};
use serde_json::json;

/// What `peft` puts before a parameter's name in an adapter's file.
pub const PREFIX: &str = "base_model.model.";

const MAX_RANK: usize = 4096;
/// The target that stands for every dense layer but the head.
const ALL_LINEAR: &str = "all-linear";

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
    pub(super) rank: usize,
    // Each is None until it is given, or taken from the model or from an adapter.
    pub(super) alpha: Option<f64>,
    pub(super) targets: Option<Vec<String>>,
    pub(super) dropout: Option<f32>,
}

impl Lora {
    /// With `alpha` equal to the rank, on the layers that `peft` adapts by default.
    pub fn new(rank: usize) -> Self {
        Self { rank, alpha: None, targets: None, dropout: None }
    }

    /// The adapter's result is multiplied by `alpha / rank`.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha: Some(alpha), ..self }
    }

    /// The share of its input that the adapter drops in training. The default is none.
    pub fn dropout(self, share: f32) -> Self {
        Self { dropout: Some(share), ..self }
    }

    /// The ends of the names of the layers to adapt, such as `q_proj`, or `all-linear` for all but the head.
    pub fn targets(self, layers: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { targets: Some(layers.into_iter().map(Into::into).collect()), ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        let (name, cause) = match self {
            Self { rank: 0, .. } => ("lora_rank", "it must be at least 1".into()),
            _ if self.rank > MAX_RANK => ("lora_rank", format!("the limit is {MAX_RANK}")),
            &Self { alpha: Some(alpha), .. } if !(alpha as f32).is_normal() || alpha < 0.0 => {
                ("lora_alpha", "it must be finite and above 0".into())
            }
            _ if self.targets == Some(Vec::new()) => ("lora_targets", "it is empty".into()),
            Self { dropout: Some(share), .. } if !(0.0..1.0).contains(share) => {
                ("lora_dropout", "it must be at least 0 and below 1".into())
            }
            _ => return Ok(()),
        };
        Err(Error::Setting { name, cause })
    }

    /// With targets that are ends of this model's layers. The default ones are those of `peft`.
    pub(super) fn fitted_to(self, config: &Config) -> Result<Self> {
        let (parts, usual) = config.dense_parts();
        let ends = |parts: &[&'static str]| {
            let mut ends = Vec::from_iter(parts.iter().filter_map(|part| part.rsplit('.').next()));
            ends.sort();
            ends.dedup();
            ends
        };
        let Some(targets) = &self.targets else { return Ok(self.targets(ends(&parts[..usual]))) };
        if targets == &[ALL_LINEAR] {
            return Ok(self.targets(ends(parts)));
        }
        let is_idle =
            |target: &&String| !config.dense_layers().any(|layer| ends_in(&layer, target));
        let Some(target) = targets.iter().find(is_idle) else { return Ok(self) };
        let cause = format!(
            "no dense layer's name ends in `{target}`; there are {}",
            ends(parts).join(", ")
        );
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
        let narrow = x.dropout(self.dropout.unwrap_or(0.0)).linear(
            &format!("{layer}.lora_A"),
            factor(self.rank, Init::Uniform((inputs as f32).sqrt().recip())),
        );
        (narrow * self.scale())
            .linear(&format!("{layer}.lora_B"), factor(outputs, Init::Constant(0.0)))
    }

    pub(crate) fn scale(&self) -> f32 {
        (self.own_alpha() / self.rank as f64) as f32
    }

    fn own_alpha(&self) -> f64 {
        self.alpha.unwrap_or(self.rank as f64)
    }

    /// Its `adapter_config.json`.
    pub(crate) fn exported(
        &self,
        kind: Kind,
        base: &str,
        revision: Option<&str>,
    ) -> serde_json::Value {
        // By its digits, so that 0.05 is not written as 0.05000000074505806.
        let dropout: f64 = self.dropout.unwrap_or(0.0).to_string().parse().expect("it is a number");
        json!({
            "peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base, "revision": revision,
            "r": self.rank, "lora_alpha": self.own_alpha(), "target_modules": self.targets,
            "fan_in_fan_out": kind == Kind::Gpt2, "lora_dropout": dropout, "bias": "none", "inference_mode": true,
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
