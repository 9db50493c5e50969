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

// A library leaves the terminal and the process to its caller.
#![cfg_attr(not(test), deny(clippy::print_stdout, clippy::print_stderr, clippy::exit))]

mod assembly;
mod batch;
pub mod checkpoint;
mod cluster;
mod error;
mod feeder;
mod given_gradient;
mod gradient;
mod hardware;
mod inference;
mod journal;
mod layout;
mod link;
mod pipeline;
pub mod schedule;
mod solo;
mod stage;
mod stages;
mod supervisor;
mod topology;
mod watch;
mod wiring;

pub use assembly::Assembly;
pub use batch::Batch;
#[doc(hidden)] // For its fuzzer.
pub use cluster::frame;
pub use cluster::{Carrier, Choice, Misread, Terms, Variables, World, environment, seat};
pub use error::{Actor, Error, Role};
pub use feeder::Purpose;
pub use given_gradient::{Gradient, fit_gradient};
pub use gradient::{BUCKET_ELEMENTS, Decision};
pub use hardware::Hardware;
pub use inference::Inference;
pub use journal::{Activity, Record, Sent};
pub use layout::{Layout, MAX_MICROBATCHES, Microbatches};
pub use link::LinkRate;
pub use pipeline::{Model, Outcome, PREFETCH, Pipeline, Source};
pub use solo::Solo;
