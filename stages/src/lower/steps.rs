//! A section's ops as kernels, with reshapes removed and activations fused.

use super::border::Border;
use crate::ops::Operands;
use crate::{Dims, Program, Role, Source, ValueId};
use foldhash::{HashMap, HashMapExt};
use smallvec::SmallVec;
use sternwheel_kernels::{Activation, DType, Kernel};

pub struct Step {
    pub kernel: Kernel,
    pub inputs: Vec<ValueId>,
    pub outputs: SmallVec<[ValueId; 1]>,
    /// The result of its own op, which is not the first output if an activation has been fused in.
    pub origin: ValueId,
    pub role: Role,
}

pub struct Steps {
    pub steps: Vec<Step>,
    /// For each reshaped value, the one whose memory it shares. Steps name only the latter.
    aliases: HashMap<ValueId, ValueId>,
}

impl Steps {
    /// Unless it `trains`, a forward op takes no seed, and finds no gradients on the way.
    pub fn new(program: &Program, border: &Border, dims: Dims, trains: bool) -> Self {
        let mut this = Self { steps: Vec::new(), aliases: HashMap::new() };
        for mut node in border.nodes.iter().map(|&index| program.nodes[index].clone()) {
            if !trains && node.role == Role::Forward {
                node.inputs.retain(|&input| !matches!(program[input].source, Source::Seed(_)));
                node.outputs.truncate(1);
            }
            let mut inputs: Vec<_> = node.inputs.iter().map(|&input| this.storage(input)).collect();
            if node.op.is_alias() {
                this.aliases.insert(node.result(), inputs[0]);
            } else {
                let (kernel, origin) =
                    (node.op.lower(&Operands::of(program, &node, dims)), node.result());
                node.outputs.extend(inputs.pop_if(|_| node.op.changes_last_input()));
                this.steps.push(Step {
                    kernel,
                    inputs,
                    outputs: node.outputs,
                    origin,
                    role: node.role,
                });
            }
        }
        this.fuse_activations(program, border);
        this
    }

    pub fn storage(&self, value: ValueId) -> ValueId {
        self.aliases.get(&value).copied().unwrap_or(value)
    }

    fn fuse_activations(&mut self, program: &Program, border: &Border) {
        let mut readers: HashMap<ValueId, usize> = HashMap::new();
        let sent = border.forward_sends.iter().map(|&value| self.storage(value));
        for value in self.steps.iter().flat_map(|step| step.inputs.iter().copied()).chain(sent) {
            *readers.entry(value).or_default() += 1;
        }
        let mut producers: HashMap<ValueId, usize> = HashMap::new();
        for step in std::mem::take(&mut self.steps) {
            if let Kernel::Activate(activation) = step.kernel
                && readers[&step.inputs[0]] == 1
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
