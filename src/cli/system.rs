//! Bindings to what the system offers a process, and the standard library does not.

#![allow(unsafe_code, reason = "these are bindings")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::fmt::Display;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use sternwheel::Tensor;

/// Writes a line without allocating or locking, cut at 512 bytes.
fn write_line(to: BorrowedFd, line: impl Display) -> io::Result<()> {
    let mut buffer = io::Cursor::new([0; 512]);
    let _ = writeln!(buffer, "{line}");
    rustix::io::write(to, &buffer.get_ref()[..buffer.position() as usize])?;
    Ok(())
}

/// Ends the process now with status 1, and with one message however many threads get here.
pub fn fail_at_once(cause: impl Display) -> ! {
    static IS_FAILING: AtomicBool = AtomicBool::new(false);
    if IS_FAILING.swap(true, Relaxed) {
        std::thread::sleep(std::time::Duration::from_secs(1));
    } else {
        let _ = write_line(rustix::stdio::stderr(), format_args!("error: {cause}"));
    }
    signal_hook::low_level::exit(1)
}

/// The system's allocator, but a refusal is an error message and not an abort.
struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

fn granted(memory: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
    // A large tensor reports its own refusal, with its shape, and the job may still save.
    if memory.is_null() && (layout.align() != Tensor::ALIGNMENT || bytes < 1 << 16) {
        fail_at_once(format_args!("not enough memory: the system refused {bytes} more bytes"));
    }
    memory
}

// SAFETY: every call goes to the system's allocator with its arguments, and returns its result.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        granted(unsafe { System.alloc(layout) }, layout, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        granted(unsafe { System.alloc_zeroed(layout) }, layout, layout.size())
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: as above.
        granted(unsafe { System.realloc(memory, layout, bytes) }, layout, bytes)
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(memory, layout) }
    }
}

/// Makes an error message of each panic that only says that memory or threads ran out.
pub fn report_shortages() {
    /// What tensors and the standard library panic with then.
    const SHORTAGES: [&str; 4] =
        ["not enough memory", "failed to spawn thread", "alternative stack", "guard page"];
    let usual = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| match panic.payload_as_str() {
        Some(cause) if SHORTAGES.iter().any(|words| cause.contains(words)) => fail_at_once(cause),
        _ => usual(panic),
    }));
}

/// Whether nothing has ignored a signal, as `nohup` does, or taken it, as a profiler does.
pub fn is_untouched(signal: i32) -> bool {
    // SAFETY: zeros are a valid action, and with no new one given the call only writes the old one there.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_DFL
    }
}

/// Ends the process as if it had never caught this signal.
pub fn die_of(signal: i32) -> ! {
    // SAFETY: the default action needs no handler.
    unsafe { libc::signal(signal, libc::SIG_DFL) };
    let _ = signal_hook::low_level::raise(signal);
    signal_hook::low_level::exit(128 + signal)
}

/// Sends any signal, also one that has no name, to a process or, by a negative id, to a group.
pub fn send_signal(target: i32, signal: i32) {
    // SAFETY: it takes no pointers. It fails if the target has ended, which is as good.
    unsafe { libc::kill(target, signal) };
}

/// Spawns a command in a group of its own. The child writes `-GROUP` to `list` before it runs anything.
pub fn spawn_listed(command: &mut Command, list: BorrowedFd) -> io::Result<std::process::Child> {
    let list = list.as_raw_fd();
    // SAFETY: between fork and exec this only formats on the stack and writes, to a file that stays open.
    unsafe {
        command.process_group(0).pre_exec(move || {
            write_line(BorrowedFd::borrow_raw(list), format_args!("-{}", std::process::id()))
        })
    };
    command.spawn()
}
