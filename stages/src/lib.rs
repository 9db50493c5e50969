//! What is computed. This crate knows nothing of threads, sockets or schedules.
//!
//! A [`Program`] starts as forward ops. Passes, each a function from program to program, add the
//! rest, and lowering turns the result into what actors run:
//!
//! 1. [`mix_precision`], if asked for, inserts casts.
//! 2. [`differentiate`] adds the input-gradient and weight-gradient ops.
//! 3. [`add_updates`] adds the reductions, the clipping and the optimizer, and
//!    [`compress_gradients`] the casts around the reductions.
//! 4. [`cut()`] gives each op its section, and [`recompute_blocks`], if asked for, repeats
//!    forward ops in the backward pass.
//! 5. [`sections`] lowers the forward and backward ops to [`Section`]s, and [`UpdatePlan::lower`]
//!    the updates to a plan for the gradient actors.
//!
//! Only the cut depends on the number of sections, and it moves no op relative to another. That is
//! why every cut gives the same bits.

// A library leaves the terminal and the process to its caller.
#![cfg_attr(not(test), deny(clippy::print_stdout, clippy::print_stderr, clippy::exit))]

mod autodiff;
mod cut;
mod init;
mod listing;
mod lower;
mod objective;
pub mod ops;
mod optimizer;
mod precision;
mod program;
mod recompute;
mod section;
mod types;
mod update;

pub use autodiff::differentiate;
pub use cut::{Border, Cut, CutError, borders, bytes_across, cut, layer_names, starts};
pub use init::{Init, initial_value};
pub use listing::{Listed, list};
pub use lower::{Survey, Work, sections, survey};
pub use objective::{Count, Feed, Objective, Score, Table};
pub use optimizer::{Curve, Decay, LossScaling, Optimizer, Rate};
pub use precision::{Level, mix_precision};
pub use program::{Node, Program, ProgramError, Role, Source, Value, ValueId};
pub use recompute::recompute_blocks;
pub use section::{
    Context, Microbatch, OnFinished, Parameter, ParameterSpec, Ports, Section, SectionError,
    Signature, Usage, Weights,
};
pub use types::{Dim, Dims, Type};
pub use update::{
    ParameterUpdate, Reduction, UpdatePlan, add_updates, compress_gradients, drop_lone_reductions,
};
