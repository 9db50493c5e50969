//! A section's ops as kernels, with reshapes removed and activations fused.

use super::border::Border;
use crate::ops::Operands;
use crate::{Dims, Program, Role, ValueId};
use foldhash::{HashMap, HashMapExt};
use sternwheel_kernels::{Activation, DType, Kernel};

#[derive(Clone)]
pub struct Step {
    pub kernel: Kernel,
    pub inputs: Vec<ValueId>,
    pub output: ValueId,
    /// The result of its own op, which is not the output if an activation has been fused in.
    pub origin: ValueId,
    pub byproducts: Vec<ValueId>,
    pub role: Role,
}

impl Step {
    pub fn outputs(&self) -> impl Iterator<Item = &ValueId> {
        [&self.output].into_iter().chain(&self.byproducts)
    }

    /// The same for a pass that no backward one follows.
    pub fn without_gradients(&self) -> Self {
        let mut step = self.clone();
        if let Kernel::Head(head) = &mut step.kernel
            && !step.byproducts.is_empty()
        {
            head.gradients = [false; 2];
            step.byproducts.clear();
            step.inputs.pop();
        }
        step
    }
}

pub struct Steps {
    pub steps: Vec<Step>,
    /// For each reshaped value, the one whose memory it shares. Steps name only the latter.
    aliases: HashMap<ValueId, ValueId>,
}

impl Steps {
    pub fn new(program: &Program, border: &Border, dims: Dims) -> Self {
        let mut this = Self { steps: Vec::new(), aliases: HashMap::new() };
        for node in border.nodes.iter().map(|&index| &program.nodes[index]) {
            let inputs: Vec<_> = node.inputs.iter().map(|&input| this.storage(input)).collect();
            if node.op.is_alias() {
                this.aliases.insert(node.output, inputs[0]);
            } else {
                let kernel = node.op.lower(&Operands::of(program, node, dims));
                this.steps.push(Step {
                    kernel,
                    inputs,
                    output: node.output,
                    origin: node.output,
                    byproducts: node.byproducts.clone(),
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
                && (program[step.output].ty.dtype == DType::F32 || activation == Activation::Relu)
                && let Some(&index) = producers.get(&step.inputs[0])
                && let Some(fused) = self.steps[index].kernel.fused_with(activation)
            {
                (self.steps[index].kernel, self.steps[index].output) = (fused, step.output);
            } else {
                producers.insert(step.output, self.steps.len());
                self.steps.push(step);
            }
        }
    }
}
