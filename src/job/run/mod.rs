//! A job's training. Everything that can be checked is, before step 1 and before the log is opened.
//!
//! It may import anything else in `job`.

mod autosave;
mod checkpointing;
mod identity;
mod record;
mod restart;
mod steps;

use super::base::Base;
use super::log::{Event, Log};
use super::spec::Spec;
use super::tables::data::Samples;
use super::{Observer, Outcome, outputs, ranks};
use crate::files::export::Export;
use crate::files::facts::{self, Fact};
use crate::files::output::Output;
use crate::files::place::Place;
use crate::observe::timeline::amount;
use crate::{Checkpoint, Checkpoints, Error, Program, Result, Trainer};
use autosave::RunFolder;
use checkpointing::Checkpointing;
use identity::Identity;
use record::Record;
use restart::Receipt;
use std::path::{Path, PathBuf};
use steps::Steps;

/// Whether the machine has room for a checkpoint's copy. It refuses a job that names checkpoints if it has not.
fn has_room(job: &Spec, program: &Program, training: &Samples) -> Result<bool> {
    let world = sternwheel_runtime::World::read(&sternwheel_runtime::environment);
    let copy = job.checkpoint_bytes(program) / world.map_or(1, |world| world.size as u64);
    match job.check(program, training, true)? {
        spare if copy > spare && job.checkpoint.dir.is_some() => Err(Error::invalid(format!(
            "saving needs {} of memory beside training, and this machine has {} left; it would fit \
             with its stages on more machines, or with fewer weights to train",
            amount(copy as f64),
            amount(spare as f64)
        ))),
        spare => Ok(copy <= spare),
    }
}

/// The weights to start from. A job that resumes can do without them, unless it saves some of them or its
/// checkpoints lack some.
fn open_base<'a>(job: &'a Spec, program: &Program, resumes: bool) -> Result<Option<Base<'a>>> {
    let is_there = || match (&job.initial_weights, job.model.language()) {
        (Some(path), _) => Ok(path.exists()),
        (None, language) => language.map_or(Ok(true), |model| model.has_weights()),
    };
    let needs_base =
        || job.checkpoint.dir.iter().flat_map(Checkpoint::open).any(|newest| newest.omits_frozen());
    if resumes && !job.saves_from_base() && !is_there()? && !needs_base() {
        tracing::warn!(
            "the weights that the job started from are gone, so the checkpoint is not compared with them"
        );
        return Ok(None);
    }
    Base::open(&job.model, program, job.initial_weights.as_deref()).map(Some)
}

/// Goes on from the newest checkpoint in the job's folder, if it has any.
fn resume(
    job: &Spec,
    trainer: &mut Trainer,
    identity: &mut Identity,
    base: Option<&Base>,
    total: u64,
) -> Result<Option<Checkpoint>> {
    let Some(dir) = &job.checkpoint.dir else { return Ok(None) };
    let found = trainer.resume(&identity.to_resume(dir)).map_err(|error| match error {
        Error::Read { .. } | Error::Write { .. } | Error::Mismatch { .. } => {
            job.settings.blame("checkpoint.dir", error)
        }
        error => error,
    })?;
    let Some(checkpoint) = found else { return Ok(None) };
    // With no checksums to compare, LoRA's frozen weights still show which base it was.
    if let Some((language, stored)) = job.model.language().zip(base.and_then(Base::stored))
        && language.has_lora()
        && (identity.base.is_none() || checkpoint.fact(facts::BASE).is_none())
    {
        language.check_base(stored, &checkpoint)?;
    }
    identity.adopt(job, &checkpoint, total)?;
    tracing::info!("Resuming after step {}, from {:?}", checkpoint.step(), checkpoint.path());
    Ok(Some(checkpoint))
}

/// The results that the job names, with the one that is quickest to write first.
fn named_outputs(job: &Spec, identity: &Identity) -> Result<Vec<Output>> {
    let folders = |wanted| {
        let paths = job.output.exports.iter().filter(move |(export, _)| *export == wanted);
        paths.map(move |(_, path)| export_to(job, wanted, path, identity))
    };
    let file = job.output.weights.iter().map(|path| Ok(file_output(job, path.clone())));
    folders(Export::Adapter).chain(file).chain(folders(Export::Model)).collect()
}

fn export_to(job: &Spec, export: Export, path: &Path, identity: &Identity) -> Result<Output> {
    let model = job.model.language().expect("only they export");
    Ok(model
        .output(export, path, identity.has_chats, identity.base.as_deref())?
        .encoded(job.output.encoding))
}

fn file_output(job: &Spec, path: PathBuf) -> Output {
    Output::file(path, job.model.facts()).encoded(job.output.encoding)
}

/// A new folder, and the result to put there, for a job that names no place for one.
fn default_output(job: &Spec, identity: &Identity) -> Result<Option<(RunFolder, Output)>> {
    let folder = match RunFolder::create(Path::new(""), &job.name) {
        Ok(folder) => folder,
        Err(cause) if job.checkpoint.dir.is_some() => {
            tracing::warn!("only checkpoints are saved, since no folder can be made here: {cause}");
            return Ok(None);
        }
        Err(cause) => {
            return Err(Error::invalid(format!(
                "cannot make a folder for the result here: {cause}; name a place such as `output.weights`, \
                 or set `output.autosave = false`"
            )));
        }
    };
    let export = if job.has_adapter() { Export::Adapter } else { Export::Model };
    let output = match job.model.language() {
        Some(_) => export_to(job, export, &folder.0, identity)?,
        None => file_output(job, folder.0.join(Export::Model.weights_file())),
    };
    tracing::info!("The result will be saved in {:?}", output.place.path());
    Ok(Some((folder, output)))
}

/// What else decides which calls a rank makes.
fn call_facts(job: &Spec, total: u64, held_out: Option<&Samples>) -> [Fact; 7] {
    let shown = |count: Option<u64>| count.map_or("not set".into(), |count| count.to_string());
    [
        ("the job's steps", total.to_string()),
        ("held-out samples", shown(held_out.map(|set| set.dataset.samples() as u64))),
        ("train.eval_every", shown(job.train.eval_every.map(Into::into))),
        ("checkpoint.every", shown(job.checkpoint.every().map(Into::into))),
        ("checkpoint.new_data", job.checkpoint.takes_new_data.to_string()),
        ("checkpoint.keep_best", job.checkpoint.keeps_best.to_string()),
        ("train.patience", shown(job.train.patience.map(Into::into))),
    ]
}

pub fn train(job: &Spec, observer: &dyn Observer) -> Result<Outcome> {
    let (training, held_out) = (job.training()?, job.held_out()?);
    let needs = [
        ("train.eval_every", job.train.eval_every.is_some()),
        ("train.patience", job.train.patience.is_some()),
        ("checkpoint.keep_best", job.checkpoint.keeps_best),
    ];
    if let Some((key, _)) = needs.into_iter().find(|need| need.1 && held_out.is_none()) {
        return Err(job
            .settings
            .blame(key, "there is no held-out data; set `data.eval_path` or `data.eval_share`"));
    }
    if job.settings.has("model.quantize") && !job.has_adapter() {
        let cause = "checkpoints cannot hold quantized weights, so the job must train an adapter of `model.pretrained` itself";
        return Err(job.settings.blame("model.quantize", cause));
    }
    let program = job.program(Some(&training.dataset))?;
    let (has_room, total) = (has_room(job, &program, &training)?, job.steps(&training.dataset));
    let resumes = job.checkpoint.dir.as_ref().is_some_and(|dir| !Checkpoints::new(dir).is_empty());
    // Weights that the job replaces may be its own result by now.
    let replaced = outputs::in_place(job);
    let start = replaced.as_ref().filter(|_| !resumes).and_then(Place::contents);
    let base = open_base(job, &program, resumes)?;
    let checksum = base
        .as_ref()
        .filter(|_| !resumes || replaced.is_none() || job.has_adapter())
        .map(|base| base.checksum());
    let mut identity = Identity::new(job, &training, checksum.transpose()?)?;
    if let Some(model) = job.model.language().filter(|_| job.has_adapter() && base.is_some()) {
        identity.omitted = model.frozen(&program).into_iter().map(String::from).collect();
    }

    let reads_base = !resumes || !identity.omitted.is_empty();
    let mut trainer = job.start(&program, &training.dataset, base.as_ref(), reads_base)?;
    let mut batches = training.dataset.batches(job.data.batch_size);
    if job.data.shuffle {
        batches = batches.shuffled(job.train.seed);
    }
    let held_out_batches = held_out.as_ref().map(|data| data.dataset.batches(job.data.batch_size));
    for batches in [&batches].into_iter().chain(&held_out_batches) {
        trainer.check(batches).map_err(|error| job.explain(error))?;
    }
    let calls = call_facts(job, total, held_out.as_ref());
    ranks::check_same(&mut trainer, calls.clone())?;
    ranks::check_outputs(
        &mut trainer,
        job.settings.keys_in("output").filter(|key| key != "output.autosave").collect(),
    )?;
    let resumed = resume(job, &mut trainer, &mut identity, base.as_ref(), total)?;
    if resumes && resumed.is_none() {
        return Err(job
            .settings
            .blame("checkpoint.dir", "its checkpoints went away while the job was starting"));
    }
    let samples = || {
        held_out
            .as_ref()
            .map(|set| Ok(format!("{} {}", set.dataset.samples(), set.checksum()?)))
            .transpose()
    };
    let (record, resumed) =
        (Record::new(job, samples, resumed.as_ref())?, resumed.map(|checkpoint| checkpoint.step()));
    // The trainers have compared the settings by their effect, and not by how they are written.
    ranks::check_same(&mut trainer, identity.of_model_and_data())?;

    let is_first = trainer.rank() == 0;
    let receipt = replaced.zip(start).filter(|_| is_first).map(|(place, start)| {
        let facts = identity.facts().filter(|fact| fact.0 != facts::BASE).chain(calls);
        Receipt::new(place, start, &Vec::from_iter(facts))
    });
    if ranks::from_first(&mut trainer, receipt.as_ref().is_some_and(Receipt::is_redeemed))? {
        receipt.iter().for_each(Receipt::close);
        let already_trained = job.initial_weights.clone();
        return Ok(Outcome { steps: total, already_trained, ..Outcome::default() });
    }
    let autosaves = ranks::from_first(&mut trainer, job.output.autosaves)?;
    let mut checkpointing = Checkpointing::new(
        job,
        &identity,
        resumed,
        record,
        autosaves,
        !trainer.on_any_rank(!has_room)?,
    )?;
    let (mut outputs, mut log) = (Vec::new(), Log::new(observer));
    let mut prepare = || {
        outputs = named_outputs(job, &identity)?;
        outputs::prepare(job, &outputs, resumed, &mut log)?;
        // Before the folder is made, since until now the process may be ended at once.
        observer.start(resumed.unwrap_or(0), total);
        if outputs.is_empty()
            && autosaves
            && let Some((folder, output)) = default_output(job, &identity)?
        {
            checkpointing.run_folder = Some(folder);
            outputs.push(output);
        }
        Ok(())
    };
    let refusal = if is_first { prepare().err() } else { None };
    if !is_first {
        observer.start(resumed.unwrap_or(0), total);
    }
    ranks::first_error(&mut trainer, refusal)?;
    resumed.iter().for_each(|&step| log.write(&Event::Resume { step }));

    job.data.announce();
    tracing::info!("Training on {trainer}");
    let base = base.as_ref().and_then(Base::stored).filter(|_| job.model.has_lora());
    let (training, held_out, receipt) = (&training.dataset, held_out_batches, receipt.as_ref());
    Steps {
        job,
        trainer: &mut trainer,
        training,
        batches,
        held_out,
        log,
        checkpointing,
        base,
        observer,
        program: &program,
        last_loss: None,
        evaluation: None,
        outputs: &outputs,
        receipt,
    }
    .take()
}
