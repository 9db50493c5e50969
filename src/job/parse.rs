//! Reads a job's text and its changes into settings, and refuses keys that do not exist.

use super::settings::{Entry, Settings};
use super::tables::all_keys;
use crate::{Error, Result};
use serde::Deserialize;
use serde::de::IntoDeserializer;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use toml::Value;
use toml::de::DeTable;

/// Pairs of which a job has at most one. `--set` on either replaces the file's other.
const ALTERNATIVES: [[&str; 2]; 6] = [
    ["data.eval_path", "data.eval_share"],
    ["optimizer.warmup_steps", "optimizer.warmup_share"],
    ["data.path", "data.dataset"],
    ["parallel.microbatches", "parallel.microbatch_size"],
    ["parallel.schedule", "parallel.schedule_file"],
    ["train.steps", "train.epochs"],
];

/// What other trainers call some keys. They are only ever suggested.
const FOREIGN_NAMES: [(&str, &str); 14] = [
    ("warmup_ratio", "optimizer.warmup_share"),
    ("load_best_model_at_end", "checkpoint.keep_best"),
    ("target_modules", "model.lora_targets"),
    ("learning_rate", "optimizer.lr"),
    ("eps", "optimizer.epsilon"),
    ("max_grad_norm", "optimizer.clip_norm"),
    ("num_train_epochs", "train.epochs"),
    ("max_steps", "train.steps"),
    ("eval_steps", "train.eval_every"),
    ("save_steps", "checkpoint.every"),
    ("max_length", "data.seq_len"),
    ("accumulate_steps", "parallel.microbatches"),
    ("gradient_accumulation_steps", "parallel.microbatches"),
    ("output_dir", "output.model_dir"),
];

fn tables() -> impl Iterator<Item = &'static str> {
    all_keys().filter_map(|key| key.split('.').next())
}

/// The key of this name, with or without its table, here or in other trainers.
pub fn key_called(name: &str) -> Option<&'static str> {
    let is_whole = |key: &str| key.replace('.', "_") == name.replace('.', "_");
    let own = all_keys().find(|key| is_whole(key) || key.rsplit('.').next() == Some(name));
    own.or_else(|| Some(FOREIGN_NAMES.iter().find(|pair| pair.0 == name)?.1))
}

fn unknown(place: &str, key: &str) -> Error {
    // A key in the wrong table is found in the right one; otherwise its own table comes first.
    let short: String = key.chars().take(64).collect();
    let (table, name) = short.split_once('.').unwrap_or(("", &short));
    let name = FOREIGN_NAMES
        .iter()
        .find(|pair| pair.0 == name)
        .and_then(|pair| pair.1.rsplit('.').next())
        .unwrap_or(name);
    let distance = |known: &&str| {
        let (known_table, known_name) = known.split_once('.').expect("every key is in a table");
        let elsewhere = known_table != table;
        (
            known_name != name,
            strsim::osa_distance(name, known_name) + 4 * usize::from(elsewhere),
            strsim::osa_distance(table, known_table),
        )
    };
    let nearest = all_keys().min_by_key(distance).expect("there are keys");
    Error::invalid(format!("{place}: unknown key `{key}`; the nearest is `{nearest}`"))
}

impl Settings {
    pub fn parse(source: String, folder: PathBuf, text: &str) -> Result<Self> {
        let place = |offset: usize| {
            let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
            format!("{source}, line {line}")
        };
        let syntax = |error: toml::de::Error| {
            Error::invalid(format!(
                "{}: {}",
                place(error.span().map_or(0, |span| span.start)),
                error.message()
            ))
        };
        let mut entries = BTreeMap::new();
        for (table, keys) in DeTable::parse(text).map_err(syntax)?.into_inner() {
            let (at, table) = (place(table.span().start), table.get_ref().as_ref());
            let keys = match (keys.get_ref().as_table(), tables().any(|known| known == table)) {
                (Some(keys), true) => keys,
                (None, true) => {
                    return Err(Error::invalid(format!(
                        "{at}: `{table}` must be a table, as in [{table}]"
                    )));
                }
                (None, false) => return Err(unknown(&at, table)),
                (Some(_), false) => {
                    let nearest = tables().min_by_key(|name| strsim::osa_distance(table, name));
                    let nearest = nearest.expect("there are tables");
                    return Err(Error::invalid(format!(
                        "{at}: unknown table `{table}`; the nearest is `{nearest}`"
                    )));
                }
            };
            for (key, value) in keys {
                let (place, key) = (place(key.span().start), format!("{table}.{}", key.get_ref()));
                if !all_keys().any(|known| known == key) {
                    return Err(unknown(&place, &key));
                }
                let value =
                    Value::deserialize(value.clone().into_deserializer()).map_err(syntax)?;
                entries.insert(key, Entry { value, word: None, place });
            }
        }
        Ok(Self { source, folder, entries, used: BTreeSet::new() })
    }

    /// Applies one `--set KEY=VALUE`.
    pub fn set(&mut self, assignment: &str) -> Result<()> {
        let Some((key, word)) = assignment.split_once('=') else {
            return Err(Error::invalid(format!("--set {assignment}: it must be KEY=VALUE")));
        };
        let (key, word) = (key.trim(), word.trim());
        if let Some(ours) = key.strip_prefix("data.columns.") {
            let names = self.entries.get("data.columns").and_then(|entry| entry.value.as_table());
            let mut names = names.cloned().unwrap_or_default();
            names.insert(
                ours.into(),
                word.parse().ok().filter(Value::is_str).unwrap_or(word.into()),
            );
            return self.set(&format!("data.columns={}", Value::Table(names)));
        }
        if !all_keys().any(|known| known == key) {
            return Err(unknown("--set", key));
        }
        for pair in ALTERNATIVES.iter().filter(|pair| pair.contains(&key)) {
            self.entries
                .retain(|other, entry| entry.word.is_some() || !pair.contains(&other.as_str()));
        }
        let value = word.parse().unwrap_or_else(|_| Value::String(word.into()));
        self.entries
            .insert(key.into(), Entry { value, word: Some(word.into()), place: "--set".into() });
        Ok(())
    }

    pub fn check_alternatives(&self) -> Result<()> {
        match ALTERNATIVES.iter().find(|pair| pair.iter().all(|key| self.has(key))) {
            Some([first, second]) => {
                Err(self.blame(first, format!("it cannot be set together with `{second}`")))
            }
            None => Ok(()),
        }
    }
}
