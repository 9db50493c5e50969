//! A job's keys as they were written, each with its place: the file's, under those of `--set`.

use crate::files::in_plain_words;
use crate::{DType, Error, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::time::Duration;
use toml::Value;

/// Applies each key that the job has to a builder.
macro_rules! apply {
    ($settings:ident, $target:ident, $($key:literal => $change:expr),* $(,)?) => {$(
        if let Some(value) = $settings.get($key)? {
            $target = $change($target, value);
        }
    )*};
}
pub(crate) use apply;

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FloatName {
    F32,
    Fp16,
    Bf16,
}

impl From<FloatName> for DType {
    fn from(name: FloatName) -> Self {
        match name {
            FloatName::F32 => Self::F32,
            FloatName::Fp16 => Self::F16,
            FloatName::Bf16 => Self::BF16,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub(super) value: Value,
    /// The text after `=` in `--set`, or `None` for a key of the file.
    pub(super) word: Option<String>,
    pub(super) place: String,
}

#[derive(Clone, Debug)]
pub struct Settings {
    /// The file or the preset, for messages.
    pub(super) source: String,
    pub(super) folder: PathBuf,
    pub(super) entries: BTreeMap<String, Entry>,
    pub(super) used: BTreeSet<&'static str>,
}

/// A path as a job's keys read it, with a leading `~` as the home folder. What only a shell can expand is refused, unless it exists as it is.
pub fn expand_path(path: PathBuf) -> Result<PathBuf, String> {
    let path = sternwheel_kernels::expand_home(path);
    let first = path.iter().next().unwrap_or_default().to_string_lossy();
    if first.starts_with(['~', '$'])
        && (first == "~" || path.iter().count() > 1)
        && !Path::new(&*first).exists()
    {
        return Err(format!(
            "`{first}` is not expanded here; write the whole path, or start it with `~/`"
        ));
    }
    Ok(path)
}

impl Settings {
    pub fn has(&self, key: &str) -> bool {
        self.entries.contains_key(key)
    }

    fn origin(&self, key: &str) -> &str {
        self.entries.get(key).map_or(&self.source, |entry| &entry.place)
    }

    /// A key, after where the job has it.
    pub fn place(&self, key: &str) -> String {
        format!("{}: `{key}`", self.origin(key))
    }

    pub fn blame(&self, key: &str, cause: impl Display) -> Error {
        Error::Key { place: self.origin(key).into(), key: key.into(), cause: cause.to_string() }
    }

    pub fn get<T: DeserializeOwned>(&mut self, key: &'static str) -> Result<Option<T>> {
        self.used.insert(key);
        let Some(Entry { value, word, .. }) = self.entries.get(key) else { return Ok(None) };
        let typed = value.clone().try_into().or_else(|error: toml::de::Error| {
            // `--set output.log=2024` means a name, although it reads as a number.
            word.clone().and_then(|word| Value::String(word).try_into().ok()).ok_or(error)
        });
        typed.map(Some).map_err(|error| self.blame(key, in_plain_words(error.message())))
    }

    pub fn require<T: DeserializeOwned>(&mut self, key: &'static str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.blame(key, "it is missing"))
    }

    /// A path from the job's folder or, if it came from `--set`, from the current one.
    pub fn path(&mut self, key: &'static str) -> Result<Option<PathBuf>> {
        self.get(key)?.map(|path| self.locate(key, path)).transpose()
    }

    /// A list, or one item with no brackets around it.
    pub fn list<T: DeserializeOwned>(&mut self, key: &'static str) -> Result<Option<Vec<T>>> {
        match self.entries.get(key).is_some_and(|entry| entry.value.is_array()) {
            true => self.get(key),
            false => Ok(self.get(key)?.map(|item| vec![item])),
        }
    }

    /// One path or several.
    pub fn paths(&mut self, key: &'static str) -> Result<Option<Vec<PathBuf>>> {
        match self.list(key)? {
            Some(paths) if paths.is_empty() => Err(self.blame(key, "the list is empty")),
            paths => paths
                .map(|paths| paths.into_iter().map(|path| self.locate(key, path)).collect())
                .transpose(),
        }
    }

    fn locate(&self, key: &str, path: PathBuf) -> Result<PathBuf> {
        if path == Path::new("") {
            return Err(self.blame(key, "the path is empty"));
        }
        let path = expand_path(path).map_err(|cause| self.blame(key, cause))?;
        Ok(if self.entries[key].word.is_some() { path } else { self.folder.join(path) })
    }

    /// A number that is at least 0 and below 1.
    pub fn share(&mut self, key: &'static str) -> Result<Option<f64>> {
        match self.get(key)? {
            Some(share) if !(0.0..1.0).contains(&share) => {
                Err(self.blame(key, "it must be at least 0 and below 1"))
            }
            share => Ok(share),
        }
    }

    pub fn seconds(&mut self, key: &'static str) -> Result<Option<Duration>> {
        let time = self.get(key)?.map(Duration::try_from_secs_f64).transpose();
        time.map_err(|cause| self.blame(key, cause))
    }

    /// A key's value, spelled the same however it was written.
    pub fn text(&self, key: &str) -> Option<String> {
        fn spell(value: &Value) -> String {
            match value {
                Value::Float(number) => number.to_string(),
                Value::String(word) => word.clone(),
                Value::Array(items) => {
                    format!("[{}]", Vec::from_iter(items.iter().map(spell)).join(", "))
                }
                other => other.to_string(),
            }
        }
        self.entries.get(key).map(|entry| spell(&entry.value))
    }

    /// Those that are set.
    pub fn keys_in(&self, table: &str) -> impl Iterator<Item = String> {
        self.entries.keys().filter(move |key| key.split('.').next() == Some(table)).cloned()
    }

    /// Whether a key was set, but has not been asked for.
    pub fn is_unused(&self, key: &str) -> bool {
        self.has(key) && !self.used.contains(key)
    }

    /// Refuses any key of a table that was set but never asked for. `reason` is what rules it out.
    pub fn check_used(&self, table: &str, reason: &str) -> Result<()> {
        match self.keys_in(table).find(|key| self.is_unused(key)) {
            Some(key) => Err(self.blame(&key, format!("it has no effect with {reason}"))),
            None => Ok(()),
        }
    }
}
