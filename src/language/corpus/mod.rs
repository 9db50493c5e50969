//! A data file's samples, and the batches that are made of them.
//!
//! It may import `tokenizer`, `chat` and `network`.

pub mod format;
mod jsonl;
mod text;
mod token_cache;
mod token_file;

use super::LanguageModel;
use super::network::Inputs;
use crate::{Batch, BoxError, Dataset, Error, Result, Tensor};
use format::Format;
use std::path::{Path, PathBuf};
use token_file::{Summary, TokenFile};

pub struct Corpus {
    pub file: TokenFile,
    path: PathBuf,
    format: Format,
    seq_len: usize,
}

impl Corpus {
    /// With no format, the file decides.
    pub fn open(path: &Path, format: Option<Format>, language: &LanguageModel) -> Result<Self> {
        let (seq_len, rows) = (language.seq_len, language.config.vocabulary);
        let (format, file) = token_cache::tokens(path, format, &language.tokenizer, seq_len)?;
        let this = Self { file, path: path.into(), format, seq_len };
        let &Summary { tokens, highest_id, cut, unscored, .. } = &this.file.summary;
        let cause = match format {
            _ if highest_id as usize >= rows => {
                let token = language.tokenizer.decode(&[highest_id]).unwrap_or_default();
                format!("it has the token {token:?}, whose id is {highest_id}, but the model has only {rows}")
            }
            _ if this.samples() > 0 => return Ok(this),
            Format::Text => format!(
                "it has {tokens} tokens, and one sample of `seq_len` = {seq_len} needs {}",
                seq_len + 1
            ),
            Format::Jsonl if unscored == 0 => "it has no samples".into(),
            Format::Jsonl if cut > 0 => format!("no sample has a token to score within `seq_len` = {seq_len}"),
            Format::Jsonl => "no sample has a token to score; in `messages`, only those whose role is `assistant` do".into(),
        };
        Err(Error::read(path, cause))
    }

    pub fn samples(&self) -> usize {
        match self.format {
            Format::Text => self.file.summary.tokens.saturating_sub(1) / self.seq_len,
            Format::Jsonl => self.file.summary.samples,
        }
    }

    /// The positions that a sample has, on average.
    pub fn usual_len(&self) -> usize {
        (self.file.summary.tokens / self.samples()).min(self.seq_len)
    }

    pub fn has_chats(&self) -> bool {
        self.file.summary.chats > 0
    }

    /// What the file holds, and then a warning for each part of it that is not used.
    pub fn describe(&self) -> Vec<String> {
        let path = &self.path;
        let Summary { tokens, scored, cut, unscored, skipped, .. } = &self.file.summary;
        let (samples, seq_len) = (self.samples(), self.seq_len);
        let more = match (self.format, (tokens - 1) % seq_len) {
            (Format::Jsonl, _) => format!(", of which {scored} are scored"),
            (Format::Text, 0) => String::new(),
            (Format::Text, left) => format!(", of which the last {left} fill no sample"),
        };
        let mut lines = vec![format!("{path:?} has {samples} samples in {tokens} tokens{more}")];
        let mut warn = |count: usize, what: String| {
            let all = samples + unscored;
            lines.extend((count > 0).then(|| format!("{path:?}: {count} of {all} samples {what}")));
        };
        warn(*cut, format!("are cut at `seq_len` = {seq_len}"));
        warn(*unscored, "have no token to score, and are left out".into());
        for (key, count) in skipped {
            warn(*count, format!("have the key `{}`, which is skipped", key.escape_debug()));
        }
        lines
    }

    /// Each id, and whether the loss predicts it.
    pub fn sample(&self, index: usize) -> Vec<(u32, bool)> {
        let tokens = self.file.tokens(match self.format {
            Format::Text => index * self.seq_len..(index + 1) * self.seq_len + 1,
            Format::Jsonl => self.file.sample(index),
        });
        tokens.zip(0..).map(|((id, is_scored), at)| (id, is_scored && at > 0)).collect()
    }

    fn batch(&self, inputs: Inputs, samples: &[usize]) -> Result<Batch, BoxError> {
        let samples = Vec::from_iter(samples.iter().map(|&index| self.sample(index)));
        let lengths: Vec<_> = samples.iter().map(|tokens| tokens.len().max(2) - 1).collect();
        let shape @ [count, longest] = [samples.len(), lengths.iter().copied().max().unwrap_or(1)];
        let (mut ids, mut labels) =
            (vec![0; count * longest], vec![Batch::MASKED; count * longest]);
        for (sample, tokens) in samples.iter().enumerate() {
            for (at, &[(id, _), (next, is_scored)]) in
                (sample * longest..).zip(tokens.array_windows())
            {
                ids[at] = id.into();
                if is_scored {
                    labels[at] = next.into();
                }
            }
        }
        Ok(inputs
            .batch(shape, &ids)?
            .with("labels", Tensor::new(&shape, &labels)?)
            .with_lengths(lengths))
    }

    pub fn into_dataset(self, model: &LanguageModel) -> Result<Dataset> {
        let (lines, inputs) = (self.describe(), model.network().inputs());
        tracing::info!("{}", lines[0]);
        lines[1..].iter().for_each(|line| tracing::warn!("{line}"));
        Dataset::from_fn(self.samples(), move |samples| self.batch(inputs, samples))
    }
}
