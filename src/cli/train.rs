//! `train`. Everything that can be checked is, before step 1 and before the log is opened.

use crate::commands::describe;
use crate::failure::Failure;
use crate::job::{Job, Spoilt};
use crate::log::{Event, Log};
use crate::note;
use crate::outputs;
use crate::progress::Progress;
use crate::save::Saver;
use std::ops::ControlFlow;

pub fn train(job: &Job) -> Result<String, Failure> {
    let (training, held_out) = (job.training()?, job.held_out()?);
    let (mut trainer, stored) = job.start(&training, job.initial_weights.as_deref())?;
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
    let saver = Saver::new(job, stored)?;
    let mut log = if trainer.rank() == 0 { outputs::prepare(job, &saver)? } else { Log::none() };
    let total = job.steps(&training);

    job.data.announce();
    note(format_args!("Training on {trainer}"));
    let (mut progress, mut done) = (Progress::new(total), 0u64);
    let evaluation = loop {
        let until =
            job.eval_every.map_or(total, |every| total.min(done.saturating_add(every.get())));
        let mut logged = Ok(());
        trainer.train(batches.clone().steps(done..until), |step| {
            progress.step(step);
            if logged.is_ok() {
                logged = log.write(&Event::step(step));
            }
            if logged.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        logged?;
        done = until;
        // Before the last evaluation, so that nothing in it can cost the run its result.
        if done == total {
            saver.save(&mut trainer, |name| {
                job.not_finite(&training, Some(total), Spoilt::Weight(name))
            })?;
        }
        let evaluation = held_out.clone().map(|batches| trainer.evaluate(batches)).transpose()?;
        evaluation
            .iter()
            .try_for_each(|evaluation| log.write(&Event::eval(Some(done), evaluation)))?;
        if evaluation.as_ref().is_some_and(|evaluation| !evaluation.loss.is_finite()) {
            return Err(job.not_finite(&training, Some(done), Spoilt::HeldOutLoss));
        }
        match evaluation {
            Some(evaluation) if done < total => {
                progress.say(&format!("step {done}: {}", describe(&evaluation)))
            }
            last => break last,
        }
    };

    // Loss scaling lets a run go on through such losses, and nothing else has judged the result.
    if evaluation.is_none() && progress.last_loss().is_some_and(|loss| !loss.is_finite()) {
        return Err(job.not_finite(&training, Some(total), Spoilt::LastLoss));
    }
    let mut summary = progress.summary();
    summary.extend(evaluation.as_ref().map(describe));
    summary.extend(saver.summary());
    Ok(summary.join("\n"))
}
