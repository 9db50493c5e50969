//! The [`Section`] that runs a piece of a program.

use super::border::Border;
use super::place::{Place, Region};
use super::plan::{Passes, Plan, Routine};
use crate::{
    Context, Dims, Microbatch, Parameters, Program, Section, SectionError, Signature, ValueId,
};
use smallvec::SmallVec;
use std::collections::{HashMap, VecDeque};
use std::mem;
use std::sync::Arc;
use sternwheel_kernels::{DType, Device, DeviceError, Span, Spans, Stray, Tensor};

/// Plans are small and quick to make; this only bounds their memory under ever-changing shapes.
const MAX_PLANS: usize = 64;

pub struct Lowered {
    program: Arc<Program>,
    border: Border,
    plans: HashMap<(Dims, Passes), Arc<Plan>>,
    /// For each slot, what F keeps for the backward pass.
    stashes: Vec<Tensor>,
    /// What I keeps for W: first those in use, oldest first, and then the spare ones.
    carries: VecDeque<Tensor>,
    postponed: usize,
    prepared: Tensor,
    /// The weights' version, and any value whose fetch prepared only a part.
    prepared_for: Option<(u64, Option<ValueId>)>,
}

fn reserve(device: &mut Device, arena: &mut Tensor, bytes: usize) -> Result<(), DeviceError> {
    device.resize(arena, DType::F32, &[bytes / DType::F32.size()])
}

/// One run of a routine.
struct Action<'a> {
    routine: &'a Routine,
    microbatch: &'a Microbatch,
    sends: &'a mut [Tensor],
    sums: &'a mut Tensor,
    carry: &'a mut Tensor,
    /// Whether this is the action's last routine, which may report parameters as finished.
    is_last: bool,
}

impl Lowered {
    pub fn new(program: Arc<Program>, border: Border) -> Self {
        let (plans, stashes, carries, prepared) = Default::default();
        Self {
            program,
            border,
            plans,
            stashes,
            carries,
            postponed: 0,
            prepared,
            prepared_for: None,
        }
    }

    fn plan(&mut self, device: &Device, microbatch: &Microbatch, passes: Passes) -> Arc<Plan> {
        let dims = microbatch.dims;
        if self.plans.len() == MAX_PLANS && !self.plans.contains_key(&(dims, passes)) {
            self.plans.clear();
        }
        if self.stashes.len() <= microbatch.slot {
            self.stashes.resize_with(microbatch.slot + 1, Tensor::default);
        }
        let plan =
            || Arc::new(Plan::new(&self.program, &self.border, dims, passes, device.is_cpu()));
        self.plans.entry((dims, passes)).or_insert_with(plan).clone()
    }

    fn run(&mut self, context: &mut Context, action: Action) -> Result<(), SectionError> {
        let Action { routine, microbatch, sends, sums, carry, is_last } = action;
        reserve(context.device, context.scratch, routine.scratch_bytes)?;
        for (tensor, (dtype, shape)) in sends.iter_mut().zip(&routine.sends) {
            context.device.resize(tensor, *dtype, shape)?;
        }
        let (stash, carry) = (Span::write(&mut self.stashes[microbatch.slot]), Span::write(carry));
        let (prepared, sums, sends) =
            (Span::write(&mut self.prepared), Span::write(sums), Spans::new(sends));
        for launch in &routine.launches {
            let scratch = Span::write(context.scratch);
            let Parameters { values, gradients, rows } = &mut *context.weights;
            let span = |place: Place| match place {
                Place::Input(port) => Span::read(&microbatch.inputs[port]),
                Place::Gradient(port) => Span::read(&microbatch.gradients[port]),
                Place::Send(port) => sends.get(port),
                Place::Weight(index) => Span::read(&values[index]),
                Place::Rows(index) => Span::read(&rows[index]),
                Place::Seed(term) => Span::read(context.seeds).slice(term..term + 1),
                Place::Sum(term) => sums.slice(term..term + 1),
                Place::Scratch(region) => within(scratch, region),
                Place::Stash(region) => within(stash, region),
                Place::Carry(region) => within(carry, region),
                Place::Prepared(region) => within(prepared, region),
                Place::Accumulator(..) => unreachable!("accumulators are only written"),
            };
            let inputs: SmallVec<[Span; 4]> = launch.inputs.iter().copied().map(span).collect();
            // Only the last output can be an accumulator.
            let (&last, others) = launch.outputs.split_last().expect("a launch has an output");
            let mut outputs: SmallVec<[Span; 4]> = others.iter().copied().map(span).collect();
            outputs.push(match last {
                Place::Accumulator(index, usage) => Span::write(&mut gradients[index][usage]),
                place => span(place),
            });
            if let Some(at) = launch.kernel.indices() {
                let (program, value, indices) =
                    (self.program.clone(), launch.value, inputs[at].count());
                let (first, samples) = (microbatch.first_sample, microbatch.dims.batch);
                let explain = move |stray| {
                    let (Stray::Label { position, .. } | Stray::Row { position, .. }) = stray;
                    let sample = first + position * samples / indices;
                    format!("`{}` of sample {sample}: {stray}", program[value].name)
                };
                context.device.launch_explaining(&launch.kernel, &inputs, &outputs, explain)?;
            } else {
                context.device.launch(&launch.kernel, &inputs, &outputs)?;
            }
            drop((inputs, outputs));
            for &parameter in launch.finishes.iter().filter(|_| is_last) {
                context.finished_with(parameter)?;
            }
        }
        Ok(())
    }

    /// Runs a routine that reports no sums.
    fn run_quietly(
        &mut self,
        context: &mut Context,
        routine: &Routine,
        microbatch: &Microbatch,
        sends: &mut [Tensor],
        carry: &mut Tensor,
        is_last: bool,
    ) -> Result<(), SectionError> {
        let sums = &mut Tensor::default();
        self.run(context, Action { routine, microbatch, sends, sums, carry, is_last })
    }
}

fn within(arena: Span, region: Region) -> Span {
    arena.region(region.offset, region.dtype, region.len)
}

impl Section for Lowered {
    fn signature(&self) -> &Signature {
        &self.border.signature
    }

    fn forward(
        &mut self,
        context: &mut Context,
        microbatch: &Microbatch,
        sends: &mut [Tensor],
        sums: &mut Tensor,
    ) -> Result<(), SectionError> {
        let named = |name| self.program.values().find(|own| own.1.name == name).map(|own| own.0);
        let fetch = context.fetch.take().and_then(|(name, to)| Some((named(name)?, to)));
        let passes = match &fetch {
            Some((value, _)) => Passes::Fetch(*value),
            None if context.training => Passes::Whole,
            None => Passes::Evaluate,
        };
        let plan = self.plan(context.device, microbatch, passes);
        let carry = &mut Tensor::default();
        let purpose = Some((context.version, fetch.as_ref().map(|own| own.0)));
        if self.prepared_for != purpose {
            reserve(context.device, &mut self.prepared, plan.prepared_bytes)?;
            self.run_quietly(context, &plan.prepare, microbatch, &mut [], carry, false)?;
            self.prepared_for = purpose;
        }
        reserve(context.device, &mut self.stashes[microbatch.slot], plan.stash_bytes)?;
        let mut run = |sends: &mut [Tensor]| {
            let routine = &plan.forward;
            self.run(context, Action { routine, microbatch, sends, sums, carry, is_last: true })
        };
        let Some((_, fetched)) = fetch else { return run(sends) };
        let mut all = Vec::from_iter(sends.iter_mut().chain([fetched]));
        let mut needed = Vec::from_iter(plan.ports.iter().map(|&port| mem::take(all[port])));
        let result = run(&mut needed);
        plan.ports.iter().zip(needed).for_each(|(&port, tensor)| *all[port] = tensor);
        result
    }

    fn backward(
        &mut self,
        context: &mut Context,
        microbatch: &Microbatch,
        sends: &mut [Tensor],
    ) -> Result<(), SectionError> {
        let plan = self.plan(context.device, microbatch, Passes::Whole);
        self.run_quietly(context, &plan.backward, microbatch, sends, &mut Tensor::default(), true)
    }

    fn backward_input(
        &mut self,
        context: &mut Context,
        microbatch: &Microbatch,
        sends: &mut [Tensor],
    ) -> Result<(), SectionError> {
        let plan = self.plan(context.device, microbatch, Passes::Split);
        let mut carry = self.carries.remove(self.postponed).unwrap_or_default();
        reserve(context.device, &mut carry, plan.carry_bytes)?;
        self.run_quietly(context, &plan.backward_input, microbatch, sends, &mut carry, true)?;
        self.carries.insert(self.postponed, carry);
        self.postponed += 1;
        Ok(())
    }

    fn backward_weights(
        &mut self,
        context: &mut Context,
        microbatches: &[Microbatch],
    ) -> Result<(), SectionError> {
        for (index, microbatch) in microbatches.iter().enumerate() {
            let (plan, is_last) = (
                self.plan(context.device, microbatch, Passes::Split),
                index + 1 == microbatches.len(),
            );
            let mut carry = self.carries.pop_front().expect("W follows I");
            let routine = &plan.backward_weights;
            self.run_quietly(context, routine, microbatch, &mut [], &mut carry, is_last)?;
            self.carries.push_back(carry);
            self.postponed -= 1;
        }
        Ok(())
    }
}
