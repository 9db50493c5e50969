//! Pipeline-parallel training whose results do not depend on the layout.
//!
//! Describe a model with a [`Builder`], choose an [`Optimizer`] and a [`Strategy`], and step a
//! [`Trainer`]. For the same microbatches and replica count, any number of stages or threads, any
//! cut and any schedule gives the same bits. A model can have ops of your own ([`CustomOp`]), or be
//! computed by another framework altogether ([`Sections`]).
//!
//! ```
//! use sternwheel::{Batch, Builder, Optimizer, Strategy, Tensor, Trainer};
//!
//! let net = Builder::new();
//! let (x, label) = (net.input("x", &[2]), net.labels("label"));
//! let logits = x.linear("hidden", 16).tanh().linear("output", 2);
//! let program = net.finish(logits.softmax_cross_entropy(label).mean())?;
//!
//! let strategy = Strategy::new().stages(2).microbatches(2);
//! let mut trainer = Trainer::new(&program, &Optimizer::adam(0.05), &strategy)?;
//! let xor = Batch::new()
//!     .with("x", Tensor::new(&[4, 2], &[0.0f32, 0.0, 0.0, 1.0, 1.0, 0.0, 1.0, 1.0])?)
//!     .with("label", Tensor::new(&[4], &[0i64, 1, 1, 0])?);
//! for _ in 0..100 {
//!     trainer.step(&xor)?;
//! }
//! assert!(trainer.step(&xor)?.loss < 0.01);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// A library leaves the terminal and the process to its caller.
#![cfg_attr(not(test), deny(clippy::print_stdout, clippy::print_stderr, clippy::exit))]

mod builder;
mod checkpoint;
mod compile;
mod data;
mod device;
mod doctor;
mod error;
#[cfg(feature = "language")]
#[cfg_attr(not(feature = "job"), allow(dead_code, reason = "only jobs call some of it"))]
mod files;
#[cfg(feature = "job")]
pub mod job;
#[cfg(feature = "language")]
#[cfg_attr(not(feature = "job"), allow(dead_code, reason = "only jobs call some of it"))]
pub mod language;
mod observe;
mod optimizer;
mod plan;
mod precision;
mod program;
mod section;
mod strategy;
mod tensor_file;
mod train;
mod weights;

pub use builder::{Attention, Builder, Conv2d, Linear, Mean, Value};
pub use checkpoint::{Checkpoint, Checkpoints};
pub use data::{Batches, Dataset};
pub use device::Device;
pub use doctor::doctor;
pub use error::{BoxError, Error, Result};
pub use observe::{Evaluation, Metrics, Step, Trace};
pub use optimizer::Optimizer;
pub use plan::Plan;
pub use precision::{LossScaling, Precision};
pub use program::{Listing, Op, Program};
pub use section::{Backward, Bundle, Count, Forward, Section, Sections, Signature};
pub use sternwheel_kernels::{DType, Element, Lent, Tensor, TensorError};
pub use sternwheel_runtime::checkpoint::Saved;
pub use sternwheel_runtime::{Batch, Gradient};
pub use sternwheel_stages::ops::CustomOp;
pub use sternwheel_stages::{Dim, Init, Place, Role};
pub use strategy::{Link, Recompute, Schedule, Strategy};
pub use tensor_file::TensorFile;
pub use train::{Canceller, Predictor, Trainer, Update, Updater, fleet};
pub use weights::Weights;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(all(doctest, feature = "language"))]
#[doc = include_str!("../docs/embedding.md")]
struct Embedding;

#[cfg(doctest)]
#[doc = include_str!("../docs/layers.md")]
struct Layers;
