//! What an actor brings to each send, receive and launch.

use super::Tag;
use crate::error::Halt;
use crate::journal::Activity;
use crate::watch::Watch;
use sternwheel_kernels::{DType, Device, Kernel, Shape, Span, Store, Tensor};

/// An actor at work on one microbatch, or on one update.
pub struct Call<'a> {
    pub watch: &'a Watch,
    pub device: &'a mut Device,
    /// Of the messages that it sends and expects.
    pub tag: Tag,
}

impl<'a> Call<'a> {
    /// For work that belongs to no round.
    pub fn untagged(watch: &'a Watch, device: &'a mut Device) -> Self {
        Self { watch, device, tag: Tag::default() }
    }

    pub fn launch(
        &mut self,
        kernel: &Kernel,
        inputs: &[Span],
        outputs: &[Span],
    ) -> Result<(), Halt> {
        Ok(self.device.launch(kernel, inputs, outputs)?)
    }

    /// It also converts.
    pub fn copy(&mut self, from: Span, to: Span) -> Result<(), Halt> {
        self.launch(&Kernel::Cast, &[from], &[to])
    }

    pub fn upload(&mut self, numbers: &[f32], tensor: &mut Tensor) -> Result<(), Halt> {
        let bytes = bytemuck::cast_slice(numbers);
        Ok(self.device.upload(bytes, tensor, DType::F32, &[numbers.len()])?)
    }

    pub fn clear(&mut self, span: Span) -> Result<(), Halt> {
        self.launch(&Kernel::Zero, &[], &[span])
    }

    /// `total += term`
    pub fn add(&mut self, term: Span, total: Span) -> Result<(), Halt> {
        let shape = Shape::from_slice(&[term.count()]);
        let sum = Kernel::Sum { from: shape.clone(), to: shape, factor: 1.0, store: Store::Add };
        self.launch(&sum, &[term], &[total])
    }

    /// Does some work, and enters it in the trace.
    pub fn record<T>(
        &mut self,
        activity: impl FnOnce() -> Activity,
        work: impl FnOnce(&mut Self) -> Result<T, Halt>,
    ) -> Result<T, Halt> {
        if !self.watch.journal.is_traced() {
            return work(self);
        }
        let (start, result) = (self.device.stamp()?, work(self)?);
        self.watch.journal.note(activity(), [start, self.device.stamp()?]);
        Ok(result)
    }
}
