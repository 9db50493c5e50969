//! Sends whole weights between ranks, for a caller that asks for them.

use super::{Cluster, Topic};
use crate::error::Halt;
use crate::link::{Call, Link, Remote};
use crate::watch::Watch;
use std::collections::{BTreeMap, BTreeSet};
use sternwheel_kernels::{Device, Tensor};

/// A part of a master weight from element `start` on, or of a fetched value from that sample on.
#[derive(Clone)]
pub struct TensorPart {
    pub name: String,
    pub start: usize,
    pub values: Tensor,
}

impl TensorPart {
    /// Puts it in its place among whole `f32` weights.
    pub fn write_into(&self, weights: &mut BTreeMap<String, Tensor>) {
        let whole =
            weights.get_mut(&self.name).expect("a master has a weight").as_mut_slice::<f32>();
        whole[self.start..][..self.values.len()].copy_from_slice(self.values.as_slice());
    }
}

impl Cluster {
    /// The names that every rank leaves out. Rank 0 also learns those of each.
    pub fn unwanted(
        &self,
        watch: &Watch,
        own: &BTreeSet<String>,
    ) -> Result<(BTreeSet<String>, Vec<BTreeSet<String>>), Halt> {
        let mut each = Vec::new();
        let judge = |all: Vec<BTreeSet<String>>| {
            each = all;
            own.iter()
                .filter(|name| each.iter().all(|left_out| left_out.contains(*name)))
                .cloned()
                .collect()
        };
        let purpose = &|| "to read the weights".into();
        let shared = self.decide(watch, Topic::Parameters, purpose, own.clone(), judge)?;
        Ok((shared, each))
    }

    /// Sends whole weights, and then parts of masters, which replace parts of them.
    pub fn send_weights(
        &self,
        rank: usize,
        weights: BTreeMap<String, Tensor>,
        masters: Vec<TensorPart>,
    ) {
        let parts = weights.into_iter().map(|(name, values)| ((name, None), values));
        let (places, tensors): (Vec<_>, Vec<_>) = parts
            .chain(masters.into_iter().map(|part| ((part.name, Some(part.start)), part.values)))
            .unzip();
        self.send(rank, Topic::Parameters, &places);
        let link = Remote::new(self.connection(rank), Topic::Parameters as u64);
        tensors.into_iter().for_each(|tensor| link.give_away(tensor));
    }

    pub fn receive_weights(
        &self,
        watch: &Watch,
        rank: usize,
        weights: &mut BTreeMap<String, Tensor>,
        masters: &mut Vec<TensorPart>,
    ) -> Result<(), Halt> {
        let places: Vec<(String, Option<usize>)> =
            self.receive(watch, rank, Topic::Parameters, &|| "to send its weights".into())?;
        let link = Remote::new(self.connection(rank), Topic::Parameters as u64);
        let device = &mut Device::cpu(1).map_err(Halt::failed)?;
        let call = &mut Call::untagged(watch, device);
        for (name, start) in places {
            let (_, values) =
                link.receive(call, &|| format!("`{name}` from {}", self.name(rank)))?;
            match start {
                Some(start) => masters.push(TensorPart { name, start, values }),
                None => drop(weights.insert(name, values)),
            }
        }
        Ok(())
    }
}
