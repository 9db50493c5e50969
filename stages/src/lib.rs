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
//! Only the cut depends on the number of sections, and it moves no op relative to another. A head
//! that it divides keeps the order of its sums. That is why every cut gives the same bits.
//!
//! A module may import only those to its right. The loose files are the plain types.
//!
//! ```text
//! lower > passes > ir > plain types
//! ```

// A library leaves the terminal and the process to its caller.
#![cfg_attr(not(test), deny(clippy::print_stdout, clippy::print_stderr, clippy::exit))]

mod init;
mod ir;
mod lower;
mod objective;
mod optimizer;
mod passes;
mod section;
mod types;

pub use init::{Init, initial_value};
pub use ir::{Listed, Node, Program, ProgramError, Role, Source, Value, ValueId, list, ops};
pub use lower::{ParameterUpdate, Survey, UpdatePlan, Work, sections, survey};
pub use objective::{Count, Feed, Objective, Score, Table};
pub use optimizer::{Curve, Decay, LossScaling, Optimizer, Rate};
pub use passes::*;
pub use section::{
    Acted, Context, Microbatch, OnFinished, Packed, Parameter, ParameterSpec, Parameters, Place,
    Ports, Section, SectionError, Signature, Tally, Usage,
};
pub use types::{Dim, Dims, Type};
