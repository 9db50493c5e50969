//! The weights that a job starts from.

use super::tables::model::Model;
use crate::files::facts;
use crate::language::Stored;
use crate::{Checkpoint, Error, Program, Result, TensorFile};
use std::path::{Path, PathBuf};
use xxhash_rust::xxh3::xxh3_128;

pub enum Base<'a> {
    Seed,
    /// With the frozen weights that it has left out.
    Checkpoint(Checkpoint, Option<Stored<'a>>),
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
                let language = model.language().filter(|_| checkpoint.omits_frozen());
                let stored =
                    language.map(|language| language.base_weights(program)).transpose()?.flatten();
                let frozen =
                    language.filter(|_| stored.is_some()).map(|language| language.frozen(program));
                checkpoint.check_beside(
                    program,
                    &frozen.into_iter().flatten().map(String::from).collect(),
                )?;
                let base = stored
                    .as_ref()
                    .map(Stored::checksum)
                    .transpose()?
                    .map(|sum| (facts::BASE, sum));
                check(
                    checkpoint.path(),
                    facts::difference(base.as_slice(), |name| checkpoint.fact(name)),
                )?;
                Ok(Self::Checkpoint(checkpoint, stored))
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
    pub fn checksum(&self) -> Result<String> {
        match self {
            Self::Seed => Ok("from the seed".into()),
            Self::Language(stored) => stored.checksum(),
            Self::File(_, file) => facts::of_tensors(
                file.shapes().map(|(name, _)| Ok((name.into(), file.checksum(name)?))),
            ),
            Self::Checkpoint(checkpoint, stored) => {
                let of_weight = |(name, _): (&str, _)| {
                    Ok((name.into(), xxh3_128(checkpoint.weight(name)?.as_bytes())))
                };
                let others = stored.iter().map(|stored| Ok((stored.checksum()?, 0)));
                facts::of_tensors(checkpoint.parameters().map(of_weight).chain(others))
            }
        }
    }

    /// The files that any frozen weights come from.
    pub fn frozen(&self) -> Option<&Stored<'a>> {
        if let Self::Checkpoint(_, stored) = self { stored.as_ref() } else { self.stored() }
    }

    pub fn stored(&self) -> Option<&Stored<'a>> {
        if let Self::Language(stored) = self { Some(stored) } else { None }
    }
}
