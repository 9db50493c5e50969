//! A model's files in Hugging Face's layout, on disk or on the hub.

use super::hub::{self, Repository};
use crate::{Error, Result, files};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

/// Several times the largest tokenizers.
const MAX_TEXT_BYTES: u64 = 256 << 20;

pub enum Folder {
    Local(PathBuf),
    Hub(Box<Repository>),
}

impl Folder {
    /// The folder at `path` if there is one, or else the model on the hub that is called `name`.
    pub fn open(name: &str, path: &Path, revision: Option<&str>) -> Result<Self> {
        match (path.is_dir(), path.exists()) {
            (true, _) => Ok(Self::Local(path.into())),
            (_, true) => Err(Error::invalid(format!("{path:?} is a file, not a model's folder"))),
            _ if hub::is_id(name) => {
                Repository::open(name, revision.unwrap_or("main")).map(|hub| Self::Hub(hub.into()))
            }
            _ => Err(Error::invalid(format!("there is no folder {path:?}"))),
        }
    }

    pub fn path(&self) -> PathBuf {
        match self {
            Self::Local(path) => path.clone(),
            Self::Hub(repository) => repository.snapshot(),
        }
    }

    pub fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        match self {
            _ if !name.split('/').all(hub::is_plain) => {
                Err(Error::invalid(format!("{self}: {name:?} is not a plain file name")))
            }
            Self::Local(folder) => {
                Ok(Some(folder.join(name)).filter(|path| path.symlink_metadata().is_ok()))
            }
            Self::Hub(repository) => repository.file(name),
        }
    }

    /// The first of these that it has. One is needed, so a cache that knows of none is not believed.
    pub fn first_of(&self, names: &[&str]) -> Result<Option<PathBuf>> {
        let find = || names.iter().find_map(|name| self.file(name).transpose()).transpose();
        match (find()?, self) {
            (None, Self::Hub(repository)) if repository.forget_absences(names) => find(),
            (found, _) => Ok(found),
        }
    }

    /// The files in one of its folders, each with that folder's name. `likely` is one to try in any case.
    pub fn list(&self, folder: &str, likely: &str) -> BTreeSet<String> {
        let held = self.path().join(folder).read_dir().into_iter().flatten().flatten();
        let held =
            held.filter_map(|entry| entry.file_name().into_string().ok()).chain([likely.into()]);
        let mut names = BTreeSet::from_iter(held.map(|name| format!("{folder}/{name}")));
        if let Self::Hub(repository) = self {
            names.extend(repository.list(folder));
        }
        names.retain(|name| {
            name.split('/').skip(1).all(hub::is_plain)
                && name.rsplit_once('/').is_some_and(|parts| parts.0 == folder)
        });
        names
    }

    /// The failure for a file that is not there.
    pub fn lacks(&self, name: &str, advice: &str) -> Error {
        let hint = if let Self::Hub(repository) = self { repository.hint() } else { "" };
        Error::invalid(format!("{self} has no {name}{hint}{advice}"))
    }

    pub fn text(&self, name: &str) -> Result<Option<String>> {
        self.file(name)?.map(|path| read_text(&path)).transpose()
    }

    pub fn json(&self, name: &str) -> Result<Option<Json>> {
        self.text(name)?.map(|text| Json::parse(format!("{self}/{name}"), &text)).transpose()
    }
}

impl Display for Folder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(path) => path.display().fmt(f),
            Self::Hub(repository) => repository.id.fmt(f),
        }
    }
}

/// A JSON object that can say where it came from. A null counts as a missing key.
#[derive(Clone, Default)]
pub struct Json {
    pub place: String,
    pub fields: Map<String, Value>,
}

impl Json {
    pub fn parse(place: String, text: &str) -> Result<Self> {
        match serde_json::from_str(text) {
            Ok(fields) => Ok(Self { place, fields }),
            Err(cause) => Err(Error::invalid(format!("{place}: {cause}"))),
        }
    }

    pub fn blame(&self, key: &str, cause: impl Display) -> Error {
        Error::Key { place: self.place.clone(), key: key.into(), cause: cause.to_string() }
    }

    pub fn value(&self, key: &str) -> Option<&Value> {
        self.fields.get(key).filter(|value| !value.is_null())
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let typed = self.value(key).map(T::deserialize).transpose();
        typed.map_err(|cause| self.blame(key, files::in_plain_words(&cause.to_string())))
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.blame(key, "it is missing"))
    }

    /// An object inside this one.
    pub fn inner(&self, key: &str) -> Result<Option<Self>> {
        Ok(self.get(key)?.map(|fields| Self { place: format!("{}: `{key}`", self.place), fields }))
    }

    pub fn unimplemented(&self, key: &str) -> Error {
        self.blame(key, format!("{} is not implemented", self.fields[key]))
    }

    /// Refuses each key of an object that has another value here than it has there.
    pub fn only(&self, implemented: Value) -> Result<()> {
        let mut pairs = implemented.as_object().expect("it is an object").iter();
        let same = |one: &Value, other: &Value| {
            one == other || one.as_f64().is_some_and(|one| Some(one) == other.as_f64())
        };
        match pairs.find(|(key, usual)| self.value(key).is_some_and(|value| !same(value, usual))) {
            Some((key, _)) => Err(self.unimplemented(key)),
            None => Ok(()),
        }
    }

    /// A token's id, or a list of them.
    pub fn ids(&self, key: &str) -> Result<Vec<i64>> {
        match self.value(key) {
            Some(Value::Array(_)) => self.require(key),
            _ => Ok(self.get(key)?.into_iter().collect()),
        }
    }
}

/// A whole file, less any byte-order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let text = files::read_text(path, MAX_TEXT_BYTES).map_err(|cause| Error::read(path, cause))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}
