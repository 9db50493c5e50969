//! A gradient actor's work with no pipeline around it, for callers that compute their own
//! gradients. It runs on the caller's thread.

use crate::actors::feeder::{Rates, distinct_ids};
use crate::actors::gradient::{
    Bucket, BucketRole, BucketSource, Decision, GlobalNorm, GradientActor, Owned, Share,
};
use crate::error::{Halt, Role};
use crate::link::{Call, Tag};
use crate::watch::Watch;
use crate::{Actor, Error, Gradient, fit_gradient};
use std::collections::BTreeMap;
use std::mem;
use sternwheel_kernels::{DType, Device, Kernel, RowMove, Rows, Span, Tensor};
use sternwheel_stages::{Optimizer, Parameter, ParameterSpec, Rate, Reduction, UpdatePlan, Usage};

/// Weights with their optimizer state.
pub struct StandaloneOptimizer {
    actor: GradientActor,
    device: Device,
    watch: Watch,
    /// Ascending, as are the parameters.
    names: Vec<String>,
    parameters: Bucket,
    rate: Rate,
    steps: u64,
}

impl BucketSource for Bucket {
    fn take(&mut self, _: &mut Device, _: usize) -> Result<Bucket, Halt> {
        Ok(mem::take(self))
    }

    fn give_back(&mut self, _: &mut Device, _: usize, bucket: Bucket) -> Result<(), Halt> {
        *self = bucket;
        Ok(())
    }
}

impl StandaloneOptimizer {
    /// Takes weights of floats.
    pub fn new(weights: BTreeMap<String, Tensor>, optimizer: &Optimizer) -> Result<Self, Error> {
        let spec = |(name, value): (&String, &Tensor)| ParameterSpec {
            name: name.clone(),
            dtype: value.dtype(),
            shape: value.shape().into(),
            uses: vec![Usage::Dense],
        };
        let specs: Vec<_> = weights.iter().map(spec).collect();
        let plan = UpdatePlan::for_parameters(&specs, optimizer, Reduction::None, None);
        let mut device = Device::cpu(1).map_err(Error::start)?;
        let (mut members, mut names, mut parameters) = (Vec::new(), Vec::new(), Vec::new());
        for (number, (name, value)) in weights.into_iter().enumerate() {
            let member = Owned::new(
                &mut device,
                number,
                plan.parameters[number].clone(),
                &specs[number],
                Vec::new(),
                Share::WHOLE,
            );
            members.push(member.map_err(Error::start)?);
            if plan.parameters[number].has_master {
                members[number]
                    .set_master(&mut device, &value.cast(DType::F32))
                    .map_err(Error::start)?;
            }
            names.push(name);
            parameters.push(Parameter {
                value,
                gradients: vec![Tensor::default()],
                rows: Tensor::default(),
            });
        }
        Ok(Self {
            actor: GradientActor::new(
                vec![BucketRole::Owner(members)],
                None,
                GlobalNorm::new(&plan, Share::WHOLE, Vec::new(), true),
            ),
            device,
            watch: Watch::default(),
            names,
            parameters,
            rate: plan.rate,
            steps: 0,
        })
    }

    fn members(&self) -> &[Owned] {
        let BucketRole::Owner(members) = &self.actor.roles[0] else {
            unreachable!("it owns them all")
        };
        members
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.names.binary_search_by(|known| known.as_str().cmp(name)).ok()
    }

    /// One weight, in its own type.
    pub fn weight(&self, name: &str) -> Option<&Tensor> {
        Some(&self.parameters[self.position(name)?].value)
    }

    /// The rule's state for one weight, flat.
    pub fn state(&self, name: &str) -> Option<&[Tensor]> {
        Some(&self.members()[self.position(name)?].state)
    }

    /// A copy of every weight in `f32`, from its master if it has one.
    pub fn weights(&self) -> BTreeMap<String, Tensor> {
        let copy = |(member, parameter): (&Owned, &Parameter)| {
            let mut copy =
                member.master.clone().unwrap_or_else(|| parameter.value.cast(DType::F32));
            copy.resize(DType::F32, parameter.value.shape()).expect("it has that many elements");
            (member.plan.name.clone(), copy)
        };
        self.members().iter().zip(&self.parameters).map(copy).collect()
    }

    /// What the next step's loss must be multiplied by.
    pub fn loss_scale(&self) -> f32 {
        self.actor.loss_scale()
    }

    /// Takes one gradient for each weight. Returns the step's number and rate, and the decision.
    pub fn step(&mut self, gradients: &[(&str, Gradient)]) -> Result<(u64, f64, Decision), Error> {
        let gradients = self.check(gradients).map_err(Error::Batch)?;
        let (step, rate) = (self.steps + 1, self.rate.after(self.steps));
        let tag = Tag { round: step, microbatch: None };
        let call = &mut Call { watch: &self.watch, device: &mut self.device, tag };
        let rates = Rates { usual: rate, ..Rates::default() };
        let mut run = || {
            let BucketRole::Owner(members) = &mut self.actor.roles[0] else {
                unreachable!("it owns them all")
            };
            for ((member, parameter), gradient) in
                members.iter_mut().zip(&mut self.parameters).zip(&gradients)
            {
                member.uses[0] = load(call.device, parameter, *gradient)?;
            }
            let mut update = self.actor.step(call, &rates, &mut self.parameters)?;
            update.fault.take().map_or(Ok(update), |what| Err(Halt::NonFinite(what)))
        };
        let actor = Actor { stage: 0, replica: None, role: Role::Stage };
        let update = run()
            .map_err(|halt| halt.into_error(step, actor).expect("nothing else can stop it"))?;
        self.steps = step;
        Ok((step, rate, update.decision))
    }

    /// The gradients in the weights' order, if they are exactly what the weights need.
    fn check<'a>(&self, given: &[(&str, Gradient<'a>)]) -> Result<Vec<Gradient<'a>>, String> {
        let mut gradients = vec![None; self.names.len()];
        for &(name, gradient) in given {
            let position = self
                .position(name)
                .ok_or_else(|| format!("no weight `{name}` is being trained"))?;
            fit_gradient(name, gradient, self.parameters[position].value.shape())?;
            if gradients[position].replace(gradient).is_some() {
                return Err(format!("`{name}` has two gradients"));
            }
        }
        let present = |(gradient, name): (Option<_>, _)| {
            gradient.ok_or_else(|| format!("`{name}` has no gradient"))
        };
        gradients.into_iter().zip(&self.names).map(present).collect()
    }
}

/// Puts a gradient in the parameter's accumulator, summing repeated rows.
fn load(device: &mut Device, parameter: &mut Parameter, gradient: Gradient) -> Result<Usage, Halt> {
    let total = &mut parameter.gradients[0];
    let (ids, values) = match gradient {
        Gradient::Rows(ids, values) => (ids, values),
        Gradient::Dense(values) => {
            total.resize(DType::F32, values.shape())?;
            device.launch(&Kernel::Cast, &[Span::read(values)], &[Span::write(total)])?;
            return Ok(Usage::Dense);
        }
    };
    let (height, ids) = (parameter.value.shape()[0], Tensor::new(&[ids.len()], ids)?);
    let width = parameter.value.len() / height;
    distinct_ids(&[&ids], height, &mut parameter.rows)?;
    total.resize(DType::F32, &[parameter.rows.len(), width])?;
    let sum = Kernel::Rows(RowMove { to: Rows::Listed, ..RowMove::scatter(width) });
    device.launch(&sum, &[values, &ids, &parameter.rows].map(Span::read), &[Span::write(total)])?;
    Ok(Usage::Sparse)
}
