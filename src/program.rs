//! A finished model, and the listing of it as it will run.

use crate::Role;
use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;
use sternwheel_stages::{self as stages, Objective, ProgramError};

pub(crate) const MANUAL_STAGE: &str = "PADDLE_MANUAL_PIPELINE_STAGE";

/// A model and its loss, from [`Builder::finish`](crate::Builder::finish) or
/// [`Sections::finish`](crate::Sections::finish).
/// It prints as its forward ops; [`inspect`](Self::inspect) shows all that will run.
#[derive(Clone, Debug)]
pub struct Program {
    pub(crate) forward: stages::Program,
    pub(crate) seed: u64,
    /// If its sections are the caller's, `forward` has only their inputs and parameters.
    pub(crate) hosted: Option<Arc<dyn Hosted>>,
}

/// A program's sections, when they are the caller's.
pub(crate) trait Hosted: fmt::Debug + Send + Sync {
    fn objective(&self) -> &Objective;
    /// Whether they take tensors on a GPU.
    fn takes_gpus(&self) -> bool;
    /// Whether a parameter with no gradient is left out of an update.
    fn skips_unused(&self) -> bool;
    /// Those parameters that the sections change themselves.
    fn buffers(&self) -> Vec<String>;
    /// A fresh copy of each.
    fn sections(&self, frozen: &HashSet<String>) -> Vec<Box<dyn stages::Section>>;
    /// All that is received on the way to a value, if a section sends it.
    fn needed_for(&self, name: &str) -> Option<Vec<String>>;
}

impl Program {
    pub(crate) fn new(forward: stages::Program, seed: u64) -> Result<Self, ProgramError> {
        stages::differentiate(forward.clone(), &HashSet::new()).map(|_| Self {
            forward,
            seed,
            hosted: None,
        })
    }

    /// Each parameter's name and shape, in the order of their declaration.
    pub fn parameters(&self) -> impl Iterator<Item = (&str, Vec<usize>)> {
        self.forward
            .parameters()
            .map(|(_, value)| (value.name.as_str(), value.ty.fixed_shape().to_vec()))
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.forward.fmt(f)
    }
}

/// A program as it will run. It prints section by section, with every value's type.
#[derive(Clone, Debug, PartialEq)]
pub struct Listing {
    pub(crate) ops: Vec<Op>,
    /// The name of the first sum that the loss is made of.
    pub(crate) loss: Option<String>,
    pub(crate) text: String,
}

impl Listing {
    /// The forward ops, then the backward ones, then the updates.
    pub fn ops(&self) -> &[Op] {
        &self.ops
    }
}

impl fmt::Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// One op of a [`Listing`].
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Op {
    /// What it does, such as `conv2d` or `allreduce`.
    #[serde(rename = "type")]
    pub kind: String,
    /// When it runs.
    pub role: Role,
    /// The piece of the program that it is in.
    pub section: usize,
    /// The position in the pipeline that runs that section.
    pub stage: usize,
    /// The names of the values that it reads.
    pub inputs: Vec<String>,
    /// The names of those that it writes.
    pub outputs: Vec<String>,
}
