//! The ends of the edges between sections, and the buffers that circulate on them.

use crate::actors::feeder::Order;
use crate::error::Halt;
use crate::link::{Contents, Port, Tag};
use crate::watch::Watch;
use std::mem;
use sternwheel_kernels::{DType, Device, Kernel, Span, Tensor};

fn tag(order: &Order, microbatch: usize) -> Tag {
    Tag { round: order.header.round, microbatch: Some(microbatch) }
}

/// Where a section gets one value.
pub enum Inlet {
    /// From this one of the order's feeds.
    Feed(usize),
    Link(Port),
}

impl Inlet {
    pub fn take(
        &self,
        watch: &Watch,
        device: &mut Device,
        order: &mut Order,
        microbatch: usize,
    ) -> Result<Tensor, Halt> {
        match self {
            Self::Feed(feed) => Ok(mem::take(&mut order.buffers.feeds[*feed][microbatch])),
            Self::Link(port) => port.receive(watch, device, tag(order, microbatch)),
        }
    }

    pub fn give_back(
        &self,
        device: &mut Device,
        order: &mut Order,
        microbatch: usize,
        tensor: Tensor,
    ) -> Result<(), Halt> {
        match self {
            Self::Feed(feed) => order.buffers.feeds[*feed][microbatch] = tensor,
            Self::Link(port) => port.link.release(device, tensor)?,
        }
        Ok(())
    }
}

/// One reader of a value that a section sends.
pub struct Reader {
    port: Port,
    /// The sending and the reading section.
    sections: [usize; 2],
    /// How many buffers exist, and how many the current table needs.
    made: usize,
    needed: usize,
    /// The bytes of the largest tensor sent so far. Every buffer is brought up to it, so that which
    /// buffer meets which microbatch causes no allocation later.
    largest: usize,
}

impl Reader {
    pub fn new(port: Port, sections: [usize; 2]) -> Self {
        Self { port, sections, made: 0, needed: 0, largest: 0 }
    }

    /// An empty tensor. Waiting for one is what keeps a fast sender from running ahead.
    fn buffer(&mut self, watch: &Watch, device: &mut Device) -> Result<Tensor, Halt> {
        let mut buffer = if self.made < self.needed {
            self.made += 1;
            Tensor::default()
        } else {
            self.port.reclaim(watch, device)?
        };
        device.resize(&mut buffer, DType::F32, &[self.largest.div_ceil(DType::F32.size())])?;
        device.resize(&mut buffer, DType::F32, &[0])?;
        Ok(buffer)
    }

    fn send(
        &mut self,
        watch: &Watch,
        device: &mut Device,
        tag: Tag,
        tensor: Tensor,
    ) -> Result<(), Halt> {
        self.largest = self.largest.max(Span::read(&tensor).bytes());
        self.port.send(watch, device, tag, tensor, Contents::All)
    }
}

/// A section's edges in one direction.
#[derive(Default)]
pub struct Edges {
    pub inlets: Vec<Inlet>,
    /// For each value sent, its readers.
    pub outlets: Vec<Vec<Reader>>,
}

impl Edges {
    pub fn begin_step(&mut self, order: &Order) {
        for reader in self.outlets.iter_mut().flatten() {
            reader.needed = order.table.buffers(reader.sections[0], reader.sections[1]);
        }
    }

    /// Receives what an action reads, and finds the buffers that it will fill.
    pub fn open(
        &mut self,
        watch: &Watch,
        device: &mut Device,
        order: &mut Order,
        microbatch: usize,
        received: &mut Vec<Tensor>,
        sends: &mut Vec<Tensor>,
    ) -> Result<(), Halt> {
        for inlet in &self.inlets {
            received.push(inlet.take(watch, device, order, microbatch)?);
        }
        for readers in &mut self.outlets {
            sends.push(readers[0].buffer(watch, device)?);
        }
        Ok(())
    }

    /// Moves each tensor to its first reader, and a copy to any other.
    pub fn send(
        &mut self,
        watch: &Watch,
        device: &mut Device,
        order: &Order,
        microbatch: usize,
        sends: &mut Vec<Tensor>,
    ) -> Result<(), Halt> {
        for (readers, tensor) in self.outlets.iter_mut().zip(sends.drain(..)) {
            for reader in &mut readers[1..] {
                let mut copy = reader.buffer(watch, device)?;
                device.resize(&mut copy, tensor.dtype(), tensor.shape())?;
                device.launch(&Kernel::Cast, &[Span::read(&tensor)], &[Span::write(&mut copy)])?;
                reader.send(watch, device, tag(order, microbatch), copy)?;
            }
            readers[0].send(watch, device, tag(order, microbatch), tensor)?;
        }
        Ok(())
    }

    /// Returns what was received to where it came from.
    pub fn close(
        &self,
        device: &mut Device,
        order: &mut Order,
        microbatch: usize,
        received: &mut Vec<Tensor>,
    ) -> Result<(), Halt> {
        let mut pairs = self.inlets.iter().zip(received.drain(..));
        pairs.try_for_each(|(inlet, tensor)| inlet.give_back(device, order, microbatch, tensor))
    }
}
