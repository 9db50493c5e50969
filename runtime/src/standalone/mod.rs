//! One actor's work on the caller's thread, with no pipeline around it.
//!
//! It may import anything but `pipeline`.

mod gradient;
mod inference;
mod optimizer;

pub use gradient::{Gradient, fit_gradient};
pub use inference::Inference;
pub use optimizer::StandaloneOptimizer;
