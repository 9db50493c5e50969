//! The `sternwheel` binary, as scripts use it.

mod autosave;
mod bad_input;
mod chats;
mod checkpoint_faults;
mod checkpoints;
mod cluster;
mod commands;
mod data_files;
mod examples;
mod families;
mod fine_tuning;
mod gpu;
mod hub;
mod identity;
mod language;
mod language_files;
mod launch;
mod monitoring;
#[cfg(feature = "mpi")]
mod mpi;
mod nccl;
mod plan;
mod results;
#[cfg(target_os = "linux")]
mod shortages;
mod support;
