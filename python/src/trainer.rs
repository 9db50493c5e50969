//! A trainer of Python's sections.

use crate::errors::raised;
use crate::memory::Memory;
use crate::section::{Held, PythonSection, ROWS, Shared};
use crate::settings::{Layout, Rule, dtype};
use crate::waiting::wait_for;
use parking_lot::Mutex;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use sternwheel::{Batch, Builder, Checkpoints, DType, Optimizer, Result, Sections, Tensor};

#[pyclass(frozen)]
pub struct Trainer {
    /// `None` once it is closed.
    inner: Arc<Mutex<Option<sternwheel::Trainer>>>,
    sections: Option<Arc<Shared>>,
}

fn closed() -> PyErr {
    PyRuntimeError::new_err("the pipeline is closed")
}

impl Trainer {
    fn started(
        py: Python,
        sections: Option<Arc<Shared>>,
        start: impl FnOnce() -> Result<sternwheel::Trainer> + Send + 'static,
    ) -> PyResult<Self> {
        wait_for(py, None, start)
            .map(|trainer| Self { inner: Arc::new(Some(trainer).into()), sections })
    }

    fn call<T: Send + 'static>(
        &self,
        py: Python,
        on_interrupt: Option<&Bound<PyAny>>,
        work: impl FnOnce(&mut sternwheel::Trainer) -> Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let trainer = self.inner.clone();
        wait_for(py, on_interrupt, move || trainer.lock().as_mut().map(work).transpose())?
            .ok_or_else(closed)
    }

    /// For what does not block, unless an interrupted call is still running.
    fn at_once<T>(&self, work: impl FnOnce(&mut sternwheel::Trainer) -> Result<T>) -> PyResult<T> {
        let busy = || PyRuntimeError::new_err("a call that was interrupted is still running");
        work(self.inner.try_lock().ok_or_else(busy)?.as_mut().ok_or_else(closed)?).map_err(raised)
    }
}

#[pymethods]
impl Trainer {
    #[new]
    fn new(
        holdings: Vec<Vec<(String, String, Vec<usize>)>>,
        make_section: Py<PyAny>,
        fill_weight: Bound<PyAny>,
        layout: Layout,
        rule: Rule,
        clip_norm: Option<f64>,
        scales_loss: bool,
    ) -> PyResult<Self> {
        let (take_turns, turn) = Default::default();
        let shared = Arc::new(Shared { make: make_section, take_turns, turn });
        let (count, mut shapes) = (holdings.len(), HashMap::new());
        let mut sections = Sections::new().labels(ROWS).on_device().skip_unused();
        for (index, listed) in holdings.into_iter().enumerate() {
            let typed = |(name, kind, shape): (String, String, _)| {
                Ok((name, dtype("dtype", &kind)?, shape))
            };
            let held = listed.into_iter().map(typed).collect::<PyResult<Arc<[Held]>>>()?;
            shapes.extend(held.iter().map(|(name, _, shape)| (name.clone(), shape.clone())));
            let shared = shared.clone();
            sections = sections
                .section(move || PythonSection::new(shared.clone(), index, count, held.clone()));
        }
        let (optimizer, strategy) = (rule.for_model(clip_norm, scales_loss)?, layout.strategy()?);
        let (py, fill) = (fill_weight.py(), fill_weight.unbind());
        Self::started(py, Some(shared), move || {
            sternwheel::Trainer::from_weights(&sections.finish()?, &optimizer, &strategy, |name| {
                let weight = Tensor::try_zeros(DType::F32, &shapes[name])?;
                Python::attach(|py| fill.call1(py, (name, Memory(weight.lend()))).map(drop))?;
                Ok(Some(weight))
            })
        })
    }

    /// One with next to no model, through which ranks can talk before they know their sections.
    #[staticmethod]
    fn meeting(py: Python, layout: Layout) -> PyResult<Self> {
        let (strategy, net) = (layout.strategy()?, Builder::new());
        let x = net.input("x", &[1]);
        let program = net.finish(x.linear("y", 1).squared_error(x).mean()).map_err(raised)?;
        Self::started(py, None, move || {
            sternwheel::Trainer::new(&program, &Optimizer::sgd(0.0), &strategy)
        })
    }

    #[getter]
    fn rank(&self) -> PyResult<usize> {
        self.at_once(|trainer| Ok(trainer.rank()))
    }

    fn __str__(&self) -> PyResult<String> {
        self.at_once(|trainer| Ok(trainer.to_string()))
    }

    fn take_turns(&self, is_on: bool) {
        self.sections.iter().for_each(|shared| shared.take_turns.store(is_on, Relaxed));
    }

    fn set_groups(&self, groups: Vec<(Vec<String>, Rule)>) -> PyResult<()> {
        let optimizers = groups.iter().map(|(_, rule)| rule.optimizer());
        let optimizers = optimizers.collect::<PyResult<Vec<_>>>()?;
        self.at_once(|trainer| {
            trainer.set_groups(groups.iter().map(|(names, _)| &names[..]).zip(&optimizers))
        })
    }

    /// The loss, the gradient's norm, and whether the step was abandoned.
    fn step(
        &self,
        rows: Vec<i64>,
        on_interrupt: Bound<PyAny>,
    ) -> PyResult<(f32, Option<f64>, bool)> {
        let step = self.call(on_interrupt.py(), Some(&on_interrupt), move |trainer| {
            trainer.step(&batch(&rows)?)
        })?;
        Ok((step.loss, step.gradient_norm, step.abandoned))
    }

    fn evaluate(&self, rows: Vec<i64>, on_interrupt: Bound<PyAny>) -> PyResult<f32> {
        self.call(on_interrupt.py(), Some(&on_interrupt), move |trainer| {
            Ok(trainer.evaluate_on([batch(&rows)])?.loss)
        })
    }

    fn gather(&self, py: Python, text: String) -> PyResult<Vec<String>> {
        self.call(py, None, |trainer| trainer.from_all_ranks(text))
    }

    fn weights(&self, py: Python, names: HashSet<String>) -> PyResult<HashMap<String, Memory>> {
        let weights =
            self.call(py, None, move |trainer| trainer.weights_where(|name| names.contains(name)))?;
        Ok(weights.iter().map(|(name, weight)| (name.into(), Memory(weight.lend()))).collect())
    }

    /// Returns once the checkpoint is on the disk.
    fn save(
        &self,
        folder: PathBuf,
        keep: usize,
        facts: HashMap<String, String>,
        attachments: HashMap<String, Vec<u8>>,
        on_interrupt: Bound<PyAny>,
    ) -> PyResult<()> {
        let mut store = Checkpoints::new(folder).keep(keep);
        store = facts.into_iter().fold(store, |store, (name, value)| store.fact(name, value));
        store =
            attachments.into_iter().fold(store, |store, (name, bytes)| store.attach(name, bytes));
        self.call(on_interrupt.py(), Some(&on_interrupt), move |trainer| {
            trainer.save(&store).and_then(|()| trainer.finish_saving()).map(drop)
        })
    }

    /// Claims a folder of checkpoints, or only reads one checkpoint's own.
    fn resume(&self, py: Python, folder: PathBuf) -> PyResult<()> {
        self.call(py, None, move |trainer| match Checkpoints::new(&folder) {
            store if store.is_empty() => trainer.load(folder).map(drop),
            store => trainer.resume(&store).map(drop),
        })
    }

    fn trace(&self) -> PyResult<Vec<u8>> {
        let mut bytes = Vec::new();
        self.at_once(|trainer| Ok(trainer.trace().write_perfetto(&mut bytes)))??;
        Ok(bytes)
    }

    /// Stops its threads, unless one of them is stuck in a call that was interrupted.
    fn close(&self, py: Python) -> PyResult<()> {
        let trainer = self.inner.try_lock().and_then(|mut trainer| trainer.take());
        // Not on a new thread, since this also runs as the interpreter ends.
        py.detach(|| drop(trainer));
        Ok(())
    }
}

fn batch(rows: &[i64]) -> Result<Batch> {
    Ok(Batch::new().with(ROWS, Tensor::new(&[rows.len()], rows)?))
}

/// The stages need the interpreter in order to stop.
impl Drop for Trainer {
    fn drop(&mut self) {
        Python::attach(|py| drop(self.close(py)));
    }
}
