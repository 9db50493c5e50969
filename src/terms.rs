//! What the processes of a job compare when they meet.

use crate::{Program, Strategy};
use sha2::{Digest, Sha256};
use sternwheel_runtime::schedule::Schedule;
use sternwheel_runtime::{Hardware, Layout, Terms};
use sternwheel_stages::{Objective, UpdatePlan};

/// For what is too long to show.
pub fn digest(text: String) -> String {
    String::from_iter(Sha256::digest(text)[..8].iter().map(|byte| format!("{byte:02x}")))
}

/// What any program runs with.
pub struct Job<'a> {
    pub source: &'a Program,
    pub strategy: &'a Strategy,
    pub layout: &'a Layout,
    pub plan: &'a UpdatePlan,
    /// Those that may run.
    pub schedules: &'a [Schedule],
    pub hardware: &'a Hardware,
}

impl Job<'_> {
    /// Those that explain a difference best come first. `structure` is a title, and all that the sections do.
    pub fn terms(self, objective: &Objective, structure: (&str, String)) -> Terms {
        let Self { source, strategy, layout, plan, schedules, hardware } = self;
        let program = &source.forward;
        let hash = |text| format!("hash {}", digest(text));
        let device = if let Hardware::Cuda { allows_tf32, .. } = hardware {
            format!("cuda, with allow_tf32 {allows_tf32}")
        } else {
            "cpu".into()
        };
        let settings = [
            ("sternwheel's version", env!("CARGO_PKG_VERSION").into()),
            ("the device", device),
            ("stages", layout.stages.to_string()),
            ("microbatches", format!("{:?}", layout.microbatches)),
            (
                "the schedule",
                if strategy.is_auto() { "auto".into() } else { schedules[0].to_string() },
            ),
            ("the schedule's table", hash(format!("{schedules:?}"))),
            (
                "what the planner is told",
                format!("{:?}", strategy.needs_plan().then_some(strategy.planning)),
            ),
            ("tracing", layout.is_traced.to_string()),
            ("the precision", format!("{:?}", strategy.precision)),
            ("recompute", format!("{:?}", strategy.recompute)),
            ("the seed", source.seed.to_string()),
            ("the learning rate", format!("{:?}", plan.rate)),
            ("clip_norm", format!("{:?}", plan.clip_norm)),
            ("loss scaling", format!("{:?}", plan.loss_scaling)),
            ("the reduction", format!("{:?}", plan.reduction)),
        ];
        let parameters = program
            .parameters()
            .map(|(_, value)| (format!("`{}`", value.name), value.ty.to_string()));
        let updates = plan.parameters.iter().map(|own| {
            (
                format!("the update of `{}`", own.name),
                format!("{:?} over {:?}", own.update, own.wire),
            )
        });
        let sources = program.parameters().map(|(_, value)| value.source);
        let rest = [
            ("the initialisers", hash(format!("{:?}", Vec::from_iter(sources)))),
            ("the loss", format!("{:?}", objective.loss.parts)),
            (structure.0, hash(structure.1)),
        ];
        let named = |(name, value): (&str, String)| (name.to_owned(), value);
        settings
            .into_iter()
            .map(named)
            .chain(parameters)
            .chain(updates)
            .chain(rest.map(named))
            .collect()
    }
}
