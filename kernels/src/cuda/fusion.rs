//! Runs of launches as one.

use super::gate::Beside;
use super::normalize::Gradients;
use super::{Buffer, Cuda, Result};
use super::{columns, elementwise, fused_attention, gate, normalize, product, rows};
use crate::kernel::Sum;
use crate::{Body, Fusion, Kernel, Launch, Store};

impl Cuda {
    pub fn launch_fused(&mut self, fusion: Fusion, launches: &[Launch]) -> Result {
        let (body, sums) = launches.split_at(fusion.body.launches());
        let (first, last) = (&body[0], &body[body.len() - 1]);
        let (before, after) = (self.buffers(&first.inputs), self.buffers(&last.inputs));
        let [result, y] = [first, last].map(|launch| self.buffer(launch.outputs[0]));
        let addend = || after[usize::from(last.inputs[0].is(first.outputs[0]))];
        let optional = |all: &[Buffer], at: usize| all.get(at).copied();

        // A narrow sum has another kernel when it is alone, and so another order.
        let is_narrow = sums.iter().any(|sum| sum.outputs[0].count() < columns::FEWEST);
        let [of_weight, of_bias, of_rows] = [Sum::Weight, Sum::Bias, Sum::Result].map(|sum| {
            fusion
                .position(sum)
                .filter(|_| !is_narrow)
                .map(|at| self.buffer(launches[at].outputs[0]))
        });

        match (&first.kernel, &last.kernel) {
            // The library could add too, but would round differently where no cut parts the two.
            (Kernel::Product(sizes), _) => {
                product::run(self, sizes, [before[0], before[1]], optional(&before, 2), y)?;
                elementwise::add_to(self, addend(), y)
            }
            (Kernel::Rows(moved), _) => {
                let other = self.buffers(&body[1].inputs);
                rows::add(self, moved, [[before[0], before[1]], [other[0], other[1]]], y)
            }
            (_, &Kernel::Normalize(sizes)) => {
                let parameters = [1, 2].map(|at| optional(&after, at));
                normalize::forward(self, sizes, Some([before[0], before[1]]), result, parameters, y)
            }
            (&Kernel::NormalizeGradient(sizes), _) => {
                let addend = (fusion.body == Body::NormalizeGradientAdd).then(addend);
                let sums = [of_weight, of_bias, of_rows];
                let wanted = Gradients { of_input: Some(y), addend, sums };
                normalize::gradient(self, sizes, &before, Store::Add, wanted)
            }
            (&Kernel::NormalizeWeightGradient(sizes, store), _) => {
                let wanted = Gradients { sums: [Some(y), of_bias, None], ..Default::default() };
                normalize::gradient(self, sizes, &before, store, wanted)
            }
            (&Kernel::GateGradient(kind), _) => {
                let of_factor = (fusion.body == Body::GateGradients).then_some(y);
                gate::run(self, kind, true, &before, result, Beside { of_factor, sums: of_rows })
            }
            (Kernel::AttentionGradient(sizes), _) => {
                let given = [before[0], before[1], before[2]];
                if !fused_attention::can_sum(self, sizes, given, y) {
                    return self.launch_together(launches);
                }
                fused_attention::gradient(self, sizes, given, optional(&before, 3), y, of_rows)
            }
            _ => panic!("these launches have no fusion"),
        }?;
        self.launch_together(if is_narrow { sums } else { &[] })
    }
}
