//! A pipeline's call that brings one value of a forward pass to the caller.

use super::Pipeline;
use crate::actors::stage::Command;
use crate::cluster::{Cluster, TensorPart};
use crate::error::Halt;
use crate::watch::Watch;
use crate::{Batch, Error, Outcome, Purpose};
use std::collections::BTreeMap;
use sternwheel_kernels::Tensor;

impl Pipeline {
    /// Evaluates a batch, and joins every microbatch's part of a value along its first axis. Each rank
    /// gets all of it.
    pub fn fetch(&mut self, batch: &Batch, name: &str) -> Result<(Outcome, Tensor), Error> {
        let outcome = self.run_keeping(Purpose::Evaluate, batch, Some(name))?;
        let value = self.call(|Self { stages, cluster, .. }| {
            let own = stages.ask_all("to hand over a value", Command::TakeFetched)?;
            let piece = |(start, values)| TensorPart { name: name.into(), start, values };
            let mut pieces = own.into_iter().flatten().map(piece).collect();
            cluster.iter().try_for_each(|cluster| share(cluster, &stages.watch, &mut pieces))?;
            Ok(join(name, pieces, outcome.samples)?)
        })?;
        Ok((outcome, value))
    }
}

/// They travel as parts of weights do, through rank 0.
fn share(cluster: &Cluster, watch: &Watch, pieces: &mut Vec<TensorPart>) -> Result<(), Halt> {
    let no_weights = BTreeMap::new;
    if cluster.rank != 0 {
        cluster.send_weights(0, no_weights(), std::mem::take(pieces));
        return cluster.receive_weights(watch, 0, &mut no_weights(), pieces);
    }
    for rank in 1..cluster.devices.len() {
        cluster.receive_weights(watch, rank, &mut no_weights(), pieces)?;
    }
    for rank in 1..cluster.devices.len() {
        cluster.send_weights(rank, no_weights(), pieces.clone());
    }
    Ok(())
}

fn join(name: &str, mut pieces: Vec<TensorPart>, samples: usize) -> Result<Tensor, Error> {
    pieces.sort_by_key(|piece| piece.start);
    let ends = pieces.iter().skip(1).map(|next| next.start).chain([samples]);
    for (TensorPart { start, values, .. }, end) in pieces.iter().zip(ends) {
        let (shape, count) = (values.shape(), end - start);
        if shape.first() != Some(&count) {
            return Err(Error::Batch(format!(
                "`{name}` has shape {shape:?} for {count} samples, but a prediction's first axis must be the samples"
            )));
        }
    }
    let first = &pieces.first().ok_or(Error::Batch("the batch has no samples".into()))?.values;
    let mut shape = first.shape().to_vec();
    let differs = |part: &&Tensor| part.dtype() != first.dtype() || part.shape()[1..] != shape[1..];
    if let Some(other) = pieces.iter().map(|piece| &piece.values).find(differs) {
        let [first, other] = [first, other].map(|part| part.form());
        return Err(Error::Batch(format!(
            "`{name}` is {first} in one microbatch, and {other} in another"
        )));
    }
    shape[0] = samples;
    let mut whole = Tensor::try_zeros(first.dtype(), &shape)
        .map_err(|cause| Error::Batch(cause.to_string()))?;
    let mut rest = whole.as_mut_bytes();
    for bytes in pieces.iter().map(|piece| piece.values.as_bytes()) {
        rest.split_off_mut(..bytes.len()).expect("they add up").copy_from_slice(bytes);
    }
    Ok(whole)
}
