//! Ops on single elements, or on pairs of them with broadcasting.

use super::{Autocast, Op, Operands, Site, broadcast, require, require_same_floats};
use crate::{Type, ValueId};
use sternwheel_kernels::{Activation, Binary as Function, DType, Kernel};

/// ReLU, tanh or the sigmoid.
#[derive(Debug)]
pub struct Activate(pub Activation);

impl Op for Activate {
    fn name(&self) -> &'static str {
        self.0.names()[0]
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        require_same_floats(inputs).map(|()| inputs[0].clone())
    }

    fn lower(&self, _: &Operands) -> Kernel {
        Kernel::Activate(self.0)
    }

    /// From the result alone, which leaves the input free to be fused away.
    fn gradient(&self, site: &mut Site) -> ValueId {
        site.emit(Binary(Function::ActivationGradient(self.0)), &[site.output(), site.upstream])
    }
}

/// Multiplies by a constant.
#[derive(Debug)]
pub struct Scale(pub f32);

impl Op for Scale {
    fn name(&self) -> &'static str {
        "scale"
    }

    fn attributes(&self) -> String {
        format!("by {}", self.0)
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        require(self.0.is_finite(), "the factor is not finite")?;
        require_same_floats(inputs).map(|()| inputs[0].clone())
    }

    fn lower(&self, _: &Operands) -> Kernel {
        Kernel::Scale(self.0)
    }

    fn gradient(&self, site: &mut Site) -> ValueId {
        site.emit(Self(self.0), &[site.upstream])
    }
}

/// A copy through which no gradient flows.
#[derive(Debug)]
pub struct Detach;

impl Op for Detach {
    fn name(&self) -> &'static str {
        "detach"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        require_same_floats(inputs).map(|()| inputs[0].clone())
    }

    fn lower(&self, _: &Operands) -> Kernel {
        Kernel::Cast
    }

    fn is_differentiable(&self) -> bool {
        false
    }
}

/// Converts to another element type.
#[derive(Debug)]
pub struct Cast(pub DType);

impl Op for Cast {
    fn name(&self) -> &'static str {
        "cast"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        Ok(Type::new(self.0, inputs[0].dims.clone()))
    }

    fn lower(&self, _: &Operands) -> Kernel {
        Kernel::Cast
    }

    fn gradient(&self, site: &mut Site) -> ValueId {
        site.emit(Self(site.wanted().dtype), &[site.upstream])
    }

    fn is_differentiable(&self) -> bool {
        self.0.is_float()
    }

    fn is_mostly_zero(&self, of_input: &dyn Fn(usize) -> bool) -> bool {
        of_input(0)
    }
}

/// A function of two values.
#[derive(Debug)]
pub struct Binary(pub Function);

impl Binary {
    fn is_loss(&self) -> bool {
        matches!(self.0, Function::SquaredError | Function::BinaryCrossEntropy)
    }
}

impl Op for Binary {
    fn name(&self) -> &'static str {
        match self.0 {
            Function::Add => "add",
            Function::Subtract => "subtract",
            Function::Multiply => "multiply",
            Function::SquaredError => "squared_error",
            Function::BinaryCrossEntropy => "binary_cross_entropy",
            Function::BinaryCrossEntropySlope => "binary_cross_entropy_slope",
            Function::BinaryCrossEntropyTargetSlope => "binary_cross_entropy_target_slope",
            Function::ActivationGradient(activation) => activation.names()[1],
        }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        require_same_floats(inputs)?;
        // A loss that broadcasts its target is nearly always a mistake, and one that still trains.
        if self.is_loss() {
            require(inputs[0].dims == inputs[1].dims, "prediction and target differ in shape")?;
        }
        Ok(Type::new(inputs[0].dtype, broadcast(&inputs[0].dims, &inputs[1].dims)?))
    }

    fn advice_for_logits(&self) -> Option<&'static str> {
        (self.0 == Function::BinaryCrossEntropy).then_some("apply `sigmoid` first")
    }

    fn autocast(&self) -> Autocast {
        if self.is_loss() { Autocast::Wide } else { Autocast::Follow }
    }

    fn is_mostly_zero(&self, of_input: &dyn Fn(usize) -> bool) -> bool {
        matches!(self.0, Function::ActivationGradient(_)) && of_input(1)
    }

    fn lower(&self, operands: &Operands) -> Kernel {
        let [left, right] = [0, 1].map(|side| operands.inputs[side].clone());
        Kernel::Binary { op: self.0, left, right, shape: operands.output.clone() }
    }

    fn gradient(&self, site: &mut Site) -> ValueId {
        let (own, other) = (site.input(site.wrt), site.input(1 - site.wrt));
        let slope = match (self.0, site.wrt) {
            (Function::Add, _) | (Function::Subtract, 0) => return site.unbroadcast(site.upstream),
            (Function::Subtract, _) => {
                let gradient = site.unbroadcast(site.upstream);
                return site.emit(Scale(-1.0), &[gradient]);
            }
            (Function::Multiply, _) => other,
            (Function::SquaredError, _) => {
                let difference = site.emit(Self(Function::Subtract), &[own, other]);
                site.emit(Scale(2.0), &[difference])
            }
            (Function::BinaryCrossEntropy, 0) => {
                site.emit(Self(Function::BinaryCrossEntropySlope), &[own, other])
            }
            (Function::BinaryCrossEntropy, _) => {
                site.emit(Self(Function::BinaryCrossEntropyTargetSlope), &[other, own])
            }
            _ => unreachable!("{} is never differentiated", self.name()),
        };
        let gradient = site.emit(Self(Function::Multiply), &[site.upstream, slope]);
        site.unbroadcast(gradient)
    }
}
