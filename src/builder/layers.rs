//! Layers: ops together with the parameters that they declare, in PyTorch's names and layouts.
//! A layer's parameters have the element type of its input.

use super::Value;
use crate::{DType, Init};
use sternwheel_stages::Dim;
use sternwheel_stages::ops::{self, Op};

/// The settings of a dense layer. A number of outputs converts into one.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Linear {
    outputs: usize,
    weight: Init,
    bias: Option<Init>,
}

impl Linear {
    /// This many outputs, with [`Init::Xavier`] weights and a bias of zeros.
    pub fn new(outputs: usize) -> Self {
        Self { outputs, weight: Init::Xavier, bias: Some(Init::Constant(0.0)) }
    }

    /// How the weight starts.
    pub fn init(self, weight: Init) -> Self {
        Self { weight, ..self }
    }

    /// How the bias starts, or `None` for no bias.
    pub fn bias(self, bias: Option<Init>) -> Self {
        Self { bias, ..self }
    }
}

impl From<usize> for Linear {
    fn from(outputs: usize) -> Self {
        Self::new(outputs)
    }
}

/// The settings of a convolution with a square window.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Conv2d {
    filters: Linear,
    window: usize,
    stride: usize,
    padding: usize,
}

impl Conv2d {
    /// Stride 1, no padding, [`Init::Kaiming`] weights and a bias of zeros.
    pub fn new(filters: usize, window: usize) -> Self {
        Self { filters: Linear::new(filters).init(Init::Kaiming), window, stride: 1, padding: 0 }
    }

    /// The distance between windows.
    pub fn stride(self, stride: usize) -> Self {
        Self { stride, ..self }
    }

    /// The zeros added on every side.
    pub fn padding(self, padding: usize) -> Self {
        Self { padding, ..self }
    }

    /// How the weight starts.
    pub fn init(self, weight: Init) -> Self {
        Self { filters: self.filters.init(weight), ..self }
    }

    /// How the bias starts, or `None` for no bias.
    pub fn bias(self, bias: Option<Init>) -> Self {
        Self { filters: self.filters.bias(bias), ..self }
    }
}

/// An axis that is not fixed gets a stand-in, and the op then says what is wrong with it.
pub(super) fn fixed_len(dim: Option<&Dim>) -> usize {
    if let Some(&Dim::Fixed(len)) = dim { len } else { 1 }
}

impl Value<'_> {
    #[track_caller]
    pub(super) fn layer_parameters(self, name: &str, layer: Linear, inputs: &[usize]) -> Vec<Self> {
        let shape = [&[layer.outputs], inputs].concat();
        // For integers, the op then says what is wrong.
        let dtype = Some(self.ty().dtype).filter(|dtype| dtype.is_float()).unwrap_or(DType::F32);
        let mut parameters =
            vec![self.builder.parameter_of(&format!("{name}.weight"), dtype, &shape, layer.weight)];
        if let Some(init) = layer.bias {
            parameters.push(self.builder.parameter_of(
                &format!("{name}.bias"),
                dtype,
                &[layer.outputs],
                init,
            ));
        }
        parameters
    }

    /// A dense layer over the last axis, with `NAME.weight` of `[outputs, inputs]` and `NAME.bias`.
    /// Here and in [`conv2d`](Self::conv2d) they have this value's element type.
    #[track_caller]
    pub fn linear(self, name: &str, layer: impl Into<Linear>) -> Self {
        let parameters =
            self.layer_parameters(name, layer.into(), &[fixed_len(self.ty().dims.last())]);
        self.apply(ops::Linear, &parameters).named(name)
    }

    /// `self · weightᵀ + bias`, with parameters that other layers may share.
    #[track_caller]
    pub fn linear_with(self, weight: Self, bias: Option<Self>) -> Self {
        self.apply(ops::Linear, &[&[weight], bias.as_slice()].concat())
    }

    /// Replaces each of these ids with its row of the table `NAME.weight`, of `[rows, width]`,
    /// which starts as standard normal values.
    #[track_caller]
    pub fn embedding(self, name: &str, rows: usize, width: usize) -> Self {
        let table =
            self.builder.parameter(&format!("{name}.weight"), &[rows, width], Init::Normal(1.0));
        self.embedding_with(table).named(name)
    }

    /// Replaces each of these ids with its row of a table.
    ///
    /// The gradient is sparse if the table is a parameter and the ids are inputs, or slices or other
    /// rearrangements of inputs. Every optimizer gives the result of the equal dense gradient.
    #[track_caller]
    pub fn embedding_with(self, table: Self) -> Self {
        table.apply(ops::Embedding::default(), &[self])
    }

    /// A convolution of `[batch, channels, height, width]`, with `NAME.weight` of
    /// `[filters, channels, window, window]` and `NAME.bias`.
    #[track_caller]
    pub fn conv2d(self, name: &str, layer: Conv2d) -> Self {
        let inputs = [fixed_len(self.ty().dims.get(1)), layer.window, layer.window];
        let parameters = self.layer_parameters(name, layer.filters, &inputs);
        let op = ops::Conv2d { stride: [layer.stride; 2], padding: [layer.padding; 2] };
        self.apply(op, &parameters).named(name)
    }

    /// Divides the channels of `[batch, channels, …]` into groups, and brings each group of each sample
    /// to mean 0 and variance 1. It then applies `NAME.weight` and `NAME.bias`, which have an element for
    /// each channel and start as ones and zeros. `epsilon` is added to the variance.
    ///
    /// Use it in place of batch normalization, whose result would depend on the microbatches.
    #[track_caller]
    pub fn group_norm(self, name: &str, groups: usize, epsilon: f32) -> Self {
        let (ty, (leading, count)) = (self.ty(), self.split_fixed());
        let (op, channels) =
            (ops::Normalize { centers: true, epsilon, offset: 0.0 }, fixed_len(ty.dims.get(1)));
        let fault = if leading != [Dim::Batch] || ty.dims.len() < 2 {
            Some("it takes [batch, channels, …] with no sequence".into())
        } else if !channels.is_multiple_of(groups) {
            Some(format!("{channels} channels do not divide into {groups} groups"))
        } else {
            op.infer(&[&ty]).err()
        };
        if let Some(cause) = fault {
            return self
                .builder
                .value(|program| Err(program.refuse("group_norm", &[self.id], cause)));
        }
        let grouped = self.reshape(&[groups, count / groups]);
        let unit = grouped.apply(op, &[]).reshape(&[channels, count / channels]);
        let affine =
            self.layer_parameters(name, Linear::new(channels).init(Init::Constant(1.0)), &[]);
        let scaled = unit * affine[0].reshape(&[channels, 1]);
        let result = (scaled + affine[1].reshape(&[channels, 1])).apply(ops::Reshape(ty.dims), &[]);
        self.builder.record(|program| program.name_run(grouped.id, result.id, name));
        result
    }
}
