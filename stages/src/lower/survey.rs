//! What a cut program's sections would launch and keep, read from the plans that they would run.

use super::border::{Border, borders};
use super::place::Place;
use super::plan::{Launch, Passes, Plan, Routine};
use crate::ops::Operands;
use crate::{Dims, Program, Role, Signature, ValueId};
use foldhash::HashMap;
use sternwheel_kernels::{ALIGNMENT, DType, Kernel};

/// One launch, with no memory behind it.
#[derive(Clone, Debug)]
pub struct Work {
    /// The layer that it goes with in a cut.
    pub layer: usize,
    /// What runs.
    pub kernel: Kernel,
    /// The type and length of each input.
    pub inputs: Vec<(DType, usize)>,
    /// And of each output.
    pub outputs: Vec<(DType, usize)>,
    /// Its op's cost.
    pub multiply_adds: usize,
    /// The bytes of its outputs that outlive the action, in the section's own memory.
    pub kept_bytes: usize,
}

/// One section, at one shape of microbatch.
#[derive(Clone, Debug)]
pub struct Survey {
    /// How it connects to the rest.
    pub signature: Signature,
    /// For each of its parameters, the first layer of the whole program to read it.
    pub first_readers: Vec<usize>,
    /// What runs once a step.
    pub prepare: Vec<Work>,
    /// What F runs. It keeps the stash.
    pub forward: Vec<Work>,
    /// What I runs. It keeps what W needs, which B would not.
    pub input_gradient: Vec<Work>,
    /// What W runs.
    pub weight_gradient: Vec<Work>,
    /// The scratch memory of F and B.
    pub whole_scratch_bytes: usize,
    /// That of F, I and W.
    pub split_scratch_bytes: usize,
    /// The bytes of each value that it sends, by name.
    pub sends: Vec<(String, usize)>,
}

struct Surveyor<'a> {
    program: &'a Program,
    dims: Dims,
    /// For each value, the layer that makes it or first reads it, and what making it costs.
    origins: HashMap<ValueId, (usize, usize)>,
}

/// Surveys each section. A CPU `packs` its weights.
pub fn survey(program: &Program, dims: Dims, packs: bool) -> Vec<Survey> {
    let mut origins = HashMap::default();
    for node in &program.nodes {
        let cost = node.op.cost(&Operands::of(program, node, dims));
        origins.insert(node.result(), (node.anchor, cost));
        for &input in node.inputs.iter().filter(|_| node.role == Role::Forward) {
            origins.entry(input).or_insert((node.anchor, 0));
        }
    }
    let surveyor = Surveyor { program, dims, origins };
    borders(program).iter().map(|border| surveyor.section(border, packs)).collect()
}

impl Surveyor<'_> {
    fn section(&self, border: &Border, packs: bool) -> Survey {
        let [whole, split] = [Passes::Whole, Passes::Split]
            .map(|passes| Plan::new(self.program, border, self.dims, passes, packs));
        let outside = HashMap::from_iter(border.places.iter().map(|(&id, &place)| (place, id)));
        let works = |routine: &Routine| {
            routine.launches.iter().map(|launch| self.work(launch, routine, &outside)).collect()
        };
        let sent = border.forward_sends.iter().chain(&border.backward_sends);
        let sized = |&id: &ValueId| {
            let (dtype, len) = self.operand(id);
            (self.program[id].name.clone(), len.saturating_mul(dtype.size()))
        };
        let reader = |index| self.origins[&outside[&Place::Weight(index)]].0;
        let scratch = whole.forward.scratch_bytes;
        Survey {
            signature: border.signature.clone(),
            first_readers: (0..border.signature.parameters.len()).map(reader).collect(),
            prepare: works(&whole.prepare),
            forward: works(&whole.forward),
            input_gradient: works(&split.backward_input),
            weight_gradient: works(&split.backward_weights),
            whole_scratch_bytes: scratch.max(whole.backward.scratch_bytes),
            split_scratch_bytes: scratch
                .max(split.backward_input.scratch_bytes)
                .max(split.backward_weights.scratch_bytes),
            sends: sent.map(sized).collect(),
        }
    }

    fn operand(&self, value: ValueId) -> (DType, usize) {
        let ty = &self.program[value].ty;
        (ty.dtype, self.dims.count(&ty.dims))
    }

    fn work(&self, launch: &Launch, routine: &Routine, outside: &HashMap<Place, ValueId>) -> Work {
        let operand = |place: &Place| match *place {
            Place::Scratch(own) | Place::Stash(own) | Place::Carry(own) | Place::Prepared(own) => {
                (own.dtype, own.len)
            }
            Place::Send(port) => self.operand(routine.sends[port]),
            _ => self.operand(outside[place]),
        };
        let kept = launch.outputs.iter().map(|place| match place {
            Place::Stash(own) | Place::Carry(own) | Place::Prepared(own) => {
                (own.len * own.dtype.size()).next_multiple_of(ALIGNMENT)
            }
            _ => 0,
        });
        let (layer, cost) = self.origins.get(&launch.value).copied().unwrap_or_default();
        // A copy names what it copies.
        let is_copy = matches!(launch.kernel, Kernel::Cast | Kernel::Pack { .. });
        Work {
            layer,
            kernel: launch.kernel.clone(),
            inputs: launch.inputs.iter().map(operand).collect(),
            outputs: launch.outputs.iter().map(operand).collect(),
            multiply_adds: if is_copy { 0 } else { cost },
            kept_bytes: kept.sum(),
        }
    }
}
