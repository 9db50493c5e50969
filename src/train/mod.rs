//! What runs a program: the trainer, and the predictor and the updater that each do a part of its work.
//!
//! It may import `plan`, `compile` and all that lies below them.

pub mod fleet;
mod groups;
mod initial;
mod prediction;
mod predictor;
#[cfg(feature = "language")]
pub mod ranks;
mod start;
mod trainer;
mod updater;

pub use predictor::Predictor;
pub use trainer::{Canceller, Trainer};
pub use updater::{Update, Updater};
