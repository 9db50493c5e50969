//! The `sternwheel` binary, as scripts use it.

mod bad_input;
mod checkpoint_faults;
mod checkpoints;
mod cluster;
mod commands;
mod gpu;
mod hub;
mod language;
mod language_files;
mod launch;
mod monitoring;
#[cfg(feature = "mpi")]
mod mpi;
mod nccl;
mod plan;
mod support;
