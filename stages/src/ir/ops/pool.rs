//! Maximum and average pooling.

use super::{Backward, Op, Operands, Site, image_sizes, require_same_floats, window_places};
use crate::{Type, ValueId};
use sternwheel_kernels::{Kernel, Pool, PoolKind};

/// Pools `[batch, channels, height, width]`. Pairs are (height, width).
#[derive(Clone, Copy, Debug)]
pub struct Pool2d {
    /// What is kept of each window.
    pub kind: PoolKind,
    /// The window's size.
    pub window: [usize; 2],
    /// The distance between windows.
    pub stride: [usize; 2],
}

impl Pool2d {
    fn sizes(&self, image: &[usize]) -> Pool {
        let &Self { kind, window, stride } = self;
        Pool { kind, planes: image[0] * image[1], image: [image[2], image[3]], window, stride }
    }
}

impl Op for Pool2d {
    fn name(&self) -> &'static str {
        match self.kind {
            PoolKind::Max => "max_pool2d",
            PoolKind::Average => "avg_pool2d",
        }
    }

    fn attributes(&self) -> String {
        format!("window {:?}, stride {:?}", self.window, self.stride)
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        require_same_floats(inputs)?;
        let [_, height, width] = image_sizes(inputs[0])?;
        let places = window_places([height, width], self.window, self.stride)?;
        Ok(Type::new(inputs[0].dtype, [&inputs[0].dims[..2], &places].concat()))
    }

    fn lower(&self, operands: &Operands) -> Kernel {
        Kernel::Pool(self.sizes(&operands.inputs[0]))
    }

    fn gradient(&self, site: &mut Site) -> ValueId {
        let pool = *self;
        let lower = move |operands: &Operands| Kernel::PoolGradient(pool.sizes(&operands.output));
        match self.kind {
            PoolKind::Max => {
                // Each window has one winner.
                let is_mostly_zero = self.stride[0].saturating_mul(self.stride[1]) >= 4;
                let op = Backward { is_mostly_zero, ..site.backward("max_pool2d_grad", lower) };
                site.emit(op, &[site.upstream, site.input(0)])
            }
            PoolKind::Average => {
                site.emit(site.backward("avg_pool2d_grad", lower), &[site.upstream])
            }
        }
    }
}
