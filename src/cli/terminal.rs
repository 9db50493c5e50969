//! Standard error: lines of news, the library's notes, and the one progress bar.

use super::{Failure, signals};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::fmt::{Debug, Display};
use std::io::{self, ErrorKind, Write};
use std::sync::{LazyLock, Mutex};
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Metadata, Subscriber, span};

/// The modules whose events are for the user. The others' say what a summary says too.
const SHOWN: [&str; 4] = ["job", "language", "files", "checkpoint"];

static BAR: Mutex<Option<ProgressBar>> = Mutex::new(None);

/// Only one process of a job reports. If the variables are wrong, each says so.
pub static IS_FIRST_RANK: LazyLock<bool> = LazyLock::new(|| {
    !sternwheel::fleet::RoleMaker::from_env().is_ok_and(|role| role.worker_index() > 0)
});

/// The text with its control characters shown rather than obeyed, but for those that are `kept`.
pub fn escaped(text: &str, kept: &str) -> String {
    let is_shown = |c: char| c.is_control() && !kept.contains(c);
    text.chars()
        .map(|c| if is_shown(c) { c.escape_debug().to_string() } else { c.into() })
        .collect()
}

/// One line, in one write, so that those of ranks that share a terminal stay whole. A closed stream is
/// no reason to stop a job.
pub fn say(line: impl Display) {
    if signals::wait_for_room(&io::stderr()) {
        let _ = io::stderr().write_all((escaped(&line.to_string(), "") + "\n").as_bytes());
    }
}

/// The same on the first rank alone, above the bar.
pub fn note(line: impl Display) {
    if *IS_FIRST_RANK {
        bar().unwrap_or_else(ProgressBar::hidden).suspend(|| say(line));
    }
}

/// Whoever reads the standard output may stop when they have seen enough.
pub fn unless_closed(written: io::Result<()>) -> Result<(), Failure> {
    written.or_else(|cause| match cause.kind() {
        ErrorKind::BrokenPipe => Ok(()),
        _ => Err(Failure::system(format!("cannot write to standard output: {cause}"))),
    })
}

fn bar() -> Option<ProgressBar> {
    BAR.lock().ok()?.clone()
}

pub fn show_bar(total: u64, template: &str) -> ProgressBar {
    let bar = if *IS_FIRST_RANK { ProgressBar::new(total) } else { ProgressBar::hidden() };
    let style = ProgressStyle::with_template(template).expect("it is well formed");
    let bar = bar.with_style(style).with_finish(ProgressFinish::AndClear);
    BAR.lock().map_or(bar.clone(), |mut shown| shown.insert(bar).clone())
}

pub fn clear_bar() {
    BAR.lock().ok().and_then(|mut shown| shown.take()).inspect(ProgressBar::finish_and_clear);
}

/// Shows the library's `tracing` events.
pub struct Notes;

#[derive(Default)]
struct Fields {
    message: Option<String>,
    /// The bytes of a long read.
    done: u64,
    total: Option<u64>,
}

impl Visit for Fields {
    fn record_u64(&mut self, field: &Field, value: u64) {
        if field.name() == "done" { self.done = value } else { self.total = Some(value) }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.message = (field.name() == "message").then(|| format!("{value:?}"));
    }
}

impl Subscriber for Notes {
    fn enabled(&self, about: &Metadata) -> bool {
        let module = about.target().strip_prefix("sternwheel::");
        module.is_some_and(|module| SHOWN.iter().any(|shown| module.starts_with(shown)))
    }

    fn event(&self, event: &Event) {
        let mut fields = Fields::default();
        event.record(&mut fields);
        let template = "{wide_bar} {bytes}/{total_bytes}  {bytes_per_sec}  {eta} left";
        match (fields.message, fields.total) {
            (Some(line), _) if *event.metadata().level() == Level::WARN => {
                note(format_args!("warning: {line}"))
            }
            (Some(line), _) => note(line),
            (_, Some(total)) => {
                bar().unwrap_or_else(|| show_bar(total, template)).set_position(fields.done)
            }
            _ => clear_bar(),
        }
    }

    // The library has no spans.
    fn new_span(&self, _: &span::Attributes) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
