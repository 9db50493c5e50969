//! The pipeline's hold on its stage actors: those of this process, and through its cluster the rest.

use super::wiring::StageHandle;
use crate::actors::feeder::{Buffers, Header};
use crate::actors::stage::{Command, Totals};
use crate::cluster::agreement::{Intent, Verdict};
use crate::cluster::{Cluster, Topic};
use crate::error::Halt;
use crate::journal::Page;
use crate::watch::Watch;
use crate::{Decision, Layout, Record, Sent};
use crossbeam_channel::{Receiver, Sender, bounded};
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};
use sternwheel_kernels::Tensor;

/// What came of one batch.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// The training step, from 1; for an evaluation or an empty batch, the last one.
    pub step: u64,
    /// The learning rate.
    pub rate: f64,
    /// The samples in the batch.
    pub samples: usize,
    /// Each term's sum, before the update.
    pub sums: Vec<f64>,
    /// Each term's count.
    pub counts: Vec<u64>,
    /// What the gradient actors decided.
    pub decision: Decision,
    /// What the stages of all replicas have sent. Between stages, it may include some of the next batch's.
    pub sent: Vec<Sent>,
    /// On rank 0 of a traced job, what the actors have done since the last outcome.
    pub records: Vec<Record>,
    /// For each stage, the most tensor memory that any of its devices has held.
    pub peak_bytes: Vec<usize>,
    /// Each stage's time spent computing, averaged over the replicas.
    pub busy: Vec<Duration>,
    /// When the last stage to finish did.
    pub finished: Instant,
}

pub struct Stages {
    pub handles: Vec<StageHandle>,
    pub layout: Layout,
    pub watch: Watch,
    pub pages: Receiver<Page>,
}

impl Stages {
    pub fn tell(&self, commands: impl Iterator<Item = Command>) -> Result<(), Halt> {
        let mut pairs = self.handles.iter().zip(commands);
        pairs.try_for_each(|(handle, command)| {
            handle.commands.send(command).map_err(|_| Halt::Stopped)
        })
    }

    fn ask<T>(
        &self,
        handle: &StageHandle,
        question: impl FnOnce(Sender<T>) -> Command,
    ) -> Result<T, Halt> {
        let (reply, answer) = bounded(1);
        handle.commands.send(question(reply)).map_err(|_| Halt::Stopped)?;
        self.watch.receive(&answer, || format!("the weights of {}", handle.actor))
    }

    /// Has all the stages do something at once.
    pub fn ask_all<T>(
        &self,
        task: &str,
        mut question: impl FnMut(Sender<T>) -> Command,
    ) -> Result<Vec<T>, Halt> {
        let (replies, answers): (Vec<_>, Vec<_>) = self.handles.iter().map(|_| bounded(1)).unzip();
        self.tell(replies.into_iter().map(&mut question))?;
        let answer = |(handle, answer): (&StageHandle, _)| {
            self.watch.receive(&answer, || format!("{} {task}", handle.actor))
        };
        self.handles.iter().zip(answers).map(answer).collect()
    }

    /// In a cluster they go through rank 0, and each rank gets only those that it wants.
    pub fn weights(
        &self,
        cluster: Option<&Cluster>,
        left_out: BTreeSet<String>,
    ) -> Result<BTreeMap<String, Tensor>, Halt> {
        let (unwanted, each) = match cluster {
            Some(cluster) => cluster.unwanted(&self.watch, &left_out)?,
            None => (left_out.clone(), Vec::new()),
        };
        let (mut weights, mut masters) = (BTreeMap::new(), Vec::new());
        for handle in &self.handles {
            if handle.actor.replica.unwrap_or(0) == 0 {
                // A tied weight is copied once.
                let others = unwanted.iter().chain(weights.keys()).cloned().collect();
                weights.extend(self.ask(handle, |reply| Command::ReadWeights(others, reply))?);
            }
            // Sharded masters are spread over all the replicas. Whole ones are the same on each.
            let is_news = |start: usize| start > 0 || handle.actor.replica.unwrap_or(0) == 0;
            let own = self.ask(handle, Command::ReadMasters)?.into_iter();
            masters.extend(
                own.filter(|master| is_news(master.start) && !unwanted.contains(&master.name)),
            );
        }
        if let Some(cluster) = cluster.filter(|cluster| cluster.rank != 0) {
            cluster.send_weights(0, std::mem::take(&mut weights), masters);
            return cluster
                .receive_weights(&self.watch, 0, &mut weights, &mut Vec::new())
                .map(|()| weights);
        }
        let others = || {
            cluster
                .into_iter()
                .flat_map(|cluster| (1..cluster.devices.len()).map(move |rank| (cluster, rank)))
        };
        others().try_for_each(|(cluster, rank)| {
            cluster.receive_weights(&self.watch, rank, &mut weights, &mut masters)
        })?;
        masters.iter().for_each(|master| master.write_into(&mut weights));
        for (cluster, rank) in others() {
            let wanted = weights.iter().filter(|(name, _)| !each[rank].contains(*name));
            cluster.send_weights(
                rank,
                wanted.map(|(name, tensor)| (name.clone(), tensor.clone())).collect(),
                Vec::new(),
            );
        }
        weights.retain(|name, _| !left_out.contains(name));
        Ok(weights)
    }

    /// Waits for every stage's report, on every rank.
    pub fn collect(
        &self,
        cluster: Option<&Cluster>,
        header: &Header,
    ) -> Result<(Outcome, Vec<Buffers>), Halt> {
        self.watch.begin_step(header.step);
        let (mut reports, mut buffers, mut finished) = (Vec::new(), Vec::new(), None);
        let purpose = || format!("to finish step {}", header.step);
        for StageHandle { actor, reports: inbox, meter, .. } in &self.handles {
            let report = loop {
                let report = self.watch.receive(inbox, || format!("{actor} {}", purpose()))?;
                if report.round == header.round {
                    break report;
                }
            };
            finished = finished.max(Some(report.finished));
            let totals = Totals { peak_bytes: vec![meter.peak()], ..report.totals };
            reports.push((self.layout.device(*actor), totals));
            buffers.push(report.buffers);
        }
        self.pages.try_iter().for_each(|page| reports[0].1.page.append(page));
        // The records stay with whoever adds them up.
        let mut records = Vec::new();
        let mut add_up = |all| {
            let mut totals = self.add_up(all);
            records = std::mem::take(&mut totals.page.records);
            totals
        };
        let Totals { sums, decision, page: Page { sent, .. }, busy, peak_bytes } = match cluster {
            None => add_up(reports),
            Some(cluster) => {
                cluster.decide(&self.watch, Topic::Reports, &purpose, reports.remove(0), add_up)?
            }
        };
        let (&Header { step, samples, .. }, counts) = (header, header.counts.clone());
        let rate = header.rates.usual;
        let finished = finished.filter(|_| cluster.is_none()).unwrap_or_else(Instant::now);
        Ok((
            Outcome {
                step,
                rate,
                samples,
                sums,
                counts,
                decision,
                sent,
                records,
                peak_bytes,
                busy,
                finished,
            },
            buffers,
        ))
    }

    /// In the order of the devices, whichever ranks they are on.
    fn add_up(&self, mut reports: Vec<(usize, Totals)>) -> Totals {
        reports.sort_by_key(|(device, _)| *device);
        let Layout { stages, replicas, .. } = self.layout;
        let mut total = Totals {
            sums: vec![0.0; reports[0].1.sums.len()],
            busy: vec![Duration::ZERO; stages],
            peak_bytes: vec![0; stages],
            ..Totals::default()
        };
        for (device, report) in reports {
            total.sums.iter_mut().zip(report.sums).for_each(|(total, sum)| *total += sum);
            total.busy[device % stages] += report.busy.iter().sum::<Duration>() / replicas as u32;
            let peak = &mut total.peak_bytes[device % stages];
            *peak = report.peak_bytes.into_iter().fold(*peak, usize::max);
            total.decision = report.decision;
            total.page.append(report.page);
        }
        total
    }
}

/// The ranks' verdict on what this one is about to do. Alone, it has nobody to ask.
pub fn agree(
    cluster: Option<&Cluster>,
    watch: &Watch,
    steps: u64,
    intent: impl FnOnce() -> Intent,
) -> Result<Verdict, Halt> {
    cluster.map_or(Ok(Ok(true)), |cluster| cluster.agree(watch, steps, intent()))
}
