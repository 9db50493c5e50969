//! Sums gradients over the replicas with NCCL's own collectives, which know the machines' topology.
//!
//! NCCL adds in the wire's type. So the replicas first add up their largest magnitudes, and all scale
//! by that bound, which no partial sum can pass.

use super::message::{self, Message, WeightSlots, reserve};
use super::{Bucket, BucketRole, Call, GlobalNorm, Owned, Replicas, Share};
use crate::error::Halt;
use crate::link::nccl::{Collectives, Counts};
use std::{mem, slice};
use sternwheel_kernels::{DType, Kernel, Span, Store, Tensor, Transfer};

/// A collective has one type, so a bucket makes a message for each.
const WIRES: [DType; 3] = [DType::F32, DType::F16, DType::BF16];
/// Pieces start on 16 bytes, for the widest loads.
const PIECE_ALIGNMENT: usize = 8;

/// The collectives, with a count of what a ring sends for them.
struct Ring {
    link: Collectives,
    replicas: usize,
    sent_bytes: u64,
}

pub struct Collective {
    ring: Ring,
    own: Share,
    is_sharded: bool,
    messages: [Tensor; WIRES.len()],
    /// Each member's bound, and its scale.
    bounds: Tensor,
    scales: Tensor,
}

impl Collective {
    pub fn new(link: Collectives, own: Share, is_sharded: bool) -> Self {
        let (messages, bounds, scales) = Default::default();
        let ring = Ring { link, replicas: own.count, sent_bytes: 0 };
        Self { ring, own, is_sharded, messages, bounds, scales }
    }

    /// The collectives that a step asks for.
    pub fn counts(
        roles: &[BucketRole],
        is_sharded: bool,
        global_norm: Option<&GlobalNorm>,
    ) -> Counts {
        let mut counts = Counts {
            merges: global_norm.is_some_and(|norm| norm.is_hub).into(),
            ..Counts::default()
        };
        for bucket_role in roles {
            if let BucketRole::Owner(members) = bucket_role {
                counts.sums += 1 + usize::from(members.iter().any(Owned::is_compressed));
                counts.gathers += usize::from(is_sharded);
            }
        }
        counts
    }
}

impl Ring {
    fn run(
        &mut self,
        call: &mut Call,
        transfer: Transfer,
        tensors: &mut [Tensor],
    ) -> Result<(), Halt> {
        self.link.run(call.watch, call.device, transfer, tensors)?;
        let bytes: usize = tensors.iter().map(|tensor| Span::read(tensor).bytes()).sum();
        let laps = if transfer == Transfer::Sum { 2 } else { 1 };
        self.sent_bytes += (bytes * (self.replicas - 1) / self.replicas * laps) as u64;
        Ok(())
    }
}

impl Replicas for Collective {
    fn sum(&mut self, call: &mut Call, members: &[Owned], bucket: &mut Bucket) -> Result<(), Halt> {
        let (own, transfer) = if self.is_sharded {
            (self.own, Transfer::SumPieces)
        } else {
            (Share::WHOLE, Transfer::Sum)
        };
        // For each share and member: its range of the gradient, its message, and its start in that share's piece.
        let (mut places, mut strides) = (Vec::new(), [0; WIRES.len()]);
        for index in 0..own.count {
            let mut ends = [0; WIRES.len()];
            let place = |(member, parameter): (&Owned, _)| {
                let range = member.piece(parameter, Share { index, ..own }).gradient;
                let wire =
                    WIRES.iter().position(|&dtype| dtype == member.wire()).expect("it is a float");
                let start = ends[wire];
                ends[wire] = (start + range.len()).next_multiple_of(PIECE_ALIGNMENT);
                strides[wire] = strides[wire].max(ends[wire]);
                (range, wire, start)
            };
            places.push(Vec::from_iter(members.iter().zip(&*bucket).map(place)));
        }
        for ((message, dtype), stride) in self.messages.iter_mut().zip(WIRES).zip(strides) {
            reserve(call, message, dtype, stride * own.count)?;
        }
        let totals = message::totals(members, bucket);
        fn one(all: Span, at: usize) -> Span {
            all.slice(at..at + 1)
        }

        if members.iter().any(Owned::is_compressed) {
            call.device.resize(&mut self.bounds, DType::F32, &[members.len()])?;
            call.device.resize(&mut self.scales, DType::F32, &[members.len()])?;
            for (at, total) in totals.iter().enumerate() {
                call.launch(
                    &Kernel::Largest,
                    &[*total],
                    &[one(Span::write(&mut self.bounds), at)],
                )?;
            }
            self.ring.run(call, Transfer::Sum, slice::from_mut(&mut self.bounds))?;
        }
        for (share, places) in places.iter().enumerate() {
            for (at, (range, wire, start)) in places.iter().cloned().enumerate() {
                let (part, start) = (totals[at].slice(range), share * strides[wire] + start);
                let packed =
                    Span::write(&mut self.messages[wire]).slice(start..start + part.count());
                if members[at].is_compressed() {
                    call.launch(
                        &Kernel::Compress,
                        &[part, one(Span::read(&self.bounds), at)],
                        &[packed, one(Span::write(&mut self.scales), at)],
                    )?;
                } else {
                    call.copy(part, packed)?;
                }
            }
        }

        self.ring.run(call, transfer, &mut self.messages)?;

        for (at, (range, wire, start)) in places[own.index].iter().cloned().enumerate() {
            // A sharded update clears only its own piece.
            if self.is_sharded {
                call.clear(totals[at])?;
            }
            let (part, start) = (totals[at].slice(range), own.index * strides[wire] + start);
            let packed = Span::read(&self.messages[wire]).slice(start..start + part.count());
            if members[at].is_compressed() {
                call.launch(
                    &Kernel::Decompress(Store::Set),
                    &[packed, one(Span::read(&self.scales), at)],
                    &[part],
                )?;
            } else {
                call.copy(packed, part)?;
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
        let Share { index: own, count } = self.own;
        let layouts = Vec::from_iter(
            (0..count).map(|index| WeightSlots::new(members, bucket, Share { index, count })),
        );
        let stride = layouts
            .iter()
            .map(WeightSlots::words)
            .max()
            .unwrap_or(0)
            .next_multiple_of(PIECE_ALIGNMENT);
        let (message, piece) =
            (&mut self.messages[0], |index| index * stride..(index + 1) * stride);
        reserve(call, message, DType::F32, stride * count)?;
        let to = Message::To(Span::write(message).slice(piece(own)));
        layouts[own].copy(call, members, bucket, to)?;
        self.ring.run(call, Transfer::GatherPieces, slice::from_mut(message))?;
        (0..count).filter(|&index| index != own).try_for_each(|other| {
            let from = Message::From(Span::read(message).slice(piece(other)));
            layouts[other].copy(call, members, bucket, from)
        })
    }

    fn merge(&mut self, call: &mut Call, tensor: &mut Tensor) -> Result<(), Halt> {
        self.ring.run(call, Transfer::Sum, slice::from_mut(tensor))
    }

    fn take_sent_bytes(&mut self) -> u64 {
        mem::take(&mut self.ring.sent_bytes)
    }
}
