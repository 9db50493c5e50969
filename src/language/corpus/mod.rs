//! The samples of some data files, and the batches that are made of them.
//!
//! It may import `tokenizer`, `chat` and `network`.

mod data_file;
mod fault;
mod format;
mod forms;
pub mod paths;
mod rows;
mod samples;
pub mod share;
mod text;
mod token_cache;
mod token_file;

pub use format::Format;
pub use forms::Columns;
pub use samples::Score;

use super::LanguageModel;
use super::network::Inputs;
use crate::{Batch, BoxError, Dataset, Error, Result, Tensor};
use samples::Encoder;
use std::path::PathBuf;
use std::sync::Arc;
use token_cache::Source;
use token_file::{Summary, TokenFile};

/// How files are to be read.
#[derive(Default)]
pub struct Reading {
    /// With none, each file decides.
    pub format: Option<Format>,
    pub columns: Columns,
    pub score: Score,
}

pub struct Corpus {
    pub file: TokenFile,
    /// For messages.
    title: String,
    seq_len: usize,
}

fn title(files: &[PathBuf]) -> String {
    match files {
        [only] => format!("{only:?}"),
        _ => format!("the data in {:?} and {} more", files[0], files.len() - 1),
    }
}

impl Corpus {
    /// There must be at least one file.
    pub fn open(files: &[PathBuf], reading: &Reading, language: &LanguageModel) -> Result<Self> {
        let (seq_len, rows) = (language.seq_len, language.config.vocabulary);
        let Reading { format, ref columns, score } = *reading;
        let encoder = Encoder { tokenizer: &language.tokenizer, columns, score, longest: seq_len };
        let this = Self {
            file: Source { files, format, encoder }.tokens()?,
            title: title(files),
            seq_len,
        };
        let &Summary { tokens, highest_id, cut, unscored, is_text, .. } = &this.file.summary;
        let cause = match is_text {
            _ if highest_id as usize >= rows => {
                let token = language.tokenizer.decode(&[highest_id]).unwrap_or_default();
                format!("it has the token {token:?}, whose id is {highest_id}, but the model has only {rows}")
            }
            _ if this.samples() > 0 => return Ok(this),
            true => format!(
                "it has {tokens} tokens, and one sample of `seq_len` = {seq_len} needs {}",
                seq_len + 1
            ),
            _ if unscored == 0 => "it has no samples".into(),
            _ if cut > 0 => format!("no sample has a token to score within `seq_len` = {seq_len}"),
            _ => "no sample has a token to score; in `messages`, only those whose role is `assistant` do".into(),
        };
        Err(match files {
            [only] => Error::read(only, cause),
            _ => Error::invalid(format!("{}: {cause}", this.title)),
        })
    }

    pub fn samples(&self) -> usize {
        match self.file.summary.is_text {
            true => self.file.summary.tokens.saturating_sub(1) / self.seq_len,
            false => self.file.summary.samples,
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
        let title = &self.title;
        let Summary { tokens, scored, cut, unscored, skipped, .. } = &self.file.summary;
        let (samples, seq_len) = (self.samples(), self.seq_len);
        let more = match (self.file.summary.is_text, (tokens - 1) % seq_len) {
            (false, _) => format!(", of which {scored} are scored"),
            (true, 0) => String::new(),
            (true, left) => format!(", of which the last {left} fill no sample"),
        };
        let mut lines = vec![format!("{title} has {samples} samples in {tokens} tokens{more}")];
        let mut warn = |count: usize, what: String| {
            let all = samples + unscored;
            lines.extend((count > 0).then(|| format!("{title}: {count} of {all} samples {what}")));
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
        let tokens = self.file.tokens(match self.file.summary.is_text {
            true => index * self.seq_len..(index + 1) * self.seq_len + 1,
            false => self.file.sample(index),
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
        // A row's last token is no input, but `transformers` counts it.
        let tokens = longest + usize::from(!self.file.summary.is_text);
        Ok(inputs
            .batch(shape, &ids, 0, tokens)?
            .with("labels", Tensor::new(&shape, &labels)?)
            .with_lengths(lengths))
    }

    /// Says what [`describe`](Self::describe) does.
    pub fn announced(self) -> Arc<Self> {
        let lines = self.describe();
        tracing::info!("{}", lines[0]);
        lines[1..].iter().for_each(|line| tracing::warn!("{line}"));
        self.into()
    }

    /// So many of its samples, where `pick` gives each one's place among them all.
    pub fn dataset(
        self: Arc<Self>,
        model: &LanguageModel,
        samples: usize,
        pick: impl Fn(usize) -> usize + Send + Sync + 'static,
    ) -> Result<Dataset> {
        let inputs = model.network().inputs();
        Dataset::from_fn(samples, move |samples| {
            self.batch(inputs, &Vec::from_iter(samples.iter().map(|&index| pick(index))))
        })
    }
}
