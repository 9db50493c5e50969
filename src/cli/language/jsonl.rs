//! The `jsonl` format: a sample on each line, of which some tokens are scored.

use super::corpus::{Sample, Writer};
use super::tokenizer::{Token, Tokenizer};
use crate::failure::{Cause, Failure};
use minijinja::Value;
use minijinja::value::ValueKind;
use rayon::prelude::*;
use std::io::{BufRead, Read};
use std::path::Path;

const MAX_LINE_BYTES: u64 = 64 << 20;
/// The lines that the cores share out hold about this many bytes.
const ROUND_BYTES: usize = 1 << 20;
/// Longer than any token, so that text beyond this many bytes for each cannot be kept.
const TOKEN_BYTES: usize = 512;

pub fn tokenize(
    path: &Path,
    mut file: impl BufRead,
    tokenizer: &Tokenizer,
    longest: usize,
    corpus: &mut Writer,
) -> Result<(), Failure> {
    let blame = |number: usize, cause: &dyn std::fmt::Display| {
        Failure::Job(format!("{}, line {number}: {cause}", path.display()))
    };
    let mut numbers = 1..;
    loop {
        let (mut lines, mut bytes) = (Vec::new(), 0);
        while bytes < ROUND_BYTES {
            let mut line = Vec::new();
            match file.by_ref().take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut line) {
                Ok(0) => break,
                Ok(len) => bytes += len,
                Err(cause) => return Err(Failure::in_file(path, cause)),
            }
            lines.push((numbers.next().expect("they have no end"), line));
        }
        if lines.is_empty() {
            return Ok(());
        }
        let reader = Reader { tokenizer, longest };
        let samples: Vec<_> = lines
            .par_iter()
            .map(|(number, line)| reader.line(line).map_err(|cause| blame(*number, &cause)))
            .collect();
        for sample in samples {
            sample?.iter().try_for_each(|sample| corpus.add_sample(sample))?;
        }
    }
}

struct Reader<'a> {
    tokenizer: &'a Tokenizer,
    longest: usize,
}

/// A key's value, unless it is missing or null.
fn field(object: &Value, key: &str) -> Option<Value> {
    object.get_attr(key).ok().filter(|value| !value.is_undefined() && !value.is_none())
}

impl Reader<'_> {
    /// None for a blank line.
    fn line(&self, line: &[u8]) -> Result<Option<Sample>, Cause> {
        if line.len() as u64 > MAX_LINE_BYTES {
            return Err(format!("it is longer than a line may be ({MAX_LINE_BYTES} bytes)").into());
        }
        // Files that were joined have a byte-order mark at each joint.
        let line =
            str::from_utf8(line).map_err(|_| super::NOT_UTF8)?.trim_start_matches('\u{feff}');
        if line.trim().is_empty() {
            return Ok(None);
        }
        let object: Value = serde_json::from_str(line.trim_end()).map_err(|cause| {
            format!(
                "it is not one JSON object: {}",
                cause.to_string().replace("line 1 column", "column")
            )
        })?;
        let mut sample = Sample::default();
        let keys = ["messages", "prompt", "completion", "text"].map(|key| field(&object, key));
        match keys {
            [Some(messages), ..] => self.conversation(&messages, field(&object, "tools"), &mut sample)?,
            [_, Some(prompt), Some(completion), _] => self.parts(&[("prompt", prompt, false), ("completion", completion, true)], &mut sample)?,
            [.., Some(text)] => self.parts(&[("text", text, true)], &mut sample)?,
            _ => return Err("it must be an object with `text`, with `prompt` and `completion`, or with `messages`".into()),
        }
        sample.is_cut |= sample.tokens.len() > self.longest;
        sample.tokens.truncate(self.longest);
        Ok(Some(sample))
    }

    /// At least as many tokens as can be kept, if the text has them.
    fn encode(&self, text: &str, sample: &mut Sample) -> Result<Vec<Token>, Cause> {
        let end = text.floor_char_boundary((self.longest + 8) * TOKEN_BYTES);
        sample.is_cut |= end < text.len();
        self.tokenizer.encode(&text[..end])
    }

    /// Each part is tokenized alone, so that a prompt has the tokens that it will have when it is asked.
    fn parts(&self, parts: &[(&str, Value, bool)], sample: &mut Sample) -> Result<(), Cause> {
        let end = self.tokenizer.end.ok_or("the tokenizer has no end token; name an `eos_token` in a tokenizer_config.json beside it")?;
        sample.tokens.extend(self.tokenizer.start.iter().map(|&id| (id, false)));
        for (key, text, is_scored) in parts {
            let text = text.as_str().ok_or_else(|| format!("`{key}` must be a string"))?;
            let tokens = self.encode(text, sample)?;
            sample.tokens.extend(tokens.iter().map(|token| (token.id, *is_scored)));
        }
        if !sample.is_cut {
            sample.tokens.push((end, true));
        }
        Ok(())
    }

    fn conversation(
        &self,
        messages: &Value,
        tools: Option<Value>,
        sample: &mut Sample,
    ) -> Result<(), Cause> {
        let template = self
            .tokenizer
            .template
            .as_ref()
            .map_err(|cause| format!("it has `messages`, but {cause}"))?;
        if messages.kind() != ValueKind::Seq || messages.len() == Some(0) {
            return Err("`messages` must be a list of at least one message".into());
        }
        let messages: Vec<_> = messages.try_iter()?.collect();
        for (message, number) in messages.iter().zip(1..) {
            let is_string = |key| field(message, key).map(|value| value.as_str().is_some());
            if is_string("role") != Some(true)
                || !is_string("content").unwrap_or(field(message, "tool_calls").is_some())
            {
                return Err(
                    format!("message {number} must have the strings `role` and `content`").into()
                );
            }
        }
        let tools = tools.unwrap_or(().into());
        let text = template.render(&messages, &tools, false)?;
        let tokens = self.encode(&text, sample)?;
        let enough = tokens.get(self.longest).map_or(text.len(), |token| token.bytes.end);
        let replies = template.replies(&messages, &tools, &text, enough)?;
        let is_reply = |token: &Token| {
            replies
                .iter()
                .any(|reply| token.bytes.end > reply.start && token.bytes.start < reply.end)
        };
        sample
            .tokens
            .extend(tokens.iter().take(self.longest + 1).map(|token| (token.id, is_reply(token))));
        Ok(())
    }
}
