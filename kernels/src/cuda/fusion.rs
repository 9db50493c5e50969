//! Pairs of launches as one.

use super::{Buffer, Cuda, Result, elementwise, gate, normalize, product, reduce};
use crate::{Binary, Fusion, Kernel, Launch};

impl Cuda {
    pub fn launch_fused(&mut self, fusion: Fusion, [first, second]: &[Launch; 2]) -> Result {
        let (before, after) = (self.buffers(&first.inputs), self.buffers(&second.inputs));
        let [result, y] = [first, second].map(|launch| self.buffer(launch.outputs[0]));
        let addend = || after[usize::from(second.inputs[0].is(first.outputs[0]))];
        let optional = |all: &[Buffer], at: usize| all.get(at).copied();
        match (fusion, &first.kernel, &second.kernel) {
            // The library could add too, but would round differently where no cut parts the two.
            (Fusion::ProductAdd, Kernel::Product(sizes), _) => {
                product::run(self, sizes, [before[0], before[1]], optional(&before, 2), y)?;
                elementwise::binary(
                    self,
                    Binary::Add,
                    &[y.len],
                    [(y, &[y.len]), (addend(), &[y.len])],
                    y,
                )
            }
            (Fusion::AddNormalize, _, &Kernel::Normalize(sizes)) => {
                let parameters = [1, 2].map(|at| optional(&after, at));
                normalize::forward(self, sizes, Some([before[0], before[1]]), result, parameters, y)
            }
            (Fusion::NormalizeGradientAdd, &Kernel::NormalizeGradient(sizes), _) => {
                normalize::gradient(
                    self,
                    sizes,
                    [before[0], before[1]],
                    [optional(&before, 2), Some(addend())],
                    y,
                )
            }
            (Fusion::GateGradients, &Kernel::GateGradient(kind), _) => {
                gate::run(self, kind, true, &before, result, Some(y))
            }
            (
                Fusion::NormalizeParameterGradients,
                &Kernel::NormalizeWeightGradient(sizes, store),
                _,
            ) if sizes.width >= reduce::FEWEST_COLUMNS => normalize::weight_gradient(
                self,
                sizes,
                [before[0], before[1]],
                store,
                result,
                Some(y),
            ),
            _ => [first, second]
                .into_iter()
                .try_for_each(|own| self.launch(&own.kernel, &own.inputs, &own.outputs)),
        }
    }
}
