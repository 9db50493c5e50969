//! Maximum and average pooling.

use super::{Op, Operands, Site, image_sizes, require_same_floats, window_places};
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
        let op = Gradient { pool: *self, result: site.wanted() };
        match self.kind {
            PoolKind::Max => site.emit(op, &[site.upstream, site.input(0)]),
            PoolKind::Average => site.emit(op, &[site.upstream]),
        }
    }
}

#[derive(Debug)]
struct Gradient {
    pool: Pool2d,
    result: Type,
}

impl Op for Gradient {
    fn name(&self) -> &'static str {
        match self.pool.kind {
            PoolKind::Max => "max_pool2d_grad",
            PoolKind::Average => "avg_pool2d_grad",
        }
    }

    fn infer(&self, _: &[&Type]) -> Result<Type, String> {
        Ok(self.result.clone())
    }

    fn lower(&self, operands: &Operands) -> Kernel {
        Kernel::PoolGradient(self.pool.sizes(&operands.output))
    }

    /// Each window has one winner.
    fn is_mostly_zero(&self, _: &dyn Fn(usize) -> bool) -> bool {
        self.pool.kind == PoolKind::Max
            && self.pool.stride[0].saturating_mul(self.pool.stride[1]) >= 4
    }
}
