//! Sums and means over axes.

use super::{
    Autocast, Backward, Expand, Op, Operands, Reshape, Site, require, require_same_floats,
};
use crate::{Dim, Type, ValueId};
use sternwheel_kernels::Kernel;

/// Sums down to these axes: the reverse of [`Expand`].
#[derive(Debug)]
pub struct SumTo(pub Vec<Dim>);

impl Op for SumTo {
    fn name(&self) -> &'static str {
        "sum"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        require_same_floats(inputs)?;
        let result = Type::new(inputs[0].dtype, self.0.clone());
        Expand(inputs[0].dims.clone()).infer(&[&result]).map(|_| result)
    }

    fn autocast(&self) -> Autocast {
        Autocast::Wide
    }

    fn lower(&self, operands: &Operands) -> Kernel {
        let (from, to) = (operands.inputs[0].clone(), operands.output.clone());
        Kernel::Sum { from, to, factor: 1.0, store: operands.store }
    }

    fn gradient(&self, site: &mut Site) -> ValueId {
        site.emit(Expand(site.wanted().dims), &[site.upstream])
    }

    fn accumulates(&self) -> bool {
        true
    }
}

/// The mean along one axis, which disappears.
#[derive(Debug)]
pub struct MeanOver(pub usize);

impl Op for MeanOver {
    fn name(&self) -> &'static str {
        "mean"
    }

    fn attributes(&self) -> String {
        format!("axis {}", self.0)
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        require_same_floats(inputs)?;
        let mut ty = inputs[0].clone();
        require(self.0 < ty.dims.len(), &format!("there is no axis {}", self.0))?;
        ty.dims.remove(self.0);
        Ok(ty)
    }

    fn autocast(&self) -> Autocast {
        Autocast::Wide
    }

    fn lower(&self, operands: &Operands) -> Kernel {
        let (from, mut to) = (operands.inputs[0].clone(), operands.inputs[0].clone());
        to[self.0] = 1;
        Kernel::Sum { factor: (from[self.0] as f32).recip(), from, to, store: operands.store }
    }

    fn gradient(&self, site: &mut Site) -> ValueId {
        let dims = site.wanted().dims;
        let mut kept = dims.clone();
        let averaged = std::mem::replace(&mut kept[self.0], Dim::Fixed(1));
        // Not a `Scale`, since the axis may be symbolic.
        let op = site.backward("scale", move |operands| {
            Kernel::Scale((operands.dims.len(averaged) as f32).recip())
        });
        let (attributes, result) = (format!("by 1/{averaged}"), site.ty(site.upstream).clone());
        let share = site.emit(Backward { attributes, result, ..op }, &[site.upstream]);
        let share = site.emit(Reshape(kept), &[share]);
        site.emit(Expand(dims), &[share])
    }
}

impl Site<'_> {
    /// Sums a gradient over the axes along which the wanted input was broadcast.
    pub fn unbroadcast(&mut self, gradient: ValueId) -> ValueId {
        let dims = self.wanted().dims;
        if self.ty(gradient).dims == dims { gradient } else { self.emit(SumTo(dims), &[gradient]) }
    }
}
