//! The ends of the edges between sections, and the buffers that circulate on them.

use crate::actors::feeder::Order;
use crate::error::Halt;
use crate::link::{Call, Contents, Port};
use std::mem;
use sternwheel_kernels::{DType, Span, Tensor};

/// Where a section gets one value.
pub enum Inlet {
    /// From this one of the order's feeds.
    Feed(usize),
    Link(Port),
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
    fn buffer(&mut self, call: &mut Call) -> Result<Tensor, Halt> {
        let mut buffer = if self.made < self.needed {
            self.made += 1;
            Tensor::default()
        } else {
            self.port.reclaim(call)?
        };
        call.device.make_room(&mut buffer, self.largest)?;
        call.device.resize(&mut buffer, DType::F32, &[0])?;
        Ok(buffer)
    }

    fn send(&mut self, call: &mut Call, tensor: Tensor) -> Result<(), Halt> {
        self.largest = self.largest.max(Span::read(&tensor).bytes());
        self.port.send(call, tensor, Contents::All)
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
        call: &mut Call,
        order: &mut Order,
        microbatch: usize,
        received: &mut Vec<Tensor>,
        sends: &mut Vec<Tensor>,
    ) -> Result<(), Halt> {
        for inlet in &self.inlets {
            received.push(match inlet {
                Inlet::Feed(feed) => mem::take(&mut order.buffers.feeds[*feed][microbatch]),
                Inlet::Link(port) => port.receive(call)?,
            });
        }
        for readers in &mut self.outlets {
            sends.push(readers[0].buffer(call)?);
        }
        Ok(())
    }

    /// Moves each tensor to its first reader, and a copy to any other.
    pub fn send(&mut self, call: &mut Call, sends: &mut Vec<Tensor>) -> Result<(), Halt> {
        for (readers, tensor) in self.outlets.iter_mut().zip(sends.drain(..)) {
            for reader in &mut readers[1..] {
                let mut copy = reader.buffer(call)?;
                call.device.resize(&mut copy, tensor.dtype(), tensor.shape())?;
                call.copy(Span::read(&tensor), Span::write(&mut copy))?;
                reader.send(call, copy)?;
            }
            readers[0].send(call, tensor)?;
        }
        Ok(())
    }

    /// Returns what was received to where it came from.
    pub fn close(
        &self,
        call: &mut Call,
        order: &mut Order,
        microbatch: usize,
        received: &mut Vec<Tensor>,
    ) -> Result<(), Halt> {
        for (inlet, tensor) in self.inlets.iter().zip(received.drain(..)) {
            match inlet {
                Inlet::Feed(feed) => order.buffers.feeds[*feed][microbatch] = tensor,
                Inlet::Link(port) => port.link.release(call, tensor)?,
            }
        }
        Ok(())
    }
}
