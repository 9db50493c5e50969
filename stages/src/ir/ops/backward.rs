//! An op that only backward passes have, which a gradient rule describes where it emits it.

use super::{Op, Operands, Site, element_cost};
use crate::Type;
use std::fmt;
use sternwheel_kernels::Kernel;

/// Its fields answer for the methods of [`Op`] that have their names.
pub(super) struct Backward {
    pub name: &'static str,
    pub attributes: String,
    pub result: Type,
    pub lower: Box<dyn Fn(&Operands) -> Kernel + Send + Sync>,
    pub cost: fn(&Operands) -> usize,
    pub accumulates: bool,
    pub is_mostly_zero: bool,
}

impl Site<'_> {
    /// An op whose result is the wanted gradient, and which costs what an elementwise op does.
    pub(super) fn backward(
        &self,
        name: &'static str,
        lower: impl Fn(&Operands) -> Kernel + Send + Sync + 'static,
    ) -> Backward {
        Backward {
            name,
            attributes: String::new(),
            result: self.wanted(),
            lower: Box::new(lower),
            cost: element_cost,
            accumulates: false,
            is_mostly_zero: false,
        }
    }
}

impl fmt::Debug for Backward {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

impl Op for Backward {
    fn name(&self) -> &'static str {
        self.name
    }

    fn attributes(&self) -> String {
        self.attributes.clone()
    }

    fn infer(&self, _: &[&Type]) -> Result<Type, String> {
        Ok(self.result.clone())
    }

    fn lower(&self, operands: &Operands) -> Kernel {
        (self.lower)(operands)
    }

    fn cost(&self, operands: &Operands) -> usize {
        (self.cost)(operands)
    }

    fn accumulates(&self) -> bool {
        self.accumulates
    }

    fn is_mostly_zero(&self, _: &dyn Fn(usize) -> bool) -> bool {
        self.is_mostly_zero
    }
}
