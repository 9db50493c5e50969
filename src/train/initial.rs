//! Where each parameter's first value comes from: the caller, or else the seed.

use crate::{BoxError, Error, Result, Tensor, tensor_file};
use std::cell::Cell;
use std::collections::HashMap;
use sternwheel_runtime::Error as Runtime;
use sternwheel_stages::{self as stages, Init, ParameterSpec, SectionError, Source};

/// Starts something with a function that makes any of the program's parameters in `f32`.
pub(crate) fn with_initial_values<T>(
    program: &stages::Program,
    seed: u64,
    given: impl Fn(&str) -> Result<Option<Tensor>, BoxError>,
    start: impl FnOnce(&dyn Fn(&ParameterSpec) -> Result<Tensor, SectionError>) -> Result<T, Runtime>,
) -> Result<T> {
    let inits: HashMap<&str, Init> = program
        .values()
        .filter_map(|(_, value)| {
            if let Source::Parameter(init) = value.source {
                Some((&*value.name, init))
            } else {
                None
            }
        })
        .collect();
    // The runtime would take the caller's fault for a failure of its own.
    let fault = Cell::new(None);
    let started = start(&|ParameterSpec { name, shape, .. }| {
        let fit = |tensor| tensor_file::fitted(name, tensor, shape);
        match given(name).and_then(|tensor| Ok(tensor.map(fit).transpose()?)) {
            Ok(Some(tensor)) => Ok(tensor),
            Ok(None) => Ok(stages::initial_value(inits[name.as_str()], seed, name, shape)?),
            Err(cause) => {
                fault.set(Some(Error::Mismatch { cause: cause.to_string() }));
                Err(cause)
            }
        }
    });
    started.map_err(|error| fault.take().unwrap_or_else(|| Error::from_runtime(error)))
}
