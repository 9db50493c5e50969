//! What ranks settle before they act: that all are making the same call, on the same batch.

use super::{Cluster, Topic};
use crate::error::Halt;
use crate::watch::Watch;
use crate::{Batch, Error, Purpose};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use sternwheel_kernels::Tensor;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Intent {
    Start,
    /// With any more words for the call, and each input's name, its type and shape, and the hash of its
    /// elements.
    Run(Purpose, String, Vec<(String, String, u64)>),
    /// A stream has no more batches.
    End,
    /// Its caller wants no more, which ends it on every rank.
    Break,
    /// It has been cancelled, and so is the call on every rank.
    Cancel,
    ReadWeights,
    /// With their hash.
    SetWeights(u64),
    Save,
    Load,
    /// The verdict is whether any rank says yes.
    Vote(bool),
    /// What it was about to do cannot be done.
    Refuse(String),
}

impl Intent {
    pub fn run(purpose: Purpose, manner: String, batch: &Batch) -> Self {
        let describe = |(name, tensor): (&str, &Tensor)| {
            (format!("`{name}`"), tensor.form(), xxh3_64(tensor.as_bytes()))
        };
        let mut inputs: Vec<_> = batch.iter().map(describe).collect();
        inputs.sort();
        let lengths =
            batch.lengths().unwrap_or_default().iter().flat_map(|&len| (len as u64).to_le_bytes());
        inputs.push(("the lengths".into(), String::new(), xxh3_64(&lengths.collect::<Vec<_>>())));
        Self::Run(purpose, manner, inputs)
    }

    pub fn set_weights(weights: &BTreeMap<String, Tensor>) -> Self {
        Self::SetWeights(
            weights.values().fold(0, |hash, weight| xxh3_64_with_seed(weight.as_bytes(), hash)),
        )
    }

    fn verb(&self) -> String {
        String::from(match self {
            Self::Start => "starts",
            Self::Run(Purpose::Train, manner, _) => return format!("trains on a batch{manner}"),
            Self::Run(Purpose::Evaluate, manner, _) => return format!("evaluates a batch{manner}"),
            Self::End | Self::Break | Self::Cancel | Self::Refuse(_) => "has no more batches",
            Self::ReadWeights => "reads the weights",
            Self::SetWeights(hash) => return format!("sets weights whose hash is {hash:016x}"),
            Self::Save => "saves a checkpoint",
            Self::Load => "loads a checkpoint",
            Self::Vote(_) => "asks the other ranks a question",
        })
    }
}

/// Whether to go on, or why the call is refused on every rank.
pub type Verdict = Result<bool, Error>;

impl Cluster {
    pub fn agree(&self, watch: &Watch, steps: u64, intent: Intent) -> Result<Verdict, Halt> {
        watch.begin_step(steps + 1);
        let purpose = match intent {
            Intent::Start => "to start".to_owned(),
            _ => format!("to go on after step {steps}"),
        };
        self.decide(watch, Topic::Intents, &|| purpose.clone(), intent, |all| {
            match all.contains(&Intent::Cancel) {
                true => Err(Error::Cancelled),
                false => self.judge(steps, &all).map_err(Error::Batch),
            }
        })
    }

    fn judge(&self, steps: u64, all: &[Intent]) -> Result<bool, String> {
        let mut refusals = all.iter().enumerate().filter_map(|(rank, intent)| {
            if let Intent::Refuse(cause) = intent { Some((rank, cause)) } else { None }
        });
        if let Some((rank, cause)) = refusals.next() {
            return Err(if all.iter().all(|intent| *intent == all[0]) {
                cause.clone()
            } else {
                format!("{}: {cause}", self.name(rank))
            });
        }
        if all.iter().all(|intent| matches!(intent, Intent::Vote(_))) {
            return Ok(all.contains(&Intent::Vote(true)));
        }
        if all.contains(&Intent::Break) {
            return Ok(false);
        }
        let Some(rank) = all.iter().position(|intent| *intent != all[0]) else {
            return Ok(all[0] != Intent::End);
        };
        let other = self.name(rank);
        Err(match (&all[0], &all[rank]) {
            (first @ Intent::Run(.., here), second @ Intent::Run(.., there))
                if first.verb() == second.verb() =>
            {
                let (here, there) = here
                    .iter()
                    .zip(there)
                    .find(|(here, there)| here != there)
                    .expect("both fit the model");
                let how = if here.1 == there.1 {
                    "has other values".into()
                } else {
                    format!("is {}, not {}", there.1, here.1)
                };
                format!(
                    "after step {steps}, {other} has another batch than rank 0: {} {how}; every rank must be given the whole batch",
                    here.0
                )
            }
            (here, there) => {
                format!("after step {steps}, rank 0 {}, but {other} {}", here.verb(), there.verb())
            }
        })
    }

    /// Refuses a start at which two ranks hold one parameter with different checksums.
    pub fn compare_weights(
        &self,
        watch: &Watch,
        own: BTreeMap<String, u64>,
    ) -> Result<Result<(), String>, Halt> {
        self.decide(watch, Topic::Intents, &|| "to start".into(), own, |all| {
            let mut first_holders = BTreeMap::new();
            for (rank, checksums) in all.iter().enumerate() {
                for (name, checksum) in checksums {
                    let first = *first_holders.entry(name).or_insert(rank);
                    if all[first][name] != *checksum {
                        let [first, other] = [first, rank].map(|rank| self.name(rank));
                        return Err(format!(
                            "{other} starts from other weights than {first}: `{name}` differs"
                        ));
                    }
                }
            }
            Ok(())
        })
    }
}
