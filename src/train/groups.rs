//! Groups of parameters that have settings of their own.

use crate::{Error, Optimizer, Result};
use std::collections::HashMap;
use sternwheel_kernels::Update;
use sternwheel_stages::{Objective, UpdatePlan};

/// For each parameter of the plan, its group's rate and update.
pub fn resolve<'a>(
    plan: &UpdatePlan,
    objective: &Objective,
    groups: impl IntoIterator<Item = (&'a [String], &'a Optimizer)>,
) -> Result<Vec<Option<(f64, Update)>>> {
    let numbers: HashMap<_, _> = plan.parameters.iter().map(|entry| &entry.name).zip(0..).collect();
    let mut resolved = vec![None; numbers.len()];
    for (names, optimizer) in groups {
        let (rate, update) = optimizer.as_group()?;
        for name in names {
            let refuse = |cause: &str| Error::setting("groups", format!("`{name}` {cause}"));
            let number = *numbers.get(name).ok_or_else(|| refuse("is no trained parameter"))?;
            let first = plan.parameters[number].update;
            if first.rule.state() != update.rule.state() {
                return Err(refuse(&format!(
                    "keeps the state that {} started it with",
                    first.rule.name()
                )));
            }
            let is_table = objective.tables.iter().any(|table| table.parameter == *name);
            if is_table && first.keeps_idle_rows() != update.keeps_idle_rows() {
                return Err(refuse(
                    "has sparse gradients, so its decay cannot be turned on or off",
                ));
            }
            if resolved[number].replace((rate, update)).is_some() {
                return Err(refuse("is named twice"));
            }
        }
    }
    Ok(resolved)
}
