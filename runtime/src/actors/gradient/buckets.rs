//! Groups a stage's parameters into the buckets that travel and are reduced together.

use crate::topology::Topology;
use std::collections::HashMap;
use sternwheel_stages::{Parameter, Parameters};

/// Large enough that messages are few, and small enough that reduction starts early.
pub const BUCKET_ELEMENTS: usize = 1 << 18;

/// Some parameters of one section, away from it.
pub type Bucket = Vec<Parameter>;

/// Which parameters make a bucket.
#[derive(Clone, Debug)]
pub struct Members {
    /// The section's position among its stage's.
    pub section: usize,
    /// Positions in the section's signature.
    pub parameters: Vec<usize>,
    /// The same parameters' positions in the update plan.
    pub numbers: Vec<usize>,
    /// Whether this is a tied weight that another section owns.
    pub is_borrowed: bool,
}

impl Members {
    pub fn take(&self, weights: &mut Parameters) -> Bucket {
        self.parameters.iter().map(|&index| weights.take(index)).collect()
    }

    pub fn put(&self, weights: &mut Parameters, bucket: Bucket) {
        for (&index, parameter) in self.parameters.iter().zip(bucket) {
            weights.put(index, parameter);
        }
    }
}

/// A stage's buckets, of about so many elements, in the order in which its gradient actor takes them: roughly the order in
/// which they become final.
///
/// A tied weight has a bucket to itself. Borrowed ones come first and owned ones last, so an actor
/// has sent all that it owes before it waits for anything, and ties cannot deadlock.
pub fn plan_buckets(topology: &Topology, stage: usize, elements: usize) -> Vec<Members> {
    let holders = topology.holders.iter().enumerate();
    let numbers: HashMap<_, _> = holders
        .flat_map(|(number, holders)| holders.iter().map(move |&holder| (holder, number)))
        .collect();
    let (mut borrowed, mut plain, mut tied) = (Vec::new(), Vec::<Members>::new(), Vec::new());
    let sections: Vec<_> = topology.sections_on(stage).collect();
    for (local, &section) in sections.iter().enumerate().rev() {
        let mut room = 0;
        for (index, spec) in topology.signatures[section].parameters.iter().enumerate().rev() {
            let Some(&number) = numbers.get(&(section, index)) else { continue };
            let (holders, len) = (&topology.holders[number], spec.shape.iter().product::<usize>());
            let is_borrowed = holders[0] != (section, index);
            let alone = Members {
                section: local,
                parameters: vec![index],
                numbers: vec![number],
                is_borrowed,
            };
            match plain.last_mut() {
                _ if is_borrowed => borrowed.push(alone),
                _ if holders.len() > 1 => tied.push(alone),
                Some(open) if len < room => {
                    open.parameters.push(index);
                    open.numbers.push(number);
                    room -= len;
                }
                _ => {
                    plain.push(alone);
                    room = elements.saturating_sub(len);
                }
            }
        }
    }
    [borrowed, plain, tied].concat()
}
