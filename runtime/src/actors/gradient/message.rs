//! How one share of a bucket's gradients or weights lies in a message to other replicas.

use super::{Bucket, Call, Owned, Share};
use crate::error::Halt;
use crate::layout::even_piece;
use std::ops::Range;
use sternwheel_kernels::{DType, Kernel, Rows, Span, Store, Tensor};

/// One parameter's place in a message: a scale if it is compressed, and then its elements.
#[derive(Clone, Copy)]
pub struct Slot {
    offset: usize,
    dtype: DType,
    len: usize,
    is_scaled: bool,
}

impl Slot {
    const WORD: usize = DType::F32.size();

    fn start(self) -> usize {
        self.offset + if self.is_scaled { Self::WORD } else { 0 }
    }

    fn end(self) -> usize {
        (self.start() + self.len * self.dtype.size()).next_multiple_of(Self::WORD)
    }

    fn elements(self, message: Span) -> Span {
        message.region(self.start(), self.dtype, self.len)
    }

    fn scale(self, message: Span) -> Span {
        message.region(self.offset, DType::F32, 1)
    }

    pub fn pack(self, call: &mut Call, gradient: Span, message: Span) -> Result<(), Halt> {
        match self.is_scaled {
            true => call.launch(
                &Kernel::Compress,
                &[gradient],
                &[self.elements(message), self.scale(message)],
            ),
            false => call.copy(gradient, self.elements(message)),
        }
    }

    pub fn unpack(
        self,
        call: &mut Call,
        message: Span,
        store: Store,
        gradient: Span,
    ) -> Result<(), Halt> {
        match (self.is_scaled, store) {
            (true, _) => call.launch(
                &Kernel::Decompress(store),
                &[self.elements(message), self.scale(message)],
                &[gradient],
            ),
            (false, Store::Set) => call.copy(self.elements(message), gradient),
            (false, Store::Add) => call.add(self.elements(message), gradient),
        }
    }
}

/// Places parameters one after another, given each one's type, length and whether it is scaled.
fn lay_out(parts: impl Iterator<Item = (DType, usize, bool)>) -> Vec<Slot> {
    let mut offset = 0;
    let place = |(dtype, len, is_scaled)| {
        let slot = Slot { offset, dtype, len, is_scaled };
        offset = slot.end();
        slot
    };
    parts.map(place).collect()
}

fn words(slots: &[Slot]) -> usize {
    slots.last().map_or(0, |slot| slot.end()) / Slot::WORD
}

/// With some room to spare, because sparse pieces differ a little from step to step.
pub fn reserve(
    call: &mut Call,
    message: &mut Tensor,
    dtype: DType,
    len: usize,
) -> Result<(), Halt> {
    call.device.resize(
        message,
        dtype,
        &[len.next_multiple_of((len.next_power_of_two() / 8).max(1))],
    )?;
    Ok(call.device.resize(message, dtype, &[len])?)
}

/// One part of a share of each gradient.
pub struct GradientSlots {
    ranges: Vec<Range<usize>>,
    slots: Vec<Slot>,
}

impl GradientSlots {
    pub fn new(members: &[Owned], bucket: &Bucket, share: Share, part: Share) -> Self {
        let range = |(member, parameter): (&Owned, _)| {
            even_piece(&member.piece(parameter, share).gradient, part.count, part.index)
        };
        let ranges = Vec::from_iter(members.iter().zip(bucket).map(range));
        let parts = members
            .iter()
            .zip(&ranges)
            .map(|(member, range)| (member.wire(), range.len(), member.is_compressed()));
        Self { slots: lay_out(parts), ranges }
    }

    pub fn words(&self) -> usize {
        words(&self.slots)
    }

    /// That part of each whole gradient, with its place.
    pub fn of<'a>(&self, totals: &[Span<'a>]) -> impl Iterator<Item = (Span<'a>, Slot)> {
        let parts =
            totals.iter().zip(&self.ranges).map(|(total, range)| total.slice(range.clone()));
        parts.zip(self.slots.iter().copied())
    }
}

/// As much of a share of each weight as its update changed.
pub struct WeightSlots {
    share: Share,
    slots: Vec<Slot>,
}

impl WeightSlots {
    pub fn new(members: &[Owned], bucket: &Bucket, share: Share) -> Self {
        let parts = members.iter().zip(bucket).map(|(member, parameter)| {
            let piece = member.piece(parameter, share);
            (
                parameter.value.dtype(),
                if member.changes_few_rows() { piece.gradient } else { piece.weight }.len(),
                false,
            )
        });
        Self { share, slots: lay_out(parts) }
    }

    pub fn words(&self) -> usize {
        words(&self.slots)
    }

    /// Copies the changed parts between the weights and a message.
    pub fn copy(
        &self,
        call: &mut Call,
        members: &[Owned],
        bucket: &mut Bucket,
        message: Message,
    ) -> Result<(), Halt> {
        for ((member, parameter), slot) in members.iter().zip(bucket).zip(&self.slots) {
            let piece = member.piece(parameter, self.share);
            let rows = member.rows_of(&piece);
            let weight = (Span::write(&mut parameter.value).slice(piece.weight), rows);
            let (source, target) = match message {
                Message::To(span) => (weight, (slot.elements(span), Rows::InOrder)),
                Message::From(span) => ((slot.elements(span), Rows::InOrder), weight),
            };
            member.copy_changed(
                call,
                Span::read(&parameter.rows).slice(piece.ids),
                source,
                target,
            )?;
        }
        Ok(())
    }
}

/// A message, and which way weights go.
#[derive(Clone, Copy)]
pub enum Message<'a> {
    To(Span<'a>),
    From(Span<'a>),
}

/// Each member's whole gradient.
pub fn totals<'a>(members: &[Owned], bucket: &'a mut Bucket) -> Vec<Span<'a>> {
    members
        .iter()
        .zip(bucket)
        .map(|(member, parameter)| Span::write(member.total_mut(parameter)))
        .collect()
}
