//! A job's `optimizer` table.

use crate::job::settings::{Settings, apply};
use crate::optimizer::{Kind, USUAL_BETAS, USUAL_MOMENTUM};
use crate::{Error, LossScaling, Optimizer, Result};
use serde::Deserialize;

pub const KEYS: &str = "
    optimizer.kind optimizer.lr optimizer.momentum optimizer.nesterov optimizer.betas
    optimizer.epsilon optimizer.weight_decay optimizer.clip_norm optimizer.lr_schedule
    optimizer.boundaries optimizer.rates optimizer.initial_accumulator optimizer.no_decay
    optimizer.freeze optimizer.loss_scale optimizer.warmup_steps optimizer.decay_steps
    optimizer.final_lr optimizer.warmup_share";

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum RateSchedule {
    Constant,
    Piecewise,
    Cosine,
    Linear,
}

/// Keys that are read only with some other setting, and that setting.
const DEPENDENT: [([&str; 2], &str); 3] = [
    (["optimizer.momentum", "optimizer.nesterov"], "`kind` is \"momentum\""),
    (["optimizer.boundaries", "optimizer.rates"], "`lr_schedule` is \"piecewise\""),
    (["optimizer.decay_steps", "optimizer.final_lr"], "`lr_schedule` is \"cosine\" or \"linear\""),
];

/// A fall of the rate, which lasts as long as the job unless it says otherwise.
struct Decline {
    curve: fn(Optimizer, u64, f64) -> Optimizer,
    steps: Option<u64>,
    last: f64,
}

pub struct OptimizerSpec {
    optimizer: Optimizer,
    rate: f64,
    kind: Kind,
    /// In steps, and as a share of the job's. At most one is above 0.
    warm_up: (u64, f64),
    decline: Option<Decline>,
    /// Patterns, which the model may add to.
    pub frozen: Vec<String>,
}

impl OptimizerSpec {
    pub fn read(settings: &mut Settings) -> Result<Self> {
        let kind = settings.require("optimizer.kind")?;
        let rate = read_rate(settings, kind)?;
        let mut optimizer = read_rule(settings, kind, rate)?;
        apply!(settings, optimizer,
            "optimizer.weight_decay" => Optimizer::weight_decay,
            "optimizer.no_decay" => |rule: Optimizer, patterns: Vec<String>| rule.no_decay(patterns),
            "optimizer.clip_norm" => Optimizer::clip_norm,
            "optimizer.loss_scale" => |rule: Optimizer, initial| rule.loss_scaling(LossScaling::new(initial)),
        );
        let warm_up = (
            settings.get("optimizer.warmup_steps")?.unwrap_or(0),
            settings.share("optimizer.warmup_share")?.unwrap_or(0.0),
        );
        let schedule = settings.get("optimizer.lr_schedule")?.unwrap_or(RateSchedule::Constant);
        let mut read_decline = |curve| {
            let (steps, last) =
                (settings.get("optimizer.decay_steps")?, settings.get("optimizer.final_lr")?);
            Ok::<_, Error>(Some(Decline { curve, steps, last: last.unwrap_or(0.0) }))
        };
        let decline = match schedule {
            RateSchedule::Constant => None,
            RateSchedule::Cosine => read_decline(Optimizer::cosine)?,
            RateSchedule::Linear => read_decline(Optimizer::linear)?,
            RateSchedule::Piecewise => {
                optimizer = optimizer.piecewise(read_changes(settings)?);
                None
            }
        };
        let frozen = settings.get("optimizer.freeze")?.unwrap_or_default();
        for (keys, needed) in DEPENDENT {
            if let Some(key) = keys.into_iter().find(|key| settings.is_unused(key)) {
                return Err(settings.blame(key, format!("it has no effect unless {needed}")));
            }
        }
        Ok(Self { optimizer, kind, rate, warm_up, decline, frozen })
    }

    /// A key as checkpoints record it. A default reads the same whether or not it is written.
    pub fn spell(&self, settings: &Settings, key: &str) -> String {
        let usual = match key {
            "optimizer.lr" => return self.rate.to_string(),
            "optimizer.lr_schedule" => "constant".into(),
            "optimizer.momentum" => USUAL_MOMENTUM.to_string(),
            "optimizer.betas" => format!("[{}, {}]", USUAL_BETAS[0], USUAL_BETAS[1]),
            "optimizer.epsilon" => self.kind.usual_epsilon().to_string(),
            "optimizer.weight_decay" => self.kind.usual_decay().to_string(),
            "optimizer.warmup_steps"
            | "optimizer.warmup_share"
            | "optimizer.final_lr"
            | "optimizer.initial_accumulator" => "0".into(),
            "optimizer.nesterov" => "false".into(),
            _ => "not set".into(),
        };
        settings.text(key).unwrap_or(usual)
    }

    /// How many tensors of state each trained weight has.
    pub fn states(&self) -> usize {
        self.optimizer.rule().map_or(0, |rule| rule.state().len())
    }

    /// The optimizer for a job of this many steps.
    pub fn build(&self, job_steps: u64) -> Optimizer {
        let warm_up = self.warm_up.0.max((self.warm_up.1 * job_steps as f64).ceil() as u64);
        let optimizer = self.optimizer.clone().warm_up(warm_up);
        match self.decline {
            Some(Decline { curve, steps, last }) => {
                // A trial run that ends within the warm-up is the start of the whole job.
                let job_steps = job_steps.max(warm_up.saturating_add(1));
                curve(optimizer, steps.unwrap_or(job_steps), last)
            }
            None => optimizer,
        }
    }
}

fn read_rate(settings: &mut Settings, kind: Kind) -> Result<f64> {
    let usual = match (
        kind,
        settings.has("model.pretrained"),
        settings.has("model.lora_rank") || settings.has("output.adapter_dir"),
    ) {
        // Paddle has a default rate for every rule but this one.
        (Kind::Adagrad, ..) => return settings.require("optimizer.lr"),
        // Adam moves every weight by about the rate, and a few steps of Paddle's wreck a trained model.
        (Kind::Adam | Kind::AdamW, true, false) => 2e-5,
        (Kind::Adam | Kind::AdamW, true, true) => 2e-4,
        _ => 0.001,
    };
    Ok(settings.get("optimizer.lr")?.unwrap_or(usual))
}

fn read_rule(settings: &mut Settings, kind: Kind, rate: f64) -> Result<Optimizer> {
    let mut optimizer = Optimizer::new(kind, rate);
    if kind == Kind::Momentum {
        optimizer.momentum = settings.get("optimizer.momentum")?.unwrap_or(USUAL_MOMENTUM);
        if settings.get("optimizer.nesterov")? == Some(true) {
            optimizer = optimizer.nesterov();
        }
    }
    if let Some(betas) = settings.get::<Vec<f64>>("optimizer.betas")? {
        let [first, second] = betas[..] else {
            return Err(settings.blame("optimizer.betas", "it must be a list of two numbers"));
        };
        optimizer = optimizer.betas(first, second);
    }
    apply!(settings, optimizer,
            "optimizer.epsilon" => Optimizer::epsilon,
            "optimizer.initial_accumulator" => Optimizer::initial_accumulator,
    );
    let decays =
        kind.usual_decay() > 0.0 || settings.get::<f64>("optimizer.weight_decay")?.is_some();
    if !decays && settings.get::<Vec<String>>("optimizer.no_decay")?.is_some() {
        return Err(settings.blame("optimizer.no_decay", "it has no effect without `weight_decay`"));
    }
    Ok(optimizer)
}

fn read_changes(settings: &mut Settings) -> Result<Vec<(u64, f64)>> {
    let boundaries: Vec<u64> = settings.require("optimizer.boundaries")?;
    let rates: Vec<f64> = settings.require("optimizer.rates")?;
    if rates.len() != boundaries.len() {
        let cause = format!(
            "it needs one rate for each of the {} boundaries; `lr` is the rate before the first",
            boundaries.len()
        );
        return Err(settings.blame("optimizer.rates", cause));
    }
    Ok(boundaries.into_iter().zip(rates).collect())
}
