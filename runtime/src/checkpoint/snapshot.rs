//! One device's share of a checkpoint, copied to the host so that training can go on.

use super::manifest::Progress;
use crate::Layout;
use crate::layout::even_piece;
use crate::topology::Topology;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use sternwheel_kernels::{DType, Device, DeviceError, Rule, Tensor};
use sternwheel_stages::UpdatePlan;

/// A parameter's master if it has one, since the parameter is then only that, rounded.
pub const WEIGHT: &str = "weight";

/// What a job's checkpoints hold.
pub struct Contents {
    pub shapes: BTreeMap<String, Vec<usize>>,
    pub rule: Rule,
    pub trained: BTreeSet<String>,
    /// For each parameter without a master, the first stage that has it.
    stages: BTreeMap<String, usize>,
}

impl Contents {
    pub fn new(topology: &Topology, plan: &UpdatePlan) -> Self {
        let (mut shapes, mut stages) = (BTreeMap::new(), BTreeMap::new());
        for (signature, &stage) in topology.signatures.iter().zip(&topology.placement) {
            for spec in &signature.parameters {
                shapes.insert(spec.name.clone(), spec.shape.to_vec());
                stages.entry(spec.name.clone()).or_insert(stage);
            }
        }
        plan.parameters
            .iter()
            .filter(|entry| entry.has_master)
            .for_each(|entry| _ = stages.remove(&entry.name));
        let rule = plan.parameters.first().map_or(Rule::Sgd, |entry| entry.update.rule);
        Self {
            shapes,
            rule,
            trained: plan.parameters.iter().map(|entry| entry.name.clone()).collect(),
            stages,
        }
    }

    /// Has a snapshot copy all of its stage's parameters but these.
    pub fn assign(&self, snapshot: &mut Snapshot, layout: Layout, omitted: &BTreeSet<String>) {
        let own = self.stages.iter().filter(|(name, stage)| {
            **stage == snapshot.device % layout.stages && !omitted.contains(*name)
        });
        snapshot.weights = own.map(|(name, _)| name.clone()).collect();
        snapshot.pieces.retain(|(_, _, name), _| !omitted.contains(name));
    }

    pub fn empty_snapshot(&self, layout: Layout, device: usize) -> Snapshot {
        Snapshot {
            device,
            replica: [device / layout.stages, layout.replicas],
            weights: BTreeSet::new(),
            pieces: BTreeMap::new(),
            progress: Progress::default(),
            rehearsal: None,
        }
    }
}

/// A piece's kind, first element and parameter.
type Key = (&'static str, usize, String);

/// Its tensors are kept from one save to the next, because new memory takes longer than the copy.
pub struct Snapshot {
    pub device: usize,
    /// Its replica, and how many there are.
    replica: [usize; 2],
    /// The parameters that its stage copies. Its gradient actor adds masters and state.
    pub weights: BTreeSet<String>,
    pub pieces: BTreeMap<Key, Tensor>,
    pub progress: Progress,
    /// In a rehearsal, nothing is copied, and this lists what each piece will need.
    pub rehearsal: Option<Vec<(Key, DType, usize)>>,
}

impl Snapshot {
    /// Takes the memory that a rehearsal asked for. If it is refused, the first save says so.
    pub fn make_room(&mut self) {
        for (key, dtype, len) in self.rehearsal.take().into_iter().flatten() {
            let _ = self.pieces.entry(key).or_default().resize(dtype, &[len]);
        }
    }

    /// Copies this replica's share of a tensor that all replicas have alike.
    pub fn add_share(
        &mut self,
        device: &mut Device,
        kind: &'static str,
        name: &str,
        whole: &Tensor,
    ) -> Result<(), DeviceError> {
        let share = even_piece(&(0..whole.len()), self.replica[1], self.replica[0]);
        self.add(device, (kind, share.start, name), whole, share)
    }

    /// Copies a range of a tensor, whose place in the parameter the key gives.
    pub fn add(
        &mut self,
        device: &mut Device,
        (kind, start, name): (&'static str, usize, &str),
        tensor: &Tensor,
        range: Range<usize>,
    ) -> Result<(), DeviceError> {
        if range.is_empty() {
            return Ok(());
        }
        let key = (kind, start, name.into());
        if let Some(needs) = &mut self.rehearsal {
            needs.push((key, tensor.dtype(), range.len()));
            return Ok(());
        }
        let copy = self.pieces.entry(key).or_default();
        copy.resize(tensor.dtype(), &[range.len()])?;
        device.read(tensor, range.start, copy)
    }
}
