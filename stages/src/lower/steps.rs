//! A section's ops as kernels, with reshapes removed and neighbours fused.

use super::border::Border;
use crate::ops::Operands;
use crate::{Dims, Node, Program, Role, Source, ValueId};
use foldhash::{HashMap, HashMapExt};
use smallvec::SmallVec;
use sternwheel_kernels::{Activation, Body, DType, Fusion, Kernel, Named};

pub struct Step {
    pub kernel: Kernel,
    pub inputs: Vec<ValueId>,
    pub outputs: SmallVec<[ValueId; 1]>,
    /// Its own op, whose result is not the first output if an activation has been fused in.
    pub node: Node,
}

pub struct Steps {
    pub steps: Vec<Step>,
    /// For each reshaped value, the one whose memory it shares. Steps name only the latter.
    aliases: HashMap<ValueId, ValueId>,
    /// How often each value is read or sent.
    readers: HashMap<ValueId, usize>,
}

impl Steps {
    /// Unless it `trains`, a forward op takes no seed, and finds no gradients on the way.
    pub fn new(program: &Program, border: &Border, dims: Dims, trains: bool) -> Self {
        let mut this = Self { steps: Vec::new(), aliases: HashMap::new(), readers: HashMap::new() };
        for mut node in border.nodes.iter().map(|&index| program.nodes[index].clone()) {
            if !trains && node.role == Role::Forward {
                node.inputs.retain(|&input| !matches!(program[input].source, Source::Seed(_)));
                node.outputs.truncate(1);
            }
            let mut inputs: Vec<_> = node.inputs.iter().map(|&input| this.storage(input)).collect();
            if node.op.is_alias() {
                this.aliases.insert(node.result(), inputs[0]);
            } else {
                let (kernel, mut outputs) =
                    (node.op.lower(&Operands::of(program, &node, dims)), node.outputs.clone());
                outputs.extend(inputs.pop_if(|_| node.op.changes_last_input()));
                this.steps.push(Step { kernel, inputs, outputs, node });
            }
        }
        let sent = Vec::from_iter(
            border
                .forward_sends
                .iter()
                .chain(&border.backward_sends)
                .map(|&value| this.storage(value)),
        );
        for &value in this.steps.iter().flat_map(|step| &step.inputs).chain(&sent) {
            *this.readers.entry(value).or_default() += 1;
        }
        this.fuse_activations(program);
        this
    }

    pub fn storage(&self, value: ValueId) -> ValueId {
        self.aliases.get(&value).copied().unwrap_or(value)
    }

    /// A routine's steps in the order to run them, each with its fusion if it runs together with the next.
    pub fn fused<'a>(&self, steps: &[&'a Step]) -> (Vec<&'a Step>, Vec<Option<Fusion>>) {
        let steps = with_early_sums(steps);
        let named = Vec::from_iter(steps.iter().map(|step| Named {
            kernel: &step.kernel,
            inputs: &step.inputs,
            result: step.outputs[0],
            is_read_once: self.readers.get(&step.outputs[0]) == Some(&1),
        }));
        let mut fusions = Vec::new();
        while let rest @ [_, after @ ..] = &named[fusions.len()..] {
            // On a GPU, an add gains more from the norm after it than from the product before.
            let yields = Fusion::of(after).is_some_and(|next| next.body == Body::AddNormalize);
            if let Some(fusion) = Fusion::of(rest).filter(|_| !yields) {
                fusions.extend(std::iter::repeat_n(Some(fusion), fusion.launches() - 1));
            }
            fusions.push(None);
        }
        (steps, fusions)
    }

    fn fuse_activations(&mut self, program: &Program) {
        let mut producers: HashMap<ValueId, usize> = HashMap::new();
        for step in std::mem::take(&mut self.steps) {
            if let Kernel::Activate(activation) = step.kernel
                && self.readers[&step.inputs[0]] == 1
                // Fusing skips the rounding of a 16-bit input, which only ReLU does not notice.
                && (program[step.outputs[0]].ty.dtype == DType::F32 || activation == Activation::Relu)
                && let Some(&index) = producers.get(&step.inputs[0])
                && let Some(fused) = self.steps[index].kernel.fused_with(activation)
            {
                (self.steps[index].kernel, self.steps[index].outputs) = (fused, step.outputs);
            } else {
                producers.insert(step.outputs[0], self.steps.len());
                self.steps.push(step);
            }
        }
    }
}

/// Moves a bias's sum up to the step that makes its terms, so that the two can be fused.
/// No other step reads or writes its accumulator.
fn with_early_sums<'a>(steps: &[&'a Step]) -> Vec<&'a Step> {
    let mut makers = HashMap::new();
    for (at, step) in steps.iter().enumerate() {
        let follows_norm = at > 0 && matches!(steps[at - 1].kernel, Kernel::NormalizeGradient(_));
        if step.kernel.can_sum_rows()
            || follows_norm && matches!(step.kernel, Kernel::Binary { .. })
        {
            makers.insert(step.outputs[0], at);
        }
    }
    let mut numbered = Vec::from_iter(steps.iter().copied().enumerate());
    numbered.sort_by_key(|&(at, step)| {
        *step.kernel.summed_columns().and_then(|_| makers.get(&step.inputs[0])).unwrap_or(&at)
    });
    numbered.into_iter().map(|(_, step)| step).collect()
}
