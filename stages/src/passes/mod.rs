//! The passes. Each is a function from program to program, and they run in this order: `precision`,
//! `autodiff`, `update`, `cut` with `head`, and `recompute`.
//!
//! It may import `ir` and the plain types.

mod autodiff;
mod cut;
mod head;
mod precision;
mod recompute;
mod update;

pub use autodiff::differentiate;
pub use cut::{Border, Cut, CutError, borders, bytes_across, cut, layer_names, starts};
pub use head::{HeadLayers, heads};
pub use precision::{Level, mix_precision};
pub use recompute::recompute_blocks;
pub use update::{Reduction, add_updates, compress_gradients, drop_lone_reductions};
