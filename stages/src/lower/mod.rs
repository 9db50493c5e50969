//! From a cut program to sections that run.
//!
//! `border` finds what crosses each section's edge. For each size of microbatch, `steps` picks and
//! fuses kernels, `plan` gives every value its place, with `arena` laying out the scratch memory,
//! and `run` launches the result. `survey` says what it would launch, and keep. `update` turns the update
//! ops into the plan that gradient actors follow.
//!
//! It may import `passes`, `ir` and the plain types.

mod arena;
mod border;
mod place;
mod plan;
mod run;
mod steps;
mod survey;
mod update;

pub use survey::{Survey, Work, survey};
pub use update::{ParameterUpdate, UpdatePlan};

use crate::{Program, Section};
use std::sync::Arc;

/// One fresh copy of each of a cut program's sections. They hold no weights.
pub fn sections(program: &Arc<Program>) -> Vec<Box<dyn Section>> {
    let section = |border| Box::new(run::Lowered::new(program.clone(), border)) as Box<dyn Section>;
    border::borders(program).into_iter().map(section).collect()
}
