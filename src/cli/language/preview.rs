//! `preview`: samples as the model will see them.

use super::Language;
use super::corpus::Corpus;
use crate::failure::Cause;
use serde_json::json;
use std::io::Write;

/// Enough to see a file's form, and few enough for a screen.
const USUAL_SAMPLES: usize = 3;

impl Language {
    /// Writes the first samples: as JSON all of them unless a count is given, and otherwise a few.
    pub fn preview(
        &self,
        corpus: &Corpus,
        count: Option<usize>,
        json: bool,
        out: &mut impl Write,
    ) -> Result<(), Cause> {
        let count = count.unwrap_or(if json { usize::MAX } else { USUAL_SAMPLES });
        for index in 0..count.min(corpus.samples()) {
            let (ids, scored): (Vec<_>, Vec<_>) = corpus.sample(index).into_iter().unzip();
            if json {
                writeln!(out, "{}", json!({ "ids": ids, "scored": scored }))?;
                continue;
            }
            let count = scored.iter().filter(|&&own| own).count();
            writeln!(out, "Sample {}: {} tokens, {count} scored", index + 1, ids.len())?;
            let mut start = 0;
            for run in scored.chunk_by(bool::eq) {
                // A word's leading space may show only after the token before it.
                let from = usize::max(start, 1) - 1;
                let [before, text] =
                    [start, start + run.len()].map(|end| self.tokenizer.decode(&ids[from..end]));
                let (before, text) = (before?, text?);
                let label = if run[0] { "scored" } else { "" };
                writeln!(out, "  {label:6}  {:?}", text.strip_prefix(&before).unwrap_or(&text))?;
                start += run.len();
            }
            writeln!(out)?;
        }
        Ok(())
    }
}
