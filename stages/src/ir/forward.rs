//! Builds a program's forward pass, and refuses what could not be divided among microbatches or stages.

use super::ops::{Cast, Op, SumTo};
use super::{
    MAX_ELEMENTS, Node, Program, ProgramError, Role, Source, Term, Value, ValueId, is_name,
};
use crate::{Count, Dim, Dims, Feed, Init, Score, Type};
use smallvec::smallvec;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use sternwheel_kernels::DType;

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

    /// Declares a parameter that cannot be trained. It is held once, as it is, and so may be of a type that
    /// only its readers know.
    pub fn constant(&mut self, name: &str, ty: Type, init: Init) -> Result<ValueId, ProgramError> {
        self.declare(name, ty, Source::Parameter(init)).inspect(|&id| _ = self.constants.insert(id))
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
        let maker = self.nodes.iter().rfind(|node| node.result() == value);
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
        let producer = self.nodes.iter().rfind(|node| node.result() == value);
        let guard = guard.or(producer.and_then(|node| node.guard));
        if self[value].ty.dtype != DType::F32 {
            value = self.push(Cast(DType::F32), &[value], guard)?;
        }
        self.add_term(SumTo(Vec::new()), &[value], counted, guard)
    }

    /// Declares the mean over the whole batch of what an op sums over a microbatch.
    pub(crate) fn add_term(
        &mut self,
        op: impl Op + 'static,
        inputs: &[ValueId],
        counted: Count,
        guard: Option<usize>,
    ) -> Result<Score, ProgramError> {
        let ty =
            op.infer(&self.types(inputs)).map_err(|cause| self.refuse(op.name(), inputs, cause))?;
        let sum = self.append(Arc::new(op), inputs, ty, guard);
        self.terms.push(Term { sum, counted });
        Ok(Score::term(self.terms.len() - 1))
    }

    /// Only what one value needs, as a single section that sends it.
    pub fn ending_at(mut self, result: ValueId) -> Result<Self, ProgramError> {
        if self[result].source != Source::Computed {
            return Err(self.refuse("predict", &[result], "it is not the result of an op".into()));
        }
        let needed = self.needed_for(result);
        self.nodes.retain(|node| needed.contains(&node.result()));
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
            let name = || self[node.result()].name.clone();
            let stage = node.guard.ok_or_else(|| ProgramError::Unguarded(name()))?;
            for input in &node.inputs {
                if let Some(&from) = stages.get(input).filter(|&&from| from > stage) {
                    let value = self[*input].name.clone();
                    return Err(ProgramError::FlowsBack { reader: name(), stage, value, from });
                }
            }
            stages.insert(node.result(), stage);
        }
        let used: BTreeSet<usize> = stages.into_values().collect();
        match used.into_iter().enumerate().find(|(expected, stage)| expected != stage) {
            Some((missing, _)) => Err(ProgramError::EmptyStage(missing)),
            None => Ok(()),
        }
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
            outputs: smallvec![output],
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

fn check_size(name: &str, ty: &Type) -> Result<(), ProgramError> {
    match (Dims { batch: 1, sequence: 1 }).count(&ty.dims) {
        1..=MAX_ELEMENTS => Ok(()),
        _ => Err(ProgramError::Size { name: name.into(), ty: ty.clone() }),
    }
}
