//! When and where a model's sections run. This crate knows nothing of ops, or of any model.
//!
//! ```text
//! feeder --microbatches--> stage 0 ==activations==> stage 1 ==> ... ==> loss
//!                             |    <==gradients====    |
//!                          buckets                  buckets
//!                             v                        v
//!                       gradient actor           gradient actor  <== allreduce ==> other replicas
//! ```
//!
//! Actors share no mutable state: tensors move between them over bounded channels. Every wait goes
//! through the supervisor's watch, so a failure or a stall ends the job with its cause.
//! [`Pipeline`] is the handle on all of them.
//!
//! A module may import only those to its right. The loose files are the plain types.
//!
//! ```text
//! pipeline, standalone > actors > checkpoint, cluster > link > schedule > plain types
//! ```

// A library leaves the terminal and the process to its caller.
#![cfg_attr(not(test), deny(clippy::print_stdout, clippy::print_stderr, clippy::exit))]

mod action;
mod actors;
mod batch;
pub mod checkpoint;
mod cluster;
mod error;
mod event;
mod hardware;
mod journal;
mod layout;
mod link;
mod pipeline;
pub mod schedule;
mod standalone;
mod topology;
mod watch;

pub use action::Purpose;
pub use actors::gradient::{BUCKET_ELEMENTS, Decision};
pub use batch::Batch;
pub use cluster::{
    Choice, Misread, Terms, Transport, Variables, World, assign_devices, environment,
    first_difference,
};
pub use error::{Actor, Error, Role};
pub use hardware::Hardware;
pub use journal::{Activity, Record, Sent};
pub use layout::{Layout, MAX_MICROBATCHES, Microbatches};
pub use link::LinkRate;
#[doc(hidden)] // For its fuzzer.
pub use link::tcp::frame;
pub use pipeline::{Assembly, Model, Outcome, PREFETCH, Pipeline, Source};
pub use standalone::{Gradient, Inference, StandaloneOptimizer, fit_gradient};
