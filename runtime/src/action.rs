//! What a section does with a microbatch, and what a batch is for.

use serde::{Deserialize, Serialize};
use std::fmt;

/// What a batch is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Purpose {
    /// Forward, backward and an update.
    Train,
    /// Forward only.
    Evaluate,
}

/// What a section can do with a microbatch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Pass {
    /// F: the forward pass.
    Forward,
    /// B: the whole backward pass.
    Backward,
    /// I: the input gradients alone.
    InputGradient,
    /// W: the weight gradients that I postponed.
    WeightGradient,
}

/// One cell of a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Action {
    pub section: usize,
    pub pass: Pass,
    pub microbatch: usize,
}

impl Pass {
    /// Its letter in PyTorch's notation.
    pub fn letter(self) -> char {
        match self {
            Self::Forward => 'F',
            Self::Backward => 'B',
            Self::InputGradient => 'I',
            Self::WeightGradient => 'W',
        }
    }

    /// This pass, by one section on one microbatch.
    pub fn of(self, section: usize, microbatch: usize) -> Action {
        Action { section, pass: self, microbatch }
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}{}", self.section, self.pass.letter(), self.microbatch)
    }
}
