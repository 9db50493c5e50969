//! Describes a model, one op at a time.
//!
//! It may import only the plain types.

mod layers;
mod mean;
mod transformer;
mod value;

pub use layers::{Conv2d, Linear};
pub use mean::Mean;
pub use transformer::Attention;
pub use value::Value;

use crate::{DType, Error, Init, Program, Result};
use std::cell::{Cell, RefCell};
use std::fmt;
use std::panic::Location;
use sternwheel_stages::{self as stages, Dim, ProgramError, Type, ValueId};

/// Builds a [`Program`].
///
/// Each op checks its shapes and types as it is added. The first mistake is kept, with the line of
/// the call, and [`finish`](Self::finish) returns it; so ops chain with no `?` between them.
///
/// ```
/// use sternwheel::Builder;
///
/// let net = Builder::new();
/// let x = net.input("x", &[8]);
/// let sum = x.linear("a", 4) + x.linear("b", 5);
/// let error = net.finish(sum.mean()).unwrap_err().to_string();
/// assert!(error.ends_with("add(a: f32[batch, 4], b: f32[batch, 5]): axes of 4 and 5 do not broadcast"));
/// ```
pub struct Builder {
    program: RefCell<Result<stages::Program>>,
    guard: Cell<Option<usize>>,
    seed: u64,
}

impl Default for Builder {
    fn default() -> Self {
        Self::seeded(0)
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("seed", &self.seed).finish_non_exhaustive()
    }
}

#[track_caller]
pub(crate) fn at_caller(cause: impl ToString) -> Error {
    Error::Model { place: Location::caller().to_string(), cause: cause.to_string() }
}

impl Builder {
    /// A builder with seed 0.
    pub fn new() -> Self {
        Self::default()
    }

    /// A builder whose parameters start from this seed and their own names.
    pub fn seeded(seed: u64) -> Self {
        Self { program: RefCell::new(Ok(stages::Program::default())), guard: Cell::new(None), seed }
    }

    /// An `f32` input of `[batch, shape…]`.
    #[track_caller]
    pub fn input(&self, name: &str, shape: &[usize]) -> Value<'_> {
        self.input_of(name, DType::F32, shape)
    }

    /// An input of one `i64` class number per sample.
    #[track_caller]
    pub fn labels(&self, name: &str) -> Value<'_> {
        self.input_of(name, DType::I64, &[])
    }

    /// An input of any type, of `[batch, shape…]`.
    #[track_caller]
    pub fn input_of(&self, name: &str, dtype: DType, shape: &[usize]) -> Value<'_> {
        self.declare_input(name, dtype, &[Dim::Batch], shape)
    }

    /// An input of `[batch, sequence, shape…]`. Each batch may have another sequence length.
    #[track_caller]
    pub fn sequence(&self, name: &str, dtype: DType, shape: &[usize]) -> Value<'_> {
        self.declare_input(name, dtype, &[Dim::Batch, Dim::Sequence], shape)
    }

    /// A trainable `f32` parameter. To tie weights, use the value more than once, on any stages.
    #[track_caller]
    pub fn parameter(&self, name: &str, shape: &[usize], init: Init) -> Value<'_> {
        self.parameter_of(name, DType::F32, shape, init)
    }

    /// A parameter of any floating-point type.
    #[track_caller]
    pub fn parameter_of(&self, name: &str, dtype: DType, shape: &[usize], init: Init) -> Value<'_> {
        self.value(|program| program.parameter(name, Type::fixed(dtype, shape), init))
    }

    /// Places the ops that `build` adds on a stage, as Paddle's `device_guard` does.
    ///
    /// The innermost guard wins. If any op is guarded all must be, stages count from 0 with no
    /// gaps, and values flow only to the same stage or a later one. A [`Strategy`](crate::Strategy)
    /// of fewer stages merges guards, and one of more subdivides them.
    pub fn on_stage<T>(&self, stage: usize, build: impl FnOnce() -> T) -> T {
        let outer = self.guard.replace(Some(stage));
        let built = build();
        self.guard.set(outer);
        built
    }

    /// Makes the ops that `build` adds one block, for [`Recompute::Block`](crate::Recompute::Block).
    /// The innermost block wins. A cut may still fall inside one.
    pub fn block<T>(&self, build: impl FnOnce() -> T) -> T {
        let first = self.record(|program| Ok(program.nodes().len()));
        let built = build();
        if let (Some(first), Ok(program)) = (first, &mut *self.program.borrow_mut()) {
            program.make_block(first);
        }
        built
    }

    /// Reports a mean under this name, in every step and evaluation.
    #[track_caller]
    pub fn metric(&self, name: &str, mean: Mean) {
        self.check_owns(mean.builder);
        self.record(|program| program.add_metric(name, mean.score));
    }

    /// The program that lowers `loss`, or the first mistake made in building it.
    #[track_caller]
    pub fn finish(&self, loss: Mean) -> Result<Program> {
        self.check_owns(loss.builder);
        let forward = self.program.borrow().clone()?.finish(loss.score);
        match forward.and_then(|forward| Program::new(forward, self.seed)) {
            Ok(program) => Ok(program),
            Err(cause) => Err(at_caller(cause)),
        }
    }

    /// A parameter that cannot be trained.
    #[cfg(feature = "language")]
    pub(crate) fn constant(
        &self,
        name: &str,
        dtype: DType,
        shape: &[usize],
        init: Init,
    ) -> Value<'_> {
        self.value(|program| program.constant(name, Type::fixed(dtype, shape), init))
    }

    #[track_caller]
    fn declare_input(
        &self,
        name: &str,
        dtype: DType,
        leading: &[Dim],
        shape: &[usize],
    ) -> Value<'_> {
        let dims = [leading, &Type::fixed(dtype, shape).dims].concat();
        self.value(|program| program.input(name, Type::new(dtype, dims)))
    }

    /// Changes the program, unless a mistake has been made already.
    #[track_caller]
    fn record<T>(
        &self,
        change: impl FnOnce(&mut stages::Program) -> Result<T, ProgramError>,
    ) -> Option<T> {
        let mut program = self.program.borrow_mut();
        match change(program.as_mut().ok()?) {
            Ok(result) => Some(result),
            Err(cause) => {
                *program = Err(at_caller(cause));
                None
            }
        }
    }

    #[track_caller]
    fn value(
        &self,
        add: impl FnOnce(&mut stages::Program) -> Result<ValueId, ProgramError>,
    ) -> Value<'_> {
        // After a mistake no id is looked at again.
        Value { builder: self, id: self.record(add).unwrap_or(ValueId(usize::MAX)) }
    }

    #[track_caller]
    fn check_owns(&self, owner: &Self) {
        if !std::ptr::eq(self, owner) && self.program.borrow().is_ok() {
            *self.program.borrow_mut() = Err(at_caller("a value belongs to another builder"));
        }
    }
}
