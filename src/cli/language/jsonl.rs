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

#[derive(serde::Deserialize)]
struct Line {
    messages: Option<Value>,
    tools: Option<Value>,
    prompt: Option<Value>,
    completion: Option<Value>,
    text: Option<Value>,
}

fn string<'a>(key: &str, value: &'a Value) -> Result<&'a str, String> {
    value.as_str().ok_or_else(|| format!("`{key}` must be a string"))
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
        let forms = "each line must be an object with `text`, with `prompt` and `completion`, or with `messages`";
        if !line.trim_start().starts_with('{') {
            return Err(forms.into());
        }
        let object: Line = serde_json::from_str(line.trim_end()).map_err(|cause| {
            format!(
                "it is not one JSON object: {}",
                cause.to_string().replace("line 1 column", "column")
            )
        })?;
        let mut sample = Sample::default();
        match object {
            Line { messages: Some(messages), tools, .. } => {
                self.conversation(&messages, tools, &mut sample)?
            }
            Line { prompt: Some(prompt), completion: Some(completion), .. } => self.completion(
                string("prompt", &prompt)?,
                string("completion", &completion)?,
                &mut sample,
            )?,
            Line { text: Some(text), .. } => {
                self.completion("", string("text", &text)?, &mut sample)?
            }
            _ => return Err(forms.into()),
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

    /// The tokens of a text that goes on from another, if it leaves that one's tokens as they are.
    fn continuing(
        &self,
        opening: &str,
        text: &str,
        sample: &mut Sample,
    ) -> Result<Option<Vec<Token>>, Cause> {
        let (own, mut joined) =
            (self.encode(opening, sample)?, self.encode(&[opening, text].concat(), sample)?);
        let is_kept = joined
            .iter()
            .map(|token| token.id)
            .take(own.len())
            .eq(own.iter().map(|token| token.id));
        Ok(is_kept.then(|| joined.split_off(own.len())))
    }

    /// The prompt has the tokens that it will have when it is asked alone.
    fn completion(&self, prompt: &str, completion: &str, sample: &mut Sample) -> Result<(), Cause> {
        let end = self.tokenizer.end.ok_or("the tokenizer has no end token; name an `eos_token` in a tokenizer_config.json beside it")?;
        sample.tokens.extend(self.tokenizer.start.iter().map(|&id| (id, false)));
        let tokens = self.encode(prompt, sample)?;
        sample.tokens.extend(tokens.iter().map(|token| (token.id, false)));
        // Alone, the completion would be the start of a text, where SentencePiece adds a space.
        for opening in [prompt, "\n", ""] {
            if let Some(tokens) = self.continuing(opening, completion, sample)? {
                sample.tokens.extend(tokens.iter().map(|token| (token.id, true)));
                break;
            }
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
            replies.iter().any(|reply| (reply.start + 1..=reply.end).contains(&token.bytes.end))
        };
        sample
            .tokens
            .extend(tokens.iter().take(self.longest + 1).map(|token| (token.id, is_reply(token))));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::super::tokenizer::tests::tokenizers;
    use super::*;

    #[test]
    fn a_prompt_and_its_completion_spell_just_their_text() {
        for tokenizer in &tokenizers()[..2] {
            for (prompt, completion) in [
                ("The wheel", " turns"),
                ("The wheel\n", "turns"),
                ("The wh", "eel"),
                ("The ", "wheel"),
            ] {
                let line =
                    serde_json::json!({ "prompt": prompt, "completion": completion }).to_string();
                let tokens = Reader { tokenizer, longest: 99 }
                    .line(line.as_bytes())
                    .unwrap()
                    .unwrap()
                    .tokens;
                let (ids, scored): (Vec<_>, Vec<_>) =
                    tokens[tokenizer.start.len()..].iter().copied().unzip();
                assert_eq!(tokenizer.decode(&ids).unwrap(), format!("{prompt}{completion}</s>"));
                assert_eq!(
                    scored.iter().position(|&is_scored| is_scored),
                    Some(tokenizer.encode(prompt).unwrap().len())
                );
            }
        }
    }
}
