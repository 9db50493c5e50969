//! The files that some paths stand for: each is a file, a folder or a pattern.

use super::format::Format;
use crate::{Error, Result};
use glob::{MatchOptions, Pattern};
use std::path::{Path, PathBuf};

/// What `datasets`, Spark and the hub keep beside the samples.
const NOT_SAMPLES: &str =
    "dataset_info.json dataset_infos.json dataset_dict.json _metadata _success
    readme readme.md readme.txt license license.md license.txt";
const TRAINING: &[&str] = &["train", "training"];
const VALIDATION: &[&str] = &["validation", "valid", "val", "dev", "eval", "evaluation"];
const TEST: &[&str] = &["test", "testing"];
const MAX_DEPTH: usize = 8;

/// What a set of samples is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Split {
    Training,
    HeldOut,
}

/// In the order given, and by name within a folder or a pattern.
pub fn files(paths: &[PathBuf], split: Split) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in paths {
        if path.is_dir() {
            files.extend(in_folder(path, split)?);
        } else if !path.exists() && path.to_string_lossy().contains(['*', '?', '[']) {
            files.extend(matching(path)?);
        } else {
            files.push(path.clone());
        }
    }
    Ok(files)
}

/// Those of every split, as far as they can be found.
pub fn all_files(paths: &[PathBuf]) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for path in paths {
        let _ = if path.is_dir() {
            walk(path, 0, &mut files)
        } else {
            matching(path).map(|found| files.extend(found))
        };
    }
    files.retain(|file| Format::named(file).is_some());
    files
}

fn matching(pattern: &Path) -> Result<Vec<PathBuf>> {
    // A folder that exists is taken as it is named, brackets and all.
    let folder = pattern.ancestors().find(|folder| folder.is_dir()).unwrap_or(Path::new(""));
    let rest = pattern.strip_prefix(folder).expect("it starts there");
    let whole = Path::new(&Pattern::escape(&folder.to_string_lossy())).join(rest);
    let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
    let found = glob::glob_with(&whole.to_string_lossy(), options)
        .map_err(|cause| Error::read(pattern, cause))?;
    let mut files =
        found.collect::<Result<Vec<_>, _>>().map_err(|cause| Error::read(pattern, cause))?;
    files.retain(|path| !path.is_dir() && !is_companion(path));
    match files.is_empty() {
        true => Err(Error::read(pattern, "no file matches it")),
        false => Ok(files),
    }
}

fn is_companion(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    NOT_SAMPLES.split_whitespace().any(|other| other == name)
        || name == "state.json" && path.with_file_name("dataset_info.json").exists()
}

/// It passes over what is hidden, and the results of jobs.
fn walk(folder: &Path, depth: usize, files: &mut Vec<PathBuf>) -> Result<()> {
    let entries = folder.read_dir().and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = entries.map_err(|cause| Error::read(folder, cause))?;
    paths.sort();
    for path in paths {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name.starts_with('.') || name.starts_with("__") || is_companion(&path) {
            continue;
        } else if !path.is_dir() {
            files.push(path);
        } else if depth == MAX_DEPTH {
            return Err(Error::read(
                &path,
                format!("it is more than {MAX_DEPTH} folders deep, which is the limit"),
            ));
        } else if !["sternwheel.lock", "tokenizer.json"].iter().any(|own| path.join(own).exists()) {
            walk(&path, depth + 1, files)?;
        }
    }
    Ok(())
}

/// The innermost part of a path decides, unless it names several splits, as `train_test_split` does.
fn split_named(path: &Path) -> Option<&'static [&'static str]> {
    path.iter().rev().find_map(|part| {
        let part = part.to_string_lossy().to_lowercase();
        let is_named = |names: &&[&str]| {
            part.split(|c: char| !c.is_alphabetic()).any(|word| names.contains(&word))
        };
        match Vec::from_iter([TRAINING, VALIDATION, TEST].into_iter().filter(is_named))[..] {
            [only] => Some(only),
            [first, _] if first != TRAINING => Some(first),
            _ => None,
        }
    })
}

/// The held-out files. A folder must not give any that are trained on.
pub fn held_out(paths: &[PathBuf], training: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let (held_out, trained) = (
        files(paths, Split::HeldOut)?,
        Vec::from_iter(training.iter().flat_map(|path| path.canonicalize())),
    );
    let is_trained = |file: &&PathBuf| {
        paths.iter().any(|path| path.is_dir() && file.starts_with(path))
            && file.canonicalize().is_ok_and(|file| trained.contains(&file))
    };
    match held_out.iter().find(is_trained) {
        Some(file) => Err(Error::read(
            file,
            "it would be both trained on and held out; name other files in `data.eval_path`, or set `data.eval_share` in its place",
        )),
        None => Ok(held_out),
    }
}

/// Where the files' names say which split they are of, as the hub's do, only that split's are taken.
fn in_folder(folder: &Path, split: Split) -> Result<Vec<PathBuf>> {
    let mut all = Vec::new();
    walk(folder, 0, &mut all)?;
    let is_of = |file: &Path, names: &[&str]| {
        split_named(file.strip_prefix(folder).unwrap_or(file)) == Some(names)
    };
    let is_held_out = |file: &Path| is_of(file, VALIDATION) || is_of(file, TEST);
    let mut chosen = Vec::from_iter(all.iter().cloned());
    let mut prefer = |is_wanted: &dyn Fn(&Path) -> bool| {
        if chosen.iter().any(|file| is_wanted(file)) {
            chosen.retain(|file| is_wanted(file));
        }
    };
    prefer(&|file| Format::named(file).is_some_and(|format| format != Format::Text));
    prefer(&|file| Format::named(file).is_some());
    match split {
        Split::Training => prefer(&|file| !is_held_out(file)),
        Split::HeldOut => {
            [VALIDATION, TEST].iter().for_each(|names| prefer(&|file| is_of(file, names)))
        }
    }
    if chosen.iter().any(|file| file.extension().is_some_and(|end| end == "arrow")) {
        return Err(Error::read(
            folder,
            "it has Arrow files, which cannot be read; save them with `to_parquet`",
        ));
    } else if chosen.first().and_then(|file| Format::named(file)).is_none() {
        return Err(Error::read(
            folder,
            "it has no .parquet, .jsonl, .json, .csv, .tsv or .txt file, gzipped or not",
        ));
    }
    all.retain(|file| chosen.binary_search(file).is_err());
    if let Some(first) = all.first().filter(|_| split == Split::Training) {
        tracing::warn!(
            "{folder:?}: {} of its files, such as {first:?}, are of another split or kind, and are left out",
            all.len()
        );
    }
    Ok(chosen)
}
