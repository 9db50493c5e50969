//! Decisions about the whole model: the global norm, clipping, and skipping after an overflow.
//!
//! Each actor measures its replica's piece of the parameters that it owns. Stage 0, which finishes
//! last anyway, gathers its replica's norms, merges them with the other replicas' and hands the
//! whole list back. Every actor then adds the same list in the same order, and so decides alike.

use super::{Bucket, Call, Decision, Owned, Replicas, Scaler, Share, Tallies};
use crate::error::Halt;
use crate::link::{Contents, Port};
use std::mem;
use std::time::Duration;
use sternwheel_kernels::{DType, Kernel, Span, Tensor, host_copy};
use sternwheel_stages::{Tally, UpdatePlan};

pub struct GlobalNorm {
    clip_norm: Option<f64>,
    pub scaler: Option<Scaler>,
    pub tallies: Option<Tallies>,
    replica: Share,
    /// By position in the update plan and then by replica; zero where another actor measures. Any
    /// tallies follow.
    norms: Tensor,
    /// This stage's tally, and what the gradients are divided by, on the device.
    tally: Tensor,
    divisor: Tensor,
    parameters: usize,
    /// On stage 0 every other stage; elsewhere stage 0.
    peers: Vec<Port>,
    /// Whether this is stage 0, which alone merges with the other replicas.
    pub is_hub: bool,
}

impl GlobalNorm {
    pub fn is_needed(plan: &UpdatePlan) -> bool {
        plan.clip_norm.is_some() || plan.loss_scaling.is_some() || plan.has_tally()
    }

    /// `None` if the plan has nothing to decide.
    pub fn new(plan: &UpdatePlan, replica: Share, peers: Vec<Port>, is_hub: bool) -> Option<Self> {
        Self::is_needed(plan).then(|| Self {
            clip_norm: plan.clip_norm,
            scaler: plan.loss_scaling.map(Scaler::new),
            tallies: plan.has_tally().then(|| Tallies::new(plan)),
            replica,
            norms: Tensor::default(),
            tally: Tensor::default(),
            divisor: Tensor::default(),
            parameters: plan.parameters.len(),
            peers,
            is_hub,
        })
    }

    fn norm_count(&self) -> usize {
        self.parameters * self.replica.count
    }

    pub fn begin(&mut self, call: &mut Call) -> Result<(), Halt> {
        let tallies = self.tallies.as_ref().map_or(0, |tallies| tallies.len(self.replica.count));
        let len = self.norm_count() + tallies;
        call.device.resize(&mut self.norms, DType::F32, &[len])?;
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

    /// The loss scale, times any count that came late.
    fn divisor(&self) -> f64 {
        let count = self.tallies.as_ref().map_or(1.0, |tallies| tallies.total.count);
        f64::from(self.loss_scale().unwrap_or(1.0)) * count
    }

    fn is_abandoned(&self) -> bool {
        self.tallies.as_ref().is_some_and(|tallies| tallies.total.is_abandoned)
    }

    /// Whether the step changes nothing, whatever its gradients are.
    fn is_void(&self) -> bool {
        self.is_abandoned() || self.divisor() == 0.0
    }

    /// Finds, on the device, what to multiply the gradients by. This is the step's one barrier.
    ///
    /// Only with a tally does it wait for the device. It returns the time that such a wait counted.
    pub fn decide<'a>(
        &mut self,
        call: &mut Call,
        replicas: Option<&mut Box<dyn Replicas>>,
        tally: Option<Tally>,
        mut factors: impl Iterator<Item = Span<'a>>,
    ) -> Result<Duration, Halt> {
        let (count, len, mut busy) = (self.norm_count(), self.norms.len(), Duration::ZERO);
        if let Some((tallies, tally)) = self.tallies.as_ref().zip(tally) {
            call.upload(&tallies.encode(&tally, self.replica), &mut self.tally)?;
            call.copy(Span::read(&self.tally), Span::write(&mut self.norms).slice(count..len))?;
        }
        self.share_norms(call, replicas)?;
        call.device.download(&mut self.norms)?;
        if let Some(tallies) = &mut self.tallies {
            busy = call.device.wait()?;
            tallies.decode(&host_copy(&self.norms)[count..]);
        }
        let divisor = if self.is_void() { f32::NAN } else { self.divisor() as f32 };
        call.upload(&[divisor], &mut self.divisor)?;
        let kernel = Kernel::GradientFactor { clip_norm: self.clip_norm };
        let inputs = [Span::read(&self.norms).slice(0..count), Span::read(&self.divisor)];
        factors.try_for_each(|factor| call.launch(&kernel, &inputs, &[factor])).map(|()| busy)
    }

    /// Once the device has been waited for, says what it decided and moves the loss scale on. If an
    /// overflow ends the job, the actor that measured it says what is not finite.
    pub fn conclude<'a>(
        &mut self,
        mut members: impl Iterator<Item = &'a mut Owned>,
    ) -> (Decision, Option<String>) {
        let norms = &host_copy::<f32>(&self.norms)[..self.norm_count()];
        // An overflow spreads toward the input, so the last one in program order is nearest its cause.
        let overflow = norms.iter().rposition(|norm| !norm.is_finite());
        let squares: f64 = norms.iter().map(|&norm| f64::from(norm).powi(2)).sum();
        let decision = Decision {
            gradient_norm: Some(squares.sqrt() / self.divisor()),
            loss_scale: self.loss_scale(),
            skipped: overflow.is_some() || self.is_void(),
            is_abandoned: self.is_abandoned(),
        };
        if self.is_void() {
            return (decision, None);
        }
        self.tallies.iter_mut().filter(|_| !decision.skipped).for_each(Tallies::record_update);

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
        (decision, fault)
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
