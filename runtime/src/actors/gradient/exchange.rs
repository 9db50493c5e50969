//! Sums gradients over the replicas: all-to-all, a sum in `f32` in replica order, and all-gather.
//!
//! Each replica sums one piece of every gradient and sends that sum to the others, so it sends less
//! than twice its gradients' size however many replicas there are, and all end with the same bits.
//! With a sharded optimizer the updated weights are gathered instead of the sums.
//!
//! A large bucket goes in several legs, so that one is packed or summed while another is on the wire.

use super::message::{self, GradientSlots, Message, WeightSlots, reserve};
use super::{Bucket, Call, Owned, Replicas, Share};
use crate::error::Halt;
use crate::link::{Contents, Port};
use std::collections::HashMap;
use std::mem;
use sternwheel_kernels::{DType, Span, Store, Tensor};

const MAX_LEGS: usize = 16;
/// The fewest elements that are worth a message of their own.
const LEG_ELEMENTS: usize = 1 << 16;

pub struct Exchange {
    own: usize,
    /// To each replica, with `None` in this one's place.
    ports: Vec<Option<Port>>,
    /// For each leg, the message for or from each replica, this one included.
    messages: Vec<Vec<Tensor>>,
    /// How many replicas trade with all in the exchange that those are for, and the messages for other
    /// such numbers. Each set goes out and comes back whole, so none is dropped and made again.
    holders: usize,
    parked: HashMap<usize, Vec<Vec<Tensor>>>,
    is_sharded: bool,
    sent_bytes: u64,
}

impl Exchange {
    pub fn new(own: usize, ports: Vec<Option<Port>>, is_sharded: bool) -> Self {
        let (messages, parked) = Default::default();
        Self { own, ports, messages, holders: 0, parked, is_sharded, sent_bytes: 0 }
    }

    /// The shares of the replicas that have a piece of any of these, which are the first.
    fn shares(&self, members: &[Owned]) -> Vec<Share> {
        let count = self.ports.len();
        let holders = members.iter().map(|member| member.pieces(count)).max().unwrap_or(count);
        (0..holders).map(|index| Share { index, count }).collect()
    }

    /// Makes room for an exchange in which the first few replicas trade with all.
    fn prepare(&mut self, legs: usize, holders: usize) {
        if holders != self.holders {
            let others = self.parked.remove(&holders).unwrap_or_default();
            self.parked.insert(self.holders, mem::replace(&mut self.messages, others));
            self.holders = holders;
        }
        let peers = if self.own < holders { self.ports.len() } else { holders };
        self.messages.resize_with(self.messages.len().max(legs), Vec::new);
        for leg in &mut self.messages[..legs] {
            leg.resize_with(peers, Tensor::default);
        }
    }

    /// Those of the first so many that are not this one.
    fn others(&self, count: usize) -> impl Iterator<Item = usize> + use<> {
        let own = self.own;
        (0..count).filter(move |&index| index != own)
    }

    /// To each of the first so many replicas.
    fn send(&mut self, call: &mut Call, leg: usize, count: usize) -> Result<(), Halt> {
        for (port, message) in self.ports[..count].iter().zip(&mut self.messages[leg]) {
            if let Some(port) = port {
                self.sent_bytes += Span::read(message).bytes() as u64;
                port.send(call, mem::take(message), Contents::All)?;
            }
        }
        Ok(())
    }

    /// Sends this replica's own message to all the others.
    fn broadcast(&mut self, call: &mut Call, leg: usize) -> Result<(), Halt> {
        for other in self.others(self.ports.len()) {
            let [own, copy] =
                self.messages[leg].get_disjoint_mut([self.own, other]).expect("they differ");
            reserve(call, copy, DType::F32, own.len())?;
            call.copy(Span::read(own), Span::write(copy))?;
        }
        self.send(call, leg, self.ports.len())
    }

    /// From each of the first so many replicas.
    fn receive(&mut self, call: &mut Call, leg: usize, count: usize) -> Result<(), Halt> {
        for (port, message) in self.ports[..count].iter().zip(&mut self.messages[leg]) {
            if let Some(port) = port {
                *message = port.receive(call)?;
            }
        }
        Ok(())
    }
}

impl Replicas for Exchange {
    fn sum(&mut self, call: &mut Call, members: &[Owned], bucket: &mut Bucket) -> Result<(), Halt> {
        let elements: usize = members
            .iter()
            .zip(&*bucket)
            .map(|(member, parameter)| member.total(parameter).len())
            .sum();
        let (replicas, shares) = (self.ports.len(), self.shares(members));
        let count = (elements / replicas / LEG_ELEMENTS).clamp(1, MAX_LEGS);
        self.prepare(count, shares.len());
        let leg = |index| {
            let layout =
                |&share| GradientSlots::new(members, bucket, share, Share { index, count });
            Vec::from_iter(shares.iter().map(layout))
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
            self.send(call, leg, shares.len())?;
        }
        // A sharded update clears only its own piece.
        if self.is_sharded {
            totals.iter().try_for_each(|total| call.clear(*total))?;
        }

        for (leg, layouts) in legs.iter().enumerate() {
            let Some(own) = layouts.get(self.own) else { break };
            self.receive(call, leg, replicas)?;
            for (part, slot) in own.of(&totals) {
                call.clear(part)?;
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
            self.receive(call, leg, shares.len())?;
            for other in self.others(shares.len()) {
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
        let shares = self.shares(members).into_iter();
        let layouts = Vec::from_iter(shares.map(|share| WeightSlots::new(members, bucket, share)));
        self.prepare(1, layouts.len());
        if let Some(own) = layouts.get(self.own) {
            let message = &mut self.messages[0][self.own];
            reserve(call, message, DType::F32, own.words())?;
            own.copy(call, members, bucket, Message::To(Span::write(message)))?;
            self.broadcast(call, 0)?;
        }
        self.receive(call, 0, layouts.len())?;
        self.others(layouts.len()).try_for_each(|other| {
            let from = Message::From(Span::read(&self.messages[0][other]));
            layouts[other].copy(call, members, bucket, from)
        })
    }

    /// Through the first replica, since the tensor itself grows with their number.
    fn merge(&mut self, call: &mut Call, tensor: &mut Tensor) -> Result<(), Halt> {
        self.prepare(1, 1);
        if self.own == 0 {
            self.receive(call, 0, self.ports.len())?;
            for message in &self.messages[0][1..] {
                call.add(Span::read(message), Span::write(tensor))?;
            }
        }
        let message = &mut self.messages[0][0];
        call.device.resize(message, DType::F32, tensor.shape())?;
        call.copy(Span::read(tensor), Span::write(message))?;
        if self.own == 0 {
            return self.broadcast(call, 0);
        }
        self.send(call, 0, 1)?;
        self.receive(call, 0, 1)?;
        call.copy(Span::read(&self.messages[0][0]), Span::write(tensor))
    }

    fn take_sent_bytes(&mut self) -> u64 {
        mem::take(&mut self.sent_bytes)
    }
}
