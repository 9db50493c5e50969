//! Decisions about the whole model: the global norm, clipping, and skipping after an overflow.
//!
//! Each actor measures its replica's piece of the parameters that it owns. Stage 0, which finishes
//! last anyway, gathers its replica's norms, merges them with the other replicas' and hands the
//! whole list back. Every actor then adds the same list in the same order, and so decides alike.

use super::{Bucket, Call, Decision, Owned, Replicas, Scaler, Share};
use crate::error::Halt;
use crate::link::{Contents, Port};
use std::mem;
use sternwheel_kernels::{DType, Kernel, Span, Tensor, host_copy};
use sternwheel_stages::UpdatePlan;

pub struct GlobalNorm {
    clip_norm: Option<f64>,
    pub scaler: Option<Scaler>,
    replica: Share,
    /// By position in the update plan and then by replica; zero where another actor measures.
    norms: Tensor,
    parameters: usize,
    /// On stage 0 every other stage; elsewhere stage 0.
    peers: Vec<Port>,
    /// Whether this is stage 0, which alone merges with the other replicas.
    pub is_hub: bool,
}

impl GlobalNorm {
    pub fn is_needed(plan: &UpdatePlan) -> bool {
        plan.clip_norm.is_some() || plan.loss_scaling.is_some()
    }

    /// `None` if the plan has nothing to decide.
    pub fn new(plan: &UpdatePlan, replica: Share, peers: Vec<Port>, is_hub: bool) -> Option<Self> {
        let (clip_norm, scaler) = (plan.clip_norm, plan.loss_scaling.map(Scaler::new));
        Self::is_needed(plan).then(|| {
            let (norms, parameters) = (Tensor::default(), plan.parameters.len());
            Self { clip_norm, scaler, replica, norms, parameters, peers, is_hub }
        })
    }

    pub fn begin(&mut self, call: &mut Call) -> Result<(), Halt> {
        call.device.resize(&mut self.norms, DType::F32, &[self.parameters, self.replica.count])?;
        call.clear(Span::write(&mut self.norms))
    }

    pub fn loss_scale(&self) -> Option<f32> {
        self.scaler.as_ref().map(|scaler| scaler.state.scale)
    }

    pub fn measure(
        &mut self,
        call: &mut Call,
        members: &[Owned],
        bucket: &Bucket,
    ) -> Result<(), Halt> {
        for (member, parameter) in members.iter().zip(bucket) {
            let gradient = Span::read(member.total(parameter))
                .slice(member.piece(parameter, self.replica).gradient);
            let at = self.place_of(member);
            call.launch(
                &Kernel::Norm,
                &[gradient],
                &[Span::write(&mut self.norms).slice(at..at + 1)],
            )?;
        }
        Ok(())
    }

    /// Finds, on the device, what to multiply the gradients by. This is the step's one barrier.
    pub fn decide(
        &mut self,
        call: &mut Call,
        replicas: Option<&mut Box<dyn Replicas>>,
        loss_scale: Span,
        factor: Span,
    ) -> Result<(), Halt> {
        self.share_norms(call, replicas)?;
        let kernel = Kernel::GradientFactor { clip_norm: self.clip_norm };
        call.launch(&kernel, &[Span::read(&self.norms), loss_scale], &[factor])?;
        Ok(call.device.download(&mut self.norms)?)
    }

    /// Once the device has been waited for, says what it decided and moves the loss scale on. If an
    /// overflow ends the job, the actor that measured it says what is not finite.
    pub fn conclude<'a>(
        &mut self,
        mut members: impl Iterator<Item = &'a mut Owned>,
    ) -> (Decision, Option<String>) {
        let norms = host_copy::<f32>(&self.norms);
        // An overflow spreads toward the input, so the last one in program order is nearest its cause.
        let overflow = norms.iter().rposition(|norm| !norm.is_finite());
        let squares: f64 = norms.iter().map(|&norm| f64::from(norm).powi(2)).sum();
        let loss_scale = self.loss_scale();
        let norm = squares.sqrt() / f64::from(loss_scale.unwrap_or(1.0));

        let reason_to_stop = match &mut self.scaler {
            Some(scaler) => {
                scaler.record(overflow.is_some());
                scaler.despair().map(|despair| despair + " ")
            }
            None => Some(String::new()),
        };
        let fault = overflow.zip(reason_to_stop).and_then(|(at, reason)| {
            let culprit = members.find(|member| self.place_of(member) == at)?;
            Some(format!("{reason}the gradient of `{}`", culprit.plan.name))
        });
        (Decision { gradient_norm: Some(norm), loss_scale, skipped: overflow.is_some() }, fault)
    }

    fn place_of(&self, member: &Owned) -> usize {
        member.number * self.replica.count + self.replica.index
    }

    fn share_norms(
        &mut self,
        call: &mut Call,
        replicas: Option<&mut Box<dyn Replicas>>,
    ) -> Result<(), Halt> {
        if !self.is_hub {
            self.peers[0].send(call, mem::take(&mut self.norms), Contents::All)?;
            self.norms = self.peers[0].receive(call)?;
            return Ok(());
        }

        let theirs =
            self.peers.iter().map(|peer| peer.receive(call)).collect::<Result<Vec<_>, _>>()?;
        for norms in &theirs {
            call.add(Span::read(norms), Span::write(&mut self.norms))?;
        }
        replicas.map_or(Ok(()), |replicas| replicas.merge(call, &mut self.norms))?;
        for (peer, mut norms) in self.peers.iter().zip(theirs) {
            call.copy(Span::read(&self.norms), Span::write(&mut norms))?;
            peer.send(call, norms, Contents::All)?;
        }
        Ok(())
    }
}
