//! A static list of ops over named, typed values.
//!
//! Every value is written once. The batch axis stays the first of any value that has it, and only
//! a score's final sum removes it, so no op mixes samples and a batch can be divided at will.
//!
//! It may import only the plain types.

mod forward;
mod listing;
pub mod ops;
mod update;

pub use listing::{Listed, list};
pub(crate) use update::{UpdateNode, UpdateOp};

use crate::{Count, Dim, Feed, Init, Objective, Score, Table, Type};
use ops::Op;
use smallvec::SmallVec;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Index;
use std::sync::Arc;

/// The most elements in a parameter, or in one sample of any other value.
const MAX_ELEMENTS: usize = 1 << 33;

/// Why a program was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum ProgramError {
    #[error("{op}({operands}): {cause}")]
    Op { op: String, operands: String, cause: String },
    #[error("the name `{0}` is already taken")]
    NameTaken(String),
    #[error("{0:?} cannot be a name: a name is not empty, and has no `@` or control character")]
    BadName(String),
    #[error("`{name}` would be {ty}; a tensor holds between 1 and {MAX_ELEMENTS} elements")]
    Size { name: String, ty: Type },
    #[error("parameter `{name}`: {cause}")]
    Parameter { name: String, cause: &'static str },
    #[error("`{reader}` on stage {stage} reads `{value}` from the later stage {from}")]
    FlowsBack { reader: String, stage: usize, value: String, from: usize },
    #[error("`{0}` is outside every stage guard, although other ops are inside one")]
    Unguarded(String),
    #[error("stage {0} has no op, although a later stage has")]
    EmptyStage(usize),
    #[error("the loss depends on no trainable parameter")]
    NothingToTrain,
}

/// Names a value of one program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize)]
pub struct ValueId(pub usize);

/// Where a value comes from.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub enum Source {
    /// The feeder.
    Input,
    /// The weights, which start like this.
    Parameter(Init),
    /// An op.
    Computed,
    /// The runtime: the gradient of the loss in this term's sum.
    Seed(usize),
    /// An op that adds to it through the whole step: the gradient of one use of this parameter.
    Accumulator(ValueId),
    /// The feeder: the distinct ids at which the whole batch looks this parameter up.
    Rows(ValueId),
}

/// A named, typed value.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the types say it")]
pub struct Value {
    pub name: String,
    pub ty: Type,
    pub source: Source,
}

/// The part of a step that an op belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// The forward pass.
    Forward,
    /// A forward op that runs again in the backward pass, so that its result need not be kept.
    Recompute,
    /// The gradient of an activation.
    InputGradient,
    /// The gradient of a parameter, or of a value made from parameters alone.
    WeightGradient,
    /// Reduction, clipping and the optimizer, once a step.
    Update,
}

/// One op with its operands.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the types say it")]
pub struct Node {
    pub op: Arc<dyn Op>,
    pub inputs: Vec<ValueId>,
    /// Its result, and then any gradients that it finds on the way.
    pub outputs: SmallVec<[ValueId; 1]>,
    pub role: Role,
    /// The number of the user's op that this one follows in a cut; for such an op, its own.
    pub anchor: usize,
    /// Whether this is a cast that mixed precision added.
    pub is_inserted: bool,
    /// The stage that the user's guard named.
    pub guard: Option<usize>,
    /// The block that the user put it in, named by that block's first op.
    pub block: Option<usize>,
    pub section: usize,
}

impl Node {
    /// Its op, if that is of this type.
    pub(crate) fn op_as<T: Op>(&self) -> Option<&T> {
        (&*self.op as &dyn std::any::Any).downcast_ref()
    }

    /// The first of its outputs.
    pub fn result(&self) -> ValueId {
        self.outputs[0]
    }
}

/// A sum over the batch, and what it counts.
#[derive(Clone, Debug)]
pub(crate) struct Term {
    pub sum: ValueId,
    pub counted: Count,
}

/// See the module's description.
#[derive(Clone, Debug, Default)]
pub struct Program {
    pub(crate) values: Vec<Value>,
    /// Forward ops, then backward ones, each in the order in which they run.
    pub(crate) nodes: Vec<Node>,
    pub(crate) updates: Vec<UpdateNode>,
    pub(crate) terms: Vec<Term>,
    /// Each parameter with sparse gradients: the value of its rows, and the inputs of its ids.
    pub(crate) tables: BTreeMap<ValueId, (ValueId, BTreeSet<ValueId>)>,
    /// The parameters that cannot be trained.
    constants: BTreeSet<ValueId>,
    pub(crate) loss: Score,
    metrics: Vec<(String, Score)>,
    /// What the last section sends to the caller, if the program only predicts.
    pub(crate) result: Option<ValueId>,
    /// The input of dropout's counters, and how many ops read it.
    counters: Option<(ValueId, u64)>,
    /// Each result that the user has named, and that of the first op which the name stands for.
    pub(crate) named: HashMap<ValueId, ValueId>,
    /// Each name in use, with the next suffix to try when it is wanted again.
    names: HashMap<String, usize>,
}

impl Index<ValueId> for Program {
    type Output = Value;
    fn index(&self, id: ValueId) -> &Value {
        &self.values[id.0]
    }
}

impl Program {
    /// A value, and all that it is computed from.
    pub fn needed_for(&self, value: ValueId) -> BTreeSet<ValueId> {
        let mut needed = BTreeSet::from([value]);
        for node in self.nodes.iter().rev() {
            if needed.contains(&node.result()) {
                needed.extend(&node.inputs);
            }
        }
        needed
    }

    pub(crate) fn is_constant(&self, value: ValueId) -> bool {
        self.constants.contains(&value)
    }

    /// Whether samples can lie end to end as one sequence: all that differs among them has a row for each position.
    fn can_pack(&self) -> bool {
        let is_fixed = |dims: &[Dim]| dims.iter().all(|dim| matches!(dim, Dim::Fixed(_)));
        let fits = |value: &Value| {
            let rest = value.ty.dims.strip_prefix(&[Dim::Batch, Dim::Sequence]);
            is_fixed(rest.unwrap_or(&value.ty.dims)) || value.name == Feed::COUNTERS
        };
        self.values.iter().all(fits) && !self.nodes.iter().any(|node| node.op.may_mix_positions())
    }

    /// Whether any op is in a block.
    pub fn has_blocks(&self) -> bool {
        self.nodes.iter().any(|node| node.block.is_some())
    }

    /// The user's own ops, by anchor.
    pub(crate) fn layers(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| node.role == Role::Forward && !node.is_inserted)
    }

    /// For each layer, the block that it is in.
    pub fn blocks(&self) -> impl Iterator<Item = Option<usize>> {
        self.layers().map(|node| node.block)
    }

    /// The first of the sums that the loss is made of.
    pub fn loss_sum(&self) -> Option<ValueId> {
        self.loss.parts.first().map(|&(term, _)| self.terms[term].sum)
    }

    /// How many stages the guards name; 1 if there are none.
    pub fn guard_count(&self) -> usize {
        self.nodes.iter().filter_map(|node| node.guard).max().map_or(1, |last| last + 1)
    }

    /// How many sections there are: the guards', until a cut makes its own.
    pub fn section_count(&self) -> usize {
        self.nodes.iter().map(|node| node.section + 1).max().unwrap_or(1)
    }

    /// The forward and backward ops.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// Every value, in order of declaration.
    pub fn values(&self) -> impl Iterator<Item = (ValueId, &Value)> {
        self.values.iter().enumerate().map(|(index, value)| (ValueId(index), value))
    }

    /// The parameters, in order of declaration.
    pub fn parameters(&self) -> impl Iterator<Item = (ValueId, &Value)> {
        self.values().filter(|(_, value)| matches!(value.source, Source::Parameter(_)))
    }

    /// What the runtime feeds and reports.
    pub fn objective(&self) -> Objective {
        // A label's range is known where an op reads it directly, or through reshapes.
        let mut classes: HashMap<ValueId, usize> = HashMap::new();
        for node in self.nodes.iter().rev() {
            let inherited = classes.get(&node.result()).filter(|_| node.op.is_alias());
            let limit = inherited.map(|&limit| (0, limit));
            if let Some((index, limit)) = limit.or(node.op.index_limit(&self.types(&node.inputs))) {
                let known = classes.entry(node.inputs[index]).or_insert(limit);
                *known = limit.min(*known);
            }
        }
        let inputs: Vec<_> =
            self.values().filter(|(_, value)| value.source == Source::Input).collect();
        let table = |(&parameter, (_, ids)): (&ValueId, &(ValueId, BTreeSet<ValueId>))| Table {
            parameter: self[parameter].name.clone(),
            height: self[parameter].ty.fixed_shape()[0],
            feeds: (0..inputs.len()).filter(|&feed| ids.contains(&inputs[feed].0)).collect(),
        };
        let feed = |(id, value): (ValueId, &Value)| Feed {
            is_free: false,
            name: value.name.clone(),
            ty: value.ty.clone(),
            limit: classes.get(&id).copied(),
        };
        Objective {
            feeds: inputs.iter().copied().map(feed).collect(),
            tables: self.tables.iter().map(table).collect(),
            terms: self.terms.iter().map(|term| term.counted.clone()).collect(),
            loss: self.loss.clone(),
            metrics: self.metrics.clone(),
            can_pack: self.can_pack(),
        }
    }

    /// The error for an op that cannot take these operands.
    pub fn refuse(&self, op: &str, inputs: &[ValueId], cause: String) -> ProgramError {
        let describe = |&id: &ValueId| format!("{}: {}", self[id].name, self[id].ty);
        let operands = inputs.iter().map(describe).collect::<Vec<_>>().join(", ");
        ProgramError::Op { op: op.into(), operands, cause }
    }

    pub(crate) fn types(&self, values: &[ValueId]) -> Vec<&Type> {
        values.iter().map(|&id| &self[id].ty).collect()
    }

    /// Adds a value of the passes' own, under this name or the first free one like it.
    pub(crate) fn add_value(&mut self, name: &str, ty: Type, source: Source) -> ValueId {
        let name = self.fresh_name(name);
        self.values.push(Value { name, ty, source });
        ValueId(self.values.len() - 1)
    }

    fn fresh_name(&mut self, wanted: &str) -> String {
        let mut name = wanted.to_owned();
        while self.names.contains_key(&name) {
            let suffix = self.names.get_mut(wanted).expect("it was taken on the first round");
            name = format!("{wanted}_{suffix}");
            *suffix += 1;
        }
        self.names.insert(name.clone(), 1);
        name
    }
}

pub(crate) fn is_name(name: &str) -> bool {
    !name.is_empty() && !name.contains(|c: char| c == '@' || c.is_control())
}
