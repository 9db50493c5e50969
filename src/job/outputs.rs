//! Makes sure, before step 1, that a job's outputs can be written and would destroy nothing.

use super::log::{Board, Log};
use super::spec::Spec;
use crate::Result;
use crate::files::output::Output;
use crate::files::place::Place;
use crate::files::writable::{check_folder, check_replaceable, make_way};
use crate::language::export::check_foreign;
use std::fs::File;
use std::io::{self, Error, Read};
use std::path::{Path, PathBuf};

/// How a log starts.
const LOG: &str = r#"{"event":""#;

/// The files of a model or a checkpoint in a folder.
fn parts_of(folder: &Path) -> Vec<PathBuf> {
    let is_part = |path: &PathBuf| {
        path.extension()
            .is_some_and(|end| ["json", "jinja", "safetensors"].iter().any(|ending| end == *ending))
    };
    let entries = folder.read_dir().into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).filter(is_part).collect()
}

/// The files that a job reads, but for `model.weights`.
fn inputs(job: &Spec) -> Vec<PathBuf> {
    let sources = job.model.language().into_iter().flat_map(|language| language.folders());
    let named = job.data.paths().into_iter().chain(job.files.iter().cloned());
    named.chain(sources.flat_map(|folder| parts_of(&folder))).collect()
}

/// The place of a result that the job saves over its own `model.weights`.
pub fn in_place(job: &Spec) -> Option<Place> {
    let weights = job.initial_weights.as_ref()?;
    let folders =
        job.output.exports.iter().map(|(export, path)| Place::Folder(path.clone(), *export));
    let files = job.output.weights.iter().chain(&job.checkpoint.dir).cloned().map(Place::File);
    folders.chain(files).find(|place| place.holds(weights)).map(|place| place.resolved())
}

/// Sets aside a file that is about to be written afresh, unless it starts as one of that kind does.
pub fn keep_if_foreign(path: &Path, opening: &str) -> io::Result<()> {
    let (place, mut found) = (Place::File(path.into()), Vec::new());
    if path.is_file() && place.is_taken() {
        File::open(path)?.take(opening.len() as u64).read_to_end(&mut found)?;
        if !opening.as_bytes().starts_with(&found) {
            tracing::info!("What was in {path:?} is kept in {:?}", place.set_aside()?);
        }
    }
    Ok(())
}

/// For a file that is written in place of running the job.
pub fn check_alone(job: &Spec, path: &Path) -> io::Result<()> {
    let inputs = inputs(job);
    let others = [&job.initial_weights, &job.output.weights, &job.output.log].into_iter().flatten();
    check_replaceable(path, &Vec::from_iter(inputs.iter().chain(others).map(PathBuf::as_path)))
}

/// `resumed` is the step that the job goes on from, if it does.
pub fn prepare(job: &Spec, outputs: &[Output], resumed: Option<u64>, log: &mut Log) -> Result<()> {
    let refuse = |key, path: &Path, cause: Error| {
        job.settings.blame(key, format!("cannot write {}: {cause}", path.display()))
    };
    let inputs = inputs(job);
    let mut in_use = Vec::from_iter(inputs.iter().map(PathBuf::as_path));
    // A result may replace `model.weights`, since it does so only once the job has succeeded.
    let results = Vec::from_iter(outputs.iter().map(|output| (output, output.files())));
    for (output, files) in &results {
        for path in files {
            check_replaceable(path, &in_use).map_err(|cause| refuse(output.key(), path, cause))?;
            in_use.push(path);
        }
    }
    for output in outputs {
        check_foreign(output).map_err(|cause| job.settings.blame(output.key(), cause))?;
    }
    let weights = Vec::from_iter(
        job.initial_weights
            .iter()
            .flat_map(|path| parts_of(path).into_iter().chain([path.clone()])),
    );
    in_use.extend(weights.iter().map(PathBuf::as_path));
    for (key, path, _) in job.output.traces() {
        check_replaceable(path, &in_use).map_err(|cause| refuse(key, path, cause))?;
        in_use.push(path);
    }
    let board = job.output.tensorboard.as_deref();
    let refuse_board = |folder, cause| refuse("output.tensorboard", folder, cause);
    if let Some(folder) = board {
        check_folder(folder, &in_use).map_err(|cause| refuse_board(folder, cause))?;
    }
    job.output.listen(&job.settings)?;
    if let Some(path) = &job.output.log {
        // A stream may lead to a file that holds the shell's own lines.
        let is_stream = ["/dev/std", "/dev/fd/", "/proc/"]
            .iter()
            .any(|prefix| path.to_string_lossy().starts_with(prefix));
        let open = |()| match resumed.is_some() || is_stream {
            true => log.append(path),
            false => log.create(path),
        };
        make_way(path, &in_use)
            .and_then(|()| if is_stream { Ok(()) } else { keep_if_foreign(path, LOG) })
            .and_then(open)
            .map_err(|cause| refuse("output.log", path, cause))?;
    }
    for (key, path, opening) in job.output.traces() {
        keep_if_foreign(path, opening).map_err(|cause| refuse(key, path, cause))?;
    }
    if let Some(folder) = board {
        let first = resumed.map_or(0, |step| step + 1);
        log.board =
            Some(Board::create(folder, first).map_err(|cause| refuse_board(folder, cause))?);
    }
    Ok(())
}
