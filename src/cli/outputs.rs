//! Makes sure, before step 1, that a job's outputs can be written and would destroy no input.

use crate::failure::Failure;
use crate::job::Job;
use crate::log::Log;
use crate::save::Saver;
use std::fs::File;
use std::io::{self, Error, Write};
use std::path::{Path, PathBuf};

pub fn prepare(job: &Job, saver: &Saver, is_resumed: bool) -> Result<Log, Failure> {
    let refuse = |key, path: &Path, cause: Error| {
        job.settings.blame(key, format!("cannot write {}: {cause}", path.display()))
    };
    let mut in_use: Vec<&Path> =
        job.data.paths().chain(job.files.iter().map(PathBuf::as_path)).collect();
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
    in_use.extend(sources.iter().filter(is_part).map(PathBuf::as_path));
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
    let Some(path) = &job.log else { return Ok(Log::none()) };
    make_way(path, &in_use)
        .and_then(|()| if is_resumed { Log::append(path) } else { Log::create(path) })
        .map_err(|cause| refuse("output.log", path, cause))
}

/// The file appears whole or not at all, with the permissions of any new one.
pub fn write_whole(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut draft =
        tempfile::Builder::new().make_in(folder_of(path), |path| File::create_new(path))?;
    draft.write_all(bytes)?;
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

pub fn check_replaceable(path: &Path, in_use: &[&Path]) -> io::Result<()> {
    make_way(path, in_use)?;
    match path.metadata() {
        Ok(existing) if !existing.is_file() => Err(Error::other("it is not a regular file")),
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(cause),
        _ => tempfile::tempfile_in(folder_of(path)).map(drop),
    }
}
