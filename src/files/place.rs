//! Puts a result where it belongs, and keeps whatever was there.
//!
//! A result is first written whole under a spare name, which is beside a file and inside a folder. It then
//! takes its place by renaming, and what it displaces gets another spare name, unless that is the same.

use super::export::{Export, model_files, shards_in};
use crate::{Error, Result};
use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use sternwheel_kernels::checksum_of;
use xxhash_rust::xxh3::Xxh3Default;

/// Where a result belongs.
#[derive(Clone)]
pub enum Place {
    File(PathBuf),
    /// A model's or an adapter's files in it, and nothing else that it holds.
    Folder(PathBuf, Export),
}

/// A result that is whole, and not in its place yet.
pub struct Staged {
    pub place: Place,
    pub spare: PathBuf,
}

/// Of a file's bytes, or of a folder's names and files.
fn checksum(path: &Path) -> io::Result<u128> {
    if !path.is_dir() {
        return checksum_of(File::open(path)?);
    }
    let (mut hash, names) =
        (Xxh3Default::new(), path.read_dir()?.map(|entry| Ok(entry?.file_name())));
    for name in names.collect::<io::Result<BTreeSet<_>>>()? {
        hash.update(name.as_encoded_bytes());
        hash.update(&checksum(&path.join(name))?.to_le_bytes());
    }
    Ok(hash.digest128())
}

/// The checksum of each part of a result that is there.
pub type Contents = Vec<Option<u128>>;

impl Place {
    pub fn path(&self) -> &Path {
        let (Self::File(path) | Self::Folder(path, _)) = self;
        path
    }

    /// The same place, where a link leads.
    pub fn resolved(&self) -> Self {
        match self {
            Self::File(path) if path.is_symlink() => {
                Self::File(path.canonicalize().unwrap_or(path.clone()))
            }
            other => other.clone(),
        }
    }

    /// The paths of a result that is here, or else under a spare name, whether or not they exist.
    fn parts(&self, at: &Path) -> Vec<PathBuf> {
        self.moves(at, at).into_iter().map(|paths| paths.0).collect()
    }

    /// Each of those, with where it would be if the result were moved.
    fn moves(&self, from: &Path, to: &Path) -> Vec<(PathBuf, PathBuf)> {
        let Self::Folder(_, export) = self else { return vec![(from.into(), to.into())] };
        let shards = if *export == Export::Model { shards_in(from) } else { Vec::new() };
        let names = shards.into_iter().chain(export.files().map(String::from));
        names.map(|name| (from.join(&name), to.join(&name))).collect()
    }

    fn spare(&self, label: &str, number: u32) -> PathBuf {
        match self {
            Self::File(path) => path.with_added_extension(format!("{label}-{number}")),
            Self::Folder(path, _) => path.join(format!("{label}-{number}")),
        }
    }

    fn contents_at(&self, at: &Path) -> Option<Contents> {
        let part = |path: &PathBuf| path.exists().then(|| checksum(path)).transpose().ok();
        self.parts(at).iter().map(part).collect()
    }

    /// None if they cannot be read.
    pub fn contents(&self) -> Option<Contents> {
        self.contents_at(self.path())
    }

    /// Whether a result here is, or is a part of, or has in it, the weights at a path.
    pub fn holds(&self, weights: &Path) -> bool {
        let [Ok(own), Ok(weights)] = [self.path(), weights].map(Path::canonicalize) else {
            return false;
        };
        own == weights
            || self.parts(&own).contains(&weights)
            || model_files().any(|name| weights.join(name) == own)
    }

    /// Whether it holds anything to lose.
    pub fn is_taken(&self) -> bool {
        self.parts(self.path())
            .iter()
            .any(|part| part.metadata().is_ok_and(|about| about.len() > 0))
    }

    /// Has a result written under a spare name.
    pub fn stage(&self, write: impl FnOnce(&Path) -> Result<()>) -> Result<Staged> {
        let place = self.resolved();
        let mut spares = (std::process::id()..).map(|number| place.spare("new", number));
        let spare = spares.find(|path| path.symlink_metadata().is_err()).expect("one is free");
        write(&spare).map_err(|error| {
            let _ = fs::remove_dir_all(&spare);
            // The user knows the place, and not the spare name.
            let Error::Write { path, cause } = &error else { return error };
            let inside = path.strip_prefix(&spare).into_iter().flatten();
            Error::write(&PathBuf::from_iter(self.path().iter().chain(inside)), cause)
        })?;
        Ok(Staged { place, spare })
    }

    /// Moves what is here to a name that nothing else has, and returns that.
    pub fn set_aside(&self) -> io::Result<PathBuf> {
        let this = self.resolved();
        let claim = |spare: PathBuf| match this {
            Self::File(_) => File::create_new(&spare).map(|_| spare),
            Self::Folder(..) => fs::create_dir(&spare).map(|()| spare),
        };
        let mut claims = (1..).map(|number| claim(this.spare("old", number)));
        let is_free = |claim: &io::Result<_>| {
            !claim.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AlreadyExists)
        };
        let spare = claims.find(is_free).expect("one is free")?;
        // The config goes first, so that no loader takes what is left for a model.
        for (from, to) in this.moves(this.path(), &spare).into_iter().rev() {
            if from.symlink_metadata().is_ok() {
                fs::rename(from, to)?;
            }
        }
        Ok(spare)
    }
}

impl Staged {
    pub fn contents(&self) -> Option<Contents> {
        self.place.contents_at(&self.spare)
    }

    /// Returns where what it displaced is. A file that is still as `replaceable` says is not kept.
    pub fn install(&self, replaceable: Option<&Contents>) -> Result<Option<PathBuf>> {
        let Self { place, spare } = self;
        let pairs = place.moves(spare, place.path());
        let found = place.is_taken().then(|| place.contents()).flatten();
        let attempt = || {
            if found.is_some() && found == self.contents() {
                return if spare.is_dir() {
                    fs::remove_dir_all(spare)
                } else {
                    fs::remove_file(spare)
                }
                .map(|()| None);
            }
            for (new, old) in pairs.iter().filter(|(new, _)| new.is_file()) {
                let _ =
                    old.metadata().and_then(|about| fs::set_permissions(new, about.permissions()));
            }
            let replaces = found.is_some() && found.as_ref() == replaceable;
            let keeps = place.is_taken() && !(replaces && matches!(place, Place::File(_)));
            let aside = keeps.then(|| place.set_aside()).transpose()?;
            pairs
                .iter()
                .filter(|(new, _)| new.exists())
                .try_for_each(|(new, old)| fs::rename(new, old))?;
            let _ = fs::remove_dir(spare);
            // Only then do the new names outlast a loss of power. Not every system can.
            let _ = File::open(Path::new(".").join(spare.parent().unwrap_or(spare)))
                .and_then(|folder| folder.sync_all());
            Ok(aside)
        };
        attempt().map_err(|cause| Error::write(place.path(), cause))
    }
}
