//! The commands that call a job, and return what goes to standard output.

use crate::progress::{Progress, describe};
use serde::Serialize;
use std::io::IsTerminal;
use std::path::Path;
use sternwheel::job::{self, Job};
use sternwheel::{Op, Result};

pub fn train(job: &Job) -> Result<String> {
    let progress = Progress::default();
    let outcome = job.train(&progress)?;
    if let Some(weights) = outcome.already_trained {
        return Ok(format!("Trained no steps: {weights:?} is this job's result already"));
    }
    let mut lines = progress.summary();
    lines.extend(outcome.evaluation.as_ref().map(describe));
    let saved = [
        ("Adapter", outcome.adapter_dir),
        ("Weights", outcome.weights),
        ("Model", outcome.model_dir),
    ];
    for (what, path) in saved {
        lines.extend(path.map(|path| format!("{what} saved in {path:?}")));
    }
    for (place, aside) in outcome.set_aside {
        lines.push(format!("What was in {place:?} is kept in {aside:?}"));
    }
    Ok(lines.join("\n"))
}

pub fn eval(job: &Job, json: bool) -> Result<String> {
    job.evaluate().map(|found| if json { job::log_line(&found) } else { describe(&found) })
}

#[derive(Serialize)]
struct OpJson<'a> {
    #[serde(rename = "type")]
    kind: &'a str,
    role: String,
    section: usize,
    stage: usize,
    inputs: &'a [String],
    outputs: &'a [String],
}

pub fn inspect(job: &Job, json: bool) -> Result<String> {
    let listing = job.inspect()?;
    if !json {
        return Ok(listing.to_string());
    }
    let line = |op: &Op| {
        let &Op { ref kind, section, stage, ref inputs, ref outputs, .. } = op;
        let op = OpJson { kind, role: op.role.to_string(), section, stage, inputs, outputs };
        serde_json::to_string(&op).expect("an op is plain data")
    };
    Ok(format!("{{\"ops\":[{}]}}", listing.ops().iter().map(line).collect::<Vec<_>>().join(",")))
}

pub fn plan(job: &Job, json: bool, svg: Option<&Path>) -> Result<String> {
    let plan = job.plan(svg)?;
    let is_plain = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
    Ok(match json {
        true => plan.json(),
        false if is_plain || !std::io::stdout().is_terminal() => plan.to_string(),
        false => format!("{plan:#}"),
    })
}

pub fn export(checkpoint: &Path, folder: &Path) -> Result<String> {
    let outcome = job::export(checkpoint, folder)?;
    let asides =
        outcome.set_aside.iter().map(|(_, aside)| format!("\nWhat was there is kept in {aside:?}"));
    Ok(format!(
        "The model of step {} is saved in {folder:?}{}",
        outcome.steps,
        String::from_iter(asides)
    ))
}
