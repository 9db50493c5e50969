//! The connection to one other rank. A thread writes it and a thread reads it, so transfers overlap
//! computing, and heartbeats go on however long a step takes.

use super::frame::{Frame, LineId, read_payload};
use super::line::{Arrival, Connection, Lines, Parcel};
use crossbeam_channel::{Receiver, RecvTimeoutError};
use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// The line whose notes go straight to the supervisor.
pub const ALARMS: LineId = 0;
/// Silence is counted in this many parts of the timeout, and not by the clock, which runs on while
/// a process is suspended.
const PARTS: u32 = 8;

/// What a reader has to tell the supervisor.
pub enum News {
    Alarm(Vec<u8>),
    /// Why the rank is lost.
    Lost(String),
}

pub struct Peer {
    pub connection: Connection,
    stream: TcpStream,
    threads: Vec<JoinHandle<()>>,
}

impl Peer {
    pub fn start(
        stream: TcpStream,
        timeout: Duration,
        tell: impl Fn(News) + Send + 'static,
    ) -> io::Result<Self> {
        let part = (timeout / PARTS).max(Duration::from_millis(1));
        stream.set_read_timeout(Some(part))?;
        stream.set_write_timeout(None)?;
        let (connection, parcels) = Connection::new();
        let (writing, reading) = (stream.try_clone()?, Patient(stream.try_clone()?));
        let shared = connection.clone();
        // A failure to write shows in the reader too.
        let writer = thread::Builder::new()
            .name("sw-send".into())
            .spawn(move || drop(write(writing, &parcels, part)))?;
        let mut this = Self { connection, stream, threads: vec![writer] };
        this.threads.push(thread::Builder::new().name("sw-receive".into()).spawn(
            move || match read(reading, &shared.lines, &tell) {
                Ok(()) => shared.post(Parcel::Bare(Frame::Goodbye)),
                Err(cause) => tell(News::Lost(match cause.kind() {
                    ErrorKind::WouldBlock | ErrorKind::TimedOut => {
                        format!("it was silent for {timeout:?}")
                    }
                    ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => {
                        "its connection closed".into()
                    }
                    _ => cause.to_string(),
                })),
            },
        )?);
        Ok(this)
    }

    /// Waits for the answer to a goodbye. Closing sooner could reset the connection, and lose what
    /// the other rank has not read yet.
    pub fn linger(&self, deadline: Instant) {
        while !self.threads.iter().all(JoinHandle::is_finished) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.stream.shutdown(Shutdown::Both);
        self.connection.post(Parcel::Bare(Frame::Goodbye));
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

fn write(stream: TcpStream, parcels: &Receiver<Parcel>, pause: Duration) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(32 << 10, stream);
    loop {
        match parcels.recv_timeout(pause) {
            Ok(Parcel::Bare(Frame::Goodbye)) | Err(RecvTimeoutError::Disconnected) => {
                return Frame::Goodbye.write(&mut out, &[]).and_then(|()| out.flush());
            }
            Err(RecvTimeoutError::Timeout) => Frame::Heartbeat.write(&mut out, &[])?,
            Ok(Parcel::Bare(frame)) => frame.write(&mut out, &[])?,
            Ok(Parcel::Note(line, bytes)) => {
                Frame::Note(line, bytes.len()).write(&mut out, &bytes)?
            }
            Ok(Parcel::Tensor(frame, tensor, line)) => {
                frame.write(&mut out, tensor.as_bytes())?;
                line.inspect(|line| line.spares.lock().push(tensor));
            }
        }
        if parcels.is_empty() {
            out.flush()?;
        }
    }
}

/// Fails only after a whole timeout with no byte.
struct Patient(TcpStream);

impl Read for Patient {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        for _ in 1..PARTS {
            match self.0.read(buffer) {
                Err(cause)
                    if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) => {}
                result => return result,
            }
        }
        self.0.read(buffer)
    }
}

/// Returns at the other rank's goodbye.
fn read(stream: Patient, lines: &Lines, tell: &impl Fn(News)) -> io::Result<()> {
    let mut from = BufReader::new(stream);
    loop {
        let (id, arrival) = match Frame::read(&mut from)? {
            Frame::Heartbeat => continue,
            Frame::Goodbye => {
                lines.close();
                return Ok(());
            }
            Frame::Note(ALARMS, len) => {
                tell(News::Alarm(read_payload(&mut from, len)?));
                continue;
            }
            Frame::Note(id, len) => (id, Arrival::Note(read_payload(&mut from, len)?)),
            Frame::Credit(id) => (id, Arrival::Credit),
            Frame::Blank(id, form) => (id, Arrival::Blank(form)),
            Frame::Announcement(id, form) => (id, Arrival::Announcement(form)),
            Frame::Tensor(id, form) => {
                let mut tensor = lines.get(id).buffer(&form)?;
                from.read_exact(tensor.as_mut_bytes())?;
                (id, Arrival::Tensor(form, tensor))
            }
        };
        lines.get(id).deliver(arrival);
    }
}
