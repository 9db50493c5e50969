//! A user's own op, which runs on the host.

use super::{Autocast, Backward, Op, Operands, Site, require};
use crate::{Dim, SectionError as BoxError, Type, ValueId};
use std::fmt;
use std::sync::Arc;
use sternwheel_kernels::{DType, Kernel, OnHost, Tensor};

/// An op of your own, for `Value::custom`: a shape rule, a forward pass and a gradient.
///
/// It runs on the host, on one thread, with a microbatch's operands. Inputs are `f32` or `i64`, and the
/// result is `f32`. It must treat each sample by itself and always give the same result for the same
/// operands, since it may be run again in the backward pass.
///
/// ```
/// # use {sternwheel_kernels::Tensor, sternwheel_stages::{Dim, SectionError as BoxError, ops::CustomOp}};
/// /// Passes a value on, and reverses its gradient. It is applied as `x.custom(Reversal, &[])`.
/// struct Reversal;
///
/// impl CustomOp for Reversal {
///     fn name(&self) -> &str {
///         "reversal"
///     }
///
///     fn shape(&self, inputs: &[&[Dim]]) -> Result<Vec<Dim>, BoxError> {
///         Ok(inputs[0].to_vec())
///     }
///
///     fn forward(&self, inputs: &[Tensor], result: &mut [f32]) -> Result<(), BoxError> {
///         result.copy_from_slice(inputs[0].as_slice());
///         Ok(())
///     }
///
///     fn gradient(
///         &self,
///         _input: usize,
///         _inputs: &[Tensor],
///         _result: &Tensor,
///         upstream: &Tensor,
///         gradient: &mut [f32],
///     ) -> Result<(), BoxError> {
///         gradient.iter_mut().zip(upstream.to_f32()).for_each(|(own, upstream)| *own = -upstream);
///         Ok(())
///     }
/// }
/// ```
pub trait CustomOp: Send + Sync + 'static {
    /// Its name in listings and messages.
    fn name(&self) -> &str;

    /// Its settings, for listings. The processes of a job must agree on them.
    fn attributes(&self) -> String {
        String::new()
    }

    /// The result's axes, or why these inputs will not do. If an input has the batch axis, the result
    /// must start with it.
    fn shape(&self, inputs: &[&[Dim]]) -> Result<Vec<Dim>, BoxError>;

    /// Fills the result, which starts as zeros.
    fn forward(&self, inputs: &[Tensor], result: &mut [f32]) -> Result<(), BoxError>;

    /// Fills the gradient of one input, which has that input's shape and starts as zeros. `upstream` is
    /// the result's gradient. It is asked for only where an input depends on a trained parameter.
    fn gradient(
        &self,
        input: usize,
        inputs: &[Tensor],
        result: &Tensor,
        upstream: &Tensor,
        gradient: &mut [f32],
    ) -> Result<(), BoxError>;
}

/// The forward op.
#[derive(Clone)]
pub struct Custom(pub Arc<dyn CustomOp>);

impl fmt::Debug for Custom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}({})", self.0.name(), self.0.attributes())
    }
}

impl Custom {
    fn kernel(
        &self,
        operands: &Operands,
        run: impl Fn(&dyn CustomOp, &[Tensor], &mut [f32]) -> Result<(), BoxError>
        + Send
        + Sync
        + 'static,
    ) -> Kernel {
        let op = self.0.clone();
        let function = Arc::new(move |inputs: &[Tensor], result: &mut [f32]| {
            run(&*op, inputs, result).map_err(|cause| format!("{}: {cause}", op.name()))
        });
        Kernel::Host(OnHost { inputs: operands.inputs.clone(), function })
    }
}

impl Op for Custom {
    fn may_mix_positions(&self) -> bool {
        true
    }

    fn name(&self) -> &str {
        self.0.name()
    }

    fn attributes(&self) -> String {
        self.0.attributes()
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        require(
            crate::ir::is_name(self.name()),
            "a name is not empty, and has no `@` or control character",
        )?;
        let is_wide = |ty: &&Type| matches!(ty.dtype, DType::F32 | DType::I64);
        require(inputs.iter().all(is_wide), "it takes `f32` and `i64`; cast other types first")?;
        let given = Vec::from_iter(inputs.iter().map(|ty| &ty.dims[..]));
        let dims = self.0.shape(&given).map_err(|cause| cause.to_string())?;
        let is_made_up = |dim: &Dim| dims.contains(dim) && !given.concat().contains(dim);
        match [Dim::Batch, Dim::Sequence].into_iter().find(is_made_up) {
            Some(dim) => Err(format!("its result has a {dim} axis, which no input has")),
            None => Ok(Type::new(DType::F32, dims)),
        }
    }

    fn lower(&self, operands: &Operands) -> Kernel {
        self.kernel(operands, |op, inputs, result| op.forward(inputs, result))
    }

    fn gradient(&self, site: &mut Site) -> ValueId {
        let (custom, input) = (self.clone(), site.wrt);
        let op = site.backward("custom_grad", move |operands| {
            custom.kernel(operands, move |op, operands, gradient| {
                let (inputs, [result, upstream]) =
                    operands.split_last_chunk().expect("it has both");
                op.gradient(input, inputs, result, upstream, gradient)
            })
        });
        let attributes = format!("{}, input {input}", self.name());
        let operands = [site.inputs(), &[site.output(), site.upstream]].concat();
        site.emit(Backward { attributes, ..op }, &operands)
    }

    fn autocast(&self) -> Autocast {
        Autocast::Wide
    }
}
