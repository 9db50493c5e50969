//! How a caller's section connects to the others.

use super::Signature;
use crate::{Error, Result};
use std::collections::HashMap;
use sternwheel_stages as stages;

/// A section's signature, with what follows from those of the others.
#[derive(Clone, Debug)]
pub struct Border {
    pub declared: Signature,
    /// A gradient's port is named for its value and then, after an `@`, for the section that sends it.
    /// Any loss is the first of the terms.
    pub ports: stages::Signature,
    /// Each one's place among the signature's.
    pub parameters: HashMap<String, usize>,
    /// The values of earlier sections, whose prediction needs nothing of this one.
    pub earlier: Vec<String>,
    /// Those of all sections' values that are bundles.
    pub bundles: Vec<String>,
    pub skips_unused: bool,
    pub has_tally: bool,
}

/// The ports that carry a value, or its gradient.
pub fn ports_of(ports: &[String], name: &str) -> impl Iterator<Item = usize> {
    (0..ports.len()).filter(move |&port| value_of(&ports[port]) == name)
}
impl Border {
    pub fn loss_term(&self) -> Result<usize> {
        let missing = || Error::mismatch("the signature has no loss");
        self.declared.loss.as_ref().map(|_| self.ports.terms[0]).ok_or_else(missing)
    }
}

pub fn value_of(port: &str) -> &str {
    port.split_once('@').map_or(port, |(value, _)| value)
}
