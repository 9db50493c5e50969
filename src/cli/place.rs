//! Puts a result where it belongs, and keeps whatever was there.
//!
//! A result is first written whole under a spare name, which is beside a file and inside a folder. It then
//! takes its place by renaming, and what it displaces gets another spare name, unless that is the same.

use crate::failure::Failure;
use crate::language::export::model_files;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

/// Where a result belongs.
#[derive(Clone)]
pub enum Place {
    File(PathBuf),
    /// A model's files in it, and nothing else that it holds.
    Folder(PathBuf),
}

/// A result that is whole, and not in its place yet.
pub struct Staged {
    pub place: Place,
    pub spare: PathBuf,
}

fn has_same_contents(one: &Path, other: &Path) -> io::Result<bool> {
    if one.is_dir() || other.is_dir() {
        let names = one.read_dir()?.chain(other.read_dir()?).map(|entry| Ok(entry?.file_name()));
        let same = |name: io::Result<_>| {
            name.and_then(|name| has_same_contents(&one.join(&name), &other.join(&name)))
        };
        return names.map(same).try_fold(true, |all, own| Ok(all && own?));
    }
    let [one, other] = [one, other]
        .map(|path| File::open(path).map(|file| BufReader::with_capacity(1 << 16, file)));
    let (mut one, mut other) = (one?, other?);
    loop {
        let (first, second) = (one.fill_buf()?, other.fill_buf()?);
        let len = first.len().min(second.len());
        if len == 0 || first[..len] != second[..len] {
            return Ok(first.is_empty() && second.is_empty());
        }
        one.consume(len);
        other.consume(len);
    }
}

impl Place {
    pub fn path(&self) -> &Path {
        let (Self::File(path) | Self::Folder(path)) = self;
        path
    }

    /// The same place, where a link leads.
    fn resolved(&self) -> Self {
        match self {
            Self::File(path) if path.is_symlink() => {
                Self::File(path.canonicalize().unwrap_or(path.clone()))
            }
            other => other.clone(),
        }
    }

    /// The paths of a result that is here, or else under a spare name, whether or not they exist.
    fn parts(&self, at: &Path) -> Vec<PathBuf> {
        match self {
            Self::File(_) => vec![at.into()],
            Self::Folder(_) => model_files().map(|name| at.join(name)).collect(),
        }
    }

    fn spare(&self, label: &str, number: u32) -> PathBuf {
        match self {
            Self::File(path) => path.with_added_extension(format!("{label}-{number}")),
            Self::Folder(path) => path.join(format!("{label}-{number}")),
        }
    }

    /// Whether it holds anything to lose.
    pub fn is_taken(&self) -> bool {
        self.parts(self.path())
            .iter()
            .any(|part| part.metadata().is_ok_and(|about| about.len() > 0))
    }

    /// Has a result written under a spare name.
    pub fn stage(
        &self,
        write: impl FnOnce(&Path) -> Result<(), Failure>,
    ) -> Result<Staged, Failure> {
        let place = self.resolved();
        let mut spares = (std::process::id()..).map(|number| place.spare("new", number));
        let spare = spares.find(|own| own.symlink_metadata().is_err()).expect("one is free");
        // The user knows the place, and not the spare name.
        let [shown, hidden] = [self.path(), &spare].map(|own| own.display().to_string());
        write(&spare).map_err(|failure| {
            let _ = fs::remove_dir_all(&spare);
            Failure::Run(failure.to_string().replace(&hidden, &shown))
        })?;
        Ok(Staged { place, spare })
    }

    /// Moves what is here to a name that nothing else has, and returns that.
    pub fn set_aside(&self) -> io::Result<PathBuf> {
        let this = self.resolved();
        let claim = |spare: PathBuf| match this {
            Self::File(_) => File::create_new(&spare).map(|_| spare),
            Self::Folder(_) => fs::create_dir(&spare).map(|()| spare),
        };
        let mut claims = (1..).map(|number| claim(this.spare("old", number)));
        let is_free = |claim: &io::Result<_>| {
            !claim.as_ref().is_err_and(|own| own.kind() == io::ErrorKind::AlreadyExists)
        };
        let spare = claims.find(is_free).expect("one is free")?;
        // The config goes first, so that no loader takes what is left for a model.
        for (from, to) in this.parts(this.path()).iter().zip(this.parts(&spare)).rev() {
            if from.symlink_metadata().is_ok() {
                fs::rename(from, to)?;
            }
        }
        Ok(spare)
    }
}

impl Staged {
    /// Returns where what it displaced is. With `replaces`, a file is not kept.
    pub fn install(&self, replaces: bool) -> Result<Option<PathBuf>, Failure> {
        let Self { place, spare } = self;
        let pairs = Vec::from_iter(place.parts(spare).into_iter().zip(place.parts(place.path())));
        let is_same = |(new, old): &(PathBuf, PathBuf)| {
            !new.exists() && !old.exists() || has_same_contents(new, old).unwrap_or(false)
        };
        let attempt = || {
            if pairs.iter().all(is_same) {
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
        attempt().map_err(|cause| Failure::cannot_write(place.path(), cause))
    }
}
