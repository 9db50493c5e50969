//! Saves a job's checkpoints: in the folder that it names, or else in a new one once it needs that.

use super::autosave::{CHECKPOINTS, Clock, RUNS, RunFolder};
use super::identity::Identity;
use super::record::Record;
use crate::job::log::{Event, Log};
use crate::job::ranks;
use crate::job::spec::Spec;
use crate::{Checkpoint, Checkpoints, Error, Result, Trainer};
use std::path::{Path, PathBuf};

/// Makes a folder, once its path is known, with all that the job adds to a checkpoint.
type Store = dyn Fn(&Path, &Record) -> Checkpoints + Sync;

pub struct Checkpointing<'a> {
    job: &'a Spec,
    checkpoints_in: Box<Store>,
    pub record: Record,
    /// None while it is yet to be made.
    dir: Option<PathBuf>,
    /// On rank 0, once there is one.
    pub run_folder: Option<RunFolder>,
    /// Whether the job may save in a folder of its own, and whether checkpoints there have a chance.
    pub autosaves: bool,
    can_autosave: bool,
    clock: Clock,
    /// The step of the newest checkpoint, written or under way.
    newest: Option<u64>,
}

impl<'a> Checkpointing<'a> {
    pub fn new(
        job: &'a Spec,
        identity: &Identity,
        resumed: Option<u64>,
        record: Record,
        autosaves: bool,
        has_room: bool,
    ) -> Result<Self> {
        let dir = job.checkpoint.dir.clone();
        if job.checkpoint.keeps_best && dir.is_none() && !has_room {
            return Err(job.settings.blame(
                "checkpoint.keep_best",
                "this machine has no room for a checkpoint's copy in memory",
            ));
        } else if autosaves && dir.is_none() && !has_room {
            tracing::warn!(
                "no checkpoint is saved, since this machine has no room for its copy in memory"
            );
        }
        Ok(Self {
            job,
            checkpoints_in: Box::new(identity.to_save(job)?),
            record,
            dir,
            run_folder: None,
            autosaves,
            can_autosave: autosaves && has_room,
            clock: Clock::start(job.checkpoint.every_s),
            newest: resumed,
        })
    }

    pub fn is_named(&self) -> bool {
        self.job.checkpoint.dir.is_some()
    }

    pub fn can_save(&self) -> bool {
        self.is_named() || self.can_autosave
    }

    pub fn has_saved(&self) -> bool {
        self.newest.is_some()
    }

    /// By this rank's clock. A job that gives its own `every` is only helped to its first checkpoint.
    pub fn is_due(&self, step: u64) -> bool {
        let spec = &self.job.checkpoint;
        let is_timed =
            spec.every_s.is_some() || self.autosaves && !(spec.has_own_every() && self.has_saved());
        is_timed && self.can_save() && step > self.newest.unwrap_or(0) && self.clock.is_due()
    }

    /// On rank 0. It is beside a result that the job names, where there is known to be a way to write.
    pub fn run_folder(&mut self) -> Result<&Path> {
        if self.run_folder.is_none() {
            let result = self
                .job
                .output
                .weights
                .iter()
                .chain(self.job.output.exports.iter().map(|pair| &pair.1))
                .next();
            let beside = result.and_then(|path| path.parent()).unwrap_or(Path::new(""));
            let made = RunFolder::create(beside, &self.job.name)
                .or_else(|_| RunFolder::create(Path::new(""), &self.job.name));
            self.run_folder = Some(made.map_err(|cause| {
                Error::start(format!("cannot make a folder in {RUNS:?}: {cause}"))
            })?);
        }
        Ok(&self.run_folder.as_ref().expect("it was just made").0)
    }

    fn dir(&mut self, trainer: &mut Trainer) -> Result<PathBuf> {
        if self.dir.is_none() {
            let is_first = trainer.rank() == 0;
            let made = is_first
                .then(|| self.run_folder().map(|folder| folder.join(CHECKPOINTS)))
                .transpose();
            ranks::first_error(trainer, made.clone().err())?;
            // The ranks may have been started in different folders.
            let made = made?.unwrap_or_default();
            let whole =
                std::path::absolute(&made).unwrap_or_default().to_string_lossy().into_owned();
            let shared = ranks::from_first(trainer, whole)?;
            self.dir = Some(if is_first { made } else { shared.into() });
        }
        Ok(self.dir.clone().expect("it was just set"))
    }

    /// Starts a save. It fails if the one before did, but only once this one has been tried.
    fn start_save(&mut self, trainer: &mut Trainer, log: &mut Log) -> Result<()> {
        let earlier = finish_save(trainer, log);
        self.clock.note_save();
        let dir = self.dir(trainer)?;
        self.newest = Some(trainer.steps());
        earlier.and(trainer.save(&(self.checkpoints_in)(&dir, &self.record)))
    }

    /// Saves while training goes on. A checkpoint that nobody asked for is no reason to fail.
    pub fn save(&mut self, trainer: &mut Trainer, log: &mut Log) -> Result<()> {
        let is_first = !self.has_saved();
        match self.start_save(trainer, log) {
            Err(failure) if !self.is_named() && !self.job.checkpoint.keeps_best => {
                tracing::warn!("no checkpoint is saved: {failure}")
            }
            Ok(()) if is_first && !self.is_named() => {
                tracing::info!("Saving checkpoints; {}", self.way_to_resume())
            }
            result => return result,
        }
        Ok(())
    }

    /// Saves, and waits until that is on the disk. The first result is that of any save before.
    pub fn save_now(&mut self, trainer: &mut Trainer, log: &mut Log) -> [Result<()>; 2] {
        [
            finish_save(trainer, log),
            self.start_save(trainer, log).and_then(|()| finish_save(trainer, log)),
        ]
    }

    /// The checkpoint of a step that has been saved and kept.
    pub fn open(&self, step: u64) -> Result<Checkpoint> {
        Checkpoint::of_step(self.dir.as_deref().unwrap_or(Path::new("")), step)
    }

    pub fn way_to_resume(&self) -> String {
        match self.dir.as_ref().filter(|_| !self.is_named()) {
            None => "run the job again to resume".into(),
            Some(dir) => format!("to resume, run the job again with --set checkpoint.dir={dir:?}"),
        }
    }
}

fn finish_save(trainer: &mut Trainer, log: &mut Log) -> Result<()> {
    trainer.finish_saving()?.iter().for_each(|saved| log.write(&Event::checkpoint(saved)));
    Ok(())
}
