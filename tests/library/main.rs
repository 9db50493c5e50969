//! The library, end to end through its public API.

mod builder;
mod checkpoints;
mod examples;
mod pitfalls;
mod planner;
mod precision;
mod random_graphs;
mod reduction;
mod schedules;
mod sparse;
#[path = "../support/mod.rs"]
mod support;
mod telemetry;
mod tokens;
mod trainer;
mod transformers;
