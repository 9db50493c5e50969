//! Runs of launches as one.

use super::gate::Beside;
use super::normalize::Gradients;
use super::{Buffer, Cuda, Result, columns, elementwise, gate, normalize, product};
use crate::{Fusion, Kernel, Launch, Store};

impl Cuda {
    pub fn launch_fused(&mut self, fusion: Fusion, launches: &[Launch]) -> Result {
        let (body, sums) = launches.split_at(fusion.body());
        let (first, last) = (&body[0], &body[body.len() - 1]);
        let (before, after) = (self.buffers(&first.inputs), self.buffers(&last.inputs));
        let [result, y] = [first, last].map(|launch| self.buffer(launch.outputs[0]));
        let addend = || after[usize::from(last.inputs[0].is(first.outputs[0]))];
        let optional = |all: &[Buffer], at: usize| all.get(at).copied();

        // A narrow sum has another kernel when it is alone, and so another order.
        let (beside, apart) = match sums.first() {
            Some(sum) if sum.outputs[0].count() < columns::FEWEST => (&[][..], sums),
            _ => (sums, &[][..]),
        };
        let mut targets = [None; 3];
        for sum in beside {
            let kind = match sum.kernel {
                Kernel::NormalizeWeightGradient(..) => 0,
                _ => 1 + usize::from(sum.inputs[0].is(last.outputs[0])),
            };
            targets[kind] = Some(self.buffer(sum.outputs[0]));
        }

        match (&first.kernel, &last.kernel) {
            // The library could add too, but would round differently where no cut parts the two.
            (Kernel::Product(sizes), _) => {
                product::run(self, sizes, [before[0], before[1]], optional(&before, 2), y)?;
                elementwise::add_to(self, addend(), y)
            }
            (_, &Kernel::Normalize(sizes)) => {
                let parameters = [1, 2].map(|at| optional(&after, at));
                normalize::forward(self, sizes, Some([before[0], before[1]]), result, parameters, y)
            }
            (&Kernel::NormalizeGradient(sizes), _) => {
                let addend = (fusion == Fusion::NormalizeGradientAdd).then(addend);
                let wanted = Gradients { of_input: Some(y), addend, sums: targets };
                normalize::gradient(self, sizes, &before, Store::Add, wanted)
            }
            (&Kernel::NormalizeWeightGradient(sizes, store), _) => {
                let wanted = Gradients { sums: [Some(y), targets[1], None], ..Default::default() };
                normalize::gradient(self, sizes, &before, store, wanted)
            }
            (&Kernel::GateGradient(kind), _) => {
                let of_factor = (fusion == Fusion::GateGradients).then_some(y);
                gate::run(self, kind, true, &before, result, Beside { of_factor, sums: targets[2] })
            }
            _ => panic!("these launches have no fusion"),
        }?;
        self.launch_together(apart)
    }
}
