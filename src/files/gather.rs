//! Brings a trainer's weights to rank 0 a few at a time, so that no rank needs room for all.

use super::output::{Read, Shapes};
use crate::{Error, Result, Tensor, Trainer};
use std::collections::{BTreeMap, BTreeSet};

/// The elements that are fetched together, unless one weight has more.
const RUN: usize = 16 << 20;

/// Every rank must call it, but only rank 0's work may read. That is quickest in order of name. `blame`
/// makes the error for a weight that is not finite, which no later loss would show.
pub fn gathering<T>(
    trainer: &mut Trainer,
    shapes: &Shapes,
    blame: impl Fn(&str) -> Error,
    work: impl FnOnce(Read) -> T,
) -> Result<T> {
    let mut held = BTreeMap::<String, Tensor>::new();
    let done = work(&mut |name| {
        if !held.contains_key(name) {
            let mut elements = 0;
            let run = shapes.range(name.to_owned()..).take_while(|(own, shape)| {
                elements += shape.iter().product::<usize>();
                *own == name || elements <= RUN
            });
            let run = BTreeSet::from_iter(run.map(|(name, _)| name.as_str()));
            held.clear();
            trainer.on_any_rank(true)?;
            held.extend(trainer.weights_where(|name| run.contains(name))?);
        }
        let tensor = held.remove(name).expect("the model has it");
        match tensor.as_slice::<f32>().iter().all(|x| x.is_finite()) {
            true => Ok(tensor),
            false => Err(blame(name)),
        }
    });
    while trainer.on_any_rank(false)? {
        trainer.weights_where(|_| false)?;
    }
    Ok(done)
}
