//! A folder of checkpoints. One appears, or goes, by a single rename.
//!
//! Only files that have a checkpoint's own names are ever deleted, and only from a draft.

use super::manifest::{MANIFEST, Manifest, is_own_file};
use super::part::write_file;
use super::{Fault, FaultKind, write_fault};
use crate::watch::Watch;
use same_file::Handle;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::Path;

const LOCK: &str = "sternwheel.lock";
/// What is being written or deleted.
const DRAFT: &str = "partial";

/// That of a step's own folder.
pub fn name(step: u64) -> String {
    format!("step-{step:08}")
}

pub fn step_of(path: &Path) -> Option<u64> {
    let found = path.file_name()?.to_str()?;
    found.strip_prefix("step-")?.parse().ok().filter(|&step| name(step) == found)
}

/// A name beside a checkpoint's that nothing else has.
fn unique_name(step: u64, ending: &str) -> io::Result<String> {
    Ok(format!("{}.{:016x}.{ending}", name(step), getrandom::u64().map_err(io::Error::other)?))
}

fn is_draft(name: &str) -> bool {
    matches!(name.split('.').collect::<Vec<_>>()[..], [step, token, DRAFT] if step_of(Path::new(step)).is_some() && token.len() == 16)
}

fn names(folder: &Path) -> io::Result<Vec<String>> {
    folder.read_dir()?.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
}

/// Newest first.
pub fn steps(folder: &Path) -> Result<Vec<u64>, Fault> {
    if folder.is_file() {
        return Err(FaultKind::Unreadable.at(folder, "it is a file, and checkpoints are folders"));
    }
    let names = names(folder).map_err(|cause| FaultKind::Unreadable.at(folder, cause))?;
    let mut steps = Vec::from_iter(names.iter().filter_map(|name| step_of(Path::new(name))));
    steps.sort_by_key(|&step| std::cmp::Reverse(step));
    Ok(steps)
}

/// Whether a folder has any checkpoint, sound or not.
pub fn holds_checkpoints(folder: &Path) -> bool {
    steps(folder).is_ok_and(|steps| !steps.is_empty())
}

/// Makes a folder's list of names last.
fn sync(folder: &Path) -> io::Result<()> {
    if cfg!(unix) { File::open(folder)?.sync_all() } else { Ok(()) }
}

pub struct Lock(Handle);

impl Drop for Lock {
    /// Closing the file would not do, while a process that was forked meanwhile still has it open.
    fn drop(&mut self) {
        let _ = self.0.as_file().unlock();
    }
}

/// Keeps other jobs out until it is dropped, and clears away the drafts of those that crashed.
pub fn lock(folder: &Path) -> Result<Lock, Fault> {
    if step_of(folder).is_some() && folder.join(MANIFEST).exists() {
        let cause = "it is one checkpoint, and not a folder of them; name the folder above it";
        return Err(FaultKind::Unwritable.at(folder, cause));
    }
    let attempt = || {
        fs::create_dir_all(folder)?;
        // Its parent may not be ours to open.
        let _ = sync(&folder.join(".."));
        let lock = File::options().create(true).append(true).open(folder.join(LOCK))?;
        lock.try_lock().map_err(|cause| match cause {
            TryLockError::WouldBlock => io::Error::other("another job is using this folder"),
            TryLockError::Error(cause) => {
                io::Error::other(format!("it cannot be locked ({cause})"))
            }
        })?;
        names(folder)?
            .iter()
            .filter(|name| is_draft(name))
            .for_each(|name| discard(&folder.join(name)));
        Handle::from_file(lock).map(Lock)
    };
    attempt().map_err(write_fault(folder))
}

/// A folder that was deleted and made again may be another job's by now.
pub fn check_lock(folder: &Path, lock: &Lock) -> Result<(), Fault> {
    match Handle::from_path(folder.join(LOCK)) {
        Ok(found) if found == lock.0 => Ok(()),
        _ => Err(FaultKind::Unwritable
            .at(folder, format!("its {LOCK} is no longer the one that this job took"))),
    }
}

/// Returns its name.
pub fn begin_draft(folder: &Path, step: u64) -> Result<String, Fault> {
    let made =
        unique_name(step, DRAFT).and_then(|name| fs::create_dir(folder.join(&name)).map(|()| name));
    made.map_err(write_fault(folder))
}

/// What cannot be deleted now is tried again by the next job.
pub fn discard(draft: &Path) {
    if !draft.is_symlink() {
        let files = names(draft).unwrap_or_default().into_iter().filter(|name| is_own_file(name));
        files.for_each(|name| _ = fs::remove_file(draft.join(name)));
        let _ = fs::remove_dir(draft);
    }
}

/// Turns a draft whose other files are on the disk into a checkpoint.
pub fn commit(
    folder: &Path,
    draft: &Path,
    manifest: &Manifest,
    watch: &Watch,
) -> Result<(), Fault> {
    write_file(&draft.join(MANIFEST), [manifest.text().as_bytes()], watch)?;
    let target = folder.join(name(manifest.step));
    if target.symlink_metadata().is_ok() {
        return Err(FaultKind::Unwritable.at(&target, "it exists already"));
    }
    sync(draft)
        .and_then(|()| fs::rename(draft, &target))
        .and_then(|()| sync(folder))
        .map_err(write_fault(&target))
}

/// Leaves the newest `keep` up to this step, the spared one, and any that is a link or holds something of someone else's.
pub fn prune(folder: &Path, newest: u64, keep: usize, spared: Option<u64>) -> Result<(), Fault> {
    for step in steps(folder)?
        .into_iter()
        .filter(|&step| step <= newest)
        .skip(keep)
        .filter(|&step| Some(step) != spared)
    {
        let path = folder.join(name(step));
        let (Ok(manifest), Ok(held), false) =
            (Manifest::read(&path), names(&path), path.is_symlink())
        else {
            continue;
        };
        if held.iter().all(|name| name == MANIFEST || manifest.files.contains_key(name)) {
            let draft = folder.join(unique_name(step, DRAFT).map_err(write_fault(folder))?);
            fs::rename(&path, &draft).and_then(|()| sync(folder)).map_err(write_fault(&path))?;
            discard(&draft);
        }
    }
    Ok(())
}

/// Renames the checkpoints after a step, which are damaged, so that their steps can be saved again.
pub fn set_aside_after(folder: &Path, sound: u64) -> Result<(), Fault> {
    steps(folder)?.into_iter().filter(|&step| step > sound).try_for_each(|step| {
        let path = folder.join(name(step));
        unique_name(step, "damaged")
            .and_then(|name| fs::rename(&path, folder.join(name)))
            .map_err(write_fault(&path))
    })
}
