//! `eval`, `inspect`, `plan`, `preview` and `init`. Most return what goes to standard output.

use crate::base::Base;
use crate::failure::{Cause, Failure};
use crate::job::{Job, Spoilt};
use crate::log::{Event, perplexity};
use crate::{checkpoint, facts, note, outputs, presets, ranks};
use serde::Serialize;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::Path;
use sternwheel::{Evaluation, Op};

pub fn describe(evaluation: &Evaluation) -> String {
    let accuracy = evaluation.metrics.get("accuracy");
    let accuracy =
        accuracy.map_or(String::new(), |share| format!(", accuracy {:.2}%", 100.0 * share));
    let perplexity =
        perplexity(evaluation).map_or(String::new(), |own| format!(", perplexity {own:.2}"));
    format!(
        "Held-out loss {:.4}{accuracy}{perplexity} on {} samples",
        evaluation.loss, evaluation.samples
    )
}

pub fn eval(job: &Job, json: bool) -> Result<String, Failure> {
    let missing =
        || job.settings.blame("data.eval_path", "it is missing, so there is no held-out data");
    let samples = job.held_out()?.ok_or_else(missing)?;
    let program = job.program(Some(&samples.dataset))?;
    let data = job.check(&program, &samples, false).map(|_| samples.dataset)?;
    let saved = job.final_weights.as_deref().filter(|path| path.exists());
    let exported =
        job.exports.iter().find(|(export, folder)| folder.join(export.weights_file()).exists());
    let checkpoints = job.checkpoint.dir.as_deref().filter(|dir| checkpoint::is_at(dir));
    let weights = job
        .initial_weights
        .as_deref()
        .or(checkpoints)
        .or(saved)
        .or(exported.map(|(_, folder)| folder.as_path()));
    let base = Base::open(&job.model, &program, weights)?;
    let mut trainer = job.start(&program, &data, Some(&base))?;
    if trainer.on_any_rank(trainer.rank() > 0)? {
        let weights = (facts::BASE, base.checksum(&program)?);
        ranks::check_same(&mut trainer, job.model.facts().into_iter().chain([weights]))?;
    }
    let batches = data.batches(job.data.batch_size);
    trainer.check(&batches).map_err(|error| job.explain(error))?;
    job.data.announce();
    match weights {
        Some(path) => note(format_args!("Evaluating the weights in {path:?}")),
        None if job.model.language().is_some_and(|own| own.is_pretrained()) => {
            note("Evaluating the pretrained weights")
        }
        None => note("Evaluating untrained weights; set `model.weights` to a file of trained ones"),
    }
    let evaluation = trainer.evaluate(batches)?;
    if !evaluation.loss.is_finite() {
        return Err(job.not_finite(&data, None, Spoilt::HeldOutLoss));
    }
    Ok(if json { Event::eval(None, &evaluation).line() } else { describe(&evaluation) })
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

pub fn inspect(job: &Job, json: bool) -> Result<String, Failure> {
    let listing = job.listing(job.shaping_data()?.as_ref())?;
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

pub fn plan(job: &Job, json: bool, svg: Option<&Path>) -> Result<String, Failure> {
    if let Some(path) = svg {
        outputs::check_alone(job, path).map_err(|cause| {
            Failure::Job(format!("--svg: cannot write {}: {cause}", path.display()))
        })?;
    }
    let plan = job.plan()?;
    if let Some(path) = svg {
        outputs::keep_if_foreign(path, outputs::SVG)
            .map_err(|cause| Failure::cannot_write(path, cause))?;
        outputs::write_whole(path, plan.svg().as_bytes())?;
    }
    let is_plain = std::env::var_os("NO_COLOR").is_some_and(|own| !own.is_empty());
    Ok(match json {
        true => plan.json(),
        false if is_plain || !std::io::stdout().is_terminal() => plan.to_string(),
        false => format!("{plan:#}"),
    })
}

pub fn preview(job: &Job, count: Option<usize>, json: bool) -> Result<(), Failure> {
    let refusal = || job.settings.blame("model.kind", "`preview` shows a language model's tokens");
    let language = job.model.language().ok_or_else(refusal)?;
    let (path, mut out) = (job.data.training_path()?, BufWriter::new(io::stdout().lock()));
    let corpus = job.data.corpus(path, language)?;
    let mut write = || -> Result<(), Cause> {
        language.preview(&corpus, count, json, &mut out)?;
        for line in corpus.describe(path) {
            if json { note(line) } else { writeln!(out, "{line}")? }
        }
        Ok(out.flush()?)
    };
    write().or_else(|cause| match cause.downcast_ref().map(io::Error::kind) {
        Some(io::ErrorKind::BrokenPipe) => Ok(()),
        _ => Err(Failure::Run(format!("cannot write the preview: {cause}"))),
    })
}

pub fn init(preset: &str) -> Result<String, Failure> {
    let unknown = || {
        Failure::Job(format!(
            "there is no preset `{preset}`; the presets are: {}",
            presets::names()
        ))
    };
    presets::find(preset).map(Into::into).ok_or_else(unknown)
}
