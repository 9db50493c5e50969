//! The conversations with one other rank.
//!
//! Whoever delivers to a line never waits for its actor, so no line holds another up. What bounds
//! their queues is that a link has only so many buffers.

use super::frame::{Form, Frame, LineId};
use crate::error::Halt;
use crate::watch::Watch;
use crossbeam_channel::{Receiver, Sender, unbounded};
use parking_lot::Mutex;
use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use sternwheel_kernels::Tensor;

pub enum Arrival {
    Note(Vec<u8>),
    Tensor(Form, Tensor),
    Blank(Form),
    Announcement(Form),
    Credit,
    /// The rank has said goodbye.
    Left,
}

pub enum Parcel {
    Bare(Frame),
    Note(LineId, Vec<u8>),
    /// Once it is written, the tensor joins the spares of any line that comes with it.
    Tensor(Frame, Tensor, Option<Arc<Line>>),
}

pub struct Line {
    pub id: LineId,
    deliver: Sender<Arrival>,
    pub inbox: Receiver<Arrival>,
    /// On the host. Tensors arrive straight in these.
    pub spares: Mutex<Vec<Tensor>>,
}

impl Line {
    pub fn deliver(&self, arrival: Arrival) {
        let _ = self.deliver.send(arrival);
    }

    /// Where a tensor that is on its way will land.
    pub fn buffer(&self, form: &Form) -> io::Result<Tensor> {
        let mut tensor = self.spares.lock().pop().unwrap_or_default();
        let resized = tensor.resize(form.dtype, &form.shape);
        resized.map(|()| tensor).map_err(|cause| io::Error::other(format!("this rank has {cause}")))
    }

    /// The next thing that a link is owed.
    pub fn next(&self, watch: &Watch, awaited: &dyn Fn() -> String) -> Result<Arrival, Halt> {
        loop {
            // A rank leaves with something owed only after a failure, of which the supervisor hears.
            match watch.receive(&self.inbox, awaited)? {
                Arrival::Left => {}
                arrival => return Ok(arrival),
            }
        }
    }

    pub fn credit(&self, watch: &Watch, awaited: &dyn Fn() -> String) -> Result<(), Halt> {
        match self.next(watch, awaited)? {
            Arrival::Credit => Ok(()),
            _ => Err(Halt::Failed(format!("something else came while waiting for {}", awaited()))),
        }
    }
}

/// The lines to a rank.
#[derive(Clone, Default)]
pub struct Lines(Arc<Mutex<OpenLines>>);

#[derive(Default)]
struct OpenLines {
    by_id: HashMap<LineId, Arc<Line>>,
    has_left: bool,
}

impl Lines {
    /// A fast rank may write on a line before this one has asked for it.
    pub fn get(&self, id: LineId) -> Arc<Line> {
        let OpenLines { by_id, has_left } = &mut *self.0.lock();
        let line = by_id.entry(id).or_insert_with(|| {
            let (deliver, inbox) = unbounded();
            if *has_left {
                let _ = deliver.send(Arrival::Left);
            }
            Arc::new(Line { id, deliver, inbox, spares: Mutex::default() })
        });
        line.clone()
    }

    pub fn close(&self) {
        let OpenLines { by_id, has_left } = &mut *self.0.lock();
        *has_left = true;
        by_id.values().for_each(|line| line.deliver(Arrival::Left));
    }
}

/// How to talk to one rank.
#[derive(Clone)]
pub struct Connection {
    pub lines: Lines,
    outbox: Sender<Parcel>,
}

impl Connection {
    /// With what is posted on it.
    pub fn new() -> (Self, Receiver<Parcel>) {
        let (outbox, parcels) = unbounded();
        (Self { lines: Lines::default(), outbox }, parcels)
    }

    /// It never fails, because a rank that is lost has been reported by its connection's reader.
    pub fn post(&self, parcel: Parcel) {
        let _ = self.outbox.send(parcel);
    }
}
