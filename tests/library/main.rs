//! The library, end to end through its public API.

mod builder;
mod checkpoints;
mod examples;
mod pitfalls;
mod precision;
mod random_graphs;
mod reduction;
mod sparse;
#[path = "../support/mod.rs"]
mod support;
mod tokens;
mod trainer;
mod transformers;
