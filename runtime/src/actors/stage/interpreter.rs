//! Runs a stage's row of any table: receive, compute, send, and give back what is finished with.

use super::sums::Sums;
use super::{Hosted, Report, Stage, Totals};
use crate::Purpose;
use crate::actors::feeder::Order;
use crate::actors::pieces::Piece;
use crate::error::Halt;
use crate::journal::{Activity, Sent};
use crate::link::{Call, Tag};
use crate::schedule::{Action, Pass};
use crate::watch::Watch;
use std::time::Instant;
use sternwheel_kernels::{DType, Device, DeviceError, Tensor};
use sternwheel_stages::{Context, Microbatch, Parameters, Score, Usage};

/// What a stage reuses from action to action.
#[derive(Default)]
pub struct Memory {
    /// Counts changes of the weights.
    pub version: u64,
    scratch: Tensor,
    seeds: Tensor,
    sums: Sums,
    sends: Vec<Tensor>,
    spare: Vec<Microbatch>,
    /// Where a section leaves a value that the caller wants, and its copies on the host.
    wanted: Tensor,
    pub fetched: Vec<(usize, Tensor)>,
}

/// Weight passes that follow each other in one section run as one.
fn joins(first: &Action, second: &Action) -> bool {
    let postponed = |action: &Action| action.pass == Pass::WeightGradient;
    postponed(first) && postponed(second) && first.section == second.section
}

impl Stage {
    pub(super) fn interpret(&mut self, watch: &Watch, mut order: Order) -> Result<Report, Halt> {
        let (header, table) = (order.header.clone(), order.table.clone());
        watch.begin_step(header.step);
        if let Some(nccl) = &self.nccl_steps {
            nccl.begin_step(header.round, header.step, header.purpose, &order.table)?;
        }
        self.device.follow(&order.ready)?;
        let (terms, microbatches) = (self.objective.terms.len(), order.buffers.microbatches.len());
        self.memory.sums.open(&mut self.device, terms, microbatches)?;
        for hosted in &mut self.hosted {
            hosted.forward.begin_step(&order);
            hosted.backward.begin_step(&order);
        }
        let training = header.purpose == Purpose::Train;
        if training {
            self.size_sparse_gradients(&order)?;
            let (scale, seeds) = (self.loss_scale.unwrap_or(1.0), &mut order.buffers.seeds);
            seeds.as_mut_slice::<f32>().iter_mut().for_each(|seed| *seed *= scale);
            self.device.upload(seeds.as_bytes(), &mut self.memory.seeds, DType::F32, &[terms])?;
            self.handover.begin_step(&header)?;
        }
        // With loss scaling only the gradients count, and a step is skipped if they overflow.
        let objective = self.objective.clone();
        let finite = (training && self.loss_scale.is_none()).then_some(&objective.loss);
        for run in table.row(self.place.stage).chunk_by(joins) {
            self.act(watch, &mut order, run, finite)?;
            watch.beat()?;
        }
        self.memory.sums.close(&mut self.device)?;
        let update = training
            .then(|| self.handover.finish_step(watch, &header, &mut self.device, &mut self.weights))
            .transpose()?;
        let busy = update.as_ref().map_or_else(|| self.device.wait(), |update| Ok(update.busy))?;
        self.nccl_steps.iter().try_for_each(|nccl| nccl.finish_step(watch))?;
        // A loss that is not finite is reported ahead of the gradients that it ruined.
        self.memory.sums.settle(finite)?;
        let mut totals = Totals { busy: vec![busy], ..Totals::default() };
        if let Some(update) = update {
            update.fault.map_or(Ok(()), |what| Err(Halt::NonFinite(what)))?;
            totals.decision = update.decision;
            if update.sent_bytes > 0 {
                totals.page.add_sent(Sent {
                    from: self.place.stage,
                    to: None,
                    bytes: update.sent_bytes,
                });
            }
            self.loss_scale = self.loss_scale.and(Some(update.next_loss_scale));
            self.memory.version += 1;
        }
        watch.journal.hand_in(&mut self.device, header.round, header.step)?;
        let (round, finished) = (header.round, Instant::now());
        totals.sums = std::mem::take(&mut self.memory.sums.totals);
        Ok(Report { round, totals, finished, buffers: order.buffers })
    }

    /// Gives each table this step's ids, and its sparse accumulators a row for each. They are
    /// zeros already: an update clears what it reads, and new memory is zero.
    fn size_sparse_gradients(&mut self, order: &Order) -> Result<(), Halt> {
        for (number, table) in self.objective.tables.iter().enumerate() {
            let (rows, most) = (&order.buffers.rows[number], order.header.most_rows[number]);
            for (hosted, weights) in self.hosted.iter().zip(&mut self.weights) {
                let specs = &hosted.section.signature().parameters;
                let Some(index) = specs.iter().position(|spec| spec.name == table.parameter) else {
                    continue;
                };
                // Room for the most that there can be, so that no later batch of this size grows them.
                self.device.resize(&mut weights.rows[index], DType::I64, &[most])?;
                self.device.upload(
                    rows.as_bytes(),
                    &mut weights.rows[index],
                    DType::I64,
                    rows.shape(),
                )?;
                let width = weights.values[index].len() / table.height;
                for (gradient, usage) in weights.gradients[index].iter_mut().zip(&specs[index].uses)
                {
                    if *usage == Usage::Sparse {
                        self.device.resize(gradient, DType::F32, &[most, width])?;
                        self.device.resize(gradient, DType::F32, &[rows.len(), width])?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Does one action, or a run of weight passes.
    fn act(
        &mut self,
        watch: &Watch,
        order: &mut Order,
        run: &[Action],
        finite: Option<&Score>,
    ) -> Result<(), Halt> {
        let action @ Action { section: index, pass, microbatch } = run[0];
        let local = self.hosted.iter().position(|hosted| hosted.index == index);
        let local = local.expect("a checked table keeps a section on its stage");
        let Hosted { section, forward, backward, in_flight, .. } = &mut self.hosted[local];
        let Memory { version, scratch, seeds, sums, sends, spare, wanted, fetched } =
            &mut self.memory;
        let tag = Tag { round: order.header.round, microbatch: Some(microbatch) };
        let call = &mut Call { watch, device: &mut self.device, tag };
        let training = order.header.purpose == Purpose::Train;

        let position = match pass {
            Pass::Forward => {
                let Piece { first_sample, dims, packed } =
                    order.buffers.microbatches[microbatch].clone();
                let slot = microbatch % order.table.in_flight(index);
                let step = order.header.step;
                let mut started = Microbatch {
                    dims,
                    step,
                    first_sample,
                    packed,
                    slot,
                    ..spare.pop().unwrap_or_default()
                };
                forward.open(call, order, microbatch, &mut started.inputs, sends)?;
                in_flight.push_back(started);
                in_flight.len() - 1
            }
            Pass::Backward | Pass::InputGradient => {
                // Slots follow microbatches in a cycle, so they give the distance from the oldest.
                let slots = order.table.in_flight(index);
                let position = (microbatch + slots - in_flight[0].slot) % slots;
                backward.open(
                    call,
                    order,
                    microbatch,
                    &mut in_flight[position].gradients,
                    sends,
                )?;
                position
            }
            Pass::WeightGradient => 0,
        };

        let finishes = !training || matches!(pass, Pass::Backward | Pass::WeightGradient);
        let is_final =
            training && finishes && microbatch + run.len() == order.buffers.microbatches.len();
        let handover = &mut self.handover;
        let on_finished = &mut |device: &mut Device, weights: &mut Parameters, parameter: usize| {
            if is_final { handover.release(device, local, weights, parameter) } else { Ok(()) }
        };
        let (weights, version) = (&mut self.weights[local], *version);
        let fetch = order.header.fetch.as_deref().map(|name| (name, &mut *wanted));
        let compute = |device: &mut Device| {
            let context = &mut Context {
                device,
                scratch,
                weights,
                version,
                training,
                seeds,
                fetch,
                sends,
                sums: &mut sums.latest,
                on_finished,
            };
            match pass {
                Pass::Forward => section.forward(context, &in_flight[position]),
                Pass::Backward => section.backward(context, &in_flight[position]),
                Pass::InputGradient => section.backward_input(context, &in_flight[position]),
                Pass::WeightGradient => {
                    section.backward_weights(context, &in_flight.make_contiguous()[..run.len()])
                }
            }
        };
        let activity = || Activity::Run(action, run.len());
        let result = call.record(activity, |call| Ok(call.device.timed(compute)?))?;
        result.map_err(|cause| match cause.downcast_ref() {
            // It names its sample, in the words that a GPU's wait has for it.
            Some(DeviceError::Explained(_)) => Halt::failed(cause),
            _ => Halt::Failed(format!("{cause} (in action {action})")),
        })?;

        match pass {
            Pass::Forward => {
                let signature = section.signature();
                if let Some(port) = sends.iter().position(Tensor::is_empty)
                    && order.header.fetch.is_none()
                {
                    let name = &signature.forward.sends[port];
                    return Err(Halt::Failed(format!(
                        "`{name}` was left empty (in action {action})"
                    )));
                }
                if !wanted.is_empty() {
                    fetched.push((in_flight[position].first_sample, call.device.fetch(wanted)?));
                    call.device.resize(wanted, DType::F32, &[0])?;
                }
                sums.enter(call.device, microbatch, &signature.terms)?;
                if call.device.is_cpu() {
                    sums.settle(finite)?;
                }
                forward.send(call, sends)?;
            }
            Pass::Backward | Pass::InputGradient => {
                backward.send(call, sends)?;
            }
            Pass::WeightGradient => {}
        }
        for action in run.iter().filter(|_| finishes) {
            let mut done = in_flight.pop_front().expect("a checked table finishes what it started");
            forward.close(call, order, action.microbatch, &mut done.inputs)?;
            backward.close(call, order, action.microbatch, &mut done.gradients)?;
            spare.push(done);
        }
        if is_final {
            self.handover.release_all(call.device, local, &mut self.weights[local])?;
        }
        Ok(())
    }
}
