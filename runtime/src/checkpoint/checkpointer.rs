//! Saves and finds a job's checkpoints, with its other ranks.
//!
//! Each rank writes or verifies its own files. Rank 0 alone changes the folder, once all have reported.

use super::manifest::{ATTACHED, Manifest, Seal, is_own_file, part_name};
use super::reader::first_sound;
use super::{Checkpoint, Contents, Fault, FaultKind, Snapshot, folder, part};
use crate::cluster::{Cluster, Topic};
use crate::error::{CallError, Halt};
use crate::watch::Watch;
use crossbeam_channel::{Receiver, bounded};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

/// What every rank gets, unless the job ends first.
type Verdict<T> = Result<Result<T, Fault>, Halt>;

/// Where a job keeps its checkpoints, and what it adds to them.
#[derive(Clone, Debug)]
pub struct Store {
    /// All ranks must see the same one.
    pub folder: PathBuf,
    /// How many to leave, at least 1.
    pub keep: usize,
    /// A step whose checkpoint stays beside those.
    pub spared: Option<u64>,
    /// What must be the same when it is resumed.
    pub facts: BTreeMap<String, String>,
    /// Files of the caller's.
    pub attachments: BTreeMap<String, Arc<[u8]>>,
    /// Frozen parameters that the caller has elsewhere. They are not saved, and need not be there to resume.
    pub omitted: BTreeSet<String>,
}

impl Store {
    fn check_names(&self) -> Result<(), Fault> {
        let Some(name) =
            self.attachments.keys().find(|name| !is_own_file(&format!("{ATTACHED}{name}")))
        else {
            return Ok(());
        };
        let cause = format!(
            "an attachment's name may have up to 200 letters, digits, dots, hyphens and underscores, unlike {name:?}"
        );
        Err(FaultKind::Unwritable.at(&self.folder, cause))
    }
}

/// A checkpoint that is on the disk.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Saved {
    /// The training steps before it.
    pub step: u64,
    /// Its own folder.
    pub path: PathBuf,
    /// How long training stood still for its copy in memory.
    pub pause: Duration,
    /// How long it then took to write, in the background.
    pub write: Duration,
}

/// The ranks of a job, even if there is only this one.
#[derive(Clone)]
pub struct Ranks {
    pub cluster: Option<Arc<Cluster>>,
    pub watch: Watch,
}

impl Ranks {
    fn place(&self) -> [usize; 2] {
        self.cluster.as_ref().map_or([0, 1], |cluster| [cluster.rank, cluster.devices.len()])
    }

    /// If no rank has a fault, rank 0 judges what they all say.
    fn decide<Report: Serialize + DeserializeOwned, T: Serialize + DeserializeOwned>(
        &self,
        own: Result<Report, Fault>,
        judge: impl FnOnce(Vec<Report>) -> Result<T, Fault>,
    ) -> Verdict<T> {
        // Damage comes first, because it can look like any other trouble to another rank.
        let judge = |all: Vec<Result<Report, Fault>>| match all
            .iter()
            .filter_map(|report| report.as_ref().err())
            .min_by_key(|fault| fault.kind)
        {
            Some(fault) => Err(fault.clone()),
            None => judge(all.into_iter().flatten().collect()),
        };
        let purpose = &|| "to do its part of a checkpoint".into();
        match &self.cluster {
            Some(cluster) => cluster.decide(&self.watch, Topic::Checkpoints, purpose, own, judge),
            None => Ok(judge(vec![own])),
        }
    }

    fn on_first<T: Serialize + DeserializeOwned>(
        &self,
        work: impl FnOnce() -> Result<T, Fault>,
    ) -> Result<T, CallError> {
        Ok(self.decide(Ok(()), |_| work())??)
    }

    /// Has each rank write into a new draft, and rank 0 finish it. Whatever is left of it is deleted.
    fn draft<Report: Serialize + DeserializeOwned>(
        &self,
        folder: &Path,
        step: u64,
        write: impl FnOnce(&Path) -> Result<Report, Fault>,
        finish: impl FnOnce(&Path, Vec<Report>) -> Result<(), Fault>,
    ) -> Result<(), CallError> {
        let draft = folder.join(self.on_first(|| folder::begin_draft(folder, step))?);
        let own = match draft.is_dir() {
            true => write(&draft),
            false => Err(FaultKind::Unwritable.at(
                folder,
                format!(
                    "rank {} does not see there what rank 0 writes; all must share the folder",
                    self.place()[0]
                ),
            )),
        };
        let outcome = self.decide(own, |all| finish(&draft, all));
        if self.place()[0] == 0 {
            folder::discard(&draft);
        }
        Ok(outcome??)
    }

    fn write(
        &self,
        store: &Store,
        lock: Option<&folder::Lock>,
        mut manifest: Manifest,
        snapshots: &[Snapshot],
    ) -> Result<(), CallError> {
        let write_own = |draft: &Path| {
            let write_part = |snapshot: &Snapshot| {
                let name = part_name(snapshot.device);
                Ok((name.clone(), part::write(&draft.join(name), snapshot, &self.watch)?))
            };
            let attach = |(name, bytes): (&String, &Arc<[u8]>)| {
                let name = format!("{ATTACHED}{name}");
                Ok((name.clone(), part::write_file(&draft.join(name), [&bytes[..]], &self.watch)?))
            };
            let attached = store.attachments.iter().filter(|_| self.place()[0] == 0).map(attach);
            snapshots
                .iter()
                .map(write_part)
                .chain(attached)
                .collect::<Result<Vec<(String, Seal)>, _>>()
        };
        self.draft(&store.folder, manifest.step, write_own, |draft, all| {
            manifest.files.extend(all.into_iter().flatten());
            lock.iter().try_for_each(|lock| folder::check_lock(&store.folder, lock))?;
            folder::commit(&store.folder, draft, &manifest, &self.watch)?;
            folder::prune(&store.folder, manifest.step, store.keep, store.spared)
        })
    }
}

/// A folder that this job has to itself.
struct Claim {
    folder: PathBuf,
    /// On rank 0.
    lock: Option<Arc<folder::Lock>>,
    /// The step of its newest checkpoint, written or under way, while that is what the trainer still has at that step.
    current: Option<u64>,
}

/// What the background thread did, and the snapshots that it hands back.
type Finished = (Result<Option<Saved>, CallError>, Vec<Snapshot>);

pub struct Checkpointer {
    pub contents: Contents,
    ranks: Ranks,
    claim: Option<Claim>,
    /// For each folder that this job has had, the step that it last saved or resumed there.
    left_at: BTreeMap<PathBuf, u64>,
    /// One for each of this process's devices, unless they are being written.
    pub snapshots: Vec<Snapshot>,
    writing: Option<Receiver<Finished>>,
}

impl Checkpointer {
    pub fn new(contents: Contents, ranks: Ranks) -> Self {
        let (left_at, snapshots) = Default::default();
        Self { contents, ranks, claim: None, left_at, snapshots, writing: None }
    }

    /// Takes a folder for this job, and makes sure that every rank can write there. Returns its steps.
    fn claim(&mut self, store: &Store) -> Result<Vec<u64>, CallError> {
        let (folder, mut lock) = (&store.folder, None);
        if self.claim.as_ref().is_none_or(|claim| claim.folder != *folder) {
            self.claim = None;
            self.ranks.on_first(|| folder::lock(folder).map(|handle| lock = Some(handle)))?;
            let try_out = |draft: &Path| {
                part::write_file(
                    &draft.join(part_name(self.ranks.place()[0])),
                    [&[0][..]],
                    &self.ranks.watch,
                )
            };
            self.ranks.draft(folder, 0, try_out, |_, _| Ok(()))?;
            self.claim =
                Some(Claim { folder: folder.clone(), lock: lock.map(Arc::new), current: None });
        }
        self.ranks.on_first(|| folder::steps(folder))
    }

    fn open(
        &self,
        path: &Path,
        facts: &BTreeMap<String, String>,
        at_hand: &BTreeSet<String>,
    ) -> Verdict<Checkpoint> {
        let opened = Checkpoint::open_share(path, self.ranks.place(), &self.ranks.watch);
        let own = opened
            .as_ref()
            .map_err(Fault::clone)
            .and_then(|found| found.check_job(&self.contents, facts, at_hand));
        Ok(self.ranks.decide(own, |_| Ok(()))?.and(opened))
    }

    /// One checkpoint that fits this job, or the newest sound one of a folder.
    pub fn find(&self, path: &Path) -> Result<Checkpoint, CallError> {
        let steps = self
            .ranks
            .on_first(|| (!Checkpoint::is_at(path)).then(|| folder::steps(path)).transpose())?;
        let open = |path: &Path| self.open(path, &BTreeMap::new(), &BTreeSet::new());
        Ok(steps.map_or_else(|| open(path), |steps| first_sound(path, &steps, open))??)
    }

    /// Claims a folder, and finds what the job goes on from, if the folder has anything.
    pub fn resume(&mut self, store: &Store) -> Result<Option<Checkpoint>, CallError> {
        let steps = self.claim(store)?;
        if steps.is_empty() {
            return Ok(None);
        }
        // A folder that it cannot go on from is not this job's to save in.
        let claim = self.claim.take();
        let found = first_sound(&store.folder, &steps, |path| {
            self.open(path, &store.facts, &store.omitted)
        })??;
        self.ranks
            .on_first(|| folder::set_aside_after(&store.folder, steps[found.passed_over.len()]))?;
        self.claim = claim.map(|claim| Claim { current: Some(found.step()), ..claim });
        self.left_at.insert(store.folder.clone(), found.step());
        Ok(Some(found))
    }

    /// Says that the trainer's state has changed other than by a step.
    pub fn forget_current(&mut self) {
        self.claim.iter_mut().for_each(|claim| claim.current = None);
    }

    /// Whether there is anything to save.
    pub fn prepare(&mut self, store: &Store, step: u64) -> Result<bool, CallError> {
        self.ranks.on_first(|| store.check_names())?;
        if self.claim.as_ref().is_none_or(|claim| claim.folder != store.folder)
            && let Some(newest) = self.claim(store)?.first()
            && !(self.left_at.get(&store.folder) == Some(newest) && *newest < step)
        {
            self.claim = None;
            let cause = "it holds checkpoints that this trainer has not resumed from";
            return Err(FaultKind::Unwritable.at(&store.folder, cause).into());
        }
        Ok(self.claim.as_ref().is_some_and(|claim| claim.current != Some(step)))
    }

    /// Starts to write the snapshots, which training has stood still for since `paused`.
    pub fn start_writing(
        &mut self,
        store: &Store,
        step: u64,
        paused: Instant,
    ) -> Result<(), Fault> {
        let manifest = Manifest {
            step,
            optimizer: self.contents.rule.name().into(),
            progress: self.snapshots[0].progress.clone(),
            facts: store.facts.clone(),
            parameters: self
                .contents
                .shapes
                .clone()
                .into_iter()
                .filter(|pair| !store.omitted.contains(&pair.0))
                .collect(),
            omits_frozen: !store.omitted.is_empty(),
            files: BTreeMap::new(),
        };
        self.left_at.insert(store.folder.clone(), step);
        let (own, pause, started) = (store.clone(), paused.elapsed(), Instant::now());
        let lock = self.claim.as_mut().and_then(|claim| {
            claim.current = Some(step);
            claim.lock.clone()
        });
        let writing = self.in_background(store, move |ranks, snapshots| {
            ranks.write(&own, lock.as_deref(), manifest, snapshots)?;
            let path = own.folder.join(folder::name(step));
            Ok(Some(Saved { step, path, pause, write: started.elapsed() }))
        });
        writing.inspect_err(|_| self.forget_current())
    }

    /// Starts to get memory for snapshots that were rehearsed, so that the first save need not.
    pub fn start_making_room(&mut self, store: &Store) -> Result<(), Fault> {
        self.in_background(store, |_, snapshots| {
            snapshots.iter_mut().for_each(Snapshot::make_room);
            Ok(None)
        })
    }

    fn in_background(
        &mut self,
        store: &Store,
        work: impl FnOnce(Ranks, &mut [Snapshot]) -> Result<Option<Saved>, CallError> + Send + 'static,
    ) -> Result<(), Fault> {
        let (ranks, mut snapshots, (done, news)) =
            (self.ranks.clone(), std::mem::take(&mut self.snapshots), bounded(1));
        // The work drops its ranks first: the pipeline must have the last hold on the cluster, to say goodbye.
        let run = move || drop(done.send((work(ranks, &mut snapshots), snapshots)));
        thread::Builder::new()
            .name("sw-checkpoint".into())
            .spawn(run)
            .map_err(super::write_fault(&store.folder))?;
        self.writing = Some(news);
        Ok(())
    }

    /// Waits for the checkpoint that is being written, if there is one.
    pub fn finish(&mut self, watch: &Watch) -> Result<Option<Saved>, CallError> {
        let Some(news) = self.writing.take() else { return Ok(None) };
        let outcome;
        (outcome, self.snapshots) =
            watch.receive(&news, || "its checkpoint to be written".into())?;
        // A write that the end of the job cut short is no fault of the disk's.
        self.ranks.watch.check()?;
        if outcome.is_err() {
            self.forget_current();
        }
        outcome
    }
}
