//! The library, end to end through its public API.

mod builder;
mod checkpoints;
mod custom_op;
mod examples;
mod lending;
mod loops;
mod packing;
mod pitfalls;
mod planner;
mod precision;
mod random_graphs;
mod ranks;
mod reduction;
mod residual;
mod schedules;
mod sections;
mod sparse;
#[path = "../support/mod.rs"]
mod support;
mod telemetry;
mod tokens;
mod trainer;
mod transformers;
