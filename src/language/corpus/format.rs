//! Decides what a data file is.

use crate::{Error, Result};
use std::path::Path;

/// By the ending of a file's name.
const FORMATS: [(&str, Format); 7] = [
    ("jsonl", Format::Jsonl),
    ("ndjson", Format::Jsonl),
    ("json", Format::Jsonl),
    ("csv", Format::Csv),
    ("tsv", Format::Csv),
    ("parquet", Format::Parquet),
    ("txt", Format::Text),
];
const UNREAD_ENDINGS: [&str; 10] =
    ["arrow", "xlsx", "zst", "zip", "tar", "bz2", "xz", "yaml", "yml", "safetensors"];
/// What tables of samples call their columns.
const COLUMNS: [&str; 16] = [
    "text",
    "prompt",
    "completion",
    "messages",
    "conversations",
    "instruction",
    "input",
    "output",
    "question",
    "answer",
    "response",
    "content",
    "id",
    "label",
    "title",
    "sentence",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Text,
    /// An object on each line.
    Jsonl,
    /// Objects, or arrays of them, however they lie on lines.
    Json,
    /// With any of the usual separators.
    Csv,
    Parquet,
}

fn is_header(line: &str) -> bool {
    [',', ';', '\t', '|'].into_iter().any(|separator| {
        let cells = Vec::from_iter(
            line.split(separator).map(|cell| cell.trim().trim_matches('"').to_lowercase()),
        );
        let known = cells.iter().filter(|cell| COLUMNS.contains(&cell.as_str())).count();
        let is_name = |cell: &String| {
            cell.starts_with(|c: char| c.is_ascii_alphabetic())
                && cell.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
        };
        // pandas leaves its index's column unnamed.
        let names = &cells[usize::from(cells[0].is_empty())..];
        let is_bare = names.iter().all(is_name) && !line.contains(&format!("{separator} "));
        known > 1 && cells.iter().all(|cell| cell.split_whitespace().count() < 3)
            || is_bare && cells.len() > 1 && cells.len() + known > 2
    })
}

/// Less that of any compression.
fn ending(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let name = [".gz", ".gzip"].iter().find_map(|end| name.strip_suffix(end)).unwrap_or(&name);
    name.rsplit_once('.').unwrap_or_default().1.into()
}

impl Format {
    /// By a file's name alone.
    pub fn named(path: &Path) -> Option<Self> {
        FORMATS.iter().find(|pair| pair.0 == ending(path)).map(|pair| pair.1)
    }

    /// By its name and its first text. Samples in a form that cannot be read are not taken for text.
    pub fn of(path: &Path, opening: &str, given: Option<Self>) -> Result<Self> {
        if given == Some(Self::Text) {
            return Ok(Self::Text);
        }
        let (opening, ending) = (
            opening.trim_start_matches('\u{feff}').trim_start_matches(['\r', '\n', ' ']),
            ending(path),
        );
        let marks = String::from_iter(opening.chars().filter(|c| !c.is_whitespace()).take(4));
        let is_array = ["[{", "[\"", "[[{\""].iter().any(|start| marks.starts_with(start));
        let line = opening.split(['\r', '\n']).next().unwrap_or_default().trim_end();
        let json = if marks.starts_with('[') || line.ends_with(['{', '[', ',']) {
            Self::Json
        } else {
            Self::Jsonl
        };
        let refuse = |cause: &str| Err(Error::read(path, cause));
        match given.or(Self::named(path)) {
            Some(Self::Parquet) => refuse("it is not a Parquet file"),
            None if UNREAD_ENDINGS.contains(&ending.as_str()) => refuse(&format!(
                "it is a .{ending} file, whose samples cannot be read; save them as Parquet, JSONL or CSV, \
                 or set `data.format = \"text\"` to train on the file as it is"
            )),
            // UTF-16 and archives can be sound UTF-8, but with far more than a stray NUL.
            _ if opening.matches('\0').count() > opening.len() / 8 => {
                refuse(crate::files::NOT_UTF8)
            }
            Some(Self::Jsonl | Self::Json) => Ok(json),
            Some(Self::Csv) => Ok(Self::Csv),
            _ if is_array || marks.starts_with("{\"") || marks.starts_with("{'") => Ok(json),
            _ if is_header(line) => Ok(Self::Csv),
            _ => Ok(Self::Text),
        }
    }
}
