//! Opens a data file, and undoes its compression and its encoding.

use super::fault::Fault;
use super::format::Format;
use crate::Error;
use crate::files::progress::Progress;
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

/// Enough for a header below a title, or for the start of an object after blank lines.
const OPENING_BYTES: u64 = 16 << 10;
const GZIP: &[u8] = &[0x1f, 0x8b];
const PARQUET: &[u8] = b"PAR1\x15";
/// A file may unpack to so many bytes, or to so many times its own size.
const FREE_BYTES: u64 = 512 << 20;
const MAX_RATIO: u64 = 300;

pub enum Contents {
    /// The text's start, and then all of it.
    Text(Format, String, Box<dyn BufRead>),
    Parquet(File),
}

/// Refuses a file of `packed` bytes that is known to hold `unpacked`.
pub fn check_unpacked(packed: u64, unpacked: u64) -> Result<(), String> {
    match unpacked > most_unpacked(packed) {
        true => Err(format!(
            "it unpacks to more than {} MiB and to more than {MAX_RATIO} times its size, which is the limit",
            FREE_BYTES >> 20
        )),
        false => Ok(()),
    }
}

fn most_unpacked(packed: u64) -> u64 {
    FREE_BYTES.max(packed.saturating_mul(MAX_RATIO))
}

/// A reader's first bytes, and all of it still to be read.
fn peek(mut from: impl Read + 'static, len: u64) -> io::Result<(Vec<u8>, Box<dyn Read>)> {
    let mut opening = Vec::new();
    from.by_ref().take(len).read_to_end(&mut opening)?;
    Ok((opening.clone(), Box::new(Cursor::new(opening).chain(from))))
}

/// Finds a gzip file that is damaged or too large, far sooner than tokenizing it would.
pub fn check_gzip(path: &Path) -> Result<(), Error> {
    let attempt = || {
        let file = File::open(path)?;
        let (packed, (magic, whole)) = (file.metadata()?.len(), peek(file, 2)?);
        let most = if magic == GZIP { most_unpacked(packed) + 1 } else { return Ok(()) };
        let mut unpacked = BufReader::with_capacity(1 << 16, MultiGzDecoder::new(whole).take(most));
        let len = io::copy(&mut unpacked, &mut io::sink())
            .map_err(|cause| io::Error::other(format!("it is not a whole gzip file ({cause})")))?;
        check_unpacked(packed, len).map_err(io::Error::other)
    };
    attempt().map_err(|cause| Error::read(path, cause))
}

/// With no format, the file decides. `scratch` is a folder for a Parquet file that is not on a disk as it is.
pub fn open(path: &Path, format: Option<Format>, scratch: &Path) -> Result<Contents, Fault> {
    let unreadable = |cause| Error::read(path, cause);
    let file = File::open(path).map_err(unreadable)?;
    let about = file.metadata().map_err(unreadable)?;
    let (mut magic, mut bytes) =
        peek(Progress { from: file, done: 0, total: about.len() }, 5).map_err(unreadable)?;
    let is_as_it_is = about.is_file() && !magic.starts_with(GZIP);
    if magic.starts_with(GZIP) {
        (magic, bytes) =
            peek(Unpacking(MultiGzDecoder::new(Tally(bytes, 0)), 0), 5).map_err(unreadable)?;
    }
    if magic == PARQUET && is_as_it_is {
        return Ok(Contents::Parquet(File::open(path).map_err(unreadable)?));
    } else if magic == PARQUET {
        let mut copy = tempfile::tempfile_in(scratch)?;
        io::copy(&mut bytes, &mut copy)?;
        return Ok(Contents::Parquet(copy));
    }
    let decoded = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
    let (opening, text) = peek(decoded, OPENING_BYTES).map_err(unreadable)?;
    let (opening, text) =
        (String::from_utf8_lossy(&opening), BufReader::with_capacity(1 << 16, text));
    let format = Format::of(path, &opening, format)?;
    // In a table whose own lines end in LF, a CR is a part of its cell.
    let keeps_returns = format == Format::Csv && opening.matches(['\r', '\n']).next() == Some("\n");
    let text: Box<dyn BufRead> = match keeps_returns {
        true => Box::new(text),
        false => Box::new(BufReader::new(Newlines { from: text, follows_cr: false })),
    };
    Ok(Contents::Text(format, opening.into(), text))
}

/// Counts the bytes that are read.
struct Tally<R>(R, u64);

impl<R: Read> Read for Tally<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&len| self.1 += len as u64)
    }
}

/// Holds a pipe to the limit too, which cannot be checked beforehand.
struct Unpacking<R>(MultiGzDecoder<Tally<R>>, u64);

impl<R: Read> Read for Unpacking<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        check_unpacked(self.0.get_ref().1, self.1).map_err(io::Error::other)?;
        self.0.read(buffer).inspect(|&len| self.1 += len as u64)
    }
}

/// Turns CRLF and CR into LF, as Python does when it reads text.
struct Newlines<R> {
    from: R,
    follows_cr: bool,
}

impl<R: BufRead> Read for Newlines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if std::mem::take(&mut self.follows_cr) && self.from.fill_buf()?.starts_with(b"\n") {
            self.from.consume(1);
        }
        let held = self.from.fill_buf()?;
        let held = &held[..held.len().min(buffer.len())];
        let cr = held.iter().position(|&byte| byte == b'\r');
        let len = cr.map_or(held.len(), |at| at + 1);
        buffer[..len].copy_from_slice(&held[..len]);
        cr.inspect(|&at| buffer[at] = b'\n');
        self.follows_cr = cr.is_some();
        self.from.consume(len);
        Ok(len)
    }
}
