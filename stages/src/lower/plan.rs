//! For one size of microbatch, and any shorter sequence: the launches of each action, and where every operand lives.
//!
//! A value lives in scratch memory unless a later action needs it. What the backward pass needs
//! goes to the microbatch's stash, what W needs from I to its carry, and what is only sent is
//! computed straight into the outgoing tensor.

use super::arena::Arena;
use super::border::Border;
use super::place::{Place, Region};
use super::steps::{Step, Steps};
use crate::ops::Operands;
use crate::{Dims, Node, Program, Role, ValueId};
use foldhash::{HashMap, HashMapExt, HashSet, HashSetExt};
use smallvec::{SmallVec, smallvec};

use sternwheel_kernels::{DType, Fusion, Kernel, PANEL, Product, RightLayout, Samples};

pub struct Launch {
    pub kernel: Kernel,
    pub inputs: Vec<Place>,
    pub outputs: SmallVec<[Place; 1]>,
    /// The value computed, for error messages.
    pub value: ValueId,
    /// The parameters that no later launch of the action touches.
    pub finishes: Vec<usize>,
    /// How it runs together with the next launch, if it does.
    pub fusion: Option<Fusion>,
    /// The op, unless this only copies.
    node: Option<Node>,
}

impl Launch {
    fn unary(kernel: Kernel, input: Place, output: Place, value: ValueId) -> Self {
        Self {
            kernel,
            inputs: vec![input],
            outputs: smallvec![output],
            value,
            finishes: Vec::new(),
            fusion: None,
            node: None,
        }
    }

    /// The parameter and the use that it adds to. Only the last output can be an accumulator.
    pub fn accumulator(&self) -> Option<(usize, usize)> {
        if let Some(&Place::Accumulator(index, usage)) = self.outputs.last() {
            Some((index, usage))
        } else {
            None
        }
    }

    /// Its kernel for other samples than the planned ones.
    pub fn kernel_for(&self, program: &Program, dims: Dims, packed: Option<Samples>) -> Kernel {
        let lower =
            |node: &Node| node.op.lower(&Operands { packed, ..Operands::of(program, node, dims) });
        match (self.node.as_ref().map(lower), &self.kernel) {
            (Some(Kernel::Product(sizes)), &Kernel::Product(Product { right, activation, .. })) => {
                Kernel::Product(Product { right, activation, ..sizes })
            }
            // An image is no sequence.
            (None | Some(Kernel::Conv(..)), planned) => planned.clone(),
            (Some(kernel), _) => kernel,
        }
    }
}

#[derive(Default)]
pub struct Routine {
    pub launches: Vec<Launch>,
    pub sends: Vec<ValueId>,
    pub scratch_bytes: usize,
}

/// The routines that a plan has beside `prepare`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Passes {
    /// A `forward` that keeps nothing.
    Evaluate,
    /// The same with only what this value needs.
    Fetch(ValueId),
    /// `forward` and `backward`.
    Whole,
    /// `backward_input` and `backward_weights`.
    Split,
}

#[derive(Default)]
pub struct Plan {
    /// Casts weights, and packs them for the forward products. It runs when they have changed.
    pub prepare: Routine,

    pub forward: Routine,
    pub backward: Routine,
    pub backward_input: Routine,
    pub backward_weights: Routine,
    pub prepared_bytes: usize,
    pub stash_bytes: usize,
    pub carry_bytes: usize,
    /// For a fetch, the ports that `forward` sends to. The value's own is one past the section's last.
    pub ports: Vec<usize>,
}

struct Planner<'a> {
    program: &'a Program,
    dims: Dims,
    steps: &'a Steps,
    /// The values that outlive an action.
    places: HashMap<ValueId, Place>,
    packed: HashMap<ValueId, Region>,
}

impl Plan {
    pub fn new(
        program: &Program,
        border: &Border,
        dims: Dims,
        passes: Passes,
        packs: bool,
    ) -> Self {
        if let Passes::Fetch(value) = passes {
            return Self::fetching(program, border.clone(), dims, value, packs);
        }
        let steps = &Steps::new(program, border, dims, passes != Passes::Evaluate);
        let (mut forward, backward): (Vec<_>, Vec<_>) =
            steps.steps.iter().partition(|step| step.node.role == Role::Forward);

        let places = border.places.clone();
        let mut planner = Planner { program, dims, steps, places, packed: HashMap::new() };

        let (prepare, prepared_bytes) = planner.prepare(&mut forward, packs);
        let mut plan = Self { prepare, prepared_bytes, ..Self::default() };
        if passes == Passes::Evaluate {
            plan.forward = planner.routine(&forward, &border.forward_sends);
            return plan;
        }
        plan.stash_bytes = planner.keep(&forward, &backward, &border.backward_sends, Place::Stash);
        if passes == Passes::Whole {
            plan.forward = planner.routine(&forward, &border.forward_sends);
            plan.backward = with_finishes(planner.routine(&backward, &border.backward_sends));
            return plan;
        }
        let (urgent, postponed) = split_backward(steps, &backward, &border.backward_sends);
        plan.carry_bytes = planner.keep(&urgent, &postponed, &[], Place::Carry);
        plan.backward_input = planner.routine(&urgent, &border.backward_sends);
        plan.backward_weights = with_finishes(planner.routine(&postponed, &[]));
        plan
    }

    fn fetching(
        program: &Program,
        mut border: Border,
        dims: Dims,
        value: ValueId,
        packs: bool,
    ) -> Self {
        let needed = program.needed_for(value);
        border.nodes.retain(|&node| needed.contains(&program.nodes[node].result()));
        let is_here = border.nodes.iter().any(|&node| program.nodes[node].result() == value);
        let sends = border.forward_sends.iter().copied().chain(is_here.then_some(value));
        let (ports, sends) = sends.enumerate().filter(|pair| needed.contains(&pair.1)).unzip();
        border.forward_sends = sends;
        Self { ports, ..Self::new(program, &border, dims, Passes::Evaluate, packs) }
    }
}

/// The steps of I and of W. A weight gradient belongs to I only if another section waits for it.
fn split_backward<'a>(
    steps: &Steps,
    backward: &[&'a Step],
    sends: &[ValueId],
) -> (Vec<&'a Step>, Vec<&'a Step>) {
    let mut awaited: HashSet<_> = sends.iter().map(|&value| steps.storage(value)).collect();
    for step in backward.iter().rev() {
        if step.node.role == Role::InputGradient || awaited.contains(&step.outputs[0]) {
            awaited.extend(step.inputs.iter().chain([&step.outputs[0]]));
        }
    }
    backward.iter().partition(|step| awaited.contains(&step.outputs[0]))
}

fn with_finishes(mut routine: Routine) -> Routine {
    let mut seen = HashSet::new();
    for launch in routine.launches.iter_mut().rev() {
        for place in launch.inputs.iter().chain(&launch.outputs) {
            if let Place::Weight(index) | Place::Accumulator(index, _) = *place
                && seen.insert(index)
            {
                launch.finishes.push(index);
            }
        }
    }
    routine
}

impl Planner<'_> {
    fn allocate(&self, arena: &mut Arena, value: ValueId) -> Region {
        let ty = &self.program[value].ty;
        Region::allocate(arena, value, ty.dtype, self.dims.count(&ty.dims))
    }

    /// Whether a weight gains from a second copy. A narrow one is as quick to widen a block at a time, and a
    /// constant is too large for one.
    fn is_worth_packing(&self, weight: ValueId) -> bool {
        self.program[weight].ty.dtype == DType::F32 && !self.program.is_constant(weight)
    }

    /// Takes the casts of weights out of the forward pass, and if asked packs each weight that a
    /// product would otherwise have to transpose.
    fn prepare(&mut self, forward: &mut Vec<&Step>, packs: bool) -> (Routine, usize) {
        let (mut routine, mut arena) = (Routine::default(), Arena::default());
        let mut launch = |kernel, input, output, value| {
            routine.launches.push(Launch::unary(kernel, input, Place::Prepared(output), value));
        };
        forward.retain(|step| {
            // A product's right factor, or a cast's only input.
            let weight = self.places.get(step.inputs.get(1).unwrap_or(&step.inputs[0]));
            let Some(&weight @ (Place::Weight(_) | Place::Prepared(_))) = weight else {
                return true;
            };
            match step.kernel {
                Kernel::Cast => {
                    let region = self.allocate(&mut arena, step.outputs[0]);
                    launch(Kernel::Cast, weight, region, step.outputs[0]);
                    self.places.insert(step.outputs[0], Place::Prepared(region));
                }
                Kernel::Product(Product {
                    count: 1,
                    right: RightLayout::Transposed,
                    depth,
                    columns,
                    ..
                }) if packs && self.is_worth_packing(step.inputs[1]) => {
                    let region = Region::allocate(
                        &mut arena,
                        step.inputs[1],
                        DType::F32,
                        depth * columns.next_multiple_of(PANEL),
                    );
                    launch(Kernel::Pack { depth, columns }, weight, region, step.inputs[1]);
                    self.packed.insert(step.outputs[0], region);
                }
                _ => {}
            }
            step.kernel != Kernel::Cast
        });
        (routine, arena.size())
    }

    /// Gives lasting places to what `earlier` computes and `later` reads or sends. Returns their bytes.
    fn keep(
        &mut self,
        earlier: &[&Step],
        later: &[&Step],
        sends: &[ValueId],
        place: fn(Region) -> Place,
    ) -> usize {
        let sent = sends.iter().map(|&value| self.steps.storage(value));
        let read: HashSet<_> =
            later.iter().flat_map(|step| &step.inputs).copied().chain(sent).collect();
        let mut arena = Arena::default();
        for &value in
            earlier.iter().flat_map(|step| &step.outputs).filter(|value| read.contains(value))
        {
            let region = self.allocate(&mut arena, value);
            self.places.insert(value, place(region));
        }
        arena.size()
    }

    fn routine(&self, steps: &[&Step], sends: &[ValueId]) -> Routine {
        let mut places = self.places.clone();
        let mut copies = Vec::new();
        for (port, value) in sends.iter().map(|&value| self.steps.storage(value)).enumerate() {
            match places.get(&value) {
                Some(&place) => {
                    copies.push(Launch::unary(Kernel::Cast, place, Place::Send(port), value))
                }
                None => drop(places.insert(value, Place::Send(port))),
            }
        }

        let ((steps, fusions), mut last_uses) = (self.steps.fused(steps), HashMap::new());
        for (index, step) in steps.iter().enumerate() {
            last_uses.extend(step.inputs.iter().chain(&step.outputs).map(|&value| (value, index)));
        }
        let mut dead = Vec::new();
        let (mut launches, mut arena) = (Vec::new(), Arena::default());
        for (index, step) in steps.iter().enumerate() {
            let place = |&value: &ValueId| {
                *places
                    .entry(value)
                    .or_insert_with(|| Place::Scratch(self.allocate(&mut arena, value)))
            };
            let mut launch = Launch {
                kernel: step.kernel.clone(),
                outputs: step.outputs.iter().map(place).collect(),
                inputs: step.inputs.iter().map(|input| places[input]).collect(),
                value: step.node.result(),
                finishes: Vec::new(),
                fusion: fusions[index],
                node: Some(step.node.clone()),
            };
            if let (Kernel::Product(product), Some(&region)) =
                (&mut launch.kernel, self.packed.get(&step.outputs[0]))
            {
                (product.right, launch.inputs[1]) = (RightLayout::Packed, Place::Prepared(region));
            }
            launches.push(launch);
            dead.extend(step.inputs.iter().chain(&step.outputs).filter(|v| last_uses[v] == index));
            // A fused run needs all of its operands at once.
            for value in dead.extract_if(.., |_| fusions[index].is_none()) {
                if let Some(&Place::Scratch(region)) = places.get(value) {
                    places.remove(value);
                    arena.free(region.offset, region.len * region.dtype.size());
                }
            }
        }
        launches.extend(copies);
        Routine { launches, sends: sends.into(), scratch_bytes: arena.size() }
    }
}
