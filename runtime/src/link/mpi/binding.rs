//! The only code that calls MPI. No call here waits for another rank on the caller's thread.
//!
//! The `mpi` crate's requests borrow their buffers for a scope, and panic if they are given up, so
//! its raw bindings are used.

#![allow(unsafe_code, reason = "these are bindings")]

use crate::error::Halt;
use crate::link::tcp::frame::MAX_FRAME_BYTES;
use crate::watch::Watch;
use mpi_sys::{self as sys, RSMPI_UINT8_T as BYTE};
use std::ffi::{CStr, c_int};
use std::mem::{self, zeroed};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Barrier, Once, OnceLock};
use sternwheel_kernels::Tensor;

const HEADS: c_int = 0;
const PAYLOADS: c_int = 1;
/// MPI counts in 31 bits.
const MESSAGE_BYTES: usize = 1 << 30;

/// The jobs that are running or have failed. Finalizing waits for every rank, so it needs none.
static UNFINISHED: AtomicUsize = AtomicUsize::new(0);
static EXIT: Barrier = Barrier::new(2);

unsafe extern "C" {
    safe fn atexit(hook: extern "C" fn()) -> c_int;
}

/// Says that a job has failed. The process then exits without finalizing, and `mpirun` ends the rest.
pub fn abandon() {
    UNFINISHED.fetch_add(1, SeqCst);
}

fn describe(code: c_int) -> String {
    let mut text = vec![0; sys::MPI_MAX_ERROR_STRING as usize + 1];
    // SAFETY: the buffer has the size that MPI names, and a zero after that.
    unsafe {
        sys::MPI_Error_string(code, text.as_mut_ptr(), &mut 0);
        CStr::from_ptr(text.as_ptr()).to_string_lossy().into()
    }
}

fn check(code: c_int) -> Result<(), Halt> {
    if code == 0 { Ok(()) } else { Err(Halt::Failed(format!("MPI failed: {}", describe(code)))) }
}

pub fn is_open_mpi() -> bool {
    // SAFETY: it may be called before MPI starts, and the buffer has the size that MPI names.
    unsafe {
        let mut version = vec![0u8; sys::RSMPI_MAX_LIBRARY_VERSION_STRING as usize];
        sys::MPI_Get_library_version(version.as_mut_ptr().cast(), &mut 0);
        version.starts_with(b"Open MPI")
    }
}

/// Whether any thread may call MPI, once it has started. MPI starts only once in a process, and must
/// end on the same thread. If an embedding program has started it, that program ends it too.
fn start() -> Option<&'static Result<bool, String>> {
    static ASKED: Once = Once::new();
    static STARTED: OnceLock<Result<bool, String>> = OnceLock::new();
    extern "C" fn finalize() {
        if UNFINISHED.load(SeqCst) == 0 {
            EXIT.wait();
            EXIT.wait();
        }
    }
    // SAFETY: each pointer is to a local, and MPI takes null for the arguments.
    let keep = || unsafe {
        let (mut is_theirs, mut level) = (0, 0);
        sys::MPI_Initialized(&mut is_theirs);
        if is_theirs == 0 {
            sys::MPI_Init_thread(null_mut(), null_mut(), sys::RSMPI_THREAD_MULTIPLE, &mut level);
            atexit(finalize);
        }
        sys::MPI_Query_thread(&mut level);
        STARTED.get_or_init(|| Ok(level == sys::RSMPI_THREAD_MULTIPLE));
        if is_theirs == 0 {
            EXIT.wait();
            sys::MPI_Finalize();
            EXIT.wait();
        }
    };
    ASKED.call_once(|| {
        if let Err(cause) = std::thread::Builder::new().name("sw-mpi".into()).spawn(keep) {
            STARTED.get_or_init(|| Err(cause.to_string()));
        }
    });
    STARTED.get()
}

/// Requests, with the memory that they use. That is leaked if they are given up.
pub struct Pending {
    requests: Vec<sys::MPI_Request>,
    frame: Vec<u8>,
    tensor: Tensor,
}

impl Pending {
    fn new(frame: Vec<u8>, tensor: Tensor) -> Self {
        Self { requests: Vec::new(), frame, tensor }
    }

    /// # Safety
    /// `post` must write a request if it succeeds, which uses only memory that this holds or that lasts.
    unsafe fn add(
        &mut self,
        post: impl FnOnce(*mut sys::MPI_Request) -> c_int,
    ) -> Result<(), Halt> {
        // SAFETY: a request is a pointer or an integer.
        let mut request = unsafe { zeroed() };
        check(post(&mut request)).map(|()| self.requests.push(request))
    }

    /// Gives the tensor back once all have ended.
    pub fn poll(&mut self) -> Result<Option<Tensor>, Halt> {
        let (count, mut ended) = (self.requests.len() as c_int, 0);
        // SAFETY: the requests are alive, and there are that many.
        check(unsafe {
            sys::MPI_Testall(
                count,
                self.requests.as_mut_ptr(),
                &mut ended,
                sys::RSMPI_STATUSES_IGNORE,
            )
        })?;
        Ok((ended != 0).then(|| {
            self.requests.clear();
            mem::take(&mut self.tensor)
        }))
    }

    /// The start, length and tag of each message that the tensor makes.
    fn messages(&mut self) -> impl Iterator<Item = (*mut u8, c_int, c_int)> + use<> {
        let bytes = self.tensor.as_mut_bytes();
        let (start, len) = (bytes.as_mut_ptr(), bytes.len());
        (0..len)
            .step_by(MESSAGE_BYTES)
            .map(move |at| (start.wrapping_add(at), MESSAGE_BYTES.min(len - at) as c_int, PAYLOADS))
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if !self.requests.is_empty() {
            mem::forget((mem::take(&mut self.frame), mem::take(&mut self.tensor)));
        }
    }
}

/// A job's own copy of the world. It is never freed, so no later job can get its unread messages.
pub struct Communicator(sys::MPI_Comm);

impl Communicator {
    /// MPI must count the ranks as the job does.
    pub fn open(watch: &Watch, rank: usize, size: usize) -> Result<Self, Halt> {
        UNFINISHED.fetch_add(1, SeqCst);
        let awaited = || "the other ranks to start MPI".to_owned();
        if !watch.until(|| start().cloned().transpose().map_err(Halt::Failed), awaited)? {
            return Err(Halt::failed("this MPI does not run with MPI_THREAD_MULTIPLE"));
        }
        // SAFETY: MPI has started. Each pointer is to a local, but that of the copy, which lasts.
        unsafe {
            let (world, mut place) = (sys::RSMPI_COMM_WORLD, [0; 2]);
            check(sys::MPI_Comm_rank(world, &mut place[0]))?;
            check(sys::MPI_Comm_size(world, &mut place[1]))?;
            if place != [rank as c_int, size as c_int] {
                let [own, all] = place;
                return Err(Halt::Failed(format!(
                    "this is rank {rank} of {size}, but to MPI it is rank {own} of {all}"
                )));
            }
            let (copy, mut pending) =
                (Box::into_raw(Box::new(world)), Pending::new(Vec::new(), Tensor::default()));
            pending.add(|request| sys::MPI_Comm_idup(world, copy, request))?;
            watch.until(|| pending.poll(), awaited)?;
            check(sys::MPI_Comm_set_errhandler(*copy, sys::RSMPI_ERRORS_RETURN))
                .map(|()| Self(*copy))
        }
    }

    /// Says that the job makes no more calls.
    pub fn close(self) {
        UNFINISHED.fetch_sub(1, SeqCst);
    }

    pub fn send(&self, to: usize, frame: Vec<u8>, tensor: Tensor) -> Result<Pending, Halt> {
        let mut pending = Pending::new(frame, tensor);
        let head = (pending.frame.as_mut_ptr(), pending.frame.len() as c_int, HEADS);
        let to = to as c_int;
        for (start, len, tag) in [head].into_iter().chain(pending.messages()) {
            // SAFETY: the bytes are on the heap, and `pending` holds them untouched until the request ends.
            unsafe {
                pending.add(|it| sys::MPI_Isend(start.cast(), len, BYTE, to, tag, self.0, it))
            }?;
        }
        Ok(pending)
    }

    /// Fills a tensor with the payload of a rank's oldest head that has not had this call.
    pub fn receive(&self, from: usize, tensor: Tensor) -> Result<Pending, Halt> {
        let (mut pending, from) = (Pending::new(Vec::new(), tensor), from as c_int);
        for (start, len, tag) in pending.messages() {
            // SAFETY: as in `send`.
            unsafe {
                pending.add(|it| sys::MPI_Irecv(start.cast(), len, BYTE, from, tag, self.0, it))
            }?;
        }
        Ok(pending)
    }

    /// A head that has arrived, with its rank and perhaps some zeros after it.
    pub fn next_head(&self) -> Result<Option<(usize, [u8; 2 * MAX_FRAME_BYTES])>, Halt> {
        // SAFETY: each pointer is to a local, a status is plain data, and MPI is told the buffer's size.
        unsafe {
            let (mut status, mut found): (sys::MPI_Status, _) = (zeroed(), 0);
            check(sys::MPI_Iprobe(sys::RSMPI_ANY_SOURCE, HEADS, self.0, &mut found, &mut status))?;
            if found == 0 {
                return Ok(None);
            }
            // A head is small enough to have come whole.
            let (mut frame, from) = ([0; 2 * MAX_FRAME_BYTES], status.MPI_SOURCE);
            check(sys::MPI_Recv(
                frame.as_mut_ptr().cast(),
                frame.len() as c_int,
                BYTE,
                from,
                HEADS,
                self.0,
                &mut status,
            ))?;
            Ok(Some((from as usize, frame)))
        }
    }
}
