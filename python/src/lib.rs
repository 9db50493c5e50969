//! `sternwheel._native`: the library's public API, as far as the Python package needs it.
//!
//! It knows nothing of PyTorch. `_native.pyi` describes it from the other side.

mod checkpoint;
#[path = "../../src/cli/main.rs"]
mod cli;
mod errors;
mod memory;
mod section;
mod settings;
mod trainer;
mod waiting;

#[pyo3::pymodule]
mod _native {
    use pyo3::prelude::*;
    use std::ffi::OsString;

    #[pymodule_export]
    use crate::{checkpoint::Checkpoint, memory::Memory, trainer::Trainer};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn run_command(py: Python, words: Vec<OsString>) -> u8 {
        py.detach(|| crate::cli::run_with(words))
    }
}
