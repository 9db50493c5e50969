//! `manifest.json`: what a checkpoint is of, and the checksum of each of its files and of itself.

use super::{Fault, FaultKind, read_fault};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use xxhash_rust::xxh3::xxh3_128;

pub const MANIFEST: &str = "manifest.json";
/// What the names of the caller's own files start with.
pub const ATTACHED: &str = "attached-";
/// A checkpoint that leaves nothing out is the same in format 1, and says that.
const FORMAT: u64 = 2;
const MAX_MANIFEST_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ScalerState {
    pub scale: f32,
    pub good_steps: u32,
    pub bad_steps: u32,
    pub hopeless_steps: u32,
}

/// What the gradient actors count. They all count alike.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Progress {
    /// Not counting skipped ones.
    pub updates: u64,
    pub loss_scaler: Option<ScalerState>,
    /// For each parameter that some of those passed over, how many did.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub idle_updates: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Seal {
    pub bytes: u64,
    pub xxh3_128: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub step: u64,
    pub optimizer: String,
    pub progress: Progress,
    pub facts: BTreeMap<String, String>,
    pub parameters: BTreeMap<String, Vec<usize>>,
    /// Whether its model has frozen parameters beyond those.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub omits_frozen: bool,
    pub files: BTreeMap<String, Seal>,
}

#[derive(Deserialize)]
struct Version {
    format: u64,
}

#[derive(Deserialize)]
struct Envelope<'a> {
    xxh3_128: String,
    #[serde(borrow)]
    checkpoint: &'a RawValue,
}

pub fn hex(checksum: u128) -> String {
    format!("{checksum:032x}")
}

pub fn part_name(device: usize) -> String {
    format!("part-{device:04}.safetensors")
}

pub fn is_part(name: &str) -> bool {
    let number = name.strip_prefix("part-").and_then(|rest| rest.strip_suffix(".safetensors"));
    number.and_then(|digits| digits.parse().ok()).is_some_and(|device| part_name(device) == name)
}

/// Whether a checkpoint may hold a file of this name. None can lead out of its folder.
pub fn is_own_file(name: &str) -> bool {
    let is_plain = |rest: &str| {
        rest.len() <= 200 && rest.bytes().all(|c| c.is_ascii_alphanumeric() || b"._-".contains(&c))
    };
    name == MANIFEST || is_part(name) || name.strip_prefix(ATTACHED).is_some_and(is_plain)
}

impl Manifest {
    fn format(&self) -> u64 {
        if self.omits_frozen { FORMAT } else { 1 }
    }

    pub fn text(&self) -> String {
        let body = serde_json::to_string_pretty(self).expect("it is plain data");
        let (format, checksum) = (self.format(), hex(xxh3_128(body.as_bytes())));
        format!("{{\"format\": {format}, \"xxh3_128\": \"{checksum}\", \"checkpoint\": {body}}}\n")
    }

    pub fn read(folder: &Path) -> Result<Self, Fault> {
        let (path, mut bytes) = (folder.join(MANIFEST), Vec::new());
        let read = File::open(&path)
            .and_then(|file| file.take(MAX_MANIFEST_BYTES).read_to_end(&mut bytes));
        read.map_err(read_fault(&path))?;
        let damaged = |cause: &dyn std::fmt::Display| FaultKind::Damaged.at(&path, cause);
        let Version { format } = serde_json::from_slice(&bytes).map_err(|cause| damaged(&cause))?;
        if format > FORMAT {
            let cause = format!(
                "it is of format {format}, and this release reads up to {FORMAT}; upgrade sternwheel"
            );
            return Err(FaultKind::Unreadable.at(&path, cause));
        }
        let envelope: Envelope = serde_json::from_slice(&bytes).map_err(|cause| damaged(&cause))?;
        let this: Self =
            serde_json::from_str(envelope.checkpoint.get()).map_err(|cause| damaged(&cause))?;
        if let Some(name) = this.files.keys().find(|name| !is_own_file(name)) {
            return Err(damaged(&format!(
                "it names {name:?}, which is no file of a checkpoint's own folder"
            )));
        }
        if format != this.format()
            || hex(xxh3_128(envelope.checkpoint.get().as_bytes())) != envelope.xxh3_128
        {
            return Err(damaged(&"it does not match its own checksum"));
        }
        Ok(this)
    }
}
