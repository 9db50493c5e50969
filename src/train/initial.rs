//! Where each parameter's first value comes from: the caller, or else the seed.

use crate::{BoxError, Error, Result, Tensor, tensor_file};
use std::cell::Cell;
use std::collections::HashMap;
use sternwheel_runtime::Error as Runtime;
use sternwheel_stages::{self as stages, ParameterSpec, SectionError, Source};

/// Starts something with a function that makes any of the program's parameters in `f32`.
pub(crate) fn with_initial_values<T>(
    program: &stages::Program,
    seed: u64,
    given: impl Fn(&str) -> Result<Option<Tensor>, BoxError>,
    start: impl FnOnce(&dyn Fn(&ParameterSpec) -> Result<Tensor, SectionError>) -> Result<T, Runtime>,
) -> Result<T> {
    let sources = program.parameters().map(|(_, value)| (&*value.name, value.source));
    let sources = HashMap::<_, _>::from_iter(sources);
    // The runtime would take the caller's fault for a failure of its own.
    let fault = Cell::new(None);
    let started = start(&|ParameterSpec { name, dtype, shape, .. }| {
        let Source::Parameter(init) = sources[name.as_str()] else { unreachable!("it is one") };
        // A quantized constant's words are no numbers.
        let fit = |tensor| {
            if dtype.is_float() { tensor_file::fitted(name, tensor, shape) } else { Ok(tensor) }
        };
        match given(name).and_then(|tensor| Ok(tensor.map(fit).transpose()?)) {
            Ok(Some(tensor)) => Ok(tensor),
            Ok(None) => Ok(stages::initial_value(init, seed, name, shape)?),
            Err(cause) => {
                fault.set(Some(Error::mismatch(&cause)));
                Err(cause)
            }
        }
    });
    started.map_err(|error| fault.take().unwrap_or_else(|| Error::from_runtime(error)))
}
