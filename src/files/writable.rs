//! Finds out, before any work is done, whether a file can be written and would destroy nothing.

use std::io::{self, Error};
use std::path::{Path, PathBuf};

fn folder_of(path: &Path) -> PathBuf {
    Path::new(".").join(path.parent().unwrap_or(path))
}

/// A path with links and dots resolved, even if its last part does not exist yet.
fn resolved(path: &Path) -> Option<PathBuf> {
    path.canonicalize()
        .ok()
        .or_else(|| Some(folder_of(path).canonicalize().ok()?.join(path.file_name()?)))
}

pub fn make_way(path: &Path, in_use: &[&Path]) -> io::Result<()> {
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
pub fn check_folder(folder: &Path, in_use: &[&Path]) -> io::Result<()> {
    for missing in folder.ancestors().take_while(|path| !path.exists()).filter_map(resolved) {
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
