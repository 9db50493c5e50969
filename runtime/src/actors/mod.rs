//! The actors. Each owns its state, and trades tensors and messages with the others.
//!
//! | Actor | Job |
//! |---|---|
//! | [`feeder`] | Divides a batch into microbatches, and gives each stage its order for the step |
//! | [`stage`] | Runs its sections by the schedule's table, and sends activations and their gradients |
//! | [`gradient`] | Compresses and reduces weight gradients among replicas, and applies the optimizer |
//! | [`supervisor`] | Starts the others, keeps the first failure, and notices a stall |
//!
//! It may import `checkpoint`, `cluster`, `link`, `schedule` and the plain types.

pub mod feeder;
pub mod gradient;
mod pieces;
pub mod stage;
pub mod supervisor;
