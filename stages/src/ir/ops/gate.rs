//! GELU and SiLU, whose slopes follow from their input and not from their result.

use super::{Backward, ELEMENT_COST, Op, Operands, Site, count, require, require_same_floats};
use crate::{Type, ValueId};
use sternwheel_kernels::{Gate as Function, Kernel};

/// The function of the first input, times the second if the op is gated.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "described above")]
pub struct Gate {
    pub function: Function,
    pub is_gated: bool,
}

impl Op for Gate {
    fn name(&self) -> &'static str {
        match (self.function, self.is_gated) {
            (Function::Gelu, false) => "gelu",
            (Function::Gelu, true) => "geglu",
            (Function::GeluTanh, false) => "gelu_tanh",
            (Function::GeluTanh, true) => "geglu_tanh",
            (Function::Silu, false) => "silu",
            (Function::Silu, true) => "swiglu",
        }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        require_same_floats(inputs)?;
        require(inputs.iter().all(|ty| ty.dims == inputs[0].dims), "the shapes differ")?;
        Ok(inputs[0].clone())
    }

    fn lower(&self, _: &Operands) -> Kernel {
        Kernel::Gate(self.function)
    }

    fn gradient(&self, site: &mut Site) -> ValueId {
        let mut inputs = vec![site.input(0), site.upstream];
        if site.wrt == 1 {
            return site.emit(*self, &inputs);
        }
        inputs.extend(self.is_gated.then(|| site.input(1)));
        let function = self.function;
        let name = if function == Function::Silu { "silu_grad" } else { "gelu_grad" };
        let op = site.backward(name, move |_| Kernel::GateGradient(function));
        site.emit(Backward { cost, ..op }, &inputs)
    }

    fn cost(&self, operands: &Operands) -> usize {
        cost(operands)
    }
}

fn cost(operands: &Operands) -> usize {
    count(&operands.output).saturating_mul(4 * ELEMENT_COST)
}
