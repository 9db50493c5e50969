//! Makes sure, before step 1, that a job's outputs can be written and would destroy no input.

use crate::failure::Failure;
use crate::job::Job;
use crate::log::Log;
use crate::save::Saver;
use crate::tensorboard::Board;
use std::fs::File;
use std::io::{self, Error, Write};
use std::path::{Path, PathBuf};

/// The files that a job reads.
fn inputs(job: &Job) -> Vec<PathBuf> {
    let sources = job.model.language().into_iter().flat_map(|language| language.folders());
    let sources: Vec<_> = sources
        .flat_map(|folder| folder.read_dir())
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .collect();
    let is_part = |path: &&PathBuf| {
        path.extension()
            .is_some_and(|end| ["json", "jinja", "safetensors"].iter().any(|own| end == *own))
    };
    let named = job.data.paths().map(Into::into).chain(job.files.iter().cloned());
    named.chain(sources.iter().filter(is_part).cloned()).collect()
}

/// For a file that is written in place of running the job.
pub fn check_alone(job: &Job, path: &Path) -> io::Result<()> {
    let inputs = inputs(job);
    let others = [&job.initial_weights, &job.final_weights, &job.log].into_iter().flatten();
    check_replaceable(path, &Vec::from_iter(inputs.iter().chain(others).map(PathBuf::as_path)))
}

/// `resumed` is the step that the job goes on from, if it does.
pub fn prepare(job: &Job, saver: &Saver, resumed: Option<u64>) -> Result<Log, Failure> {
    let refuse = |key, path: &Path, cause: Error| {
        job.settings.blame(key, format!("cannot write {}: {cause}", path.display()))
    };
    let inputs = inputs(job);
    let mut in_use = Vec::from_iter(inputs.iter().map(PathBuf::as_path));
    let exported: Vec<_> = saver
        .folders
        .iter()
        .flat_map(|(export, folder, companions)| {
            companions
                .names()
                .chain([export.weights_file()])
                .map(|name| (export.key(), folder.join(name)))
        })
        .collect();
    for (key, path) in &exported {
        check_replaceable(path, &in_use).map_err(|cause| refuse(key, path, cause))?;
        in_use.push(path);
    }
    for (export, folder, companions) in &saver.folders {
        if let Some(name) = companions.foreign_file(folder) {
            let cause = format!("{folder:?} holds another model's {name}; choose another folder");
            return Err(job.settings.blame(export.key(), cause));
        }
    }
    // New weights may replace the initial ones, since they do so atomically.
    if let Some(path) = &job.final_weights {
        check_replaceable(path, &in_use).map_err(|cause| refuse("output.weights", path, cause))?;
    }
    in_use.extend(
        [&job.initial_weights, &job.final_weights].into_iter().flatten().map(PathBuf::as_path),
    );
    for (key, path) in job.monitors.traces() {
        check_replaceable(path, &in_use).map_err(|cause| refuse(key, path, cause))?;
        in_use.push(path);
    }
    let (mut log, board) = (Log::default(), job.monitors.tensorboard.as_deref());
    let refuse_board = |folder, cause| refuse("output.tensorboard", folder, cause);
    if let Some(folder) = board {
        check_folder(folder, &in_use).map_err(|cause| refuse_board(folder, cause))?;
    }
    job.monitors.listen(&job.settings)?;
    if let Some(path) = &job.log {
        log = make_way(path, &in_use)
            .and_then(|()| if resumed.is_some() { Log::append(path) } else { Log::create(path) })
            .map_err(|cause| refuse("output.log", path, cause))?;
    }
    if let Some(folder) = board {
        let first = resumed.map_or(0, |step| step + 1);
        log.board =
            Some(Board::create(folder, first).map_err(|cause| refuse_board(folder, cause))?);
    }
    Ok(log)
}

/// The file appears whole or not at all, with the permissions of any new one.
pub fn write_whole(path: &Path, bytes: &[u8]) -> io::Result<()> {
    fill_whole(path, |file| file.write_all(bytes))
}

pub fn fill_whole(path: &Path, fill: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
    let mut draft =
        tempfile::Builder::new().make_in(folder_of(path), |path| File::create_new(path))?;
    fill(draft.as_file_mut())?;
    draft.as_file().sync_all()?;
    Ok(draft.persist(path).map(drop)?)
}

fn folder_of(path: &Path) -> PathBuf {
    Path::new(".").join(path.parent().unwrap_or(path))
}

/// A path with links and dots resolved, even if its last part does not exist yet.
fn resolved(path: &Path) -> Option<PathBuf> {
    path.canonicalize()
        .ok()
        .or_else(|| Some(folder_of(path).canonicalize().ok()?.join(path.file_name()?)))
}

fn make_way(path: &Path, in_use: &[&Path]) -> io::Result<()> {
    if path.is_dir() || path.to_string_lossy().ends_with(std::path::is_separator) {
        return Err(Error::other("it is a folder"));
    }
    std::fs::create_dir_all(folder_of(path))?;
    let target = resolved(path).ok_or(Error::other("it names no file"))?;
    let is_idx_file_of = |folder: &Path| {
        target.parent() == Some(folder) && path.to_string_lossy().contains("-ubyte")
    };
    // Only files are compared, since opening a pipe to do so would block.
    let is_same_file = |first: &Path, second: &Path| {
        second.is_file() && same_file::is_same_file(first, second).unwrap_or(false)
    };
    if in_use
        .iter()
        .filter_map(|path| resolved(path))
        .any(|used| used == target || is_same_file(&used, &target) || is_idx_file_of(&used))
    {
        return Err(Error::other("the job uses that file for something else"));
    }
    Ok(())
}

/// The folders of the files in use have been made, so one that is missing may only be such a file.
fn check_folder(folder: &Path, in_use: &[&Path]) -> io::Result<()> {
    for missing in folder.ancestors().take_while(|own| !own.exists()).filter_map(resolved) {
        if in_use.iter().any(|used| resolved(used).is_some_and(|used| used == missing)) {
            return Err(Error::other("the job uses that name for a file"));
        }
    }
    std::fs::create_dir_all(folder)?;
    tempfile::tempfile_in(folder).map(drop)
}

pub fn check_replaceable(path: &Path, in_use: &[&Path]) -> io::Result<()> {
    make_way(path, in_use)?;
    match path.metadata() {
        Ok(existing) if !existing.is_file() => Err(Error::other("it is not a regular file")),
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(cause),
        _ => tempfile::tempfile_in(folder_of(path)).map(drop),
    }
}
