//! What a prediction takes and gives.

use crate::{Batch, DType, Error, Program, Result, Tensor};
use sternwheel_stages::{Count, Feed, Objective, Source};

/// The names of those inputs, among others.
fn needed_for(program: &Program, name: &str) -> Result<Vec<String>, String> {
    let name_it = |how| format!("the model has no value `{}`; {how}", name.escape_debug());
    if let Some(hosted) = &program.hosted {
        return hosted.needed_for(name).ok_or_else(|| name_it("a section must send it"));
    }
    let found = program.forward.values().find(|(_, value)| value.name == name);
    let (id, value) = found.ok_or_else(|| name_it("a layer or `Value::named` must name it"))?;
    if value.source != Source::Computed || !value.ty.is_batched() {
        return Err(format!("`{name}` is not computed for each sample"));
    }
    Ok(program
        .forward
        .needed_for(id)
        .into_iter()
        .map(|id| program.forward[id].name.clone())
        .collect())
}

/// The batch with a stand-in for each input that it lacks and the value does not need. It has no lengths,
/// so that every microbatch's part of the value has one shape.
pub fn complete(
    program: &Program,
    objective: &Objective,
    batch: &Batch,
    name: &str,
) -> Result<Batch> {
    let refuse = Error::mismatch;
    let needed = needed_for(program, name).map_err(refuse)?;
    let is_missing = |feed: &Feed| {
        feed.name != Feed::COUNTERS
            && batch.get(&feed.name).is_none()
            && !needed.contains(&feed.name)
    };
    let (missing, feeds): (Vec<_>, _) = objective.feeds.iter().cloned().partition(is_missing);
    let given =
        Vec::from_iter(batch.iter().map(|(name, tensor)| (name, tensor.dtype(), tensor.shape())));
    let mut dims = Objective { feeds, ..Objective::default() }.bind(&given).map_err(refuse)?;
    dims.sequence = dims.sequence.max(1);

    let mut whole =
        batch.iter().fold(Batch::new(), |batch, (name, tensor)| batch.with(name, tensor.clone()));
    for Feed { name, ty, .. } in missing {
        let mut stand_in = Tensor::try_zeros(ty.dtype, &dims.shape(&ty.dims))?;
        if objective.terms.contains(&Count::Labels(name.clone())) {
            stand_in.as_mut_slice().fill(Batch::MASKED);
        }
        whole = whole.with(&name, stand_in);
    }
    Ok(whole)
}

/// Callers get floats as `f32`, whatever the precision.
pub fn widen(value: Tensor) -> Tensor {
    if matches!(value.dtype(), DType::F16 | DType::BF16) { value.cast(DType::F32) } else { value }
}
