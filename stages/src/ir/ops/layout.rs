//! Ops that rearrange elements of any type.

use super::{Op, Operands, Site, broadcast, count, fixed_axis, require, require_same_dtype};
use crate::{Dim, Dims, Type, ValueId};
use std::ops::Range;
use sternwheel_kernels::{Kernel, Shape};

fn row_major_strides(shape: &[usize]) -> Shape {
    (0..shape.len()).map(|axis| count(&shape[axis + 1..])).collect()
}

fn with_axis(ty: &Type, axis: usize, len: usize) -> Type {
    let mut ty = ty.clone();
    ty.dims[axis] = Dim::Fixed(len);
    ty
}

/// The same elements under other axes.
#[derive(Debug)]
pub struct Reshape(pub Vec<Dim>);

impl Op for Reshape {
    fn name(&self) -> &'static str {
        "reshape"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        let result = Type::new(inputs[0].dtype, self.0.clone());
        // Distinct primes, so that one symbolic axis cannot pass for another.
        let samples = [Dims { batch: 1, sequence: 1 }, Dims { batch: 2, sequence: 3 }];
        if samples.iter().any(|dims| dims.count(&self.0) != dims.count(&inputs[0].dims)) {
            return Err(format!("{result} holds another number of elements"));
        }
        Ok(result)
    }

    fn lower(&self, _: &Operands) -> Kernel {
        Kernel::Cast
    }

    fn gradient(&self, site: &mut Site) -> ValueId {
        site.emit(Self(site.wanted().dims), &[site.upstream])
    }

    fn cost(&self, _: &Operands) -> usize {
        0
    }

    fn is_alias(&self) -> bool {
        true
    }
}

/// Swaps two axes.
#[derive(Debug)]
pub struct Transpose(pub usize, pub usize);

impl Op for Transpose {
    fn name(&self) -> &'static str {
        "transpose"
    }

    fn attributes(&self) -> String {
        format!("axes {} and {}", self.0, self.1)
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        let (mut ty, last) = (inputs[0].clone(), self.0.max(self.1));
        require(last < ty.dims.len(), &format!("there is no axis {last}"))?;
        ty.dims.swap(self.0, self.1);
        Ok(ty)
    }

    fn lower(&self, operands: &Operands) -> Kernel {
        let mut strides = row_major_strides(&operands.inputs[0]);
        strides.swap(self.0, self.1);
        Kernel::Gather { shape: operands.output.clone(), strides, offset: 0 }
    }

    fn gradient(&self, site: &mut Site) -> ValueId {
        site.emit(Self(self.0, self.1), &[site.upstream])
    }
}

/// Repeats a value up to these axes, by the rule of broadcasting.
#[derive(Debug)]
pub struct Expand(pub Vec<Dim>);

impl Op for Expand {
    fn name(&self) -> &'static str {
        "expand"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        require(broadcast(&inputs[0].dims, &self.0)? == self.0, "it would have to shrink")?;
        Ok(Type::new(inputs[0].dtype, self.0.clone()))
    }

    fn lower(&self, operands: &Operands) -> Kernel {
        let (from, shape) = (&operands.inputs[0], operands.output.clone());
        let own = row_major_strides(from).into_iter().zip(from);
        let strides = std::iter::repeat_n(0, shape.len() - from.len())
            .chain(own.map(|(stride, &len)| if len == 1 { 0 } else { stride }));
        Kernel::Gather { strides: strides.collect(), shape, offset: 0 }
    }

    fn gradient(&self, site: &mut Site) -> ValueId {
        site.unbroadcast(site.upstream)
    }
}

/// A range along one axis.
#[derive(Debug)]
#[allow(missing_docs, reason = "described above")]
pub struct Slice {
    pub axis: usize,
    pub range: Range<usize>,
}

impl Op for Slice {
    fn name(&self) -> &'static str {
        "slice"
    }

    fn attributes(&self) -> String {
        format!("{:?} of axis {}", self.range, self.axis)
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        let len = fixed_axis(inputs[0], self.axis)?;
        if self.range.is_empty() || self.range.end > len {
            return Err(format!("{:?} is not a part of 0..{len}", self.range));
        }
        Ok(with_axis(inputs[0], self.axis, self.range.len()))
    }

    fn lower(&self, operands: &Operands) -> Kernel {
        let strides = row_major_strides(&operands.inputs[0]);
        let offset = self.range.start * strides[self.axis];
        Kernel::Gather { shape: operands.output.clone(), strides, offset }
    }

    fn gradient(&self, site: &mut Site) -> ValueId {
        let (axis, start) = (self.axis, self.range.start);
        let op = site.backward("slice_grad", move |operands| {
            let before = start * count(&operands.output[axis + 1..]);
            let width = count(&operands.inputs[0][axis..]);
            Kernel::Pad { before, width, after: count(&operands.output[axis..]) - before - width }
        });
        site.emit(op, &[site.upstream])
    }
}

/// Joins values along one axis.
#[derive(Debug)]
pub struct Concat(pub usize);

impl Op for Concat {
    fn name(&self) -> &'static str {
        "concat"
    }

    fn attributes(&self) -> String {
        format!("axis {}", self.0)
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        require(!inputs.is_empty(), "there is nothing to join")?;
        require_same_dtype(inputs)?;
        let total = inputs.iter().map(|ty| fixed_axis(ty, self.0)).sum::<Result<usize, _>>()?;
        let result = with_axis(inputs[0], self.0, total);
        let agree = inputs.iter().all(|ty| with_axis(ty, self.0, total) == result);
        require(agree, "the other axes differ").map(|()| result)
    }

    fn lower(&self, operands: &Operands) -> Kernel {
        Kernel::Concat {
            widths: operands.inputs.iter().map(|part| count(&part[self.0..])).collect(),
        }
    }

    fn gradient(&self, site: &mut Site) -> ValueId {
        let len = |index| Dims::default().len(site.ty(site.input(index)).dims[self.0]);
        let start: usize = (0..site.wrt).map(len).sum();
        let range = start..start + len(site.wrt);
        site.emit(Slice { axis: self.0, range }, &[site.upstream])
    }
}
