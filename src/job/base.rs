//! The weights that a job starts from.

use super::tables::model::Model;
use crate::files::facts;
use crate::language::Stored;
use crate::{Checkpoint, Error, Program, Result, TensorFile};
use std::path::{Path, PathBuf};
use xxhash_rust::xxh3::xxh3_128;

pub enum Base<'a> {
    Seed,
    Checkpoint(Checkpoint),
    /// A classifier's.
    File(PathBuf, TensorFile),
    Language(Stored<'a>),
}

impl<'a> Base<'a> {
    /// The weights at a path, or else the pretrained ones, or else the seed's.
    pub fn open(model: &'a Model, program: &Program, path: Option<&Path>) -> Result<Self> {
        let check = |path: &Path, difference: Option<String>| {
            difference.map_or(Ok(()), |cause| Err(Error::read(path, cause)))
        };
        match (path, model.language()) {
            (Some(path), _) if Checkpoint::is_at(path) => {
                let checkpoint = Checkpoint::open(path)?;
                check(
                    checkpoint.path(),
                    facts::difference(&model.facts(), |name| checkpoint.fact(name)),
                )?;
                checkpoint.check(program)?;
                Ok(Self::Checkpoint(checkpoint))
            }
            (path, Some(language)) => {
                Ok(language.weights(path, program)?.map_or(Self::Seed, Self::Language))
            }
            (Some(path), None) => {
                let file = TensorFile::open(path)?;
                check(path, facts::difference(&model.facts(), |name| file.metadata(name)))?;
                Ok(Self::File(path.into(), file))
            }
            (None, None) => Ok(Self::Seed),
        }
    }

    /// The value of [`facts::BASE`]. It reads every weight once.
    pub fn checksum(&self, program: &Program) -> Result<String> {
        match self {
            Self::Seed => Ok("from the seed".into()),
            Self::Language(stored) => stored.checksum(),
            Self::File(_, file) => facts::of_tensors(
                file.shapes().map(|(name, _)| Ok((name.into(), file.checksum(name)?))),
            ),
            Self::Checkpoint(checkpoint) => {
                let names =
                    std::collections::BTreeSet::from_iter(program.parameters().map(|pair| pair.0));
                let of_weight =
                    |name: &str| Ok((name.into(), xxh3_128(checkpoint.weight(name)?.as_bytes())));
                facts::of_tensors(names.into_iter().map(of_weight))
            }
        }
    }

    pub fn stored(&self) -> Option<&Stored<'a>> {
        if let Self::Language(stored) = self { Some(stored) } else { None }
    }
}
