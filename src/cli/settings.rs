//! A job's keys as they were written, each with its place: the file's, under those of `--set`.

use crate::failure::Failure;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IntoDeserializer};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::time::Duration;
use toml::Value;
use toml::de::DeTable;

/// `docs/jobs.md` describes them, and a test keeps the two in step.
const KEYS: &str = "
    model.kind model.weights model.hidden model.activation model.classes model.rows model.width
    model.pretrained model.layers model.heads model.dropout model.lora_rank model.lora_alpha
    model.lora_targets
    data.format data.path data.eval_path data.dataset data.mirror data.batch_size data.shuffle
    data.seq_len data.tokenizer
    optimizer.kind optimizer.lr optimizer.momentum optimizer.nesterov optimizer.betas
    optimizer.epsilon optimizer.weight_decay optimizer.clip_norm optimizer.lr_schedule
    optimizer.boundaries optimizer.rates optimizer.initial_accumulator optimizer.no_decay
    optimizer.freeze optimizer.loss_scale optimizer.warmup_steps optimizer.decay_steps
    optimizer.final_lr
    parallel.stages parallel.replicas parallel.cut parallel.microbatches parallel.microbatch_size
    parallel.schedule parallel.schedule_file parallel.sections_per_stage parallel.memory_limit_gib
    parallel.device parallel.threads parallel.stall_timeout_s parallel.peer_timeout_s
    parallel.startup_timeout_s parallel.link parallel.allreduce parallel.shard_optimizer
    parallel.recompute
    train.steps train.epochs train.seed train.eval_every train.precision train.allow_tf32
    checkpoint.dir checkpoint.every checkpoint.every_s checkpoint.keep checkpoint.new_data
    plan.device_tflops plan.memory_gb_per_s plan.link_gb_per_s
    output.log output.weights output.model_dir output.adapter_dir output.autosave output.trace
    output.timeline output.tensorboard output.metrics_listen";

/// Pairs of which a job has at most one. `--set` on either replaces the file's other.
const ALTERNATIVES: [[&str; 2]; 4] = [
    ["data.path", "data.dataset"],
    ["parallel.microbatches", "parallel.microbatch_size"],
    ["parallel.schedule", "parallel.schedule_file"],
    ["train.steps", "train.epochs"],
];

/// What other trainers call some keys. They are only ever suggested.
const FOREIGN_NAMES: [(&str, &str); 11] = [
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

/// Applies each key that the job has to a builder.
macro_rules! apply {
    ($settings:ident, $target:ident, $($key:literal => $change:expr),* $(,)?) => {$(
        if let Some(value) = $settings.get($key)? {
            $target = $change($target, value);
        }
    )*};
}
pub(crate) use apply;

struct Entry {
    value: Value,
    /// The text after `=` in `--set`, or `None` for a key of the file.
    word: Option<String>,
    place: String,
}

pub struct Settings {
    /// The file or the preset, for messages.
    source: String,
    folder: PathBuf,
    entries: BTreeMap<String, Entry>,
    used: BTreeSet<&'static str>,
}

pub fn all_keys() -> impl Iterator<Item = &'static str> {
    KEYS.split_whitespace()
}

fn tables() -> impl Iterator<Item = &'static str> {
    all_keys().filter_map(|key| key.split('.').next())
}

/// A path as a shell would have read it. What only a shell can expand is refused, unless it exists as it is.
pub fn expand(path: PathBuf) -> Result<PathBuf, String> {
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

/// The key of this name, with or without its table, here or in other trainers.
pub fn key_called(name: &str) -> Option<&'static str> {
    let is_whole = |key: &str| key.replace('.', "_") == name.replace('.', "_");
    let own = all_keys().find(|key| is_whole(key) || key.rsplit('.').next() == Some(name));
    own.or_else(|| Some(FOREIGN_NAMES.iter().find(|pair| pair.0 == name)?.1))
}

fn unknown(place: &str, key: &str) -> Failure {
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
    Failure::Job(format!("{place}: unknown key `{key}`; the nearest is `{nearest}`"))
}

impl Settings {
    pub fn parse(source: String, folder: PathBuf, text: &str) -> Result<Self, Failure> {
        let place = |offset: usize| {
            let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
            format!("{source}, line {line}")
        };
        let syntax = |error: toml::de::Error| {
            Failure::Job(format!(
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
                    return Err(Failure::Job(format!(
                        "{at}: `{table}` must be a table, as in [{table}]"
                    )));
                }
                (None, false) => return Err(unknown(&at, table)),
                (Some(_), false) => {
                    let nearest = tables().min_by_key(|name| strsim::osa_distance(table, name));
                    let nearest = nearest.expect("there are tables");
                    return Err(Failure::Job(format!(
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
    pub fn set(&mut self, assignment: &str) -> Result<(), Failure> {
        let Some((key, word)) = assignment.split_once('=') else {
            return Err(Failure::Job(format!("--set {assignment}: it must be KEY=VALUE")));
        };
        let (key, word) = (key.trim(), word.trim());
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

    pub fn has(&self, key: &str) -> bool {
        self.entries.contains_key(key)
    }

    /// A key, after where the job has it.
    pub fn place(&self, key: &str) -> String {
        format!("{}: `{key}`", self.entries.get(key).map_or(&self.source, |entry| &entry.place))
    }

    pub fn blame(&self, key: &str, cause: impl Display) -> Failure {
        Failure::Job(format!("{}: {cause}", self.place(key)))
    }

    pub fn get<T: DeserializeOwned>(&mut self, key: &'static str) -> Result<Option<T>, Failure> {
        self.used.insert(key);
        let Some(Entry { value, word, .. }) = self.entries.get(key) else { return Ok(None) };
        let typed = value.clone().try_into().or_else(|error: toml::de::Error| {
            // `--set output.log=2024` means a name, although it reads as a number.
            word.clone().and_then(|word| Value::String(word).try_into().ok()).ok_or(error)
        });
        typed.map(Some).map_err(|error| self.blame(key, in_plain_words(error.message())))
    }

    pub fn require<T: DeserializeOwned>(&mut self, key: &'static str) -> Result<T, Failure> {
        self.get(key)?.ok_or_else(|| self.blame(key, "it is missing"))
    }

    /// A path from the job's folder or, if it came from `--set`, from the current one.
    pub fn path(&mut self, key: &'static str) -> Result<Option<PathBuf>, Failure> {
        let Some(path) = self.get::<PathBuf>(key)? else { return Ok(None) };
        if path == Path::new("") {
            return Err(self.blame(key, "the path is empty"));
        }
        let path = expand(path).map_err(|cause| self.blame(key, cause))?;
        Ok(Some(if self.entries[key].word.is_some() { path } else { self.folder.join(path) }))
    }

    pub fn seconds(&mut self, key: &'static str) -> Result<Option<Duration>, Failure> {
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

    pub fn check_alternatives(&self) -> Result<(), Failure> {
        match ALTERNATIVES.iter().find(|pair| pair.iter().all(|key| self.has(key))) {
            Some([first, second]) => {
                Err(self.blame(first, format!("it cannot be set together with `{second}`")))
            }
            None => Ok(()),
        }
    }

    /// Whether a key was set, but has not been asked for.
    pub fn is_unused(&self, key: &str) -> bool {
        self.has(key) && !self.used.contains(key)
    }

    /// Refuses any key of a table that was set but never asked for. `reason` is what rules it out.
    pub fn check_used(&self, table: &str, reason: &str) -> Result<(), Failure> {
        match self.keys_in(table).find(|key| self.is_unused(key)) {
            Some(key) => Err(self.blame(&key, format!("it has no effect with {reason}"))),
            None => Ok(()),
        }
    }
}

/// serde speaks of Rust's types, which mean nothing to the author of a job file.
pub fn in_plain_words(message: &str) -> String {
    let whole = "expected a whole number that is not negative";
    let phrases = [
        ("unknown variant", "unknown value"),
        ("expected usize", whole),
        ("expected u64", whole),
        ("expected a nonzero usize", "expected a whole number above 0"),
        ("expected a nonzero u64", "expected a whole number above 0"),
        ("expected f64", "expected a number"),
        ("expected f32", "expected a number"),
        ("expected a sequence", "expected a list in square brackets"),
        ("invalid type: unit variant, expected string only", "expected a word in quotes"),
    ];
    phrases
        .iter()
        .fold(message.trim().into(), |message: String, (from, to)| message.replace(from, to))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    #[test]
    fn the_manual_describes_exactly_the_keys_there_are() {
        let rows =
            include_str!("../../docs/jobs.md").lines().filter_map(|line| line.strip_prefix("| `"));
        let first_cells = rows.filter_map(|row| row.split_once('`')).map(|(cell, _)| cell);
        let described: BTreeSet<_> = first_cells.filter(|cell| cell.contains('.')).collect();
        assert_eq!(described, super::all_keys().collect());
    }
}
