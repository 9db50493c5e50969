//! Passes a launched rank's lines on, each with its rank before it.
//!
//! Ranks that fail together mostly say the same. So a line that starts an error is held for a
//! moment, and if it was a failed rank's last, `launch` can say it once.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use std::io::{self, BufRead, BufReader, Read, Take};
use std::os::fd::AsFd;
use std::process::{ChildStderr, ChildStdout};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};

/// A longer line is passed on in pieces.
const MAX_LINE_BYTES: usize = 1 << 20;
/// Time enough for a rank to exit after its error.
const PAUSE: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

pub struct Relay {
    output: JoinHandle<()>,
    errors: JoinHandle<LastWords>,
    is_closing: Arc<AtomicBool>,
}

/// How a rank's standard error ended.
#[derive(Default)]
pub struct LastWords {
    /// The last line that starts an error, or else the last of all.
    pub text: String,
    /// That line, if it has not been passed on.
    held: Option<Vec<u8>>,
    rank: u16,
}

/// A read times out after a pause. Once it is closing, it ends with what it holds already.
struct Pipe<R> {
    from: Take<R>,
    is_closing: Arc<AtomicBool>,
}

impl<R: Read + AsFd> Read for Pipe<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let pipe = self.from.get_ref();
        if self.is_closing.load(Relaxed) {
            self.from.set_limit(self.from.limit().min(rustix::io::ioctl_fionread(pipe)?));
        } else if poll(&mut [PollFd::new(pipe, PollFlags::IN)], Some(&PAUSE))? == 0 {
            return Err(io::ErrorKind::TimedOut.into());
        }
        self.from.read(buffer)
    }
}

/// Each line, and `None` for each pause.
fn lines<R: Read + AsFd>(
    from: R,
    is_closing: Arc<AtomicBool>,
) -> impl Iterator<Item = Option<Vec<u8>>> {
    let mut from = BufReader::new(Pipe { from: from.take(u64::MAX), is_closing });
    let mut line = Vec::new();
    std::iter::from_fn(move || {
        let room = (MAX_LINE_BYTES - line.len()) as u64;
        match from.by_ref().take(room).read_until(b'\n', &mut line) {
            Err(cause) if cause.kind() == io::ErrorKind::TimedOut => Some(None),
            _ if line.is_empty() => None,
            _ => {
                line.pop_if(|last| *last == b'\n');
                Some(Some(std::mem::take(&mut line)))
            }
        }
    })
}

/// `to` is locked, so that no other rank's line lands inside this one.
fn pass_on(to: impl AsFd, rank: u16, line: &[u8]) {
    let labelled = [format!("[rank {rank}] ").as_bytes(), line, b"\n"].concat();
    let mut rest = labelled.as_slice();
    while !rest.is_empty() {
        match rustix::io::write(&to, rest) {
            Ok(written) => rest = &rest[written..],
            // Whatever shares a terminal or a pipe can make it non-blocking.
            Err(Errno::AGAIN | Errno::INTR) => {
                let _ = poll(&mut [PollFd::new(&to, PollFlags::OUT)], None);
            }
            // Reading goes on with nobody to write to, or the rank would block.
            Err(_) => return,
        }
    }
}

fn is_error(line: &[u8]) -> bool {
    line.get(..5).is_some_and(|start| start.eq_ignore_ascii_case(b"error"))
}

fn pass_on_errors(rank: u16, lines: impl Iterator<Item = Option<Vec<u8>>>) -> LastWords {
    let mut words = LastWords { rank, ..LastWords::default() };
    for line in lines {
        words.release();
        let Some(line) = line else { continue };
        if is_error(&line) || !line.trim_ascii().is_empty() && !is_error(words.text.as_bytes()) {
            words.text = String::from_utf8_lossy(&line).into();
        }
        if is_error(&line) {
            words.held = Some(line)
        } else {
            pass_on(io::stderr().lock(), rank, &line)
        }
    }
    words
}

impl LastWords {
    /// Passes on the line that is held, if there is one.
    pub fn release(&mut self) {
        self.held.take().inspect(|line| pass_on(io::stderr().lock(), self.rank, line));
    }
}

impl Relay {
    pub fn start(rank: u16, out: ChildStdout, err: ChildStderr) -> io::Result<Self> {
        let is_closing = Arc::default();
        let (out, err) = (lines(out, Arc::clone(&is_closing)), lines(err, Arc::clone(&is_closing)));
        let output =
            move || out.flatten().for_each(|line| pass_on(io::stdout().lock(), rank, &line));
        let errors = move || pass_on_errors(rank, err);
        let (output, errors) =
            (thread::Builder::new().spawn(output)?, thread::Builder::new().spawn(errors)?);
        Ok(Self { output, errors, is_closing })
    }

    /// Makes it finish with what has been written so far, even if a pipe stays open.
    pub fn close(&self) {
        self.is_closing.store(true, Relaxed);
    }

    /// Whether both pipes have ended, and their lines have been passed on.
    pub fn is_finished(&self) -> bool {
        self.output.is_finished() && self.errors.is_finished()
    }

    /// It waits until standard error has ended.
    pub fn last_words(self) -> LastWords {
        self.errors.join().unwrap_or_default()
    }
}
