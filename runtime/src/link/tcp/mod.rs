//! The link to an actor of another process, as one line of the connection to its rank, over TCP or MPI.
//!
//! A tensor that has been written out is kept, for the next one to arrive in. A GPU's tensors go
//! through the host, so sending one waits for its stream.
//!
//! It may import the `Link` trait and the plain types. MPI and NCCL reuse its frames and lines.

#[allow(missing_docs, reason = "only its fuzzer uses it from outside")]
pub mod frame;
pub mod line;
pub mod peer;

use super::{Awaited, Call, Contents, Link, Tag};
use crate::error::Halt;
use frame::{Form, Frame, LineId};
use line::{Arrival, Connection, Line, Parcel};
use std::cell::{Cell, RefCell};
use std::sync::Arc;
use sternwheel_kernels::{Device, Span, Tensor};

pub struct Remote {
    line: Arc<Line>,
    connection: Connection,
    /// Spares on a GPU. Those on the host are the line's.
    on_gpu: RefCell<Vec<Tensor>>,
    /// No spare holds anything but zeros beyond this many bytes.
    largest: Cell<usize>,
}

impl Remote {
    pub fn new(connection: &Connection, id: LineId) -> Self {
        Self {
            line: connection.lines.get(id),
            connection: connection.clone(),
            on_gpu: RefCell::default(),
            largest: Cell::new(0),
        }
    }

    /// Sends a tensor of the host, and keeps no spare.
    pub fn give_away(&self, tensor: Tensor) {
        let form = Form::of(Tag::default(), &tensor);
        self.connection.post(Parcel::Tensor(Frame::Tensor(self.line.id, form), tensor, None));
    }

    fn keep(&self, device: &Device, tensor: Tensor) {
        if device.is_cpu() {
            self.line.spares.lock().push(tensor)
        } else {
            self.on_gpu.borrow_mut().push(tensor)
        }
    }

    fn spare(&self, device: &Device) -> Tensor {
        if device.is_cpu() { self.line.spares.lock().pop() } else { self.on_gpu.borrow_mut().pop() }
            .unwrap_or_default()
    }

    fn measure(&self, tensor: &Tensor) {
        self.largest.set(self.largest.get().max(Span::read(tensor).bytes()));
    }
}

impl Link for Remote {
    fn send(&self, call: &mut Call, tensor: Tensor, contents: Contents) -> Result<(), Halt> {
        let (id, form) = (self.line.id, Form::of(call.tag, &tensor));
        self.measure(&tensor);
        if contents == Contents::Blank {
            self.keep(call.device, tensor);
            self.connection.post(Parcel::Bare(Frame::Blank(id, form)));
        } else if call.device.is_cpu() {
            self.connection.post(Parcel::Tensor(
                Frame::Tensor(id, form),
                tensor,
                Some(self.line.clone()),
            ));
        } else {
            self.connection.post(Parcel::Tensor(
                Frame::Tensor(id, form),
                call.device.fetch(&tensor)?,
                None,
            ));
            self.keep(call.device, tensor);
        }
        Ok(())
    }

    fn receive(&self, call: &mut Call, awaited: Awaited) -> Result<(Tag, Tensor), Halt> {
        let (form, tensor) = match self.line.next(call.watch, awaited)? {
            Arrival::Tensor(form, tensor) if call.device.is_cpu() => (form, tensor),
            Arrival::Tensor(form, host) => {
                let mut tensor = self.spare(call.device);
                call.device.upload(host.as_bytes(), &mut tensor, host.dtype(), host.shape())?;
                self.line.spares.lock().push(host);
                (form, tensor)
            }
            // Zeros beyond its end too, because a sparse accumulator grows into that room.
            Arrival::Blank(form) => {
                let mut tensor = self.spare(call.device);
                call.device.make_room(&mut tensor, self.largest.get())?;
                call.clear(Span::write(&mut tensor))?;
                call.device.resize(&mut tensor, form.dtype, &form.shape)?;
                (form, tensor)
            }
            _ => {
                return Err(Halt::Failed(format!("something else came in place of {}", awaited())));
            }
        };
        self.measure(&tensor);
        Ok((form.tag, tensor))
    }

    fn release(&self, call: &mut Call, tensor: Tensor) -> Result<(), Halt> {
        self.keep(call.device, tensor);
        self.connection.post(Parcel::Bare(Frame::Credit(self.line.id)));
        Ok(())
    }

    fn reclaim(&self, call: &mut Call, awaited: Awaited) -> Result<Tensor, Halt> {
        self.line.credit(call.watch, awaited).map(|()| self.spare(call.device))
    }
}
