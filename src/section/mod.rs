//! The way in for a trainer that has its own tensors and autodiff.
//!
//! `sections` joins the caller's sections into a program, `actions` is what they are lent, and `host`
//! presents each to the runtime.
//!
//! It may import `builder` and the plain types.

mod actions;
mod border;
mod host;
mod sections;

pub use actions::{Backward, Forward};
pub use sections::Sections;

use crate::{BoxError, Init};

/// A piece of a model that you compute yourself, with any framework. [`Sections`] makes a program of
/// them, and has an example.
///
/// Sternwheel owns the weights and lends them to each action, so a section need hold no state. Each
/// runs on its stage's thread, and gets its microbatches in order. An error or a panic ends the job as
/// an [`Error::Failed`](crate::Error::Failed).
pub trait Section: Send + 'static {
    /// What a microbatch's forward pass keeps for its backward pass, such as a framework's graph.
    type Stash: Send;

    /// Its parameters, and how it connects to the rest.
    fn signature(&self) -> Signature;

    /// Sends its values, and reports its sums. In an evaluation the stash is dropped at once.
    fn forward(&mut self, action: &mut Forward) -> Result<Self::Stash, BoxError>;

    /// Sends the gradients of the values that it received, and adds those of its parameters.
    fn backward(&mut self, action: &mut Backward, stash: Self::Stash) -> Result<(), BoxError>;

    /// What a zero-bubble schedule calls in place of `backward`. It must send the gradients. It may
    /// leave those of its parameters to `backward_weights`, by returning a stash for that.
    ///
    /// By default it does the whole backward pass, which is right under every schedule.
    fn backward_input(
        &mut self,
        action: &mut Backward,
        stash: Self::Stash,
    ) -> Result<Option<Self::Stash>, BoxError> {
        self.backward(action, stash).map(|()| None)
    }

    /// Adds the gradients that `backward_input` left.
    fn backward_weights(
        &mut self,
        action: &mut Backward,
        stash: Self::Stash,
    ) -> Result<(), BoxError> {
        let _ = (action, stash);
        Err("`backward_input` returned a stash, but `backward_weights` is not implemented".into())
    }
}

/// What a reported sum is divided by. It is counted over the whole batch, on all replicas.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Count {
    /// The samples.
    Samples,
    /// The elements of the `i64` input of this name that are not [`Batch::MASKED`](crate::Batch::MASKED).
    Labels(String),
}

/// A [`Section`]'s parameters, and the values that it trades with the others by name.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Signature {
    parameters: Vec<(String, Vec<usize>, Init)>,
    receives: Vec<String>,
    targets: Vec<String>,
    /// Each with whether it has a gradient.
    sends: Vec<(String, bool)>,
    loss: Option<Count>,
    metrics: Vec<(String, Count)>,
}

impl Signature {
    /// One with nothing in it yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// An `f32` parameter. Sections that list the same name share one weight.
    pub fn parameter(mut self, name: &str, shape: &[usize], init: Init) -> Self {
        self.parameters.push((name.into(), shape.into(), init));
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
        self.sends.push((name.into(), true));
        self
    }

    /// A value that has no gradient, such as a mask.
    pub fn sends_detached(mut self, name: &str) -> Self {
        self.sends.push((name.into(), false));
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
