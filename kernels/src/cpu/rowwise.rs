//! Runs kernels that keep rows apart on a few rows at a time. What one leaves for the next, and the `f32` stand-ins
//! of 16-bit operands, then stay in the first-level cache.

use super::Cpu;
use super::threads::{ELEMENT_COST, blocks};
use crate::tensor::span::{Input, Operands, Output};
use crate::{Kernel, Shape};

/// The elements of an operand that are taken together.
const BLOCK: usize = 2048;

/// The length of a kernel's rows, and how many of its inputs have one for each of the result's.
pub fn rows_of(kernel: &Kernel) -> Option<[usize; 2]> {
    match kernel {
        Kernel::Activate(_) | Kernel::Scale(_) | Kernel::Gate(_) | Kernel::GateGradient(_) => {
            Some([1, usize::MAX])
        }
        Kernel::Binary { left, right, .. } if left == right => Some([1, 2]),
        Kernel::Normalize(sizes) => Some([sizes.width, 1]),
        Kernel::NormalizeGradient(sizes) => Some([sizes.width, 2]),
        _ => None,
    }
}

/// A kernel and its inputs, among which none stands for the first kernel's result.
pub type Link<'a> = (&'a Kernel, &'a [Option<Input<'a>>]);

impl Cpu {
    /// Each kernel has one output, and all of those have one length.
    pub(super) fn run_rowwise(&mut self, chain: &[Link], outputs: &mut [Output]) {
        let sizes = |link: &Link| rows_of(link.0).expect("it keeps rows apart");
        let width = chain.iter().map(|link| sizes(link)[0]).max().unwrap_or(1);
        let len = outputs[0].bytes.len() / outputs[0].dtype.size();
        let threads = self.team.threads_for(len * 4 * ELEMENT_COST);
        let share = (len / width).div_ceil(threads) * width;
        let mut rest = Operands::from_iter(
            outputs.iter_mut().map(|y| Output { dtype: y.dtype, bytes: y.bytes }),
        );
        let parts = blocks(len, share).map(|own| {
            let outputs = Operands::from_iter(rest.iter_mut().map(|y| y.take(own.len())));
            (own, outputs)
        });
        self.team.run(parts.zip(&mut self.members), |((own, mut rest), member), _| {
            for block in blocks(own.len(), (BLOCK / width).max(1) * width) {
                let block = own.start + block.start..own.start + block.end;
                let mut first = None;
                for (link @ &(kernel, inputs), rest) in chain.iter().zip(&mut rest) {
                    let input = |(at, input): (usize, &Option<_>)| match *input {
                        Some(input) if at < sizes(link)[1] => Input::part(input, block.clone()),
                        input => input.or(first).expect("the first has run"),
                    };
                    let (inputs, mut y) = (
                        Operands::from_iter(inputs.iter().enumerate().map(input)),
                        [rest.take(block.len())],
                    );
                    let flat = || Shape::from_slice(&[block.len()]);
                    let kernel = match *kernel {
                        Kernel::Binary { op, .. } => {
                            &Kernel::Binary { op, left: flat(), right: flat(), shape: flat() }
                        }
                        _ => kernel,
                    };
                    member.run(kernel, &inputs, &mut y).expect("it has no indices");
                    let [Output { dtype, bytes }] = y;
                    first = Some(Input { dtype, bytes });
                }
            }
        });
    }
}
