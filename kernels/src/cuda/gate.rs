//! GELU and SiLU, and with a second factor their gated forms.

use super::{Buffer, Cuda, Result};
use crate::Gate;

/// The gate or the slope of the first input, times the others. Beside a slope, `of_factor` gets the gate times the second.
pub fn run(
    cuda: &mut Cuda,
    gate: Gate,
    is_slope: bool,
    inputs: &[Buffer],
    y: Buffer,
    of_factor: Option<Buffer>,
) -> Result {
    let inputs = [0, 1, 2]
        .map(|index| inputs.get(index).map_or(Buffer::NULL, |buffer| buffer.floats(y.len)));
    let grid = cuda.thread_per_quad(y.len);
    cuda.run(
        c"gate",
        grid,
        &[
            &inputs,
            &y.floats(y.len),
            &of_factor.map_or(Buffer::NULL, |own| own.floats(y.len)),
            &y.len,
            &(gate as usize),
            &is_slope,
        ],
    )
}
