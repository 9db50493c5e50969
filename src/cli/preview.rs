//! `preview`: prints samples as the model will see them.

use super::Failure;
use super::terminal::{note, unless_closed};
use serde_json::json;
use std::io::{self, BufWriter, Write};
use sternwheel::job::Preview;

/// Enough to see a file's form, and few enough for a screen.
const USUAL_SAMPLES: usize = 3;

/// Shows the first samples: as JSON all of them unless a count is given, and otherwise a few.
pub fn show(preview: &Preview, count: Option<usize>, json: bool) -> Result<(), Failure> {
    let count = count.unwrap_or(if json { usize::MAX } else { USUAL_SAMPLES });
    let mut out = BufWriter::new(io::stdout().lock());
    let mut write = || {
        for (index, sample) in preview.samples().take(count).enumerate() {
            let (ids, scored): (Vec<_>, Vec<_>) = sample.into_iter().unzip();
            if json {
                writeln!(out, "{}", json!({ "ids": ids, "scored": scored }))?;
                continue;
            }
            let count = scored.iter().filter(|&&is_scored| is_scored).count();
            writeln!(out, "Sample {}: {} tokens, {count} scored", index + 1, ids.len())?;
            write_runs(preview, &ids, &scored, &mut out)?;
        }
        for (at, line) in preview.describe().into_iter().enumerate() {
            let line = if at == 0 { line } else { format!("warning: {line}") };
            if json { note(line) } else { writeln!(out, "{line}")? }
        }
        out.flush()
    };
    unless_closed(write())
}

/// A line for each run of tokens that are scored, or are not.
fn write_runs(
    preview: &Preview,
    ids: &[u32],
    scored: &[bool],
    out: &mut impl Write,
) -> io::Result<()> {
    let mut start = 0;
    for run in scored.chunk_by(bool::eq) {
        // A word's leading space may show only after the token before it.
        let decode = |end| preview.decode(&ids[start.max(1) - 1..end]).map_err(io::Error::other);
        let (before, text) = (decode(start)?, decode(start + run.len())?);
        let label = if run[0] { "scored" } else { "" };
        writeln!(out, "  {label:6}  {:?}", text.strip_prefix(&before).unwrap_or(&text))?;
        start += run.len();
    }
    writeln!(out)
}
