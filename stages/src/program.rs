//! A static list of ops over named, typed values.
//!
//! Every value is written once. The batch axis stays the first of any value that has it, and only
//! a score's final sum removes it, so no op mixes samples and a batch can be divided at will.

use crate::ops::{Cast, Head, Op, SumTo};
use crate::update::UpdateNode;
use crate::{Count, Dim, Dims, Feed, Init, Objective, Score, Table, Type};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Index;
use std::sync::Arc;
use sternwheel_kernels::DType;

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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ValueId(pub usize);

/// Where a value comes from.
#[derive(Clone, Copy, Debug, PartialEq)]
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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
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
    pub output: ValueId,
    /// The gradients that a loss finds in its forward pass.
    pub byproducts: Vec<ValueId>,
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
    /// Its result, and then its byproducts.
    pub fn outputs(&self) -> impl Iterator<Item = ValueId> {
        [self.output].into_iter().chain(self.byproducts.iter().copied())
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
    /// Declares an input, whose first axis must be the batch.
    pub fn input(&mut self, name: &str, ty: Type) -> Result<ValueId, ProgramError> {
        assert_eq!(ty.dims.first(), Some(&Dim::Batch));
        self.declare(name, ty, Source::Input)
    }

    /// The input that dropout draws from, and the number of the op that is asking for it.
    pub fn counters(&mut self) -> (ValueId, u64) {
        let (id, number) = self.counters.unwrap_or_else(|| {
            let ty = Type::new(DType::I64, [Dim::Batch, Dim::Fixed(2)]);
            (self.add_value(Feed::COUNTERS, ty, Source::Input), 0)
        });
        self.counters = Some((id, number + 1));
        (id, number)
    }

    /// Declares a parameter.
    pub fn parameter(&mut self, name: &str, ty: Type, init: Init) -> Result<ValueId, ProgramError> {
        if let Some(cause) =
            init.fault().or((!ty.dtype.is_float()).then_some("it must be of floats"))
        {
            return Err(ProgramError::Parameter { name: name.into(), cause });
        }
        self.declare(name, ty, Source::Parameter(init))
    }

    /// Adds a forward op, after checking its operands.
    pub fn push(
        &mut self,
        op: impl Op + 'static,
        inputs: &[ValueId],
        guard: Option<usize>,
    ) -> Result<ValueId, ProgramError> {
        let types = self.types(inputs);
        let ty = op.infer(&types).map_err(|cause| self.refuse(op.name(), inputs, cause))?;
        let batch_axes = ty.dims.iter().filter(|&&dim| dim == Dim::Batch).count();
        let keeps_samples_apart = batch_axes == 1 && ty.dims[0] == Dim::Batch;
        if types.iter().any(|ty| ty.is_batched()) && !keeps_samples_apart {
            let cause = format!("the result would be {ty}, but the batch must stay the first axis");
            return Err(self.refuse(op.name(), inputs, cause));
        }
        if let Some(advice) = op.advice_for_logits().filter(|_| self.is_unbounded(inputs[0])) {
            let cause = format!("it takes probabilities, but these are logits; {advice}");
            return Err(self.refuse(op.name(), inputs, cause));
        }
        check_size(op.name(), &ty)?;
        Ok(self.append(Arc::new(op), inputs, ty, guard))
    }

    fn is_unbounded(&self, value: ValueId) -> bool {
        let maker = self.nodes.iter().rfind(|node| node.output == value);
        maker.is_some_and(|Node { op, inputs, .. }| {
            // With weights that were computed, a layer may be a mixture of probabilities.
            op.is_unbounded() && matches!(self[inputs[1]].source, Source::Parameter(_))
                || op.is_alias() && self.is_unbounded(inputs[0])
        })
    }

    /// Declares the mean of all of a value's elements over the whole batch.
    pub fn mean(
        &mut self,
        mut value: ValueId,
        guard: Option<usize>,
    ) -> Result<Score, ProgramError> {
        let counted = Count::Elements(self[value].ty.dims.clone());
        if !self[value].ty.is_batched() {
            let cause = "it has no batch axis; add it to a per-sample loss before taking the mean";
            return Err(self.refuse("mean", &[value], cause.into()));
        }
        // Like Paddle's inserted ops, the sum needs no guard of its own.
        let producer = self.nodes.iter().rfind(|node| node.output == value);
        let guard = guard.or(producer.and_then(|node| node.guard));
        if self[value].ty.dtype != DType::F32 {
            value = self.push(Cast(DType::F32), &[value], guard)?;
        }
        let scalar = Type::fixed(DType::F32, &[]);
        let sum = self.append(Arc::new(SumTo(Vec::new())), &[value], scalar, guard);
        self.terms.push(Term { sum, counted });
        Ok(Score::term(self.terms.len() - 1))
    }

    /// Declares the mean loss of a [`Head`] over the labels of the whole batch that are not masked.
    pub fn head(
        &mut self,
        inputs @ [_, weight, labels]: [ValueId; 3],
        guard: Option<usize>,
    ) -> Result<Score, ProgramError> {
        let op = Head::default();
        let ty = match (self[weight].source, self[labels].source) {
            (Source::Parameter(_), Source::Input) => op.infer(&self.types(&inputs)),
            _ => Err("the weight must be a parameter, and the labels an input".into()),
        };
        let ty = ty.map_err(|cause| self.refuse(op.name(), &inputs, cause))?;
        let sum = self.append(Arc::new(op), &inputs, ty, guard);
        self.terms.push(Term { sum, counted: Count::Labels(self[labels].name.clone()) });
        Ok(Score::term(self.terms.len() - 1))
    }

    /// A value, and all that it is computed from.
    pub fn needed_for(&self, value: ValueId) -> BTreeSet<ValueId> {
        let mut needed = BTreeSet::from([value]);
        for node in self.nodes.iter().rev() {
            if needed.contains(&node.output) {
                needed.extend(&node.inputs);
            }
        }
        needed
    }

    /// Only what one value needs, as a single section that sends it.
    pub fn ending_at(mut self, result: ValueId) -> Result<Self, ProgramError> {
        if self[result].source != Source::Computed {
            return Err(self.refuse("predict", &[result], "it is not the result of an op".into()));
        }
        let needed = self.needed_for(result);
        self.nodes.retain(|node| needed.contains(&node.output));
        for (index, value) in self.values.iter_mut().enumerate() {
            if !needed.contains(&ValueId(index)) {
                value.source = Source::Computed;
            }
        }
        Ok(Self { terms: Vec::new(), metrics: Vec::new(), result: Some(result), ..self })
    }

    /// Makes one block of the ops from this one on, but for any that are in one already.
    pub fn make_block(&mut self, first: usize) {
        let own = (first..self.nodes.len()).find(|&at| self.nodes[at].block.is_none());
        self.nodes[first..].iter_mut().for_each(|node| node.block = node.block.or(own));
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

    /// Gives an op's result a name of the user's.
    pub fn rename(&mut self, value: ValueId, name: &str) -> Result<(), ProgramError> {
        if self[value].source != Source::Computed {
            return Err(self.refuse("named", &[value], "it has its name already".into()));
        }
        self.claim(name)?;
        self.values[value.0].name = name.into();
        self.named.entry(value).or_insert(value);
        Ok(())
    }

    /// Names the result of a run of ops, so that a cut at that name is before the `first` of them.
    pub fn name_run(
        &mut self,
        first: ValueId,
        last: ValueId,
        name: &str,
    ) -> Result<(), ProgramError> {
        self.named.insert(last, first);
        self.rename(last, name)
    }

    /// Reports a score beside the loss.
    pub fn add_metric(&mut self, name: &str, score: Score) -> Result<(), ProgramError> {
        if self.metrics.iter().any(|(taken, _)| taken == name) {
            return Err(ProgramError::NameTaken(name.into()));
        }
        self.metrics.push((name.into(), score));
        Ok(())
    }

    /// Ends the forward pass: sets the loss, checks the guards, and orders the ops by them.
    pub fn finish(mut self, loss: Score) -> Result<Self, ProgramError> {
        self.loss = loss;
        if self.nodes.iter().any(|node| node.guard.is_some()) {
            self.check_guards()?;
        }
        self.nodes.sort_by_key(|node| node.guard);
        for (index, node) in self.nodes.iter_mut().enumerate() {
            (node.anchor, node.section) = (index, node.guard.unwrap_or(0));
        }
        Ok(self)
    }

    fn check_guards(&self) -> Result<(), ProgramError> {
        let mut stages = HashMap::new();
        for node in &self.nodes {
            let name = || self[node.output].name.clone();
            let stage = node.guard.ok_or_else(|| ProgramError::Unguarded(name()))?;
            for input in &node.inputs {
                if let Some(&from) = stages.get(input).filter(|&&from| from > stage) {
                    let value = self[*input].name.clone();
                    return Err(ProgramError::FlowsBack { reader: name(), stage, value, from });
                }
            }
            stages.insert(node.output, stage);
        }
        let used: BTreeSet<usize> = stages.into_values().collect();
        match used.into_iter().enumerate().find(|(expected, stage)| expected != stage) {
            Some((missing, _)) => Err(ProgramError::EmptyStage(missing)),
            None => Ok(()),
        }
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
            let inherited = classes.get(&node.output).filter(|_| node.op.is_alias());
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

    fn append(
        &mut self,
        op: Arc<dyn Op>,
        inputs: &[ValueId],
        ty: Type,
        guard: Option<usize>,
    ) -> ValueId {
        // The dot keeps generated names out of the way of those that users are likely to pick.
        let name = format!("{}.{}", op.name(), self.nodes.len());
        let output = self.add_value(&name, ty, Source::Computed);
        let (inputs, anchor) = (inputs.to_vec(), self.nodes.len());
        self.nodes.push(Node {
            op,
            inputs,
            output,
            byproducts: Vec::new(),
            role: Role::Forward,
            anchor,
            is_inserted: false,
            guard,
            block: None,
            section: 0,
        });
        output
    }

    fn declare(&mut self, name: &str, ty: Type, source: Source) -> Result<ValueId, ProgramError> {
        check_size(name, &ty)?;
        self.claim(name)?;
        self.values.push(Value { name: name.into(), ty, source });
        Ok(ValueId(self.values.len() - 1))
    }

    /// Takes a name of the user's, so that nothing else can have it.
    pub fn claim(&mut self, name: &str) -> Result<(), ProgramError> {
        if !is_name(name) {
            return Err(ProgramError::BadName(name.into()));
        }
        match self.names.insert(name.into(), 1) {
            Some(_) => Err(ProgramError::NameTaken(name.into())),
            None => Ok(()),
        }
    }
}

pub(crate) fn is_name(name: &str) -> bool {
    !name.is_empty() && !name.contains(|c: char| c == '@' || c.is_control())
}

fn check_size(name: &str, ty: &Type) -> Result<(), ProgramError> {
    match (Dims { batch: 1, sequence: 1 }).count(&ty.dims) {
        1..=MAX_ELEMENTS => Ok(()),
        _ => Err(ProgramError::Size { name: name.into(), ty: ty.clone() }),
    }
}
