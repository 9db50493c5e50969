//! The sections' tallies of a step, added up over the whole job. They travel behind the norms.

use super::Share;
use std::collections::BTreeMap;
use sternwheel_stages::{Tally, UpdatePlan};

pub struct Tallies {
    divides_late: bool,
    skips_unused: bool,
    /// By position in the update plan: its name, and the updates that have passed it over.
    idle: Vec<(String, u64)>,
    /// Of the step under way, with the same positions.
    pub total: Tally,
}

impl Tallies {
    pub fn new(plan: &UpdatePlan) -> Self {
        let idle = plan.parameters.iter().map(|entry| (entry.name.clone(), 0)).collect();
        let UpdatePlan { divides_late, skips_unused, .. } = *plan;
        Self { divides_late, skips_unused, idle, total: Tally::default() }
    }

    /// A flag for each parameter, one for abandoning, and then each replica's count in two parts.
    pub fn len(&self, replicas: usize) -> usize {
        self.idle.len() + 1 + 2 * replicas
    }

    pub fn encode(&self, tally: &Tally, replica: Share) -> Vec<f32> {
        let mut numbers = vec![0.0; self.len(replica.count)];
        tally.used.iter().for_each(|&number| numbers[number] = 1.0);
        numbers[self.idle.len()] = tally.is_abandoned.into();
        let (at, rounded) = (self.len(replica.index), tally.count as f32);
        numbers[at..at + 2].copy_from_slice(&[rounded, (tally.count - f64::from(rounded)) as f32]);
        numbers
    }

    /// Takes the sum of what every stage has encoded.
    pub fn decode(&mut self, numbers: &[f32]) {
        let (flags, counts) = numbers.split_at(self.len(0));
        self.total = Tally {
            used: (0..self.idle.len()).filter(|&number| flags[number] > 0.0).collect(),
            count: if self.divides_late {
                counts.iter().copied().map(f64::from).sum()
            } else {
                1.0
            },
            is_abandoned: flags[self.idle.len()] > 0.0,
        };
    }

    /// An abandoned step skips none, since their accumulators must be cleared whatever the flags say.
    pub fn skips(&self, number: usize) -> bool {
        self.skips_unused && !self.total.is_abandoned && !self.total.used.contains(&number)
    }

    pub fn idle_updates(&self, number: usize) -> u64 {
        self.idle[number].1
    }

    pub fn record_update(&mut self) {
        for number in 0..self.idle.len() {
            self.idle[number].1 += u64::from(self.skips(number));
        }
    }

    pub fn save(&self) -> BTreeMap<String, u64> {
        self.idle.iter().filter(|(_, count)| *count > 0).cloned().collect()
    }

    pub fn restore(&mut self, saved: &BTreeMap<String, u64>) {
        for (name, count) in &mut self.idle {
            *count = saved.get(name).copied().unwrap_or(0);
        }
    }
}
