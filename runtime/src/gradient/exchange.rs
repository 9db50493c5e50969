//! Sums gradients over the replicas: all-to-all, a sum in `f32` in replica order, and all-gather.
//!
//! Each replica sums one piece of every gradient and sends that sum to the others, so it sends less
//! than twice its gradients' size however many replicas there are, and all end with the same bits.
//! With a sharded optimizer the updated weights are gathered instead of the sums.
//!
//! A large bucket goes in several legs, so that one is packed or summed while another is on the wire.

use super::message::{self, Gradients, Weights, reserve};
use super::{Bucket, Call, Owned, Replicas, Share};
use crate::error::Halt;
use crate::link::Port;
use std::mem;
use sternwheel_kernels::{DType, Kernel, Span, Store, Tensor};

const MAX_LEGS: usize = 16;
/// The fewest elements that are worth a message of their own.
const LEG_ELEMENTS: usize = 1 << 16;

pub struct Exchange {
    own: usize,
    /// To each replica, with `None` in this one's place.
    ports: Vec<Option<Port>>,
    /// For each leg, the message for or from each replica, this one included.
    messages: Vec<Vec<Tensor>>,
    is_sharded: bool,
    sent_bytes: u64,
}

impl Exchange {
    /// A replica can be one exchange of every leg ahead of another, and no more.
    pub const IN_FLIGHT: usize = 2 * MAX_LEGS;

    pub fn new(own: usize, ports: Vec<Option<Port>>, is_sharded: bool) -> Self {
        let messages = vec![vec![Tensor::default(); ports.len()]; MAX_LEGS];
        Self { own, ports, messages, is_sharded, sent_bytes: 0 }
    }

    fn shares(&self) -> impl Iterator<Item = Share> + use<> {
        let count = self.ports.len();
        (0..count).map(move |index| Share { index, count })
    }

    fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let own = self.own;
        (0..self.ports.len()).filter(move |&index| index != own)
    }

    fn send(&mut self, call: &mut Call, leg: usize) -> Result<(), Halt> {
        for (port, message) in self.ports.iter().zip(&mut self.messages[leg]) {
            if let Some(port) = port {
                self.sent_bytes += Span::read(message).bytes() as u64;
                call.send(port, mem::take(message))?;
            }
        }
        Ok(())
    }

    /// Sends this replica's own message to all the others.
    fn broadcast(&mut self, call: &mut Call, leg: usize) -> Result<(), Halt> {
        for other in self.others() {
            let [own, copy] =
                self.messages[leg].get_disjoint_mut([self.own, other]).expect("they differ");
            reserve(call, copy, DType::F32, own.len())?;
            call.launch(&Kernel::Cast, &[Span::read(own)], &[Span::write(copy)])?;
        }
        self.send(call, leg)
    }

    fn receive(&mut self, call: &mut Call, leg: usize) -> Result<(), Halt> {
        for (port, message) in self.ports.iter().zip(&mut self.messages[leg]) {
            if let Some(port) = port {
                *message = call.receive(port)?;
            }
        }
        Ok(())
    }
}

impl Replicas for Exchange {
    fn sum(&mut self, call: &mut Call, members: &[Owned], bucket: &mut Bucket) -> Result<(), Halt> {
        let elements: usize =
            members.iter().zip(&*bucket).map(|(member, own)| member.total(own).len()).sum();
        let count = (elements / self.ports.len() / LEG_ELEMENTS).clamp(1, MAX_LEGS);
        let leg = |index| {
            Vec::from_iter(
                self.shares()
                    .map(|share| Gradients::new(members, bucket, share, Share { index, count })),
            )
        };
        let legs = Vec::from_iter((0..count).map(leg));
        let totals = message::totals(members, bucket);
        for (leg, layouts) in legs.iter().enumerate() {
            for (message, layout) in self.messages[leg].iter_mut().zip(layouts) {
                reserve(call, message, DType::F32, layout.words())?;
                layout
                    .of(&totals)
                    .try_for_each(|(part, slot)| slot.pack(call, part, Span::write(message)))?;
            }
            self.send(call, leg)?;
        }
        // A sharded update clears only its own piece.
        if self.is_sharded {
            totals.iter().try_for_each(|total| call.launch(&Kernel::Zero, &[], &[*total]))?;
        }

        for (leg, layouts) in legs.iter().enumerate() {
            self.receive(call, leg)?;
            for (part, slot) in layouts[self.own].of(&totals) {
                call.launch(&Kernel::Zero, &[], &[part])?;
                for message in &self.messages[leg] {
                    slot.unpack(call, Span::read(message), Store::Add, part)?;
                }
                // The sum is rounded for the wire even if it stays here, so sharding changes no bit.
                let message = Span::write(&mut self.messages[leg][self.own]);
                slot.pack(call, part, message)?;
                slot.unpack(call, message, Store::Set, part)?;
            }
            if !self.is_sharded {
                self.broadcast(call, leg)?;
            }
        }
        if self.is_sharded {
            return Ok(());
        }

        for (leg, layouts) in legs.iter().enumerate() {
            self.receive(call, leg)?;
            for other in self.others() {
                let message = Span::read(&self.messages[leg][other]);
                layouts[other]
                    .of(&totals)
                    .try_for_each(|(part, slot)| slot.unpack(call, message, Store::Set, part))?;
            }
        }
        Ok(())
    }

    fn gather_weights(
        &mut self,
        call: &mut Call,
        members: &[Owned],
        bucket: &mut Bucket,
    ) -> Result<(), Halt> {
        let layouts =
            Vec::from_iter(self.shares().map(|share| Weights::new(members, bucket, share)));
        let (own, message) = (&layouts[self.own], &mut self.messages[0][self.own]);
        reserve(call, message, DType::F32, own.words())?;
        own.pack(call, members, bucket, Span::write(message))?;
        self.broadcast(call, 0)?;
        self.receive(call, 0)?;
        self.others().try_for_each(|other| {
            layouts[other].unpack(call, members, bucket, Span::read(&self.messages[0][other]))
        })
    }

    fn merge(&mut self, call: &mut Call, tensor: &mut Tensor) -> Result<(), Halt> {
        let message = &mut self.messages[0][self.own];
        call.device.resize(message, DType::F32, tensor.shape())?;
        call.launch(&Kernel::Cast, &[Span::read(tensor)], &[Span::write(message)])?;
        self.broadcast(call, 0)?;
        self.receive(call, 0)?;
        self.others().try_for_each(|other| {
            call.add(tensor.len(), Span::read(&self.messages[0][other]), Span::write(tensor))
        })
    }

    fn take_sent_bytes(&mut self) -> u64 {
        mem::take(&mut self.sent_bytes)
    }
}
