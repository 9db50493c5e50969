//! Files that language models and jobs fetch and save.
//!
//! It may import `train` and all that lies below it.

pub mod export;
pub mod facts;
pub mod gather;
pub mod http;
pub mod output;
pub mod place;
pub mod progress;
pub mod writable;

use crate::{Error, Result};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

pub const NOT_UTF8: &str = "it is not UTF-8 text; save it as UTF-8";

/// Reads a file that a person wrote.
pub fn read_text(path: &Path, most_bytes: u64) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path)
        .and_then(|file| file.take(most_bytes + 1).read_to_end(&mut bytes));
    if read.map_err(|cause| cause.to_string())? as u64 > most_bytes {
        return Err(format!("it is larger than such a file may be ({most_bytes} bytes)"));
    }
    String::from_utf8(bytes).map_err(|_| NOT_UTF8.into())
}

pub fn write_whole(path: &Path, bytes: &[u8]) -> Result<()> {
    sternwheel_kernels::write_whole(path, |file| file.write_all(bytes))
        .map_err(|cause| Error::write(path, cause))
}

pub fn cache_folder() -> Result<PathBuf> {
    sternwheel_kernels::cache_folder()
        .ok_or(Error::start("there is no cache folder; set STERNWHEEL_CACHE"))
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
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
        ("expected a map", "expected a table in curly brackets"),
        ("expected a sequence", "expected a list in square brackets"),
        ("invalid type: unit variant, expected string only", "expected a word in quotes"),
    ];
    phrases
        .iter()
        .fold(message.trim().into(), |message: String, (from, to)| message.replace(from, to))
}
