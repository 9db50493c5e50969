//! What a running trainer shows of itself: reports of its steps, metrics, traces and timelines.
//!
//! It may import only the plain types.

mod report;
mod reporter;
mod svg;
mod telemetry;
pub mod timeline;
mod trace;

pub use report::{Evaluation, Metrics, Step};
pub(crate) use reporter::{Reporter, Tally};
pub use trace::Trace;
