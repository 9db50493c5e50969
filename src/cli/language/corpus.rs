//! A file's tokens, found once and then mapped from the cache.
//!
//! The cached file holds each token as a `u32` whose top bit says that it is scored, then where each
//! `jsonl` sample ends as a `u64`, then a [`Summary`] in JSON, and then that one's length.

use super::config::Kind;
use super::tokenizer::{Token, Tokenizer};
use super::{jsonl, network, text};
use crate::download::hex;
use crate::failure::{Cause, Failure};
use crate::note;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Seek, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;
use sternwheel::{Batch, Dataset, Tensor};
use tempfile::NamedTempFile;

/// Changes with the layout, or with how any file is tokenized.
const VERSION: u32 = 1;
const SCORED: u32 = 1 << 31;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Text,
    Jsonl,
}

#[derive(Default)]
pub struct Sample {
    /// Each id, and whether it is scored.
    pub tokens: Vec<(u32, bool)>,
    pub is_cut: bool,
}

#[derive(Default, Serialize, Deserialize)]
struct Summary {
    /// What the source was like, unless that cannot show a later change.
    stamp: Option<String>,
    tokens: usize,
    /// Of `jsonl`: all, those that were cut, and those that score nothing.
    samples: usize,
    cut: usize,
    unscored: usize,
}

pub struct Writer {
    folder: PathBuf,
    tokens: BufWriter<NamedTempFile>,
    ends: BufWriter<File>,
    summary: Summary,
}

fn cannot_cache(folder: &Path, cause: io::Error) -> Failure {
    Failure::Run(format!(
        "cannot keep tokens in {folder:?}: {cause}; set STERNWHEEL_CACHE to a folder with room"
    ))
}

impl Writer {
    fn new(folder: &Path, stamp: Option<String>) -> io::Result<Self> {
        std::fs::create_dir_all(folder)?;
        let (tokens, ends) = (
            BufWriter::new(NamedTempFile::new_in(folder)?),
            BufWriter::new(tempfile::tempfile_in(folder)?),
        );
        Ok(Self {
            folder: folder.into(),
            tokens,
            ends,
            summary: Summary { stamp, ..Default::default() },
        })
    }

    fn add(
        &mut self,
        mut tokens: impl ExactSizeIterator<Item = (u32, bool)>,
    ) -> Result<(), Failure> {
        self.summary.tokens += tokens.len();
        let written = tokens.try_for_each(|(id, is_scored)| {
            self.tokens.write_all(&(id | if is_scored { SCORED } else { 0 }).to_le_bytes())
        });
        written.map_err(|cause| cannot_cache(&self.folder, cause))
    }

    fn add_text(&mut self, tokens: &[Token]) -> Result<(), Failure> {
        self.add(tokens.iter().map(|token| (token.id, true)))
    }

    pub fn add_sample(&mut self, sample: &Sample) -> Result<(), Failure> {
        self.add(sample.tokens.iter().copied())?;
        self.summary.samples += 1;
        self.summary.cut += usize::from(sample.is_cut);
        // Nothing comes before the first token to predict it from.
        self.summary.unscored += usize::from(!sample.tokens.iter().skip(1).any(|token| token.1));
        self.ends
            .write_all(&(self.summary.tokens as u64).to_le_bytes())
            .map_err(|cause| cannot_cache(&self.folder, cause))
    }

    fn finish(mut self, path: &Path) -> io::Result<File> {
        let (mut ends, summary) = (self.ends.into_inner()?, serde_json::to_vec(&self.summary)?);
        ends.rewind()?;
        io::copy(&mut ends, &mut self.tokens)?;
        self.tokens.write_all(&[&summary[..], &(summary.len() as u64).to_le_bytes()].concat())?;
        let draft = self.tokens.into_inner()?;
        draft.as_file().sync_all()?;
        Ok(draft.persist(path)?)
    }
}

/// Reading a huge file to see that it is the same would take nearly as long as a short job.
fn stamp(file: &File) -> Option<String> {
    let about = file.metadata().ok().filter(|about| about.is_file())?;
    let modified = about.modified().ok()?;
    // A coarse clock would give a change that is yet to come the same time.
    modified.elapsed().ok().filter(|age| *age > Duration::from_secs(2))?;
    #[cfg(unix)]
    let modified = {
        use std::os::unix::fs::MetadataExt;
        (modified, about.ino(), about.ctime(), about.ctime_nsec())
    };
    Some(format!("{} {modified:?}", about.len()))
}

pub struct Corpus {
    bytes: Box<dyn AsRef<[u8]> + Send + Sync>,
    summary: Summary,
    format: Format,
    seq_len: usize,
}

impl Corpus {
    pub fn open(
        path: &Path,
        format: Format,
        tokenizer: &Tokenizer,
        seq_len: usize,
    ) -> Result<Self, Failure> {
        let file = File::open(path).map_err(|cause| Failure::in_file(path, cause))?;
        let folder = crate::download::cache_folder()?.join("tokens");
        let (longest, source) = (
            (format == Format::Jsonl).then_some(seq_len),
            path.canonicalize().unwrap_or(path.into()),
        );
        let key = format!(
            "{VERSION} {} {source:?} {longest:?} {:?} {:?}",
            env!("CARGO_PKG_VERSION"),
            tokenizer.end,
            tokenizer.files
        );
        let (cached, stamp) = (folder.join(hex(&Sha256::digest(key)[..16])), stamp(&file));
        let known = File::open(&cached).and_then(|file| Self::map(&file, format, seq_len)).ok();
        if let Some(corpus) = known.filter(|known| stamp.is_some() && known.summary.stamp == stamp)
        {
            return Ok(corpus);
        }
        note(format_args!("Tokenizing {path:?}"));
        let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}  {eta} left")
            .expect("it is well formed");
        let bar = ProgressBar::new(file.metadata().map_or(0, |about| about.len()))
            .with_style(style)
            .with_finish(ProgressFinish::AndClear);
        let (file, unkept) = (BufReader::with_capacity(1 << 16, bar.wrap_read(file)), |cause| {
            cannot_cache(&folder, cause)
        });
        let mut writer = Writer::new(&folder, stamp).map_err(unkept)?;
        match format {
            Format::Text => {
                text::tokenize(path, file, tokenizer, |tokens| writer.add_text(tokens))?
            }
            Format::Jsonl => jsonl::tokenize(path, file, tokenizer, seq_len, &mut writer)?,
        }
        writer.finish(&cached).and_then(|file| Self::map(&file, format, seq_len)).map_err(unkept)
    }

    fn map(file: &File, format: Format, seq_len: usize) -> io::Result<Self> {
        let bytes = sternwheel_kernels::map_cached(file)?;
        let summary = || {
            let (rest, len) = bytes.as_ref().split_last_chunk()?;
            let (body, summary) =
                rest.split_at(rest.len().checked_sub(u64::from_le_bytes(*len) as usize)?);
            let summary: Summary = serde_json::from_slice(summary).ok()?;
            (4 * summary.tokens as u128 + 8 * summary.samples as u128 == body.len() as u128)
                .then_some(summary)
        };
        let summary = summary().ok_or(io::Error::other("the file is damaged"))?;
        Ok(Self { bytes: Box::new(bytes), summary, format, seq_len })
    }

    fn samples(&self) -> usize {
        match self.format {
            Format::Text => self.summary.tokens.saturating_sub(1) / self.seq_len,
            Format::Jsonl => self.summary.samples,
        }
    }

    /// Says what the file holds, and what of it will not be used.
    pub fn describe(&self, path: &Path) -> Result<(), Failure> {
        let (Summary { tokens, cut, unscored, .. }, samples, seq_len) =
            (&self.summary, self.samples(), self.seq_len);
        let refuse = |cause: String| Err(Failure::in_file(path, cause));
        match self.format {
            Format::Text if samples == 0 => {
                return refuse(format!(
                    "it has {tokens} tokens, and one sample of `seq_len` = {seq_len} needs {}",
                    seq_len + 1
                ));
            }
            Format::Jsonl if samples == 0 => return refuse("it has no samples".into()),
            Format::Jsonl if *unscored == samples => {
                return refuse(format!(
                    "no sample has a token to score within `seq_len` = {seq_len}"
                ));
            }
            _ => {}
        }
        let left = if self.format == Format::Text { (tokens - 1) % seq_len } else { 0 };
        let left = if left > 0 {
            format!(", of which the last {left} fill no sample")
        } else {
            String::new()
        };
        note(format_args!("{path:?} has {samples} samples in {tokens} tokens{left}"));
        if *cut > 0 {
            note(format_args!(
                "warning: {path:?}: {cut} of {samples} samples are cut at `seq_len` = {seq_len}"
            ));
        }
        if *unscored > 0 {
            note(format_args!(
                "warning: {path:?}: {unscored} of {samples} samples have no token to score"
            ));
        }
        Ok(())
    }

    fn sample(&self, index: usize) -> Option<&[[u8; 4]]> {
        let (tokens, ends) = (*self.bytes).as_ref().split_at(4 * self.summary.tokens);
        let end = |index: usize| u64::from_le_bytes(ends.as_chunks().0[index]) as usize;
        let range: Range<usize> = match self.format {
            Format::Text => index * self.seq_len..(index + 1) * self.seq_len + 1,
            Format::Jsonl => index.checked_sub(1).map_or(0, end)..end(index),
        };
        tokens.as_chunks().0.get(range)
    }

    fn batch(&self, kind: Kind, samples: &[usize]) -> Result<Batch, Cause> {
        let samples: Option<Vec<_>> = samples.iter().map(|&index| self.sample(index)).collect();
        let samples =
            samples.ok_or("the cached tokens are damaged; delete the cache's `tokens` folder")?;
        let lengths: Vec<_> = samples.iter().map(|tokens| tokens.len().max(2) - 1).collect();
        let shape @ [count, longest] = [samples.len(), lengths.iter().copied().max().unwrap_or(1)];
        let (mut ids, mut labels) =
            (vec![0; count * longest], vec![Batch::MASKED; count * longest]);
        for (sample, tokens) in samples.iter().enumerate() {
            for (at, pair) in (sample * longest..).zip(tokens.windows(2)) {
                let [token, next] = [pair[0], pair[1]].map(u32::from_le_bytes);
                ids[at] = (token & !SCORED).into();
                if next & SCORED != 0 {
                    labels[at] = (next & !SCORED).into();
                }
            }
        }
        Ok(network::inputs(kind, shape, &ids)?
            .with("labels", Tensor::new(&shape, &labels)?)
            .with_lengths(lengths))
    }

    pub fn into_dataset(self, kind: Kind) -> sternwheel::Result<Dataset> {
        Dataset::from_fn(self.samples(), move |samples| self.batch(kind, samples))
    }
}
