//! The [`Section`] that runs a piece of a program.

use super::border::Border;
use super::place::{Place, Region};
use super::plan::{Passes, Plan, Routine};
use crate::{Acted, Context, Dims, Microbatch, Parameters, Program, Section, Signature, ValueId};
use smallvec::SmallVec;
use std::collections::{HashMap, VecDeque};
use std::mem;
use std::sync::Arc;
use sternwheel_kernels::{Device, Span, Spans, Stray, Tensor};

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

    /// Only an action's last routine may report parameters as finished.
    fn run(
        &mut self,
        context: &mut Context,
        microbatch: &Microbatch,
        routine: &Routine,
        carry: &mut Tensor,
        is_last: bool,
    ) -> Acted {
        context.device.make_room(context.scratch, routine.scratch_bytes)?;
        for (tensor, (dtype, shape)) in context.sends.iter_mut().zip(&routine.sends) {
            context.device.resize(tensor, *dtype, shape)?;
        }
        let (stash, carry) = (Span::write(&mut self.stashes[microbatch.slot]), Span::write(carry));
        let prepared = Span::write(&mut self.prepared);
        for launch in &routine.launches {
            let (scratch, sums) = (Span::write(context.scratch), Span::write(context.sums));
            let sends = Spans::new(context.sends);
            let Parameters { values, gradients, rows, .. } = &mut *context.weights;
            let values = Spans::new(values);
            let span = |place: Place| match place {
                Place::Input(port) => Span::read(&microbatch.inputs[port]),
                Place::Gradient(port) => Span::read(&microbatch.gradients[port]),
                Place::Send(port) => sends.get(port),
                Place::Weight(index) => values.get(index),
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
}

fn within(arena: Span, region: Region) -> Span {
    arena.region(region.offset, region.dtype, region.len)
}

impl Section for Lowered {
    fn signature(&self) -> &Signature {
        &self.border.signature
    }

    fn forward(&mut self, context: &mut Context, microbatch: &Microbatch) -> Acted {
        let named =
            |name| self.program.values().find(|pair| pair.1.name == name).map(|pair| pair.0);
        let fetch = context.fetch.take().and_then(|(name, to)| Some((named(name)?, to)));
        let passes = match &fetch {
            Some((value, _)) => Passes::Fetch(*value),
            None if context.training => Passes::Whole,
            None => Passes::Evaluate,
        };
        let plan = self.plan(context.device, microbatch, passes);
        let carry = &mut Tensor::default();
        let purpose = Some((context.version, fetch.as_ref().map(|pair| pair.0)));
        if self.prepared_for != purpose {
            context.device.make_room(&mut self.prepared, plan.prepared_bytes)?;
            self.run(context, microbatch, &plan.prepare, carry, false)?;
            self.prepared_for = purpose;
        }
        context.device.make_room(&mut self.stashes[microbatch.slot], plan.stash_bytes)?;
        let Some((_, fetched)) = fetch else {
            return self.run(context, microbatch, &plan.forward, carry, true);
        };
        let mut all = Vec::from_iter(mem::take(&mut context.sends).iter_mut().chain([fetched]));
        let mut needed = Vec::from_iter(plan.ports.iter().map(|&port| mem::take(all[port])));
        let context = &mut Context { sends: &mut needed, ..context.reborrow() };
        let result = self.run(context, microbatch, &plan.forward, carry, true);
        plan.ports.iter().zip(needed).for_each(|(&port, tensor)| *all[port] = tensor);
        result
    }

    fn backward(&mut self, context: &mut Context, microbatch: &Microbatch) -> Acted {
        let plan = self.plan(context.device, microbatch, Passes::Whole);
        self.run(context, microbatch, &plan.backward, &mut Tensor::default(), true)
    }

    fn backward_input(&mut self, context: &mut Context, microbatch: &Microbatch) -> Acted {
        let plan = self.plan(context.device, microbatch, Passes::Split);
        let mut carry = self.carries.remove(self.postponed).unwrap_or_default();
        context.device.make_room(&mut carry, plan.carry_bytes)?;
        self.run(context, microbatch, &plan.backward_input, &mut carry, true)?;
        self.carries.insert(self.postponed, carry);
        self.postponed += 1;
        Ok(())
    }

    fn backward_weights(&mut self, context: &mut Context, microbatches: &[Microbatch]) -> Acted {
        for (index, microbatch) in microbatches.iter().enumerate() {
            let plan = self.plan(context.device, microbatch, Passes::Split);
            let is_last = index + 1 == microbatches.len();
            let mut carry = self.carries.pop_front().expect("W follows I");
            self.run(context, microbatch, &plan.backward_weights, &mut carry, is_last)?;
            self.carries.push_back(carry);
            self.postponed -= 1;
        }
        Ok(())
    }
}
