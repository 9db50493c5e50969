//! What every op on a GPU stands on: the card, its memory, launches, copies and compiled code.
//!
//! It may import `vendor`, and no op.

pub mod communicator;
pub mod compile;
pub mod formula;
pub mod gpu;
pub mod launch;
pub mod log;
pub mod memory;
pub mod report;
mod selection;
pub mod strays;
pub mod tiling;
mod transfer;

use super::{Cuda, Event, Gpu, Nccl, Result, Timing, Unit, vendor};
