//! A checkpoint, read without a trainer.

use crate::errors::raised;
use crate::memory::Memory;
use crate::waiting::wait_for;
use pyo3::prelude::*;
use std::collections::HashMap;
use std::path::PathBuf;
use sternwheel::Checkpoints;

#[pyclass(frozen)]
pub struct Checkpoint(pub sternwheel::Checkpoint);

#[pymethods]
impl Checkpoint {
    /// The newest sound one of a folder, unless that has none at all.
    #[staticmethod]
    fn newest(py: Python, folder: PathBuf) -> PyResult<Option<Self>> {
        wait_for(py, None, move || {
            let is_empty =
                Checkpoints::new(&folder).is_empty() && !folder.join("manifest.json").exists();
            (!is_empty).then(|| sternwheel::Checkpoint::open(folder).map(Self)).transpose()
        })
    }

    #[getter]
    fn step(&self) -> u64 {
        self.0.step()
    }

    #[getter]
    fn path(&self) -> PathBuf {
        self.0.path().into()
    }

    #[getter]
    fn passed_over(&self) -> Vec<String> {
        self.0.passed_over().map(|error| error.to_string()).collect()
    }

    fn fact(&self, name: &str) -> Option<&str> {
        self.0.fact(name)
    }

    fn attachment(&self, name: &str) -> PyResult<Option<Vec<u8>>> {
        self.0.attachment(name).map_err(raised)
    }

    #[getter]
    fn shapes(&self) -> HashMap<&str, &[usize]> {
        self.0.parameters().collect()
    }

    fn weight(&self, name: &str) -> PyResult<Memory> {
        Ok(Memory(self.0.weight(name).map_err(raised)?.lend()))
    }
}
