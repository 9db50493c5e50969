//! A pipeline's calls that save and load checkpoints.

use super::Pipeline;
use crate::Error;
use crate::actors::stage::Command;
use crate::checkpoint::{Checkpoint, Saved, Store};
use crate::cluster::agreement::Intent;
use crate::error::{CallError, Halt};
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

impl Pipeline {
    /// Copies the job's state, and writes it in the background. It first waits for the save before.
    pub fn save(&mut self, store: &Store) -> Result<(), Error> {
        self.keep(Intent::Save, |this| {
            if this.checkpointer.prepare(store, this.feeder.steps)? {
                let paused = Instant::now();
                this.take_snapshots(store, false)?;
                this.checkpointer.start_writing(store, this.feeder.steps, paused)?;
            }
            Ok(())
        })
    }

    /// Waits for the checkpoint that is being written, if there is one.
    pub fn finish_saving(&mut self) -> Result<Option<Saved>, Error> {
        self.call(|this| this.checkpointer.finish(&this.stages.watch))
    }

    /// Takes a folder for this job alone, and goes on from its newest sound checkpoint, if it has any.
    pub fn resume(&mut self, store: &Store) -> Result<Option<Arc<Checkpoint>>, Error> {
        self.keep(Intent::Load, |this| {
            let found = this.checkpointer.resume(store)?;
            let found = found.map(|checkpoint| this.restore(checkpoint)).transpose()?;
            this.take_snapshots(store, true)?;
            this.checkpointer.start_making_room(store)?;
            Ok(found)
        })
    }

    /// Goes on from one checkpoint, or from the newest sound one of a folder, and writes nothing there.
    pub fn load(&mut self, path: &Path) -> Result<Arc<Checkpoint>, Error> {
        self.keep(Intent::Load, |this| {
            let found = this.checkpointer.find(path)?;
            this.checkpointer.forget_current();
            Ok(this.restore(found)?)
        })
    }

    /// Does work on checkpoints, once all ranks are there and none is still being written.
    fn keep<T>(
        &mut self,
        intent: Intent,
        work: impl FnOnce(&mut Self) -> Result<T, CallError>,
    ) -> Result<T, Error> {
        self.finish_saving()?;
        self.call_agreed(|| intent, work)
    }

    fn take_snapshots(&mut self, store: &Store, is_rehearsal: bool) -> Result<(), Halt> {
        let Self { checkpointer, stages, .. } = self;
        let mut kept = std::mem::take(&mut checkpointer.snapshots).into_iter();
        let mut devices = stages.handles.iter().map(|handle| stages.layout.device(handle.actor));
        checkpointer.snapshots = stages.ask_all("to copy its state", |reply| {
            let device = devices.next().expect("each stage has one");
            let mut snapshot = kept
                .next()
                .unwrap_or_else(|| checkpointer.contents.empty_snapshot(stages.layout, device));
            checkpointer.contents.assign(&mut snapshot, stages.layout, &store.omitted);
            snapshot.rehearsal = is_rehearsal.then(Vec::new);
            Command::Save(snapshot, reply)
        })?;
        Ok(())
    }

    fn restore(&mut self, checkpoint: Checkpoint) -> Result<Arc<Checkpoint>, Halt> {
        let checkpoint = Arc::new(checkpoint);
        self.stages
            .ask_all("to read its state", |reply| Command::Restore(checkpoint.clone(), reply))?;
        self.feeder.steps = checkpoint.step();
        Ok(checkpoint)
    }

    /// Lets a checkpoint of an earlier step finish. Only a lost rank or a stall cuts that short.
    pub(super) fn outlast_saving(&mut self) {
        self.feeding.begin_step(0);
        let _ = self.checkpointer.finish(&self.feeding);
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        self.outlast_saving();
    }
}
