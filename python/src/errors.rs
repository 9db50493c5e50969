//! The library's errors as Python's.

use pyo3::PyErr;
use pyo3::exceptions::{PyFloatingPointError, PyOSError, PyRuntimeError, PyValueError};
use sternwheel::Error;

pub fn raised(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::Read { .. } | Error::Write { .. } => PyOSError::new_err(message),
        Error::NonFinite { .. } => PyFloatingPointError::new_err(message),
        _ if error.is_bad_input() => PyValueError::new_err(message),
        _ => PyRuntimeError::new_err(message),
    }
}
