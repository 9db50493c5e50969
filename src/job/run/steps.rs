//! A job from its first step to its end. However it ends, it saves what it can first.
//!
//! All ranks make the same calls, so whatever only one of them knows is shared before it is acted on.

use super::checkpointing::Checkpointing;
use super::record;
use super::restart::Receipt;
use crate::files::export::Export;
use crate::files::gather::gathering;
use crate::files::output::{Output, Read};
use crate::files::place::Staged;
use crate::job::log::{Event, Log};
use crate::job::spec::{NonFinite, Spec};
use crate::job::{Observer, Outcome, ranks};
use crate::language::Stored;
use crate::{Batches, Dataset, Error, Evaluation, Program, Result, Trainer};
use std::num::NonZeroU64;
use std::ops::ControlFlow;
use std::path::PathBuf;

/// All that has been found sound, and that the steps need.
pub struct Steps<'a> {
    pub job: &'a Spec,
    pub trainer: &'a mut Trainer,
    pub program: &'a Program,
    pub training: &'a Dataset,
    pub batches: Batches<'a>,
    pub held_out: Option<Batches<'a>>,
    pub log: Log<'a>,
    pub checkpointing: Checkpointing<'a>,
    /// Where frozen weights are saved from.
    pub base: Option<&'a Stored<'a>>,
    pub observer: &'a dyn Observer,
    /// Of the last step that scored anything.
    pub last_loss: Option<f32>,
    /// The latest, with its step.
    pub evaluation: Option<(u64, Evaluation)>,
    /// Only rank 0 has any.
    pub outputs: &'a [Output],
    pub receipt: Option<&'a Receipt>,
}

impl Steps<'_> {
    pub fn take(mut self) -> Result<Outcome> {
        let total = self.job.steps(self.training);
        let trained = self.train(total);
        self.observer.end();
        let mut staged = Vec::new();
        let ended = match self.trainer.steps() < total && trained.is_err() {
            true => Err(self.save_unfinished(trained.expect_err("it has failed"))),
            false => self.finish(trained, &mut staged),
        };
        // A failed job's trace is the one that is most wanted.
        let is_first = self.trainer.rank() == 0;
        let untraced =
            is_first.then(|| self.job.output.write_traces(self.trainer.trace()).err()).flatten();
        let finished = ended.and_then(|outcome| {
            ranks::first_error(self.trainer, untraced)?;
            Ok(Outcome { set_aside: self.install(&mut staged)?, ..outcome })
        });
        for Staged { place, spare } in staged {
            tracing::info!(
                "The job failed, so {:?} is not replaced; its weights are in {spare:?}",
                place.path()
            );
        }
        finished
    }

    /// Takes the steps, with the checkpoints and evaluations between them, unless there is a reason to stop.
    fn train(&mut self, total: u64) -> Result<()> {
        let next = |every: Option<NonZeroU64>, done: u64| {
            every.map_or(total, |every| total.min((done / every + 1).saturating_mul(every.get())))
        };
        let (every, first) = (record::eval_every(self.job, total), self.trainer.steps());
        let mut next_eval = if self.checkpointing.record.is_due(self.job, first, every) {
            first
        } else {
            next(every, first)
        };
        while !self.checkpointing.record.is_out_of_patience(self.job) {
            let Self { trainer, log, checkpointing, observer, last_loss, .. } = self;
            let next_save = next(self.job.checkpoint.every(), trainer.steps());
            let steps = trainer.steps()..next_eval.min(next_save);
            trainer.train(self.batches.clone().steps(steps), |step| {
                observer.step(step);
                *last_loss = Some(step.loss).filter(|_| step.tokens != Some(0)).or(*last_loss);
                log.write(&Event::step(step));
                match log.failure.is_some()
                    || observer.stopped_by().is_some()
                    || checkpointing.is_due(step.number)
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
            if self.trainer.on_any_rank(self.checkpointing.is_due(done))? || done == next_save {
                self.checkpointing.save(self.trainer, &mut self.log)?;
            }
            if done == next_eval
                && let Some(evaluation) = self.evaluate(true)?
            {
                self.observer.evaluation(done, &evaluation);
                if self.checkpointing.record.note(self.job, done, evaluation.loss)
                    && self.job.checkpoint.keeps_best
                {
                    self.checkpointing.save(self.trainer, &mut self.log)?;
                }
                next_eval = next(every, done);
            }
        }
        Ok(())
    }

    /// Fails on every rank if any has been told to stop, or cannot write its log.
    fn check_for_stop(&mut self, when: &str) -> Result<()> {
        let stop = self
            .observer
            .stopped_by()
            .map(|cause| Error::unfinished(format!("stopped by {cause} {when}")));
        ranks::first_error(self.trainer, stop.or(self.log.failure.clone()))
    }

    /// None if a stop cut it short or, if it `yields`, the time for a checkpoint did.
    fn evaluate(&mut self, yields: bool) -> Result<Option<Evaluation>> {
        let Some(batches) = self.held_out.clone() else { return Ok(None) };
        if let Some((_, known)) =
            self.evaluation.as_ref().filter(|known| known.0 == self.trainer.steps())
        {
            return Ok(Some(known.clone()));
        }
        let (canceller, done, checkpointing) =
            (self.trainer.canceller(), self.trainer.steps(), &self.checkpointing);
        let watch = |_: &_| {
            if self.observer.stopped_by().is_some() || yields && checkpointing.is_due(done) {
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
        self.evaluation = Some((done, evaluation.clone()));
        match evaluation.loss.is_finite() {
            true => Ok(Some(evaluation)),
            false => Err(self.job.not_finite(self.training, Some(done), NonFinite::HeldOutLoss)),
        }
    }

    /// Keeps what a job has learned when it must end without its result, and adds that to the reason.
    fn save_unfinished(&mut self, reason: Error) -> Error {
        let and = |sequel: &str| Error::unfinished(format!("{reason}; {sequel}"));
        // A trainer that has failed can save nothing more.
        if self.trainer.steps() == 0 || self.trainer.on_any_rank(false).is_err() {
            return reason;
        }
        if self.checkpointing.can_save() {
            match self.checkpointing.save_now(self.trainer, &mut self.log) {
                [_, Ok(())] => {
                    let way = self.checkpointing.way_to_resume();
                    return and(&format!("that step is saved; {way}"));
                }
                [_, Err(failure)] => tracing::warn!("no checkpoint is saved: {failure}"),
            }
        }
        if !self.checkpointing.autosaves {
            return and("`output.autosave` is off, and that step is not saved");
        }
        // Rank 0 can save the weights alone where the ranks share no folder, or the named one is full.
        let folder =
            (self.trainer.rank() == 0).then(|| self.checkpointing.run_folder().ok()).flatten();
        let path =
            folder.map(|folder| folder.join(format!("step-{}.safetensors", self.trainer.steps())));
        let output =
            Vec::from_iter(path.clone().map(|path| Output::file(path, self.job.model.facts())));
        let mut staged = self.stage(&output, None, |_| reason.clone()).into_iter().flatten();
        match staged.find(|result| result.install(None).is_ok()).and(path) {
            Some(path) => and(&format!("that step's weights are saved in {path:?}")),
            None => reason,
        }
    }

    /// Saves and evaluates after the last step. A result replaces another only once all has gone well, and
    /// waits in `staged` until then.
    fn finish(&mut self, trained: Result<()>, staged: &mut Vec<Staged>) -> Result<Outcome> {
        let (job, training, total) = (self.job, self.training, self.trainer.steps());
        let mut failures = Vec::from_iter(trained.err());
        // Loss scaling lets a run go on through such losses. A restart would find its checkpoint finished.
        let has_diverged =
            self.held_out.is_none() && self.last_loss.is_some_and(|loss| !loss.is_finite());
        let has_result = self.trainer.on_any_rank(!self.outputs.is_empty())?;
        let is_needed =
            self.checkpointing.has_saved() || self.checkpointing.is_due(total) || !has_result;
        let mut is_kept = false;
        self.checkpointing.record.contender = Some(total);
        if !has_diverged
            && self.checkpointing.can_save()
            && (self.trainer.on_any_rank(is_needed)? || self.checkpointing.is_named())
        {
            let saved = self.checkpointing.save_now(self.trainer, &mut self.log);
            is_kept = saved[1].is_ok();
            for failure in saved.into_iter().filter_map(Result::err) {
                match self.checkpointing.is_named() || !has_result {
                    true => failures.push(failure),
                    false => tracing::warn!("no checkpoint is saved: {failure}"),
                }
            }
        }

        // Unless it decides which model that is, the last evaluation comes after the result is safe.
        if job.checkpoint.keeps_best && failures.is_empty() {
            self.evaluate_last(false)?;
        }
        let best = self.checkpointing.record.best.filter(|_| job.checkpoint.keeps_best);
        let earlier = best.map(|best| best.0).filter(|&step| step != total);
        let blame = |name: &str| job.not_finite(training, Some(total), NonFinite::Weight(name));
        let mut unsaved = None;
        for result in self.stage(self.outputs, earlier, blame) {
            let is_done = result.and_then(|result| match result.place.is_taken() {
                true => Ok(Some(result)),
                false => result.install(None).map(|_| None),
            });
            match is_done {
                Ok(waiting) => staged.extend(waiting),
                Err(failure) => unsaved = unsaved.or(Some(failure)),
            }
        }
        let unsaved = match ranks::first_error(self.trainer, unsaved).err() {
            Some(failure) if !is_kept && !has_diverged => Some(self.save_unfinished(failure)),
            other => other,
        };
        failures.extend(unsaved.into_iter().chain(self.log.failure.clone()));
        failures.extend(
            has_diverged.then(|| job.not_finite(training, Some(total), NonFinite::LastLoss)),
        );
        ranks::first_error(self.trainer, failures.into_iter().next())?;

        let evaluation = self.evaluate_last(has_result)?;
        ranks::first_error(self.trainer, self.log.failure.clone())?;
        let path_of = |export| {
            let output = self.outputs.iter().find(|output| output.export() == export);
            output.map(|output| output.place.path().into())
        };
        Ok(Outcome {
            steps: total,
            evaluation,
            first_loss: self.checkpointing.record.first_loss,
            best,
            stopped_early: total < job.steps(training),
            weights: path_of(None),
            model_dir: path_of(Some(Export::Model)),
            adapter_dir: path_of(Some(Export::Adapter)),
            ..Outcome::default()
        })
    }

    fn evaluate_last(&mut self, is_saved: bool) -> Result<Option<Evaluation>> {
        let (evaluation, total) = (self.evaluate(false)?, self.trainer.steps());
        if let Some(evaluation) = &evaluation {
            self.checkpointing.record.note(self.job, total, evaluation.loss);
        } else if self.held_out.is_some() {
            let saved = if is_saved { " and saved" } else { "" };
            self.check_for_stop(&format!(
                "in the last evaluation; all {total} steps are done{saved}"
            ))?;
        }
        Ok(evaluation)
    }

    /// Writes each output under a spare name, from the trainer or else from an `earlier` step's checkpoint.
    /// Every rank must call it, with those that it writes.
    fn stage(
        &mut self,
        outputs: &[Output],
        earlier: Option<u64>,
        blame: impl Fn(&str) -> Error,
    ) -> Vec<Result<Staged>> {
        let attempt = || {
            let trained = self
                .job
                .model
                .language()
                .map(|model| model.trained(self.base.is_some()))
                .transpose()?;
            let all = self.program.parameters().map(|(name, shape)| (name.into(), shape)).collect();
            let stage_all = |read: Read| {
                let stage = |output| match &trained {
                    Some(trained) => trained.stage(output, self.base, read),
                    None => Output::stage(output, &all, read),
                };
                outputs.iter().map(stage).collect()
            };
            match earlier {
                Some(_) if outputs.is_empty() => Ok(Vec::new()),
                Some(step) => self
                    .checkpointing
                    .open(step)
                    .map(|saved| stage_all(&mut |name| saved.weight(name))),
                None => gathering(
                    self.trainer,
                    trained.as_ref().map_or(&all, |trained| &trained.shapes),
                    blame,
                    stage_all,
                ),
            }
        };
        attempt().unwrap_or_else(|error| vec![Err(error)])
    }

    /// Puts results in places that are taken, and says where what was there is now.
    fn install(&self, staged: &mut Vec<Staged>) -> Result<Vec<(PathBuf, PathBuf)>> {
        let receipt = |result: &Staged| {
            self.receipt.filter(|receipt| result.place.path() == receipt.place.path())
        };
        // The job's first weights go last, so that a restart that finds them replaced has nothing left to do.
        staged.sort_by_key(|result| receipt(result).is_none());
        let mut set_aside = Vec::new();
        while let Some(result) = staged.last() {
            receipt(result).map_or(Ok(()), |receipt| receipt.write(result))?;
            let aside = result.install(receipt(result).map(|receipt| &receipt.start))?;
            set_aside.extend(aside.map(|aside| (result.place.path().into(), aside)));
            staged.pop();
        }
        self.receipt.into_iter().for_each(Receipt::close);
        Ok(set_aside)
    }
}
