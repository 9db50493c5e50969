//! The [`Section`] that runs a piece of a program.

use super::border::Border;
use super::place::{Place, Region};
use super::plan::{Launch, Passes, Plan, Routine};
use crate::{Acted, Context, Dims, Microbatch, Parameters, Program, Section, Signature, ValueId};
use smallvec::SmallVec;
use std::borrow::Cow;
use std::collections::{HashMap, VecDeque};
use std::mem;
use std::sync::Arc;
use sternwheel_kernels::{self as kernels, Device, Span, Spans, Stray, Tensor};

/// Plans are small and quick to make; this only bounds their memory under ever-changing shapes.
const MAX_PLANS: usize = 64;

pub struct Lowered {
    program: Arc<Program>,
    border: Border,
    plans: HashMap<(Dims, Passes), Arc<Plan>>,
    /// For each number of samples, in training and else: each slot's longest sequence so far.
    longest: HashMap<(usize, bool), Vec<usize>>,
    /// For each slot, what F keeps for the backward pass, and the size that that is laid out for.
    stashes: Vec<(Tensor, Dims)>,
    /// What I keeps for W: first those in use, oldest first, and then the spare ones.
    carries: VecDeque<Tensor>,
    postponed: usize,
    prepared: Tensor,
    /// The weights' version, and any value whose fetch prepared only a part.
    prepared_for: Option<(u64, Option<ValueId>)>,
}

impl Lowered {
    pub fn new(program: Arc<Program>, border: Border) -> Self {
        let (plans, longest, stashes, carries, prepared) = Default::default();
        Self {
            program,
            border,
            plans,
            longest,
            stashes,
            carries,
            postponed: 0,
            prepared,
            prepared_for: None,
        }
    }

    /// The size to plan for. A plan serves shorter sequences too, so a slot keeps to that of its longest. Lengths are
    /// rounded up by at most an eighth, for slots to share plans, but not past the longest of all.
    fn room_for(&mut self, Microbatch { dims, slot, .. }: &Microbatch, trains: bool) -> Dims {
        let longest = self.longest.entry((dims.batch, trains)).or_default();
        longest.resize(longest.len().max(slot + 1), 0);
        if longest[*slot] < dims.sequence {
            let most = longest.iter().fold(dims.sequence, |most, &other| most.max(other));
            longest[*slot] = most
                .min(dims.sequence.next_multiple_of(1 << dims.sequence.ilog2().saturating_sub(3)));
        }
        Dims { sequence: longest[*slot], ..*dims }
    }

    fn plan(&mut self, device: &Device, microbatch: &Microbatch, passes: Passes) -> Arc<Plan> {
        let dims = self.stashes[microbatch.slot].1;
        if self.plans.len() == MAX_PLANS && !self.plans.contains_key(&(dims, passes)) {
            self.plans.clear();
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
        let (program, dims) = (&self.program, microbatch.dims);
        context.device.make_room(context.scratch, routine.scratch_bytes)?;
        for (tensor, &value) in context.sends.iter_mut().zip(&routine.sends) {
            context.device.resize(
                tensor,
                program[value].ty.dtype,
                &dims.shape(&program[value].ty.dims),
            )?;
        }
        let (stash, planned) = &mut self.stashes[microbatch.slot];
        let is_as_planned = *planned == dims && microbatch.packed.is_none();
        let (stash, carry, prepared) =
            (Span::write(stash), Span::write(carry), Span::write(&mut self.prepared));
        for group in routine.launches.chunk_by(|first, _| first.fusion.is_some()) {
            let (scratch, sums) = (Span::write(context.scratch), Span::write(context.sums));
            let sends = Spans::new(context.sends);
            let Parameters { values, gradients, rows, .. } = &mut *context.weights;
            let values = Spans::new(values);
            let len = |own: Region| {
                if is_as_planned { own.len } else { dims.count(&program[own.value].ty.dims) }
            };
            let span = |place: Place| match place {
                Place::Input(port) => Span::read(&microbatch.inputs[port]),
                Place::Gradient(port) => Span::read(&microbatch.gradients[port]),
                Place::Send(port) => sends.get(port),
                Place::Weight(index) => values.get(index),
                Place::Rows(index) => Span::read(&rows[index]),
                Place::Seed(term) => Span::read(context.seeds).slice(term..term + 1),
                Place::Sum(term) => sums.slice(term..term + 1),
                Place::Scratch(own) => scratch.region(own.offset, own.dtype, len(own)),
                Place::Stash(own) => stash.region(own.offset, own.dtype, len(own)),
                Place::Carry(own) => carry.region(own.offset, own.dtype, len(own)),
                Place::Prepared(own) => prepared.region(own.offset, own.dtype, own.len),
                Place::Accumulator(..) => unreachable!("accumulators are only written"),
            };
            // They are taken out for the while, since a fused run may add to three.
            let accumulators = || group.iter().filter_map(Launch::accumulator);
            let mut taken = SmallVec::<[Tensor; 3]>::from_iter(
                accumulators().map(|(index, usage)| mem::take(&mut gradients[index][usage])),
            );
            let mut lent = taken.iter_mut();
            let mut operands = |launch: &Launch| {
                let output = |&place: &Place| match place {
                    Place::Accumulator(..) => Span::write(lent.next().expect("it was taken")),
                    place => span(place),
                };
                let inputs =
                    SmallVec::<[Span; 4]>::from_iter(launch.inputs.iter().copied().map(span));
                (inputs, SmallVec::<[Span; 4]>::from_iter(launch.outputs.iter().map(output)))
            };
            let samples = || microbatch.packed.as_ref().map(|packed| packed.samples.clone());
            let kernel = |at: usize| match is_as_planned {
                true => Cow::Borrowed(&group[at].kernel),
                false => Cow::Owned(group[at].kernel_for(program, dims, samples())),
            };
            let explain = |at: usize| {
                let Launch { kernel, inputs, value, .. } = &group[at];
                let indices = span(inputs[kernel.indices().expect("it has some")]);
                explainer(program.clone(), *value, microbatch, indices.count())
            };
            let done = if let Some(fusion) = group[0].fusion {
                let launch = |at: usize| {
                    let (inputs, outputs) = operands(&group[at]);
                    kernels::Launch::new(kernel(at).into_owned(), &inputs, &outputs)
                };
                let launches = SmallVec::<[_; 5]>::from_iter((0..group.len()).map(launch));
                context.device.launch_fused(fusion, &launches, explain)
            } else {
                let (kernel, (inputs, outputs)) = (kernel(0), operands(&group[0]));
                match kernel.indices() {
                    Some(_) => {
                        context.device.launch_explaining(&kernel, &inputs, &outputs, explain(0))
                    }
                    None => context.device.launch(&kernel, &inputs, &outputs),
                }
            };
            accumulators()
                .zip(taken)
                .for_each(|((index, usage), own)| gradients[index][usage] = own);
            done?;
            for &parameter in group.iter().flat_map(|launch| &launch.finishes).filter(|_| is_last) {
                context.finished_with(parameter)?;
            }
        }
        Ok(())
    }
}

/// Names the sample that has a stray among a launch's indices.
fn explainer(
    program: Arc<Program>,
    value: ValueId,
    microbatch: &Microbatch,
    indices: usize,
) -> impl FnOnce(Stray) -> String + use<> {
    let (first, dims, packed) =
        (microbatch.first_sample, microbatch.dims, microbatch.packed.clone());
    move |stray| {
        let (Stray::Label { position, .. } | Stray::Row { position, .. }) = stray;
        let sample = packed.map_or(first + position * dims.batch / indices, |packed| {
            packed.places[packed.samples.locate(position * dims.sequence / indices)[0]]
        });
        format!("`{}` of sample {sample}: {stray}", program[value].name)
    }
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
        if self.stashes.len() <= microbatch.slot {
            self.stashes.resize_with(microbatch.slot + 1, Default::default);
        }
        self.stashes[microbatch.slot].1 = self.room_for(microbatch, context.training);
        let plan = self.plan(context.device, microbatch, passes);
        let carry = &mut Tensor::default();
        let purpose = Some((context.version, fetch.as_ref().map(|pair| pair.0)));
        if self.prepared_for != purpose {
            context.device.make_room(&mut self.prepared, plan.prepared_bytes)?;
            self.run(context, microbatch, &plan.prepare, carry, false)?;
            self.prepared_for = purpose;
        }
        context.device.make_room(&mut self.stashes[microbatch.slot].0, plan.stash_bytes)?;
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
