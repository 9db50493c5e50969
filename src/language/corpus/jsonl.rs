//! The `jsonl` format: a sample on each line, of which some tokens are scored.

use super::token_file::Sample;
use crate::language::chat::message;
use crate::language::chat::template::Variables;
use crate::language::tokenizer::Tokenizer;
use crate::{BoxError, Error, Result};
use minijinja::Value;
use minijinja::value::ValueKind;
use rayon::prelude::*;
use serde_json::value::RawValue;
use std::collections::BTreeMap;
use std::io::{BufRead, Read};
use std::path::Path;

const MAX_LINE_BYTES: u64 = 64 << 20;
/// The lines that the cores share out hold about this many bytes.
const ROUND_BYTES: usize = 1 << 20;
/// Longer than any token, so that text beyond this many bytes for each cannot be kept.
const TOKEN_BYTES: usize = 512;
/// What `apply_chat_template` would take as an order, and not as a variable.
const RESERVED: [&str; 4] =
    ["messages", "add_generation_prompt", "continue_final_message", "chat_template"];

pub fn tokenize<E: From<Error>>(
    path: &Path,
    mut file: impl BufRead,
    tokenizer: &Tokenizer,
    longest: usize,
    mut write: impl FnMut(Sample) -> Result<(), E>,
) -> Result<(), E> {
    let blame = |number: usize, cause: &dyn std::fmt::Display| {
        Error::invalid(format!("{}, line {number}: {cause}", path.display()))
    };
    let mut numbers = 1..;
    loop {
        let (mut lines, mut bytes) = (Vec::new(), 0);
        while bytes < ROUND_BYTES {
            let mut line = Vec::new();
            match file.by_ref().take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut line) {
                Ok(0) => break,
                Ok(len) => bytes += len,
                Err(cause) => return Err(Error::read(path, cause).into()),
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
            sample?.map_or(Ok(()), &mut write)?;
        }
    }
}

struct Reader<'a> {
    tokenizer: &'a Tokenizer,
    longest: usize,
}

/// The keys of a line that have not been read yet, but for those that are null.
struct Line<'a>(BTreeMap<String, &'a RawValue>);

impl Line<'_> {
    fn take(&mut self, key: &str) -> Result<Option<Value>, String> {
        let value = self.0.remove(key).map(|raw| serde_json::from_str(raw.get()));
        value.transpose().map_err(|cause| format!("`{key}`: {cause}"))
    }

    fn string(&mut self, key: &str) -> Result<String, String> {
        let text = self.take(key)?.and_then(|value| value.as_str().map(String::from));
        text.ok_or_else(|| format!("`{key}` must be a string"))
    }

    fn messages(&mut self, key: &str) -> Result<Vec<Value>, BoxError> {
        message::read_all(key, &self.take(key)?.unwrap_or_default())
    }

    /// A list or an object, which tables hold as JSON in a string. None if it is empty.
    fn nested(&mut self, key: &str, kind: ValueKind, what: &str) -> Result<Option<Value>, String> {
        let value = self.take(key)?.unwrap_or_default();
        let parsed = value.as_str().and_then(|text| serde_json::from_str(text).ok());
        match parsed.unwrap_or(value) {
            value if !value.is_true() => Ok(None),
            value if value.kind() == kind => Ok(Some(value)),
            _ => Err(format!("`{key}` must be {what}")),
        }
    }

    /// What it gives the chat template beside its messages.
    fn variables(&mut self) -> Result<Variables, String> {
        let tools = self.nested("tools", ValueKind::Seq, "a list of objects")?;
        if tools
            .iter()
            .flat_map(Value::try_iter)
            .flatten()
            .any(|item| item.kind() != ValueKind::Map)
        {
            return Err("`tools` must be a list of objects".into());
        }
        let more = self.nested("chat_template_kwargs", ValueKind::Map, "an object")?;
        let more =
            more.iter().flat_map(message::pairs).map(|(name, value)| (name.to_string(), value));
        let variables =
            Variables::from_iter(tools.map(|list| ("tools".into(), list)).into_iter().chain(more));
        match RESERVED.into_iter().find(|name| variables.contains_key(*name)) {
            Some(name) => Err(format!("`chat_template_kwargs` may not set `{name}`")),
            None => Ok(variables),
        }
    }
}

impl Reader<'_> {
    /// None for a blank line.
    fn line(&self, line: &[u8]) -> Result<Option<Sample>, BoxError> {
        if line.len() as u64 > MAX_LINE_BYTES {
            return Err(format!("it is longer than a line may be ({MAX_LINE_BYTES} bytes)").into());
        }
        // Files that were joined have a byte-order mark at each joint.
        let line = str::from_utf8(line)
            .map_err(|_| crate::files::NOT_UTF8)?
            .trim_start_matches('\u{feff}');
        if line.trim().is_empty() {
            return Ok(None);
        }
        let forms = "each line must be an object with `text`, with `prompt` and `completion`, or with `messages`";
        if !line.trim_start().starts_with('{') {
            return Err(forms.into());
        }
        let mut line = Line(serde_json::from_str(line.trim_end()).map_err(|cause| {
            format!(
                "it is not one JSON object: {}",
                cause.to_string().replace("line 1 column", "column")
            )
        })?);
        line.0.retain(|_, value| value.get() != "null");
        let has = |key| line.0.contains_key(key);
        let is_list = |key| line.0.get(key).is_some_and(|raw| raw.get().starts_with('['));
        let mut sample = if has("messages") {
            self.conversation(line.messages("messages")?, &mut line)?
        } else if is_list("prompt") && is_list("completion") {
            // Replies in the prompt are only context.
            let prompt =
                line.messages("prompt")?.into_iter().map(|turn| message::with(&turn, "weight", 0));
            self.conversation(prompt.chain(line.messages("completion")?).collect(), &mut line)?
        } else if has("prompt") && has("completion") {
            self.completion(Some(&line.string("prompt")?), &line.string("completion")?)?
        } else if has("text") {
            self.completion(None, &line.string("text")?)?
        } else {
            return Err(forms.into());
        };
        sample.skipped.extend(line.0.into_keys().map(|key| key.chars().take(64).collect()));
        sample.is_cut |= sample.tokens.len() > self.longest;
        sample.tokens.truncate(self.longest);
        Ok(Some(sample))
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

    fn conversation(&self, messages: Vec<Value>, line: &mut Line) -> Result<Sample, BoxError> {
        let chat = self.tokenizer.templates.chat(line.variables()?);
        let chat = chat.map_err(|cause| format!("it has `messages`, but {cause}"))?;
        let read = chat.read(&messages)?;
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
