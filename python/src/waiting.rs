//! Calls that block, and that Ctrl-C can still interrupt.

use crate::errors::raised;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

/// Python runs signal handlers only when its main thread asks it to.
const SIGNALS_EVERY: Duration = Duration::from_millis(20);

/// Does work on a thread of its own. The first exception from a signal goes to any `on_interrupt`, and the
/// wait goes on. Any other is raised at once, and leaves the work running.
pub fn wait_for<T: Send + 'static>(
    py: Python,
    mut on_interrupt: Option<&Bound<PyAny>>,
    work: impl FnOnce() -> sternwheel::Result<T> + Send + 'static,
) -> PyResult<T> {
    let (done, mut news) = mpsc::sync_channel(1);
    std::thread::Builder::new().name("sw-call".into()).spawn(move || drop(done.send(work())))?;
    loop {
        let news = &mut news;
        match py.detach(move || news.recv_timeout(SIGNALS_EVERY)) {
            Ok(result) => return result.map_err(raised),
            Err(RecvTimeoutError::Timeout) => {}
            Err(_) => return Err(PyRuntimeError::new_err("sternwheel has panicked")),
        }
        if let Err(interrupt) = py.check_signals() {
            let Some(tell) = on_interrupt.take() else { return Err(interrupt) };
            tell.call1((interrupt.into_value(py),))?;
        }
    }
}
