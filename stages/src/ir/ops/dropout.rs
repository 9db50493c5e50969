//! Dropout. Its mask is drawn again in the backward pass, and never stored.

use super::{ELEMENT_COST, Op, Operands, Site, count, require, require_same_floats};
use crate::{Type, ValueId};
use sternwheel_kernels::{self as kernels, Kernel};

/// `x [batch, ...], the program's counters`
#[derive(Clone, Copy, Debug)]
pub struct Dropout(pub kernels::Dropout);

pub(super) fn check_share(dropout: kernels::Dropout) -> Result<(), String> {
    require((0.0..1.0).contains(&dropout.share), "the share to drop must be at least 0 and below 1")
}

impl Op for Dropout {
    fn name(&self) -> &'static str {
        "dropout"
    }

    fn attributes(&self) -> String {
        format!("share {}", self.0.share)
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        require_same_floats(&inputs[..1])?;
        require(inputs[0].is_batched(), "it has no batch axis")?;
        check_share(self.0).map(|()| inputs[0].clone())
    }

    fn lower(&self, operands: &Operands) -> Kernel {
        Kernel::Dropout(self.0, operands.samples(operands.output[0], 1))
    }

    fn gradient(&self, site: &mut Site) -> ValueId {
        site.emit(*self, &[site.upstream, site.input(1)])
    }

    fn cost(&self, operands: &Operands) -> usize {
        count(&operands.output).saturating_mul(4 * ELEMENT_COST)
    }
}
