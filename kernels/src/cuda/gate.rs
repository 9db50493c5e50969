//! GELU and SiLU, and with a second factor their gated forms.

use super::columns::Columns;
use super::stream::launch::form;
use super::{Buffer, Cuda, Result};
use crate::{Gate, Store};

/// The kernel's launch bound.
const MOST_THREADS: usize = 128;

/// What a launch finds beside a slope.
#[derive(Default)]
pub struct Beside {
    /// The gate times the second input.
    pub of_factor: Option<Buffer>,
    /// It gains the sums over the result's rows.
    pub sums: Option<Buffer>,
}

/// The gate or the slope of the first input, times the others.
pub fn run(
    cuda: &mut Cuda,
    gate: Gate,
    is_slope: bool,
    inputs: &[Buffer],
    y: Buffer,
    Beside { of_factor, sums }: Beside,
) -> Result {
    let [x, first, second] = [0, 1, 2].map(|index| inputs.get(index).copied());
    let operands =
        [x, first, second, Some(y), of_factor].map(|given| Buffer::floats_or_null(given, y.len));
    let width = sums.map_or(y.len, |sums| sums.len);
    let sums = Columns { targets: [sums], rows: y.len / width.max(1), width, store: Store::Add };
    let (grid, sums) = sums.arrange(cuda, MOST_THREADS)?;
    let form = form(&operands, width);
    cuda.run(c"gate", grid, &[&operands, &form, &(gate as usize), &is_slope, &sums])
}
