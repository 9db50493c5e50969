//! A section whose passes are a Python object's methods. Each trades one bundle with its neighbours.

#![allow(unsafe_code, reason = "this is a binding")]

use crate::memory::Memory;
use parking_lot::Mutex;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use sternwheel::{Backward, BoxError, Bundle, Count, DType, Forward, Init, Lent, Place};
use sternwheel::{Section, Signature};

/// The program's one input. It has a row for each microbatch, whose samples stay in Python.
pub const ROWS: &str = "the batch";

const LONGEST_SPIN: Duration = Duration::from_micros(500);

/// A parameter's name, type and shape.
pub type Held = (String, DType, Vec<usize>);

/// What a pass returns. The section then fills the parts of the sizes that it has asked for.
#[derive(FromPyObject)]
struct Reply {
    note: PyBackedBytes,
    sizes: Vec<usize>,
    abandons: bool,
    /// The places of the parameters that have now got a gradient.
    added: Vec<usize>,
    loss: f32,
    count: f64,
}

/// Keeps this thread's state in the interpreter, which would otherwise make a new one for every call.
struct ThreadState(ffi::PyGILState_STATE, *mut ffi::PyThreadState);

// SAFETY: `start` makes it and `stop` drops it, on the stage's one thread.
unsafe impl Send for ThreadState {}

impl ThreadState {
    fn keep() -> Self {
        // SAFETY: the interpreter is running, since it has started this thread's trainer.
        unsafe { Self(ffi::PyGILState_Ensure(), ffi::PyEval_SaveThread()) }
    }
}

impl Drop for ThreadState {
    fn drop(&mut self) {
        // SAFETY: this undoes `keep` on the same thread, which is detached. The package closes its
        // trainers before the interpreter ends.
        unsafe {
            if ffi::Py_IsInitialized() != 0 {
                ffi::PyEval_RestoreThread(self.1);
                ffi::PyGILState_Release(self.0);
            }
        }
    }
}

/// What a trainer's sections share.
pub struct Shared {
    /// Makes a section's object, from its index and its place.
    pub make: Py<PyAny>,
    /// Torch lets go of the interpreter in every call. If those are short, handing it to another thread
    /// takes longer than they do, and the sections are faster one at a time.
    pub take_turns: AtomicBool,
    pub turn: Mutex<()>,
}

impl Shared {
    fn attach<T>(&self, work: impl FnOnce(Python) -> T) -> T {
        let _turn = self.take_turns.load(Relaxed).then(|| {
            // A turn is over in less time than a sleeping thread takes to wake.
            let started = Instant::now();
            while self.turn.is_locked() && started.elapsed() < LONGEST_SPIN {
                std::thread::yield_now();
            }
            self.turn.lock()
        });
        Python::attach(work)
    }
}

pub struct PythonSection {
    shared: Arc<Shared>,
    index: usize,
    parameters: Arc<[Held]>,
    receives: Option<String>,
    sends: Option<String>,
    running: Option<(Py<PyAny>, ThreadState)>,
    /// Where the object knows each weight and its accumulator to be, and for which version of the weights.
    addresses: Vec<[usize; 2]>,
    version: Option<u64>,
}

fn memories(parts: Vec<Lent>) -> Vec<Memory> {
    parts.into_iter().map(Memory).collect()
}

impl PythonSection {
    pub fn new(shared: Arc<Shared>, index: usize, count: usize, parameters: Arc<[Held]>) -> Self {
        let cut = |before: usize| (1..count).contains(&before).then(|| format!("cut {before}"));
        let (receives, sends, addresses) = (cut(index), cut(index + 1), Vec::new());
        Self { shared, index, parameters, receives, sends, running: None, addresses, version: None }
    }

    fn object<'py>(&self, py: Python<'py>) -> &Bound<'py, PyAny> {
        self.running.as_ref().expect("it has started").0.bind(py)
    }

    /// The weights and accumulators that are not where the object last saw them.
    fn moved(&mut self, action: &Forward) -> sternwheel::Result<Vec<(usize, Memory, Memory)>> {
        let mut moved = Vec::new();
        if self.version.replace(action.weights_version()) == Some(action.weights_version()) {
            return Ok(moved);
        }
        self.addresses.resize(self.parameters.len(), [0; 2]);
        for (at, (name, ..)) in self.parameters.iter().enumerate() {
            let weight = action.weight(name)?.lend();
            let accumulator = action.accumulator(name)?.expect("none is frozen");
            let addresses = [&weight, &accumulator].map(|lent| lent.address().addr());
            if std::mem::replace(&mut self.addresses[at], addresses) != addresses {
                moved.push((at, Memory(weight), Memory(accumulator)));
            }
        }
        Ok(moved)
    }

    fn go_back(&mut self, action: &mut Backward, postpones: bool) -> Result<(), BoxError> {
        let (Bundle { note, parts, .. }, seed) = match &self.sends {
            Some(name) => (action.gradient_bundle(name)?, 0.0),
            None => (Bundle::default(), action.loss_gradient()?),
        };
        self.shared.attach(|py| {
            let (object, note) = (self.object(py), PyBytes::new(py, &note));
            let given = (action.first_sample(), note, memories(parts), seed, postpones);
            let reply: Reply = object.call_method1("backward", given)?.extract()?;
            if let Some(name) = &self.receives {
                let parts = action.send_gradient_bundle(name, &reply.note, &reply.sizes)?;
                object.call_method1("fill", (memories(parts),))?;
            }
            Ok(self.record(action, &reply)?)
        })
    }

    fn record(&self, action: &mut Backward, reply: &Reply) -> sternwheel::Result<()> {
        reply.added.iter().try_for_each(|&at| action.mark_added(&self.parameters[at].0))?;
        if reply.abandons { action.abandon_step() } else { Ok(()) }
    }
}

impl Section for PythonSection {
    /// The object keeps its graphs by microbatch.
    type Stash = ();

    fn signature(&self) -> Signature {
        let mut signature = Signature::new().receives(self.receives.as_deref().unwrap_or(ROWS));
        for (name, dtype, shape) in &*self.parameters {
            signature = signature.parameter_of(name, *dtype, shape, Init::Constant(0.0));
        }
        match &self.sends {
            Some(name) => signature.sends_bundle(name),
            None => signature.loss(Count::Reported),
        }
    }

    fn start(&mut self, place: Place) -> Result<(), BoxError> {
        let (state, Place { stage, replica, threads, gpu, stream, .. }) =
            (ThreadState::keep(), place);
        let given = (self.index, stage, replica, threads, gpu, stream);
        self.running = Some((Python::attach(|py| self.shared.make.call1(py, given))?, state));
        Ok(())
    }

    fn stop(&mut self) {
        if let Some((object, _state)) = self.running.take() {
            Python::try_attach(|py| object.drop_ref(py));
        }
    }

    fn forward(&mut self, action: &mut Forward) -> Result<(), BoxError> {
        let received = self.receives.as_ref().map(|name| action.bundle(name)).transpose()?;
        let (Bundle { note, parts, .. }, moved) =
            (received.unwrap_or_default(), self.moved(action)?);
        self.shared.attach(|py| {
            let (object, note) = (self.object(py), PyBytes::new(py, &note));
            let given = (action.first_sample(), note, memories(parts), moved);
            let reply: Reply = object.call_method1("forward", given)?.extract()?;
            if let Some(name) = &self.sends {
                let parts = action.send_bundle(name, &reply.note, &reply.sizes)?;
                object.call_method1("fill", (memories(parts),))?;
            } else {
                action.report_loss(reply.loss)?;
                action.report_count(reply.count)?;
            }
            if reply.abandons {
                action.abandon_step()?;
            }
            Ok(())
        })
    }

    fn backward(&mut self, action: &mut Backward, (): ()) -> Result<(), BoxError> {
        self.go_back(action, false)
    }

    fn backward_input(&mut self, action: &mut Backward, (): ()) -> Result<Option<()>, BoxError> {
        self.go_back(action, true).map(Some)
    }

    fn backward_weights(&mut self, action: &mut Backward, (): ()) -> Result<(), BoxError> {
        let piece = action.first_sample();
        let call =
            |py: Python| self.object(py).call_method1("backward_weights", (piece,))?.extract();
        Ok(self.record(action, &self.shared.attach(call)?)?)
    }
}
