//! Work that is a function of the host's. Any device runs it, on copies of its operands.

use crate::{Shape, Tensor};
use serde::Serialize;
use std::fmt;
use std::sync::Arc;

/// Fills a result, which starts as zeros, from its inputs.
pub type HostFunction = dyn Fn(&[Tensor], &mut [f32]) -> Result<(), String> + Send + Sync;

/// A function, and the shapes that its inputs are to have.
#[derive(Clone, Serialize)]
#[allow(missing_docs, reason = "described above")]
pub struct OnHost {
    pub inputs: Vec<Shape>,
    #[serde(skip)]
    pub function: Arc<HostFunction>,
}

impl PartialEq for OnHost {
    fn eq(&self, other: &Self) -> bool {
        self.inputs == other.inputs && Arc::ptr_eq(&self.function, &other.function)
    }
}

impl fmt::Debug for OnHost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("OnHost").field(&self.inputs).finish()
    }
}
