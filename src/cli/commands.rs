//! The commands that call a job, and return what goes to standard output.

use super::progress::{Progress, describe};
use std::io::IsTerminal;
use std::path::Path;
use sternwheel::Result;
use sternwheel::job::{self, Exporter, Job};

pub fn train(job: &Job) -> Result<String> {
    let progress = Progress::default();
    let outcome = job.train(&progress)?;
    if let Some(weights) = outcome.already_trained {
        return Ok(format!("Trained no steps: {weights:?} is this job's result already"));
    }
    let mut lines = progress.summary();
    if outcome.stopped_early {
        lines.push(format!(
            "Stopped after step {}, since the held-out loss no longer falls",
            outcome.steps
        ));
    }
    lines.extend(outcome.evaluation.as_ref().map(describe));
    lines.extend(outcome.best.map(|(step, loss)| {
        format!("The lowest was {loss:.4}, after step {step}, and that model is the result")
    }));
    let last = outcome.best.map(|best| best.1).or(outcome.evaluation.map(|last| last.loss));
    if let Some((first, last)) = outcome.first_loss.zip(last) {
        lines.push(format!(
            "Before training it was {first:.4}, so it has changed by {:+.4}",
            last - first
        ));
    }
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

pub fn inspect(job: &Job, json: bool) -> Result<String> {
    let listing = job.inspect()?;
    let ops = || serde_json::to_string(listing.ops()).expect("ops are plain data");
    Ok(if json { format!("{{\"ops\":{}}}", ops()) } else { listing.to_string() })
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

pub fn export(exporter: &Exporter, checkpoint: &Path, folder: &Path) -> Result<String> {
    let outcome = exporter.export(checkpoint, folder)?;
    let asides =
        outcome.set_aside.iter().map(|(_, aside)| format!("\nWhat was there is kept in {aside:?}"));
    Ok(format!(
        "The {} of step {} is saved in {folder:?}{}",
        if exporter.adapter { "adapter" } else { "model" },
        outcome.steps,
        String::from_iter(asides)
    ))
}
