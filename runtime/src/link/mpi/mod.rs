//! The link actor for MPI. It carries the frames of [`Remote`](super::Remote) links in place of TCP.
//!
//! MPI cannot wake a thread, and moves data only while it is called, so the actor polls.
//!
//! It may import `link::tcp` and the plain types.

mod binding;

pub use binding::{abandon, is_open_mpi};

use crate::error::Halt;
use crate::link::tcp::frame::{Form, Frame};
use crate::link::tcp::line::{Arrival, Connection, Line, Parcel};
use crate::watch::{GLANCE, Watch, back_off};
use binding::{Communicator, Pending};
use crossbeam_channel::{Receiver, Sender};
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;
use sternwheel_kernels::Tensor;

/// What is on its way to and from one rank, oldest first.
#[derive(Default)]
struct Underway {
    leaving: VecDeque<(Pending, Option<Arc<Line>>)>,
    arriving: VecDeque<(Arc<Line>, Coming)>,
}

enum Coming {
    Tensor(Form, Pending),
    Bare(Arrival),
}

pub struct MpiActor {
    rank: usize,
    size: usize,
    peers: BTreeMap<usize, (Connection, Receiver<Parcel>)>,
}

impl MpiActor {
    pub fn new(rank: usize, size: usize, peers: impl Iterator<Item = usize>) -> Self {
        Self { rank, size, peers: peers.map(|peer| (peer, Connection::new())).collect() }
    }

    pub fn connection(&self, rank: usize) -> &Connection {
        &self.peers[&rank].0
    }

    pub fn run(&mut self, watch: &Watch, reached: &Sender<()>) -> Result<(), Halt> {
        let communicator = Communicator::open(watch, self.rank, self.size)?;
        let _ = reached.send(());
        let mut underway =
            BTreeMap::from_iter(self.peers.keys().map(|&rank| (rank, Underway::default())));
        let mut last_move = Instant::now();
        // The last credits get a moment to arrive, so that MPI ends with nothing unread.
        while watch.check().is_ok() || last_move.elapsed() < GLANCE {
            let mut moved = false;
            while let Some((rank, frame)) = communicator.next_head()? {
                let (Some(queue), Some((connection, _))) =
                    (underway.get_mut(&rank), self.peers.get(&rank))
                else {
                    return Err(Halt::Failed(format!("rank {rank} sent a frame, but is no peer")));
                };
                queue.expect(&communicator, rank, connection, &frame)?;
            }
            for ((&rank, queue), (_, parcels)) in underway.iter_mut().zip(self.peers.values()) {
                for parcel in parcels.try_iter() {
                    queue.send(&communicator, rank, parcel)?;
                }
                moved |= queue.advance()?;
            }
            let is_busy =
                underway.values().any(|peer| peer.leaving.len() + peer.arriving.len() > 0);
            if moved {
                last_move = Instant::now();
            }
            back_off(if is_busy {
                last_move.elapsed().min(GLANCE / 20)
            } else {
                last_move.elapsed()
            });
        }
        communicator.close();
        Ok(())
    }
}

impl Underway {
    fn send(
        &mut self,
        communicator: &Communicator,
        rank: usize,
        parcel: Parcel,
    ) -> Result<(), Halt> {
        let (frame, tensor, line) = match parcel {
            Parcel::Bare(frame) => (frame, Tensor::default(), None),
            Parcel::Tensor(frame, tensor, line) => (frame, tensor, line),
            Parcel::Note(..) => unreachable!("links send no notes"),
        };
        let mut bytes = Vec::new();
        frame.write(&mut bytes, &[]).map_err(Halt::failed)?;
        self.leaving.push_back((communicator.send(rank, bytes, tensor)?, line));
        Ok(())
    }

    fn expect(
        &mut self,
        communicator: &Communicator,
        rank: usize,
        connection: &Connection,
        mut frame: &[u8],
    ) -> Result<(), Halt> {
        let (id, coming) = match Frame::read(&mut frame).map_err(Halt::failed)? {
            Frame::Credit(id) => (id, Coming::Bare(Arrival::Credit)),
            Frame::Blank(id, form) => (id, Coming::Bare(Arrival::Blank(form))),
            Frame::Tensor(id, form) => {
                let buffer = connection.lines.get(id).buffer(&form).map_err(Halt::failed)?;
                (id, Coming::Tensor(form, communicator.receive(rank, buffer)?))
            }
            frame => return Err(Halt::Failed(format!("rank {rank} sent {frame:?} over MPI"))),
        };
        self.arriving.push_back((connection.lines.get(id), coming));
        Ok(())
    }

    /// Hands on, in order, what has ended. Returns whether anything has.
    fn advance(&mut self) -> Result<bool, Halt> {
        let before = self.leaving.len() + self.arriving.len();
        while let Some((pending, line)) = self.leaving.front_mut()
            && let Some(tensor) = pending.poll()?
        {
            line.iter().zip([tensor]).for_each(|(line, tensor)| line.spares.lock().push(tensor));
            self.leaving.pop_front();
        }
        while let Some((line, coming)) = self.arriving.pop_front() {
            match coming {
                Coming::Bare(arrival) => line.deliver(arrival),
                Coming::Tensor(form, mut pending) => match pending.poll()? {
                    Some(tensor) => line.deliver(Arrival::Tensor(form, tensor)),
                    None => {
                        self.arriving.push_front((line, Coming::Tensor(form, pending)));
                        break;
                    }
                },
            }
        }
        Ok(self.leaving.len() + self.arriving.len() < before)
    }
}
