//! Two-dimensional convolution.

use super::{
    Autocast, Backward, Op, Operands, Site, count, image_sizes, require, require_same_floats,
    window_places,
};
use crate::{Dim, Type, ValueId};
use sternwheel_kernels::{Conv, Kernel};

/// Cross-correlates `[batch, channels, height, width]` with `[filters, channels, height, width]`,
/// and adds an optional bias of `[filters]`. Pairs are (height, width).
#[derive(Clone, Copy, Debug)]
pub struct Conv2d {
    /// The distance between windows.
    pub stride: [usize; 2],
    /// The zeros on each side.
    pub padding: [usize; 2],
}

impl Conv2d {
    fn sizes(&self, image: &[usize], weight: &[usize], has_sparse_gradient: bool) -> Conv {
        Conv {
            samples: image[0],
            channels: image[1],
            filters: weight[0],
            image: [image[2], image[3]],
            window: [weight[2], weight[3]],
            stride: self.stride,
            padding: self.padding,
            has_sparse_gradient,
        }
    }
}

fn multiply_adds(features: &[usize], weight: &[usize]) -> usize {
    count(features).saturating_mul(count(&weight[1..]))
}

impl Op for Conv2d {
    fn name(&self) -> &'static str {
        "conv2d"
    }

    fn is_unbounded(&self) -> bool {
        true
    }

    fn attributes(&self) -> String {
        format!("stride {:?}, padding {:?}", self.stride, self.padding)
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        require_same_floats(inputs)?;
        let [channels, height, width] = image_sizes(inputs[0])?;
        let [filters @ Dim::Fixed(_), Dim::Fixed(depth), Dim::Fixed(high), Dim::Fixed(wide)] =
            inputs[1].dims[..]
        else {
            return Err("the weight must be [filters, channels, height, width]".into());
        };
        require(depth == channels, "the image and the weight differ in channels")?;
        require(
            inputs.get(2).is_none_or(|bias| bias.dims == [filters]),
            "the bias must be [filters]",
        )?;
        let pad = |len: usize, padding: usize| len.saturating_add(padding.saturating_mul(2));
        let padded = [pad(height, self.padding[0]), pad(width, self.padding[1])];
        let [rows, columns] = window_places(padded, [high, wide], self.stride)?;
        Ok(Type::new(inputs[0].dtype, [inputs[0].dims[0], filters, rows, columns]))
    }

    fn autocast(&self) -> Autocast {
        Autocast::Narrow
    }

    fn lower(&self, operands: &Operands) -> Kernel {
        Kernel::Conv(self.sizes(&operands.inputs[0], &operands.inputs[1], false), None)
    }

    fn gradient(&self, site: &mut Site) -> ValueId {
        let (conv, upstream) = (*self, site.upstream);
        let is_sparse = site.is_mostly_zero(upstream);
        match site.wrt {
            0 => {
                let op = site.backward("conv2d_input_grad", move |operands| {
                    Kernel::ConvInputGradient(conv.sizes(
                        &operands.output,
                        &operands.inputs[1],
                        is_sparse,
                    ))
                });
                let cost =
                    |operands: &Operands| multiply_adds(&operands.inputs[0], &operands.inputs[1]);
                site.emit(Backward { cost, ..op }, &[upstream, site.input(1)])
            }
            1 => {
                let op = site.backward("conv2d_weight_grad", move |operands| {
                    let sizes = conv.sizes(&operands.inputs[1], &operands.output, is_sparse);
                    Kernel::ConvWeightGradient(sizes, operands.store)
                });
                let cost =
                    |operands: &Operands| multiply_adds(&operands.inputs[0], &operands.output);
                site.emit(Backward { cost, accumulates: true, ..op }, &[upstream, site.input(0)])
            }
            _ => {
                let op = site.backward("conv2d_bias_grad", |operands| {
                    let (from, to) =
                        (operands.inputs[0].clone(), [operands.output[0], 1, 1][..].into());
                    Kernel::Sum { from, to, factor: 1.0, store: operands.store }
                });
                site.emit(Backward { accumulates: true, ..op }, &[upstream])
            }
        }
    }

    fn cost(&self, operands: &Operands) -> usize {
        multiply_adds(&operands.output, &operands.inputs[1])
    }
}
