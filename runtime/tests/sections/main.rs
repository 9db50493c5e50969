//! The runtime alone, driven through the `Section` trait.

mod failures;
mod optimizers;
mod overlap;
mod ranks;
mod scripted;
mod training;
