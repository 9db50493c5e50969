//! A job from its first step to its end. However it ends, it saves what it can first.
//!
//! All ranks make the same calls, so whatever only one of them knows is shared before it is acted on.

use crate::commands::describe;
use crate::failure::Failure;
use crate::job::{Job, Spoilt};
use crate::keeper::Keeper;
use crate::log::{Event, Log};
use crate::place::Staged;
use crate::progress::Progress;
use crate::restart::Receipt;
use crate::save::{Output, Saver};
use crate::{note, ranks, signals};
use std::num::NonZeroU64;
use std::ops::ControlFlow;
use sternwheel::{Batches, Dataset, Error, Evaluation, Trainer};

/// All that has been found sound, and that the steps need.
pub struct Course<'a> {
    pub job: &'a Job,
    pub trainer: &'a mut Trainer,
    pub training: &'a Dataset,
    pub batches: Batches<'a>,
    pub held_out: Option<Batches<'a>>,
    pub log: Log,
    pub keeper: Keeper<'a>,
    pub saver: Saver<'a>,
    /// Only rank 0 has any.
    pub outputs: Vec<Output>,
    pub receipt: Option<&'a Receipt>,
}

impl Course<'_> {
    /// Returns the summary.
    pub fn follow(mut self) -> Result<String, Failure> {
        let total = self.job.steps(self.training);
        let mut progress = Progress::new(self.trainer.steps(), total);
        let trained = self.train(total, &mut progress);
        signals::begin_ending();
        let mut staged = Vec::new();
        let ended = match self.trainer.steps() < total {
            true => Err(self.save_unfinished(trained.expect_err("nothing else ends it early"))),
            false => self.finish(trained, &progress, &mut staged),
        };
        // A failed job's trace is the one that is most wanted.
        let is_first = self.trainer.rank() == 0;
        let untraced =
            is_first.then(|| self.job.monitors.write(self.trainer.trace()).err()).flatten();
        let finished = ended.and_then(|mut summary| {
            ranks::first_failure(self.trainer, untraced).map_or(Ok(()), Err)?;
            summary.extend(self.install(&mut staged)?);
            Ok(summary)
        });
        for Staged { place, spare } in staged {
            note(format_args!(
                "The job failed, so {:?} is not replaced; its weights are in {spare:?}",
                place.path()
            ));
        }
        Ok([progress.summary(), finished?].concat().join("\n"))
    }

    /// Takes the steps, with the checkpoints and evaluations between them, unless there is a reason to stop.
    fn train(&mut self, total: u64, progress: &mut Progress) -> Result<(), Failure> {
        let next = |every: Option<NonZeroU64>, done: u64| {
            every.map_or(total, |every| total.min((done / every + 1).saturating_mul(every.get())))
        };
        let mut next_eval = next(self.job.eval_every, self.trainer.steps());
        loop {
            let Self { trainer, log, keeper, .. } = self;
            let next_save = next(self.job.checkpoint.every(), trainer.steps());
            let steps = trainer.steps()..next_eval.min(next_save);
            trainer.train(self.batches.clone().steps(steps), |step| {
                progress.step(step);
                log.write(&Event::step(step));
                match log.failure.is_some()
                    || signals::is_asked_to_stop()
                    || keeper.is_due(step.number)
                {
                    true => ControlFlow::Break(()),
                    false => ControlFlow::Continue(()),
                }
            })?;
            let done = trainer.steps();
            if done == total {
                return Ok(());
            }
            self.check_for_stop(&format!("after step {done} of {total}"))?;
            if self.trainer.on_any_rank(self.keeper.is_due(done))? || done == next_save {
                progress.aside(|| self.keeper.save(self.trainer, &mut self.log))?;
            }
            if done == next_eval
                && let Some(evaluation) = self.evaluate(true)?
            {
                progress.aside(|| note(format_args!("step {done}: {}", describe(&evaluation))));
                next_eval = next(self.job.eval_every, done);
            }
        }
    }

    /// Fails on every rank if any has had a signal, or cannot write its log.
    fn check_for_stop(&mut self, when: &str) -> Result<(), Failure> {
        let signal = signals::is_asked_to_stop()
            .then(|| Failure::Run(format!("stopped by a signal {when}")));
        ranks::first_failure(self.trainer, signal.or(self.log.failure.clone())).map_or(Ok(()), Err)
    }

    /// None if a signal cut it short or, if it `yields`, the time for a checkpoint did.
    fn evaluate(&mut self, yields: bool) -> Result<Option<Evaluation>, Failure> {
        let Some(batches) = self.held_out.clone() else { return Ok(None) };
        let (canceller, done, keeper) =
            (self.trainer.canceller(), self.trainer.steps(), &self.keeper);
        let watch = |_: &_| {
            if signals::is_asked_to_stop() || yields && keeper.is_due(done) {
                canceller.cancel();
            }
        };
        let evaluation = self.trainer.evaluate_on(batches.into_iter().inspect(watch));
        canceller.reset();
        let evaluation = match evaluation {
            Err(Error::Cancelled) => return Ok(None),
            evaluation => evaluation?,
        };
        self.log.write(&Event::eval(Some(done), &evaluation));
        match evaluation.loss.is_finite() {
            true => Ok(Some(evaluation)),
            false => Err(self.job.not_finite(self.training, Some(done), Spoilt::HeldOutLoss)),
        }
    }

    /// Keeps what a job has learned when it must end without its result, and adds that to the reason.
    fn save_unfinished(&mut self, reason: Failure) -> Failure {
        // A trainer that has failed can save nothing more.
        if self.trainer.steps() == 0 || self.trainer.on_any_rank(false).is_err() {
            return reason;
        }
        if self.keeper.can_save() {
            match self.keeper.save_now(self.trainer, &mut self.log) {
                [_, Ok(())] => {
                    return reason
                        .and(format!("that step is saved; {}", self.keeper.way_to_resume()));
                }
                [_, Err(failure)] => {
                    note(format_args!("warning: no checkpoint is saved: {failure}"))
                }
            }
        }
        if !self.keeper.autosaves {
            return reason.and("`output.autosave` is off, and that step is not saved");
        }
        // Rank 0 can save the weights alone where the ranks share no folder, or the named one is full.
        let folder = (self.trainer.rank() == 0).then(|| self.keeper.run_folder().ok()).flatten();
        let path = folder.map(|own| own.join(format!("step-{}.safetensors", self.trainer.steps())));
        let output =
            Vec::from_iter(path.clone().map(|own| Output::file(own, self.job.model.facts())));
        let staged = self.saver.stage(self.trainer, &output, |_| reason.clone());
        match staged.into_iter().flatten().flatten().find(|own| own.install(None).is_ok()).and(path)
        {
            Some(path) => reason.and(format!("that step's weights are saved in {path:?}")),
            None => reason,
        }
    }

    /// Saves and evaluates after the last step. A result replaces another only once all has gone well, and
    /// waits in `staged` until then. Returns the lines of the summary.
    fn finish(
        &mut self,
        trained: Result<(), Failure>,
        progress: &Progress,
        staged: &mut Vec<Staged>,
    ) -> Result<Vec<String>, Failure> {
        let (job, training, total) = (self.job, self.training, self.trainer.steps());
        let mut failures = Vec::from_iter(trained.err());
        // Loss scaling lets a run go on through such losses. A restart would find its checkpoint finished.
        let has_diverged = self.held_out.is_none() && progress.has_diverged();
        let has_result = self.trainer.on_any_rank(!self.outputs.is_empty())?;
        let is_needed = self.keeper.has_saved() || self.keeper.is_due(total) || !has_result;
        let mut is_kept = false;
        if !has_diverged
            && self.keeper.can_save()
            && (self.trainer.on_any_rank(is_needed)? || self.keeper.is_named())
        {
            let saved = self.keeper.save_now(self.trainer, &mut self.log);
            is_kept = saved[1].is_ok();
            for failure in saved.into_iter().filter_map(Result::err) {
                match self.keeper.is_named() || !has_result {
                    true => failures.push(failure),
                    false => note(format_args!("warning: no checkpoint is saved: {failure}")),
                }
            }
        }

        // Before the last evaluation, so that nothing in it can cost the run its result.
        let blame = |name: &str| job.not_finite(training, Some(total), Spoilt::Weight(name));
        let mut unsaved = None;
        for result in self
            .saver
            .stage(self.trainer, &self.outputs, blame)
            .unwrap_or_else(|own| vec![Err(own)])
        {
            let is_done = result.and_then(|own| match own.place.is_taken() {
                true => Ok(Some(own)),
                false => own.install(None).map(|_| None),
            });
            match is_done {
                Ok(waiting) => staged.extend(waiting),
                Err(failure) => unsaved = unsaved.or(Some(failure)),
            }
        }
        let unsaved = match ranks::first_failure(self.trainer, unsaved) {
            Some(failure) if !is_kept && !has_diverged => Some(self.save_unfinished(failure)),
            other => other,
        };
        failures.extend(unsaved.into_iter().chain(self.log.failure.clone()));
        failures
            .extend(has_diverged.then(|| job.not_finite(training, Some(total), Spoilt::LastLoss)));
        ranks::first_failure(self.trainer, failures.into_iter().next()).map_or(Ok(()), Err)?;

        let evaluation = self.evaluate(false)?;
        if self.held_out.is_some() && evaluation.is_none() {
            let saved = if has_result { " and saved" } else { "" };
            self.check_for_stop(&format!(
                "in the last evaluation; all {total} steps are done{saved}"
            ))?;
        }
        ranks::first_failure(self.trainer, self.log.failure.clone()).map_or(Ok(()), Err)?;
        let mut summary = Vec::from_iter(evaluation.as_ref().map(describe));
        summary.extend(self.outputs.iter().map(Output::summary));
        Ok(summary)
    }

    /// Puts results in places that are taken, and says where what was there is now.
    fn install(&self, staged: &mut Vec<Staged>) -> Result<Vec<String>, Failure> {
        let receipt =
            |own: &Staged| self.receipt.filter(|receipt| own.place.path() == receipt.place.path());
        // The job's first weights go last, so that a restart that finds them replaced has nothing left to do.
        staged.sort_by_key(|own| receipt(own).is_none());
        let mut lines = Vec::new();
        while let Some(own) = staged.last() {
            receipt(own).map_or(Ok(()), |receipt| receipt.write(own))?;
            let aside = own.install(receipt(own).map(|receipt| &receipt.start))?;
            lines.extend(
                aside.map(|aside| {
                    format!("What was in {:?} is kept in {aside:?}", own.place.path())
                }),
            );
            staged.pop();
        }
        self.receipt.into_iter().for_each(Receipt::close);
        Ok(lines)
    }
}
