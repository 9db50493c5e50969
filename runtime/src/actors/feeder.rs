//! Turns a batch into each stage's order for one step: its table, its microbatches' inputs, and
//! the seeds that make the gradient that of the whole batch's mean.

use super::pieces::{Piece, divide};
use crate::batch::Bound;
use crate::cluster::agreement::Intent;
use crate::link::Tag;
use crate::schedule::{self, Checked, Schedule};
use crate::topology::{Direction, Origin, Topology};
use crate::{Batch, Error, Layout, MAX_MICROBATCHES, Purpose};
use std::collections::HashMap;
use xxhash_rust::xxh3::xxh3_64;

use std::sync::Arc;
use sternwheel_kernels::{DType, Device, DeviceError, Ready, Tensor, TensorError, Update};
use sternwheel_stages::{Dims, Feed, Objective, Rate, Table};

/// A parameter's own rate, rule and decay.
pub type Grouped = (f64, Update);

/// What a step updates the parameters by.
#[derive(Debug, Default)]
pub struct Rates {
    /// For those that are in no group.
    pub usual: f64,
    /// By position in the update plan. It may end early.
    pub groups: Arc<[Option<Grouped>]>,
}

impl Rates {
    pub fn of(&self, number: usize) -> Option<Grouped> {
        *self.groups.get(number)?
    }
}

/// What is true of a step everywhere.
#[derive(Debug)]
pub struct Header {
    pub purpose: Purpose,
    /// Counts every batch sent, of either purpose.
    pub round: u64,
    /// The training step, from 1; for an evaluation, the last one.
    pub step: u64,
    pub rates: Rates,
    pub samples: usize,
    /// For each term, the scored items of the whole batch.
    pub counts: Vec<u64>,
    /// For each table, the most distinct ids that a batch of this size can hold.
    pub most_rows: Vec<usize>,
    /// In an evaluation, a value to keep for the caller.
    pub fetch: Option<String>,
}

impl Header {
    /// The tag of the step's messages that belong to no microbatch.
    pub fn tag(&self) -> Tag {
        Tag { round: self.round, microbatch: None }
    }
}

/// The memory of an order, which comes back with the report and is filled again.
#[derive(Debug, Default)]
pub struct Buffers {
    pub microbatches: Vec<Piece>,
    /// By the stage's feeds in order of section and port, then by microbatch.
    pub feeds: Vec<Vec<Tensor>>,
    pub seeds: Tensor,
    /// For each table, the whole batch's distinct ids.
    pub rows: Vec<Tensor>,
}

/// One stage's work for one batch.
pub struct Order {
    pub header: Arc<Header>,
    pub table: Arc<Checked>,
    pub buffers: Buffers,
    /// When the feeds are on the device.
    pub ready: Ready,
}

pub struct Feeder {
    pub objective: Arc<Objective>,
    layout: Layout,
    schedule: Schedule,
    rate: Rate,
    placement: Vec<usize>,
    /// For each stage, which of the objective's feeds it reads.
    readers: Vec<Vec<usize>>,
    /// This process's, each with its number. On a GPU, uploads run on these streams during the step
    /// before.
    devices: Vec<(usize, Device)>,
    tables: HashMap<(Purpose, usize), Arc<Checked>>,
    rows: Vec<Tensor>,
    counters: Tensor,
    /// A microbatch without its padding.
    trimmed: Vec<u8>,
    round: u64,
    pub steps: u64,
    /// The caller's, in place of the plan's.
    pub given_rate: Option<f64>,
    pub groups: Arc<[Option<Grouped>]>,
}

impl Feeder {
    pub fn new(
        schedule: &Schedule,
        rate: &Rate,
        objective: Arc<Objective>,
        topology: &Topology,
        layout: Layout,
        devices: Vec<(usize, Device)>,
    ) -> Self {
        let feeds_of = |stage| {
            let sections = topology.sections_on(stage);
            let origins =
                sections.flat_map(|section| topology.origins(Direction::Forward, section));
            let feed =
                |origin: &Origin| if let Origin::Feed(feed) = *origin { Some(feed) } else { None };
            origins.filter_map(feed).collect()
        };
        let (readers, placement) =
            ((0..layout.stages).map(feeds_of).collect(), topology.placement.clone());
        Self {
            objective,
            layout,
            schedule: schedule.clone(),
            rate: rate.clone(),
            placement,
            readers,
            devices,
            tables: HashMap::new(),
            rows: Vec::new(),
            counters: Tensor::default(),
            trimmed: Vec::new(),
            round: 0,
            steps: 0,
            given_rate: None,
            groups: Arc::default(),
        }
    }

    /// What the ranks compare before they make its orders.
    pub fn intent(&self, purpose: Purpose, batch: &Batch, fetch: Option<&str>) -> Intent {
        let mut manner = match (purpose, self.given_rate, fetch) {
            (Purpose::Train, Some(rate), _) => format!(" at a rate of {rate}"),
            (_, _, Some(name)) => format!(" for `{name}`"),
            _ => String::new(),
        };
        if purpose == Purpose::Train && !self.groups.is_empty() {
            let groups = serde_json::to_vec(&self.groups[..]).expect("it is plain data");
            manner += &format!(" with groups whose hash is {:016x}", xxh3_64(&groups));
        }
        Bound::new(batch, &self.objective)
            .map_or_else(Intent::Refuse, |_| Intent::run(purpose, manner, batch))
    }

    /// One order for each of this process's devices. A refused batch changes nothing.
    pub fn orders(
        &mut self,
        purpose: Purpose,
        batch: &Batch,
        fetch: Option<&str>,
        spare: Vec<Buffers>,
    ) -> Result<(Arc<Header>, Vec<Order>), Error> {
        let objective = self.objective.clone();
        let bound = Bound::new(batch, &objective).map_err(Error::Batch)?;
        let (tensors, whole) = (&bound.tensors, bound.whole);
        // A batch that scores nothing has no gradient, and changes no weight. If it has samples it
        // still counts as a step, so that a step's number goes on telling its place in the data.
        let step = self.steps + u64::from(purpose == Purpose::Train && whole.batch > 0);
        let scores = objective.loss.parts.iter().any(|&(term, _)| bound.counts[term] > 0);
        let purpose = if scores { purpose } else { Purpose::Evaluate };
        let tables = if purpose == Purpose::Train { &objective.tables[..] } else { &[] };
        self.rows.resize_with(objective.tables.len(), Tensor::default);
        let find_rows = |(table, rows): (&Table, &mut Tensor)| {
            let ids: Vec<_> = table.feeds.iter().flat_map(|&feed| tensors[feed]).collect();
            distinct_ids(&ids, table.height, rows).map_err(out_of_memory)
        };
        let most_rows: Vec<_> =
            tables.iter().zip(&mut self.rows).map(find_rows).collect::<Result<_, _>>()?;
        let header = Arc::new(Header {
            purpose,
            round: self.round + 1,
            step,
            rates: Rates {
                usual: self.given_rate.unwrap_or_else(|| self.rate.after(self.steps)),
                groups: self.groups.clone(),
            },
            samples: whole.batch,
            counts: bound.counts.clone(),
            most_rows,
            fetch: fetch.map(Into::into),
        });
        if tensors.iter().any(Option::is_none) {
            write_counters(&header, &mut self.counters)?;
        }
        let (mut orders, mut spare) = (Vec::new(), spare.into_iter());
        // A fetched value must keep its samples apart.
        let shares = divide(self.layout, &bound, objective.can_pack && fetch.is_none());
        for (replica, pieces) in shares.into_iter().enumerate() {
            let table = self.table(purpose, pieces.len())?;
            let stages = self.layout.stages;
            for (number, device) in
                self.devices.iter_mut().filter(|(number, _)| number / stages == replica)
            {
                let feeds = &self.readers[*number % stages];
                let mut buffers = spare.next().unwrap_or_default();
                buffers.microbatches.clone_from(&pieces);
                buffers.feeds.resize_with(feeds.len(), Vec::new);
                for (microbatches, &feed) in buffers.feeds.iter_mut().zip(feeds) {
                    let whole = tensors[feed].unwrap_or(&self.counters);
                    upload_pieces(
                        device,
                        whole,
                        &objective.feeds[feed],
                        &buffers.microbatches,
                        &mut self.trimmed,
                        microbatches,
                    )
                    .map_err(Error::start)?;
                }
                buffers.rows.resize_with(self.rows.len(), Tensor::default);
                for ((copy, rows), &most) in
                    buffers.rows.iter_mut().zip(&self.rows).zip(&header.most_rows)
                {
                    copy_ids(rows, most, copy).map_err(out_of_memory)?;
                }
                write_seeds(&objective, &header.counts, &mut buffers.seeds)?;
                let ready = device.ready().map_err(Error::start)?;
                orders.push(Order { header: header.clone(), table: table.clone(), buffers, ready });
            }
        }
        (self.round, self.steps) = (header.round, header.step);
        Ok((header, orders))
    }

    fn table(&mut self, purpose: Purpose, microbatches: usize) -> Result<Arc<Checked>, Error> {
        if let Some(table) = self.tables.get(&(purpose, microbatches)) {
            return Ok(table.clone());
        }
        if microbatches > MAX_MICROBATCHES {
            return Err(Error::Batch(format!(
                "the batch makes {microbatches} microbatches in a replica; the limit is {MAX_MICROBATCHES}"
            )));
        }
        if let (Some(most), Purpose::Train) = (self.schedule.most_microbatches(), purpose)
            && microbatches > most
        {
            return Err(Error::Batch(format!(
                "the batch makes {microbatches} microbatches in a replica, but the schedule's table has {most}"
            )));
        }
        let table = match purpose {
            Purpose::Train => self.schedule.table(self.layout.stages, microbatches),
            Purpose::Evaluate => {
                schedule::evaluation(self.layout.stages, &self.placement, microbatches)
            }
        };
        let table = Checked::new(table, &self.placement, microbatches, purpose == Purpose::Train)?;
        // Batches of ever-changing size would otherwise keep a table for each.
        if self.tables.len() == 64 {
            self.tables.clear();
        }
        Ok(self.tables.entry((purpose, microbatches)).or_insert(Arc::new(table)).clone())
    }
}

fn out_of_memory(error: impl ToString) -> Error {
    Error::Batch(error.to_string())
}

/// Finds the distinct ids below `height`, ascending. Returns the most that there could have been.
///
/// An input may hold other numbers beside its ids; a stray id is caught where it is looked up.
pub fn distinct_ids(
    ids: &[&Tensor],
    height: usize,
    rows: &mut Tensor,
) -> Result<usize, TensorError> {
    let count = ids.iter().map(|ids| ids.len()).sum();
    rows.resize(DType::I64, &[count])?;
    let all = rows.as_mut_slice::<i64>();
    all.iter_mut()
        .zip(ids.iter().flat_map(|ids| ids.as_slice::<i64>()))
        .for_each(|(slot, &id)| *slot = id);
    all.sort_unstable();
    let mut kept = 0;
    for index in 0..count {
        if (0..height as i64).contains(&all[index]) && all[..kept].last() != Some(&all[index]) {
            all[kept] = all[index];
            kept += 1;
        }
    }
    rows.resize(DType::I64, &[kept]).map(|()| count.min(height))
}

/// Copies ids into a tensor with room for `most`, so that no later batch of this size grows it.
fn copy_ids(rows: &Tensor, most: usize, copy: &mut Tensor) -> Result<(), TensorError> {
    copy.resize(DType::I64, &[most])?;
    copy.resize(DType::I64, rows.shape())?;
    copy.as_mut_bytes().copy_from_slice(rows.as_bytes());
    Ok(())
}

fn write_counters(header: &Header, counters: &mut Tensor) -> Result<(), Error> {
    counters.resize(DType::I64, &[header.samples, 2]).map_err(out_of_memory)?;
    let step = if header.purpose == Purpose::Train { header.step as i64 } else { 0 };
    for (sample, counter) in counters.as_mut_slice().as_chunks_mut().0.iter_mut().enumerate() {
        *counter = [step, sample as i64];
    }
    Ok(())
}

fn write_seeds(objective: &Objective, counts: &[u64], seeds: &mut Tensor) -> Result<(), Error> {
    seeds.resize(DType::F32, &[counts.len()]).map_err(out_of_memory)?;
    for (term, seed) in seeds.as_mut_slice::<f32>().iter_mut().enumerate() {
        *seed = (objective.loss.weight(term) / counts[term].max(1) as f64) as f32;
    }
    Ok(())
}

fn upload_pieces(
    device: &mut Device,
    whole: &Tensor,
    Feed { ty, is_free, .. }: &Feed,
    pieces: &[Piece],
    trimmed: &mut Vec<u8>,
    microbatches: &mut Vec<Tensor>,
) -> Result<(), DeviceError> {
    // Never shortened, so that a short batch frees nothing that the next one needs.
    microbatches.resize_with(microbatches.len().max(pieces.len()), Tensor::default);
    for (Piece { first_sample, dims, packed }, microbatch) in pieces.iter().zip(microbatches) {
        let (row, all) = (whole.as_bytes().len() / whole.shape()[0], whole.as_bytes());
        let bytes_for = |sequence| Dims { batch: 1, sequence }.count(&ty.dims) * ty.dtype.size();
        let mut shape = dims.shape(&ty.dims);
        shape.extend(whole.shape()[1..].iter().copied().filter(|_| *is_free));
        let mut bytes = &all[first_sample * row..][..dims.batch * row];
        trimmed.clear();
        if let Some(packed) = packed {
            for (sample, place) in packed.places.iter().enumerate() {
                trimmed.extend(&all[place * row..][..bytes_for(packed.samples.rows(sample).len())]);
            }
            // The counters still have a row for each sample.
            shape[0] = trimmed.len() / bytes_for(dims.sequence);
            bytes = trimmed;
        } else if !is_free && bytes_for(dims.sequence) < row {
            bytes
                .chunks(row)
                .for_each(|sample| trimmed.extend(&sample[..bytes_for(dims.sequence)]));
            bytes = trimmed;
        }
        device.upload(bytes, microbatch, ty.dtype, &shape)?;
    }
    Ok(())
}
