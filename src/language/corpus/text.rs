//! The `text` format: the tokens of a whole file, found in little memory and on every core.
//!
//! Windows of the file overlap, and are tokenized apart. A window's first and last tokens may differ
//! from the whole file's, so two windows are joined only where they agree on a long run. Two that
//! never do are tokenized again as one.

use crate::language::tokenizer::{Token, Tokenizer};
use crate::{BoxError, Error, Result};
use rayon::prelude::*;
use std::io::Read;
use std::path::Path;

const WINDOW: usize = 64 << 10;
const OVERLAP: usize = 2 << 10;
/// The tokens in a row that two windows must share.
const AGREEMENT: usize = 16;
/// The most bytes that may go by with no such run.
const MAX_WINDOW: usize = 2 << 20;

/// A part of the file. Places are those in the whole.
#[derive(Default)]
struct Window {
    start: usize,
    text: String,
    tokens: Vec<Token>,
}

impl Window {
    fn end(&self) -> usize {
        self.start + self.text.len()
    }

    fn tokenize(&mut self, tokenizer: &Tokenizer) -> Result<(), BoxError> {
        let shifted = |Token { id, bytes }| Token {
            id,
            bytes: self.start + bytes.start..self.start + bytes.end,
        };
        self.tokens = tokenizer.encode(&self.text)?.into_iter().map(shifted).collect();
        Ok(())
    }

    /// The middle of a shared run, as a position among each window's tokens.
    fn joint(&self, next: &Self) -> Option<(usize, usize)> {
        let first =
            self.tokens.partition_point(|token| token.bytes.start < next.start + OVERLAP / 4);
        self.tokens.windows(AGREEMENT).enumerate().skip(first).find_map(|(index, run)| {
            let other = next.tokens.partition_point(|token| token.bytes.start < run[0].bytes.start);
            next.tokens[other..]
                .starts_with(run)
                .then_some((index + AGREEMENT / 2, other + AGREEMENT / 2))
        })
    }
}

/// Cuts a file into windows that have no tokens yet.
struct Windows<'a, R> {
    path: &'a Path,
    file: R,
    /// What the next window starts with, and where.
    carried: Vec<u8>,
    start: usize,
    /// The lines before that.
    lines: usize,
}

impl<R: Read> Windows<'_, R> {
    fn next(&mut self) -> Result<Option<Window>> {
        let mut bytes = std::mem::take(&mut self.carried);
        let read = self.file.by_ref().take(WINDOW as u64).read_to_end(&mut bytes);
        let is_last = read.map_err(|cause| Error::read(self.path, cause))? < WINDOW;
        let Some(chunk) = bytes.utf8_chunks().next() else { return Ok(None) };
        let (text, newlines) = (chunk.valid(), |text: &str| text.matches('\n').count());
        // Only a character that the window's end cuts may be unfinished.
        if text.len() + if is_last { 0 } else { 3 } < bytes.len() {
            let line = self.lines + newlines(text) + 1;
            return Err(Error::invalid(format!(
                "{}, line {line}: {}",
                self.path.display(),
                crate::files::NOT_UTF8
            )));
        }
        let window = Window { start: self.start, text: text.into(), tokens: Vec::new() };
        if !is_last {
            let done = text.floor_char_boundary(text.len() - OVERLAP);
            (self.start, self.lines) = (self.start + done, self.lines + newlines(&text[..done]));
            self.carried = bytes[done..].into();
        }
        Ok(Some(window))
    }
}

pub fn tokenize<E: From<Error>>(
    path: &Path,
    file: impl Read,
    tokenizer: &Tokenizer,
    mut write: impl FnMut(&[Token]) -> Result<(), E>,
) -> Result<(), E> {
    let mut windows = Windows { path, file, carried: Vec::new(), start: 0, lines: 0 };
    let refuse = |cause: BoxError| Error::read(path, cause);
    // The window whose tokens are known to be the file's, and how many of them are written.
    let (mut current, mut written): (Option<Window>, usize) = (None, 0);
    loop {
        let round = std::iter::from_fn(|| windows.next().transpose())
            .take(4 * rayon::current_num_threads());
        let mut round = round.collect::<Result<Vec<_>, _>>()?;
        if round.is_empty() {
            return current.iter().try_for_each(|last| write(&last.tokens[written..]));
        }
        round.par_iter_mut().try_for_each(|window| window.tokenize(tokenizer)).map_err(refuse)?;
        for next in round {
            let Some(own) = &mut current else {
                current = Some(next);
                continue;
            };
            if let Some((end, start)) = own.joint(&next) {
                write(&own.tokens[written..end])?;
                (*own, written) = (next, start);
            } else if own.text.len() < MAX_WINDOW {
                own.text += &next.text[own.end() - next.start..];
                own.tokenize(tokenizer).map_err(refuse)?;
            } else {
                return Err(refuse(format!("from byte {} on, more than {MAX_WINDOW} bytes are like one word, which is the limit", own.start).into()).into());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::language::tokenizer::tests::tokenizers;
    use rand::{RngExt, SeedableRng};

    #[test]
    fn windows_give_the_tokens_of_the_whole_text() {
        let words = [
            "The",
            " wheel",
            " turns",
            " ",
            "  ",
            "\r\n",
            "水車",
            "Колесо",
            "</s>",
            "a",
            "\u{feff}",
        ];
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        let mut prose = |len: usize| {
            String::from_iter((0..len).map(|_| words[rng.random_range(0..words.len())]))
        };
        // Runs of one letter put two windows out of step, and some texts end just where a window does.
        let mut texts = vec![
            format!("x{}", prose(50_000)),
            format!("x{} {}{}", prose(14_000), "a".repeat(90_001), prose(900)),
        ];
        texts.extend(
            [0, 1, 2].map(|more| format!("a{}{}", "水".repeat(WINDOW / 3), "a".repeat(more))),
        );
        for tokenizer in tokenizers() {
            for text in &texts {
                let mut found = Vec::new();
                let write = |tokens: &[Token]| {
                    found.extend(tokens.iter().map(|token| token.id));
                    Ok::<_, Error>(())
                };
                tokenize(Path::new(""), text.as_bytes(), &tokenizer, write).unwrap();
                assert!(
                    found.into_iter().eq(tokenizer
                        .encode(text)
                        .unwrap()
                        .iter()
                        .map(|token| token.id))
                );
            }
        }
    }
}
