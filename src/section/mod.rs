//! The way in for a trainer that has its own tensors and autodiff.
//!
//! `sections` joins the caller's sections into a program, `forward` and `backward` are what they are
//! lent, and `host` presents each to the runtime.
//!
//! It may import `builder` and the plain types.

mod backward;
mod border;
mod bundle;
mod forward;
mod host;
mod joiner;
mod loan;
mod sections;
mod signature;

pub use backward::Backward;
pub use bundle::Bundle;
pub use forward::Forward;
pub use sections::Sections;
pub use signature::{Count, Signature};

use crate::{BoxError, Place};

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

    /// Called once on its stage's thread, before any action.
    fn start(&mut self, place: Place) -> Result<(), BoxError> {
        let _ = place;
        Ok(())
    }

    /// Called on that thread when the job ends, however it ends, if `start` has succeeded.
    fn stop(&mut self) {}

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
