//! Tokenizes rows on every core, and marks the tokens that are scored.

use super::fault::Fault;
use super::forms::{self, Columns, Example};
use super::rows::Row;
use super::token_file::{Sample, Writer};
use crate::BoxError;
use crate::language::chat::message;
use crate::language::chat::template::Variables;
use crate::language::tokenizer::Tokenizer;
use minijinja::Value;
use rayon::prelude::*;
use serde::Deserialize;
use std::path::Path;

/// The rows that the cores share out hold about this many bytes.
const ROUND_BYTES: usize = 1 << 20;
/// Longer than any token, so that text beyond this many bytes for each cannot be kept.
const TOKEN_BYTES: usize = 512;

/// Which of a sample's tokens the loss predicts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Score {
    /// The assistant's turns, or the completion.
    #[default]
    Replies,
    LastReply,
    All,
}

pub struct Encoder<'a> {
    pub tokenizer: &'a Tokenizer,
    pub columns: &'a Columns,
    pub score: Score,
    pub longest: usize,
}

impl Encoder<'_> {
    /// Writes the samples of the rows that `read` hands over, in their order.
    pub fn write(
        &self,
        path: &Path,
        writer: &mut Writer,
        read: impl FnOnce(super::rows::Take) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let (mut round, mut bytes) = (Vec::new(), 0);
        let mut finish = |round: Vec<Row>| {
            let encode =
                |row: &Row| self.samples(row).map_err(|cause| row.place.blame(path, cause));
            for samples in round.par_iter().map(encode).collect::<Vec<_>>() {
                samples?.into_iter().try_for_each(|sample| writer.add_sample(sample))?;
            }
            Ok::<_, Fault>(())
        };
        let ended = read(&mut |row| {
            bytes += size_of::<Row>() + row.json.len();
            round.push(row);
            if bytes < ROUND_BYTES {
                return Ok(());
            }
            bytes = 0;
            finish(std::mem::take(&mut round))
        });
        // A fault in an earlier row is the one to name.
        finish(round).and(ended)
    }

    fn samples(&self, row: &Row) -> Result<Vec<Sample>, BoxError> {
        // Files that were joined have a byte-order mark at each joint.
        let json = str::from_utf8(&row.json)
            .map_err(|_| crate::files::NOT_UTF8)?
            .trim_start_matches('\u{feff}')
            .trim();
        let (mut samples, can_chat) =
            (Vec::new(), self.tokenizer.templates.sources().next().is_some());
        let reader = forms::Reader { columns: self.columns, can_chat, is_flat: row.is_flat };
        reader.read(if json.is_empty() { "{}" } else { json }, &mut |example, unread| {
            let mut sample = match example {
                Example::Text { prompt, completion } => {
                    self.completion(prompt.as_deref(), &completion)?
                }
                Example::Chat { messages, variables } => self.conversation(messages, variables)?,
            };
            sample.skipped.extend(unread);
            sample.is_cut |= sample.tokens.len() > self.longest;
            sample.tokens.truncate(self.longest);
            sample.tokens.iter_mut().for_each(|token| token.1 |= self.score == Score::All);
            samples.push(sample);
            Ok(())
        })?;
        Ok(samples)
    }

    /// Enough of a text for as many tokens as can be kept.
    fn enough<'a>(&self, text: &'a str) -> &'a str {
        &text[..text.floor_char_boundary((self.longest + 8) * TOKEN_BYTES)]
    }

    /// As in TRL, the whole is tokenized as one text, and is scored from where it parts from the prompt.
    fn completion(&self, prompt: Option<&str>, completion: &str) -> Result<Sample, BoxError> {
        let Tokenizer { end, end_text, .. } = self.tokenizer;
        let end = end.ok_or("the tokenizer has no end token; name an `eos_token` in a tokenizer_config.json beside it")?;
        let ending = end_text.as_deref().filter(|end| !completion.ends_with(end));
        let whole = [prompt.unwrap_or_default(), completion, ending.unwrap_or_default()].concat();
        let is_cut = self.enough(&whole).len() < whole.len();
        let mut ids = self.tokenizer.encode_alone(self.enough(&whole))?;
        ids.extend((end_text.is_none() && !is_cut).then_some(end));
        let given =
            prompt.map_or(Ok(Vec::new()), |text| self.tokenizer.encode_alone(self.enough(text)))?;
        let given = given.iter().zip(&ids).take_while(|(given, id)| given == id).count();
        let tokens = ids.into_iter().enumerate().map(|(at, id)| (id, at >= given)).collect();
        Ok(Sample { tokens, is_cut, ..Sample::default() })
    }

    fn conversation(
        &self,
        mut messages: Vec<Value>,
        variables: Variables,
    ) -> Result<Sample, BoxError> {
        if self.score == Score::LastReply {
            let earlier = messages.iter_mut().filter(|turn| message::is_reply(turn)).rev().skip(1);
            earlier.for_each(|reply| *reply = message::with(reply, "weight", 0));
        }
        let chat = self.tokenizer.templates.chat(variables);
        let read =
            chat.map_err(|cause| format!("it has `messages`, but {cause}"))?.read(&messages)?;
        let (text, mut replies) = (self.enough(&read.text), read.replies.iter().peekable());
        // A token is scored if any of it is in a reply.
        let tokens = self.tokenizer.encode(text)?.into_iter().map(|token| {
            while replies.next_if(|reply| reply.end <= token.bytes.start).is_some() {}
            (token.id, replies.peek().is_some_and(|reply| reply.start < token.bytes.end))
        });
        Ok(Sample {
            tokens: tokens.collect(),
            is_cut: text.len() < read.text.len(),
            is_chat: true,
            skipped: read.unused.into_iter().map(Into::into).collect(),
        })
    }
}
