//! What the processes of a job compare when they meet.

use crate::{Program, Strategy};
use serde::Serialize;
use sternwheel_runtime::schedule::Schedule;
use sternwheel_runtime::{Hardware, Layout, Terms};
use sternwheel_stages::{Objective, UpdatePlan};
use xxhash_rust::xxh3::xxh3_64;

/// A value as the ranks compare it, and as a message shows it.
fn text(value: impl Serialize) -> String {
    let json = serde_json::to_string(&value).expect("it is plain data");
    serde_json::from_str(&json).unwrap_or(json)
}

/// For what is too long to show.
pub fn digest(value: impl Serialize) -> String {
    format!("{:016x}", xxh3_64(text(value).as_bytes()))
}

fn hash(value: impl Serialize) -> String {
    format!("hash {}", digest(value))
}

/// What any program runs with.
pub struct Agreed<'a> {
    pub source: &'a Program,
    pub strategy: &'a Strategy,
    pub layout: &'a Layout,
    pub plan: &'a UpdatePlan,
    /// Those that may run.
    pub schedules: &'a [Schedule],
    pub hardware: &'a Hardware,
}

impl Agreed<'_> {
    /// Those that explain a difference best come first. `structure` is a title, and all that the sections do.
    pub fn terms(self, objective: &Objective, structure: (&str, impl Serialize)) -> Terms {
        let Self { source, strategy, layout, plan, schedules, hardware } = self;
        let program = &source.forward;
        let device = if let Hardware::Cuda { allows_tf32, .. } = hardware {
            format!("cuda, with allow_tf32 {allows_tf32}")
        } else {
            "cpu".into()
        };
        let settings = [
            ("sternwheel's version", env!("CARGO_PKG_VERSION").into()),
            ("the device", device),
            ("stages", layout.stages.to_string()),
            ("microbatches", text(layout.microbatches)),
            (
                "the schedule",
                if strategy.is_auto() { "auto".into() } else { schedules[0].to_string() },
            ),
            ("the schedule's table", hash(schedules)),
            ("what the planner is told", text(strategy.needs_plan().then_some(strategy.planning))),
            ("tracing", layout.is_traced.to_string()),
            ("the precision", text(strategy.precision)),
            ("recompute", text(strategy.recompute)),
            ("the seed", source.seed.to_string()),
            ("the learning rate", text(&plan.rate)),
            ("clip_norm", text(plan.clip_norm)),
            ("loss scaling", text(plan.loss_scaling)),
            ("the reduction", text(plan.reduction)),
            ("skip_unused", plan.skips_unused.to_string()),
        ];
        let parameters = program
            .parameters()
            .map(|(_, value)| (format!("`{}`", value.name), value.ty.to_string()));
        let updates = plan.parameters.iter().map(|entry| {
            (
                format!("the update of `{}`", entry.name),
                format!("{} over {}", text(entry.update), text(entry.wire)),
            )
        });
        let sources = program.parameters().map(|(_, value)| value.source);
        let rest = [
            ("the initialisers", hash(Vec::from_iter(sources))),
            ("the loss", text(&objective.loss.parts)),
            ("what its sums count", text((&objective.terms, &objective.metrics))),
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
