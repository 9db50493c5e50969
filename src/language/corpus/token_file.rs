//! A data file's tokens, as the cache keeps them.
//!
//! The file holds each token as a `u32` whose top bit says that it is scored, then where each row's
//! sample ends as a `u64`, a [`Summary`] in JSON, that one's length, and a checksum of all that.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::ops::Range;
use xxhash_rust::xxh3::Xxh3Default;

const SCORED: u32 = 1 << 31;
/// A file whose every row has new keys must not fill the memory.
const MAX_SKIPPED_KEYS: usize = 32;

#[derive(Default)]
pub struct Sample {
    /// Each id, and whether it is scored.
    pub tokens: Vec<(u32, bool)>,
    pub is_cut: bool,
    pub is_chat: bool,
    /// The keys of its row that changed no token.
    pub skipped: Vec<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Summary {
    /// The checksum of the files that were tokenized.
    pub source: u128,
    pub tokens: usize,
    pub highest_id: u32,
    /// The rest is only of rows, and not of running text.
    pub is_text: bool,
    pub samples: usize,
    pub scored: usize,
    pub chats: usize,
    /// The rows that were cut, and those that are no sample because they score nothing.
    pub cut: usize,
    pub unscored: usize,
    /// The rows that have each key.
    pub skipped: BTreeMap<String, usize>,
}

/// Writes through a checksum.
struct Summed<T>(T, Xxh3Default);

impl<T: Write> Write for Summed<T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|&len| self.1.update(&bytes[..len]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

pub struct Writer<'a> {
    tokens: BufWriter<Summed<&'a File>>,
    ends: BufWriter<File>,
    pub summary: Summary,
}

impl<'a> Writer<'a> {
    /// `scratch` is a file that nothing else needs.
    pub fn new(file: &'a File, scratch: File) -> Self {
        let tokens = BufWriter::new(Summed(file, Xxh3Default::new()));
        Self { tokens, ends: BufWriter::new(scratch), summary: Summary::default() }
    }

    pub fn add_tokens(&mut self, tokens: impl IntoIterator<Item = (u32, bool)>) -> io::Result<()> {
        tokens.into_iter().try_for_each(|(id, is_scored)| {
            self.summary.tokens += 1;
            self.summary.highest_id = self.summary.highest_id.max(id);
            self.tokens.write_all(&(id | if is_scored { SCORED } else { 0 }).to_le_bytes())
        })
    }

    pub fn add_sample(&mut self, sample: Sample) -> io::Result<()> {
        let summary = &mut self.summary;
        for key in sample.skipped {
            if summary.skipped.len() < MAX_SKIPPED_KEYS || summary.skipped.contains_key(&key) {
                *summary.skipped.entry(key).or_default() += 1;
            }
        }
        summary.cut += usize::from(sample.is_cut);
        // Nothing comes before the first token to predict it from.
        let scored = sample.tokens.iter().skip(1).filter(|token| token.1).count();
        if scored == 0 {
            summary.unscored += 1;
            return Ok(());
        }
        summary.samples += 1;
        summary.scored += scored;
        summary.chats += usize::from(sample.is_chat);
        self.add_tokens(sample.tokens)?;
        self.ends.write_all(&(self.summary.tokens as u64).to_le_bytes())
    }

    pub fn finish(mut self, source: u128) -> io::Result<()> {
        let mut ends = self.ends.into_inner()?;
        ends.rewind()?;
        io::copy(&mut ends, &mut self.tokens)?;
        let summary = serde_json::to_vec(&Summary { source, ..self.summary })?;
        self.tokens.write_all(&[&summary[..], &(summary.len() as u64).to_le_bytes()].concat())?;
        let Summed(mut file, checksum) =
            self.tokens.into_inner().map_err(|error| error.into_error())?;
        file.write_all(&checksum.digest128().to_le_bytes())
    }
}

pub struct TokenFile {
    bytes: Box<dyn AsRef<[u8]> + Send + Sync>,
    pub summary: Summary,
    /// Of the tokens and their samples alone.
    pub checksum: u128,
}

impl TokenFile {
    /// None if it is damaged.
    pub fn open(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Option<Self> {
        let (sealed, seal) = bytes.as_ref().split_last_chunk()?;
        let (rest, len) = sealed.split_last_chunk()?;
        let (body, summary) =
            rest.split_at(rest.len().checked_sub(u64::from_le_bytes(*len) as usize)?);
        let mut hash = Xxh3Default::new();
        hash.update(body);
        let checksum = hash.digest128();
        hash.update(&sealed[body.len()..]);
        (hash.digest128().to_le_bytes() == *seal).then_some(())?;
        let summary: Summary = serde_json::from_slice(summary).ok()?;
        let (ends, rest) = body.get(summary.tokens.checked_mul(4)?..)?.as_chunks();
        let ends_in_order =
            ends.iter().map(|&end| u64::from_le_bytes(end)).chain([summary.tokens as u64]);
        (rest.is_empty() && ends.len() == summary.samples && ends_in_order.is_sorted())
            .then_some(())?;
        Some(Self { bytes: Box::new(bytes), summary, checksum })
    }

    /// Where a row's tokens are.
    pub fn sample(&self, index: usize) -> Range<usize> {
        let ends = (*self.bytes).as_ref()[4 * self.summary.tokens..].as_chunks().0;
        let end = |index: usize| u64::from_le_bytes(ends[index]) as usize;
        index.checked_sub(1).map_or(0, end)..end(index)
    }

    /// Each id, and whether it is scored.
    pub fn tokens(&self, range: Range<usize>) -> impl ExactSizeIterator<Item = (u32, bool)> {
        let words = (*self.bytes).as_ref().as_chunks().0[range]
            .iter()
            .map(|&bytes| u32::from_le_bytes(bytes));
        words.map(|word| (word & !SCORED, word & SCORED != 0))
    }
}
