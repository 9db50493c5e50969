//! A section's ops as kernels, with reshapes removed and neighbours fused.

use super::border::Border;
use crate::ops::Operands;
use crate::{Dims, Node, Program, Role, Source, ValueId};
use foldhash::{HashMap, HashMapExt};
use smallvec::SmallVec;
use sternwheel_kernels::{Activation, DType, Fusion, Kernel};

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

    /// For each of a routine's steps, how it runs together with the next one, if it does.
    pub fn fusions(&self, steps: &[&Step]) -> Vec<Option<Fusion>> {
        let of = |first: usize| {
            let pair: &[&Step; 2] = steps[first..].first_chunk()?;
            let result = pair[0].outputs[0];
            Fusion::of(
                pair.map(|step| (&step.kernel, &step.inputs[..])),
                &result,
                self.readers.get(&result) == Some(&1),
            )
        };
        let mut fusions = vec![None; steps.len()];
        for at in 0..steps.len() {
            // On a GPU, an add gains more from the norm after it than from the product before.
            let is_taken =
                at > 0 && fusions[at - 1].is_some() || of(at + 1) == Some(Fusion::AddNormalize);
            fusions[at] = of(at).filter(|_| !is_taken);
        }
        fusions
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
