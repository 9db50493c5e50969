//! Passes a launched rank's lines on, each with its rank before it.
//!
//! Ranks that fail together mostly say the same. So a line that starts an error is held for a
//! moment, and if it was a failed rank's last, `launch` can say it once.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{ChildStderr, ChildStdout};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// A longer line is passed on in pieces.
const MAX_LINE_BYTES: u64 = 1 << 20;
/// Time enough for a rank to exit after its error.
const HOLD: Duration = Duration::from_secs(1);

pub struct Relay {
    output: JoinHandle<()>,
    /// It ends with any line that it still holds.
    errors: JoinHandle<Option<Vec<u8>>>,
    /// The last line of standard error that starts an error, or else the last of all.
    last_words: Arc<Mutex<String>>,
    rank: u16,
}

fn lines(from: impl Read) -> impl Iterator<Item = Vec<u8>> {
    let mut from = BufReader::new(from);
    std::iter::from_fn(move || {
        let mut line = Vec::new();
        let len = from.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line).ok()?;
        line.pop_if(|last| *last == b'\n');
        (len > 0).then_some(line)
    })
}

fn pass_on(mut to: impl Write, rank: u16, line: &[u8]) {
    // Reading goes on with nobody to write to, or the rank would block.
    let _ = to.write_all(&[format!("[rank {rank}] ").as_bytes(), line, b"\n"].concat());
}

fn is_error(line: &[u8]) -> bool {
    line.get(..5).is_some_and(|start| start.eq_ignore_ascii_case(b"error"))
}

fn pass_on_errors(rank: u16, lines: Receiver<Vec<u8>>, words: &Mutex<String>) -> Option<Vec<u8>> {
    let mut held: Option<Vec<u8>> = None;
    loop {
        let next = lines.recv_timeout(HOLD);
        if next == Err(RecvTimeoutError::Disconnected) {
            return held;
        }
        held.take().inspect(|line| pass_on(io::stderr(), rank, line));
        let Ok(line) = next else { continue };
        if let Ok(mut words) = words.lock()
            && (is_error(&line) || !line.trim_ascii().is_empty() && !is_error(words.as_bytes()))
        {
            *words = String::from_utf8_lossy(&line).into();
        }
        if is_error(&line) { held = Some(line) } else { pass_on(io::stderr(), rank, &line) }
    }
}

impl Relay {
    pub fn start(rank: u16, out: ChildStdout, err: ChildStderr) -> Self {
        let (last_words, (sender, receiver)) = (Arc::default(), mpsc::sync_channel(0));
        let words = Arc::clone(&last_words);
        thread::spawn(move || lines(err).try_for_each(|line| sender.send(line)));
        let output = move || lines(out).for_each(|line| pass_on(io::stdout(), rank, &line));
        let errors = move || pass_on_errors(rank, receiver, &words);
        Self { output: thread::spawn(output), errors: thread::spawn(errors), last_words, rank }
    }

    /// Whether both pipes have closed.
    pub fn is_finished(&self) -> bool {
        self.output.is_finished() && self.errors.is_finished()
    }

    pub fn last_words(&self) -> String {
        self.last_words.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Passes on the line that was held when the rank ended, if there was one.
    pub fn release(self) {
        if self.errors.is_finished()
            && let Ok(Some(line)) = self.errors.join()
        {
            pass_on(io::stderr(), self.rank, &line);
        }
    }
}
