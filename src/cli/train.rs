//! `train`. Everything that can be checked is, before step 1 and before the log is opened.

use crate::checkpoint::warn_of_damage;
use crate::commands::describe;
use crate::failure::Failure;
use crate::job::{Job, Spoilt};
use crate::log::{Event, Log};
use crate::note;
use crate::outputs;
use crate::progress::Progress;
use crate::save::Saver;
use crate::signals::{self, NOTHING_SAVED, OnSignal};
use std::num::NonZeroU64;
use std::ops::ControlFlow;
use sternwheel::{Batches, Checkpoint, Checkpoints, Dataset, Error, Trainer};

/// Returns what the job goes on from, if it does.
fn resume(
    job: &Job,
    trainer: &mut Trainer,
    folder: &Checkpoints,
    total: u64,
) -> Result<Option<Checkpoint>, Failure> {
    let found = trainer.resume(folder).map_err(|error| match error {
        Error::Read { .. } | Error::Write { .. } | Error::Mismatch { .. } => {
            job.settings.blame("checkpoint.dir", error)
        }
        error => error.into(),
    })?;
    let Some(checkpoint) = found else { return Ok(None) };
    let (step, path) = (checkpoint.step(), checkpoint.path());
    warn_of_damage(&checkpoint);
    if step > total {
        return Err(job.settings.blame(
            "checkpoint.dir",
            format!("{path:?} is of step {step}, but the job has only {total} steps"),
        ));
    }
    note(format_args!("Resuming after step {step}, from {path:?}"));
    Ok(Some(checkpoint))
}

fn finish_saving(trainer: &mut Trainer, log: &mut Log) -> Result<(), Failure> {
    trainer.finish_saving()?.iter().try_for_each(|saved| log.write(&Event::checkpoint(saved)))
}

pub fn train(job: &Job) -> Result<String, Failure> {
    let (training, held_out) = (job.training()?, job.held_out()?);
    let folder = job.checkpoint.as_ref().map(|own| own.folder(job, &training)).transpose()?;
    let is_bare = folder.as_ref().is_some_and(|own| !own.is_empty()) && !job.saves_from_base();
    let (mut trainer, stored) = match is_bare {
        true => (job.start_bare(&training)?, None),
        false => job.start(&training, job.initial_weights.as_deref())?,
    };
    let mut batches = training.batches(job.data.batch_size);
    if job.data.shuffle {
        batches = batches.shuffled(job.seed);
    }
    let held_out = held_out.as_ref().map(|data| data.batches(job.data.batch_size));
    for batches in [&batches].into_iter().chain(&held_out) {
        trainer.check(batches).map_err(|error| job.explain(error))?;
    }
    if job.eval_every.is_some() && held_out.is_none() {
        return Err(job
            .settings
            .blame("train.eval_every", "there is no held-out data; set `data.eval_path`"));
    }
    let total = job.steps(&training);
    let resumed = folder.as_ref().map_or(Ok(None), |own| resume(job, &mut trainer, own, total))?;
    if let (Some(language), Some(base), Some(checkpoint), 0) =
        (job.model.language(), &stored, &resumed, trainer.rank())
        && job.saves_from_base()
    {
        language.check_base(base, checkpoint)?;
    }
    let (saver, resumed) = (Saver::new(job, stored)?, resumed.map(|own| own.step()));
    if is_bare && resumed.is_none() {
        return Err(job
            .settings
            .blame("checkpoint.dir", "its checkpoints went away while the job was starting"));
    }
    let mut log =
        if trainer.rank() == 0 { outputs::prepare(job, &saver, resumed)? } else { Log::default() };
    resumed.iter().try_for_each(|&step| log.write(&Event::Resume { step }))?;
    let has_to_write = folder.is_some() || job.monitors.is_traced();
    signals::catch(if has_to_write { OnSignal::Stop } else { OnSignal::End })?;

    job.data.announce();
    note(format_args!("Training on {trainer}"));
    let course = Course { job, training: &training, batches, held_out, folder, saver };
    let summary = follow(course, &mut trainer, log);
    // A failed job's trace is the one that is most wanted.
    let traced = if trainer.rank() == 0 { job.monitors.write(trainer.trace()) } else { Ok(()) };
    summary.and_then(|summary| traced.map(|()| summary))
}

/// All that has been found sound, and that the steps need.
struct Course<'a> {
    job: &'a Job,
    training: &'a Dataset,
    batches: Batches<'a>,
    held_out: Option<Batches<'a>>,
    folder: Option<Checkpoints>,
    saver: Saver<'a>,
}

/// Trains, saves and evaluates, and returns the summary.
fn follow(course: Course, trainer: &mut Trainer, mut log: Log) -> Result<String, Failure> {
    let Course { job, training, batches, held_out, folder, saver } = course;
    let total = job.steps(training);
    let mut progress = Progress::new(trainer.steps(), total);
    let evaluation = loop {
        let done = trainer.steps();
        let next = |every: Option<NonZeroU64>| {
            every.map_or(total, |every| total.min((done / every + 1).saturating_mul(every.get())))
        };
        let (next_eval, next_save) =
            (next(job.eval_every), next(job.checkpoint.as_ref().map(|own| own.every)));
        let mut logged = Ok(());
        trainer.train(batches.clone().steps(done..next_eval.min(next_save)), |step| {
            progress.step(step);
            if logged.is_ok() {
                logged = log.write(&Event::step(step));
            }
            if logged.is_ok() && !signals::is_asked_to_stop() {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        })?;
        logged?;
        let done = trainer.steps();
        let stops = trainer.on_any_rank(signals::is_asked_to_stop())? && done < total;
        // A restart would find such a run finished, and so would succeed.
        let has_failed = done == total && held_out.is_none() && progress.has_diverged();
        let mut saving = Ok(());
        if let Some(folder) =
            folder.as_ref().filter(|_| (stops || done == next_save) && !has_failed)
        {
            // A save that failed ends the job, but only once this one and the results have been tried.
            saving =
                finish_saving(trainer, &mut log).and(trainer.save(folder).map_err(Failure::from));
        }
        // Before the last evaluation, so that nothing in it can cost the run its result.
        if done == total {
            saving =
                saving.and(saver.save(trainer, |name| {
                    job.not_finite(training, Some(total), Spoilt::Weight(name))
                }));
        }
        saving?;
        if stops || done == total {
            finish_saving(trainer, &mut log)?;
        }
        if stops {
            let saved = match folder {
                Some(_) => ", which is saved; run the job again to resume".into(),
                None => format!("; {NOTHING_SAVED}"),
            };
            return Err(Failure::Run(format!(
                "stopped by a signal after step {done} of {total}{saved}"
            )));
        }
        if done < next_eval {
            continue;
        }
        let evaluation = held_out.clone().map(|batches| trainer.evaluate(batches)).transpose()?;
        evaluation
            .iter()
            .try_for_each(|evaluation| log.write(&Event::eval(Some(done), evaluation)))?;
        if evaluation.as_ref().is_some_and(|evaluation| !evaluation.loss.is_finite()) {
            return Err(job.not_finite(training, Some(done), Spoilt::HeldOutLoss));
        }
        match evaluation {
            Some(evaluation) if done < total => {
                progress.say(&format!("step {done}: {}", describe(&evaluation)))
            }
            last => break last,
        }
    };

    // Loss scaling lets a run go on through such losses, and nothing else has judged the result.
    if evaluation.is_none() && progress.has_diverged() {
        return Err(job.not_finite(training, Some(total), Spoilt::LastLoss));
    }
    let mut summary = progress.summary();
    summary.extend(evaluation.as_ref().map(describe));
    summary.extend(saver.summary());
    Ok(summary.join("\n"))
}
