//! Decides what a data file is, and gives its bytes with every line ending as a newline.

use crate::{Error, Result};
use std::io::{self, BufRead, Read};
use std::path::Path;

/// Enough for a header, or for the start of an object after blank lines.
pub const OPENING_BYTES: u64 = 4096;
const JSON_ENDINGS: [&str; 3] = ["jsonl", "ndjson", "json"];
const OTHER_ENDINGS: [&str; 12] = [
    "csv",
    "tsv",
    "parquet",
    "arrow",
    "xlsx",
    "gz",
    "zst",
    "zip",
    "tar",
    "yaml",
    "yml",
    "safetensors",
];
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
    Jsonl,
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

impl Format {
    /// By a file's name and its first bytes. Samples in a form that cannot be read are not taken for text.
    pub fn of(path: &Path, opening: &[u8]) -> Result<Self> {
        let ending = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let opening = String::from_utf8_lossy(opening);
        let opening = opening.trim_start_matches('\u{feff}').trim_start();
        let marks = opening.chars().filter(|c| !c.is_whitespace()).take(4).collect::<String>();
        let marks = marks.strip_prefix('[').filter(|rest| *rest == "[{\"").unwrap_or(&marks);
        let marks = String::from_iter(marks.chars().take(2));
        let kind = match marks.as_str() {
            _ if OTHER_ENDINGS.contains(&ending.as_str()) => format!("a .{ending} file"),
            // UTF-16 and archives can be sound UTF-8, but with far more than a stray NUL.
            _ if opening.matches('\0').count() > opening.len() / 8 => {
                return Err(Error::read(path, crate::files::NOT_UTF8));
            }
            "[{" | "[\"" => "a JSON array".into(),
            "{\"" | "{'" => return Ok(Self::Jsonl),
            _ if JSON_ENDINGS.contains(&ending.as_str()) => return Ok(Self::Jsonl),
            _ if opening.split(['\r', '\n']).next().is_some_and(is_header) => {
                "a table with a header".into()
            }
            _ => return Ok(Self::Text),
        };
        let cause = format!(
            "it is {kind}, whose samples cannot be read; save them as JSONL, or set \
             `data.format = \"text\"` to train on the file as it is"
        );
        Err(Error::read(path, cause))
    }
}

/// Turns CRLF and CR into LF, as Python does when it reads text.
pub struct Newlines<R> {
    from: R,
    follows_cr: bool,
}

impl<R> Newlines<R> {
    pub fn new(from: R) -> Self {
        Self { from, follows_cr: false }
    }
}

impl<R: BufRead> Read for Newlines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if std::mem::take(&mut self.follows_cr) && self.from.fill_buf()?.starts_with(b"\n") {
            self.from.consume(1);
        }
        let held = self.from.fill_buf()?;
        let held = &held[..held.len().min(buffer.len())];
        let cr = held.iter().position(|&byte| byte == b'\r');
        let len = cr.map_or(held.len(), |at| at + 1);
        buffer[..len].copy_from_slice(&held[..len]);
        cr.inspect(|&at| buffer[at] = b'\n');
        self.follows_cr = cr.is_some();
        self.from.consume(len);
        Ok(len)
    }
}
