//! Who may join: each side of a new connection proves that it knows the job's secret.
//!
//! Each sends a greeting with a fresh nonce, and then an HMAC-SHA-256 of both greetings. The caller
//! goes first, so a stranger learns nothing that it could test guesses against.

use crate::link::tcp::frame::{read_note, write_note};
use crossbeam_channel::{Receiver, Sender};
use hmac::{Hmac, KeyInit, Mac};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::Sha256;
use std::io::{self, Error, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

const MAGIC: &[u8; 10] = b"sternwheel";
/// Changes with any message.
const PROTOCOL: u16 = 1;
/// The magic, the protocol and a nonce.
type Greeting = [u8; 44];

/// How long one side of a handshake may keep the other waiting.
const PATIENCE: Duration = Duration::from_secs(5);
const MAX_HANDSHAKES: usize = 512;
pub const RETRY: Duration = Duration::from_millis(10);

fn greeting() -> io::Result<Greeting> {
    let mut nonce = [0; 32];
    getrandom::fill(&mut nonce).map_err(Error::other)?;
    Ok([&MAGIC[..], &PROTOCOL.to_le_bytes(), &nonce]
        .concat()
        .try_into()
        .expect("it has that length"))
}

fn read_array<const N: usize>(mut stream: &TcpStream) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).map(|()| bytes)
}

fn denied(cause: impl Into<String>) -> Error {
    Error::new(ErrorKind::PermissionDenied, cause.into())
}

/// Whether the two ends of a connection on loopback have different owners, if Linux says.
fn is_another_users(stream: &TcpStream) -> Option<bool> {
    let tables = ["tcp", "tcp6"].map(|name| std::fs::read_to_string(format!("/proc/net/{name}")));
    let ends = [stream.local_addr().ok()?, stream.peer_addr().ok()?];
    let [own, other] = ends.map(|end| format!(":{:04X}", end.port()));
    let owner = |local: &str, remote: &str| {
        tables.iter().flatten().flat_map(|table| table.lines()).find_map(|row| {
            let cells = Vec::from_iter(row.split_whitespace());
            let [_, from, to, "01", _, _, _, user, ..] = cells[..] else { return None };
            (from.ends_with(local) && to.ends_with(remote)).then_some(user)
        })
    };
    Some(owner(&own, &other)? != owner(&other, &own)?)
}

fn handshake(mut stream: &TcpStream, secret: &[u8], is_caller: bool) -> io::Result<()> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.set_write_timeout(Some(PATIENCE))?;
    let own = greeting()?;
    stream.write_all(&own)?;
    let theirs: Greeting = read_array(stream)?;
    // A call to a free port on loopback may, rarely, be connected to itself.
    if !theirs.starts_with(MAGIC) || theirs == own {
        return Err(Error::other("it is not sternwheel"));
    }
    let protocol = u16::from_le_bytes([theirs[10], theirs[11]]);
    if protocol != PROTOCOL {
        return Err(denied(format!("it speaks protocol {protocol}, and this rank {PROTOCOL}")));
    }
    if secret.is_empty() && is_another_users(stream) == Some(true) {
        return Err(denied("it is another user's, and there is no STERNWHEEL_SECRET"));
    }
    // The order of the greetings says whose proof it is, so that none can be sent back.
    let proof = |[first, second]: [&Greeting; 2]| {
        Hmac::<Sha256>::new_from_slice(secret)
            .expect("any length will do")
            .chain_update(first)
            .chain_update(second)
    };
    let ours = proof([&own, &theirs]).finalize().into_bytes();
    if is_caller {
        stream.write_all(&ours)?;
    }
    let is_proven = proof([&theirs, &own]).verify_slice(&read_array::<32>(stream)?).is_ok();
    if !is_caller {
        stream.write_all(if is_proven { &ours } else { &[0; 32] })?;
    }
    if is_proven { Ok(()) } else { Err(denied("it has another STERNWHEEL_SECRET")) }
}

/// Tries until the deadline, since the other side may not have started yet.
pub fn call(
    addresses: &[SocketAddr],
    secret: &[u8],
    deadline: Instant,
    hello: &impl Serialize,
) -> io::Result<TcpStream> {
    let mut cause = Error::from(ErrorKind::TimedOut);
    for address in addresses.iter().cycle() {
        let Some(left) =
            deadline.checked_duration_since(Instant::now()).filter(|left| *left > RETRY)
        else {
            break;
        };
        let attempt =
            TcpStream::connect_timeout(address, left.min(PATIENCE)).and_then(|mut stream| {
                handshake(&stream, secret, true)?;
                write_note(&mut stream, hello).map(|()| stream)
            });
        match attempt {
            Err(error)
                if error.kind() != ErrorKind::PermissionDenied
                    || error.raw_os_error().is_some() =>
            {
                cause = error
            }
            result => return result,
        }
        std::thread::sleep(5 * RETRY);
    }
    Err(match cause.kind() {
        ErrorKind::WouldBlock | ErrorKind::UnexpectedEof => {
            Error::other("what listens there does not answer as sternwheel does")
        }
        _ => cause,
    })
}

type Accepted<T> = io::Result<(TcpStream, T)>;

/// Listens until it is dropped. Each visitor has a thread, so a silent one holds nobody up.
pub struct Listener<T> {
    listener: TcpListener,
    /// Each handshake holds a clone, which counts them.
    secret: Arc<[u8]>,
    accepted: (Sender<Accepted<T>>, Receiver<Accepted<T>>),
    /// Why the last one was turned away, if it was a rank of some job.
    pub last_refusal: Option<String>,
}

impl<T: DeserializeOwned + Send + 'static> Listener<T> {
    pub fn open(address: SocketAddr, secret: &[u8]) -> io::Result<Self> {
        let listener = TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        Ok(Self {
            listener,
            secret: secret.into(),
            accepted: crossbeam_channel::unbounded(),
            last_refusal: None,
        })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// The next visitor that knows the secret, with its hello. None at the deadline.
    pub fn admit(&mut self, deadline: Instant) -> Option<(TcpStream, T)> {
        while Instant::now() < deadline {
            let waiting = std::iter::from_fn(|| self.listener.accept().ok()).take(MAX_HANDSHAKES);
            for (mut stream, _) in
                waiting.filter(|_| Arc::strong_count(&self.secret) <= MAX_HANDSHAKES)
            {
                let (secret, accepted) = (self.secret.clone(), self.accepted.0.clone());
                // A rank whose connection is dropped here calls again.
                let _ = std::thread::Builder::new().name("sw-handshake".into()).spawn(move || {
                    let hello = stream
                        .set_nonblocking(false)
                        .and_then(|()| handshake(&stream, &secret, false))
                        .and_then(|()| read_note(&mut stream));
                    let _ = accepted.send(hello.map(|hello| (stream, hello)));
                });
            }
            match self.accepted.1.recv_timeout(RETRY) {
                Ok(Ok(visit)) => return Some(visit),
                Ok(Err(cause)) if cause.kind() == ErrorKind::PermissionDenied => {
                    self.last_refusal = Some(cause.to_string())
                }
                _ => {}
            }
        }
        None
    }
}
