//! What a caller's section declares.

use crate::{DType, Init};

/// What a reported sum is divided by. It is counted over the whole batch, on all replicas.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Count {
    /// The samples.
    Samples,
    /// The elements of the `i64` input of this name that are not [`Batch::MASKED`](crate::Batch::MASKED).
    Labels(String),
    /// What the section gives to [`report_count`](crate::Forward::report_count), which may be any fraction.
    /// The gradients are divided by it at the step's end, before clipping, and a total of zero skips the
    /// step. It must be the program's only loss; a metric with this count shares the loss's.
    Reported,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Declared {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub init: Init,
    pub is_buffer: bool,
}

/// How a value travels.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Sent {
    WithGradient,
    Detached,
    Bundled,
}

/// A [`Section`](crate::Section)'s parameters, and the values that it trades with the others by name.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Signature {
    pub(super) parameters: Vec<Declared>,
    pub(super) receives: Vec<String>,
    pub(super) targets: Vec<String>,
    pub(super) sends: Vec<(String, Sent)>,
    pub(super) loss: Option<Count>,
    pub(super) metrics: Vec<(String, Count)>,
}

impl Signature {
    /// One with nothing in it yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// An `f32` parameter. Sections that list the same name share one weight.
    pub fn parameter(self, name: &str, shape: &[usize], init: Init) -> Self {
        self.parameter_of(name, DType::F32, shape, init)
    }

    /// A parameter of any floating-point type. Its gradient is `f32`, and so is its master copy.
    pub fn parameter_of(mut self, name: &str, dtype: DType, shape: &[usize], init: Init) -> Self {
        let (name, shape) = (name.into(), shape.into());
        self.parameters.push(Declared { name, dtype, shape, init, is_buffer: false });
        self
    }

    /// State that the section [changes itself](crate::Forward::buffer), such as running statistics. It counts
    /// among the weights, and so is in checkpoints. Each replica has its own, and saves a part of it.
    pub fn buffer(mut self, name: &str, shape: &[usize], init: Init) -> Self {
        let (name, shape) = (name.into(), shape.into());
        self.parameters.push(Declared { name, dtype: DType::F32, shape, init, is_buffer: true });
        self
    }

    /// One of the program's inputs, or a value that any earlier section sends.
    pub fn receives(mut self, name: &str) -> Self {
        self.receives.push(name.into());
        self
    }

    /// An input that only the loss and the metrics need, such as the labels. A batch to
    /// [predict](crate::Trainer::predict) from may leave it out; it is then zeros, or all masked.
    pub fn target(mut self, name: &str) -> Self {
        self.targets.push(name.into());
        self
    }

    /// A value of floats, whose gradient comes back from the sections that receive it. One that none
    /// receives is only there to be [predicted](crate::Trainer::predict).
    pub fn sends(mut self, name: &str) -> Self {
        self.sends.push((name.into(), Sent::WithGradient));
        self
    }

    /// A value that has no gradient, such as a mask.
    pub fn sends_detached(mut self, name: &str) -> Self {
        self.sends.push((name.into(), Sent::Detached));
        self
    }

    /// A [`Bundle`](crate::Bundle), whose contents may differ in every microbatch. One later section receives
    /// it, and sends a bundle back with whichever gradients there are.
    pub fn sends_bundle(mut self, name: &str) -> Self {
        self.sends.push((name.into(), Sent::Bundled));
        self
    }

    /// It reports a loss. If several sections do, their means are added.
    pub fn loss(self, count: Count) -> Self {
        Self { loss: Some(count), ..self }
    }

    /// It reports a metric.
    pub fn metric(mut self, name: &str, count: Count) -> Self {
        self.metrics.push((name.into(), count));
        self
    }
}
