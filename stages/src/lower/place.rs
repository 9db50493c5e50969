//! Where an operand lives.

use super::arena::Arena;
use crate::ValueId;
use sternwheel_kernels::DType;

/// A part of an arena.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Region {
    pub offset: usize,
    pub dtype: DType,
    pub len: usize,
    /// What it holds, which a shorter sequence makes shorter.
    pub value: ValueId,
}

impl Region {
    pub fn allocate(arena: &mut Arena, value: ValueId, dtype: DType, len: usize) -> Self {
        Self { offset: arena.allocate(len * dtype.size()), dtype, len, value }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    Input(usize),
    Gradient(usize),
    Send(usize),
    Weight(usize),
    /// The ids of a parameter's sparse gradients.
    Rows(usize),
    /// A parameter, and which of its uses.
    Accumulator(usize, usize),
    Seed(usize),
    Sum(usize),
    Scratch(Region),
    Stash(Region),
    Carry(Region),
    /// Made from weights alone, once a step.
    Prepared(Region),
}
