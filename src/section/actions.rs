//! What a caller's section is lent for one action. Every name and shape is checked here, so that a
//! mistake ends the job at its source.

use super::border::{Border, ports_of};
use crate::{DType, Error, Gradient, Result, Tensor};
use std::borrow::Cow;
use std::fmt;
use sternwheel_runtime::fit_gradient;
use sternwheel_stages::{Context, Microbatch};

/// What every action has.
pub(super) struct Loan<'a> {
    pub border: &'a Border,
    pub context: Context<'a>,
    pub microbatch: &'a Microbatch,
}

impl Loan<'_> {
    fn parameter(&self, name: &str) -> Result<usize> {
        let missing = || Error::mismatch(format!("the signature has no parameter `{name}`"));
        self.border.parameters.get(name).copied().ok_or_else(missing)
    }

    fn input(&self, name: &str) -> Result<&Tensor> {
        let port = ports_of(&self.border.ports.forward.receives, name).next();
        let missing = || Error::mismatch(format!("the signature does not receive `{name}`"));
        Ok(&self.microbatch.inputs[port.ok_or_else(missing)?])
    }

    fn send(&mut self, port: usize, mut tensor: Tensor) {
        self.context.device.count(&mut tensor);
        self.context.sends[port] = tensor;
    }
}

/// One microbatch's forward pass, at one [`Section`](crate::Section).
pub struct Forward<'a> {
    pub(super) loan: Loan<'a>,
    /// For each of the section's terms, with any loss first.
    pub(super) sums: Vec<Option<f32>>,
    /// For each value that the signature sends.
    pub(super) is_sent: Vec<bool>,
}

impl Forward<'_> {
    /// The place of the microbatch's first sample in the whole batch. Random numbers that are keyed by
    /// it and the [step](Self::step) do not depend on the layout.
    pub fn first_sample(&self) -> usize {
        self.loan.microbatch.first_sample
    }

    /// The training step, from 1, or `None` if no backward pass follows.
    pub fn step(&self) -> Option<u64> {
        self.loan.context.training.then_some(self.loan.microbatch.step)
    }

    /// Changes whenever the weights do, so that a framework's copies can be kept until then.
    pub fn weights_version(&self) -> u64 {
        self.loan.context.version
    }

    /// One of the signature's parameters.
    pub fn weight(&self, name: &str) -> Result<&Tensor> {
        Ok(&self.loan.context.weights.values[self.loan.parameter(name)?])
    }

    /// A value that the signature receives, or one of its targets.
    pub fn input(&self, name: &str) -> Result<&Tensor> {
        self.loan.input(name)
    }

    /// Whether a value must be sent this time: another section receives it, or it is being predicted.
    pub fn is_wanted(&self, name: &str) -> bool {
        ports_of(&self.loan.border.ports.forward.sends, name).next().is_some()
            || self.loan.context.fetch.as_ref().is_some_and(|(wanted, _)| *wanted == name)
    }

    /// Sends one of the signature's values, once. Its shape may change from one microbatch to the next, and
    /// need start with the samples only if it is to be predicted.
    pub fn send(&mut self, name: &str, value: Tensor) -> Result<()> {
        let Loan { border, context, .. } = &mut self.loan;
        let (border, declared) = (*border, &border.declared.sends);
        let at = declared.iter().position(|pair| pair.0 == name);
        let at =
            at.ok_or_else(|| Error::mismatch(format!("the signature does not send `{name}`")))?;
        let refuse =
            |but: &str| Err(Error::mismatch(format!("`{name}` is {}, but {but}", value.form())));
        if value.is_empty() {
            return refuse("a value must have elements");
        }
        if declared[at].1 && !value.dtype().is_float() {
            return refuse("only floats have a gradient; declare it with `sends_detached`");
        }
        if std::mem::replace(&mut self.is_sent[at], true) {
            return Err(Error::mismatch(format!("`{name}` is sent twice")));
        }
        if let Some((_, fetched)) = context.fetch.as_mut().filter(|pair| pair.0 == name) {
            **fetched = value.clone();
        }
        if let Some(port) = ports_of(&border.ports.forward.sends, name).next() {
            self.loan.send(port, value);
        }
        Ok(())
    }

    /// Reports the *sum* of the microbatch's losses. A second report adds to the first.
    pub fn report_loss(&mut self, sum: f32) -> Result<()> {
        self.loan.border.loss_term()?;
        *self.sums[0].get_or_insert(0.0) += sum;
        Ok(())
    }

    /// Reports the microbatch's *sum* of one of the signature's metrics.
    pub fn report_metric(&mut self, name: &str, sum: f32) -> Result<()> {
        let declared = &self.loan.border.declared;
        let at = declared.metrics.iter().position(|pair| pair.0 == name);
        let at =
            at.ok_or_else(|| Error::mismatch(format!("the signature has no metric `{name}`")))?;
        *self.sums[usize::from(declared.loss.is_some()) + at].get_or_insert(0.0) += sum;
        Ok(())
    }
}

/// How far one microbatch's backward pass has got with a parameter.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Progress {
    Untouched,
    Added,
    Finished,
}

/// One microbatch's backward pass, or a half of it, at one [`Section`](crate::Section).
pub struct Backward<'a> {
    pub(super) loan: Loan<'a>,
    /// For each parameter.
    pub(super) progress: Vec<Progress>,
    /// Whether no later microbatch is part of the same action.
    pub(super) is_last: bool,
}

impl Backward<'_> {
    fn parameter(&self, name: &str) -> Result<usize> {
        match self.loan.parameter(name)? {
            at if self.progress[at] == Progress::Finished => {
                Err(Error::mismatch(format!("`{name}` has been finished with")))
            }
            at => Ok(at),
        }
    }

    /// As in [`Forward::first_sample`].
    pub fn first_sample(&self) -> usize {
        self.loan.microbatch.first_sample
    }

    /// The training step, from 1.
    pub fn step(&self) -> u64 {
        self.loan.microbatch.step
    }

    /// Whether a parameter needs its gradient, which one that is [frozen](crate::Optimizer::freeze) does not.
    pub fn is_trained(&self, name: &str) -> Result<bool> {
        Ok(!self.loan.border.ports.parameters[self.loan.parameter(name)?].uses.is_empty())
    }

    /// One of the signature's parameters, as it was in the forward pass.
    pub fn weight(&self, name: &str) -> Result<&Tensor> {
        Ok(&self.loan.context.weights.values[self.parameter(name)?])
    }

    /// What the forward pass received, which therefore need not be in the stash.
    pub fn input(&self, name: &str) -> Result<&Tensor> {
        self.loan.input(name)
    }

    /// The gradient of a value that the section sent, summed over the sections that received it.
    pub fn gradient(&self, name: &str) -> Result<Cow<'_, Tensor>> {
        let ports = ports_of(&self.loan.border.ports.backward.receives, name);
        let mut parts = ports.map(|port| &self.loan.microbatch.gradients[port]).peekable();
        let missing = || Error::mismatch(format!("no section sends back a gradient for `{name}`"));
        let first = parts.next().ok_or_else(missing)?;
        Ok(if parts.peek().is_none() {
            Cow::Borrowed(first)
        } else {
            Cow::Owned(sum(first, parts))
        })
    }

    /// The gradient of the sum that it reported as its loss: any loss scale, over the whole batch's count.
    pub fn loss_gradient(&self) -> Result<f32> {
        Ok(self.loan.context.seeds.as_slice()[self.loan.border.loss_term()?])
    }

    /// Whether a value that it received needs its gradient sent. Inputs and detached values do not.
    pub fn is_wanted(&self, name: &str) -> bool {
        self.port(name).is_some()
    }

    /// Postponed weight passes have no ports.
    fn port(&self, name: &str) -> Option<usize> {
        let ports = &self.loan.border.ports.backward.sends;
        ports_of(ports, name).find(|&port| port < self.loan.context.sends.len())
    }

    /// Sends back the gradient of a value that it received, in that value's type and shape. A second
    /// one adds to the first.
    pub fn send_gradient(&mut self, name: &str, gradient: Tensor) -> Result<()> {
        let value = self.loan.input(name)?;
        let unwanted = || Error::mismatch(format!("no section waits for the gradient of `{name}`"));
        let port = self.port(name).ok_or_else(unwanted)?;
        if (value.dtype(), value.shape()) != (gradient.dtype(), gradient.shape()) {
            let (value, gradient) = (value.form(), gradient.form());
            return Err(Error::mismatch(format!(
                "`{name}` is {value}, but its gradient is {gradient}"
            )));
        }
        let earlier = &self.loan.context.sends[port];
        let total = if earlier.is_empty() { gradient } else { sum(earlier, [&gradient]) };
        self.loan.send(port, total);
        Ok(())
    }

    /// Adds a `&Tensor` of a parameter's shape, or [some rows](Gradient::Rows), to its gradient for the
    /// step. That of a frozen parameter is not kept.
    pub fn add_gradient<'a>(
        &mut self,
        name: &str,
        gradient: impl Into<Gradient<'a>>,
    ) -> Result<()> {
        let (at, weights) = (self.parameter(name)?, &mut *self.loan.context.weights);
        let (rows, values) = fit_gradient(name, gradient.into(), weights.values[at].shape())
            .map_err(Error::mismatch)?;
        let values = widened(values);
        self.progress[at] = Progress::Added;
        for total in &mut weights.gradients[at] {
            // A dense gradient is one row.
            let rows = rows.unwrap_or(&[0]);
            let width = values.len() / rows.len().max(1);
            for (index, &row) in rows.iter().enumerate() {
                let terms = &values.as_slice()[index * width..][..width];
                add(&mut total.as_mut_slice()[row as usize * width..], terms);
            }
        }
        Ok(())
    }

    /// Says that this microbatch will not touch a parameter again. On a step's last microbatch, replicas
    /// can then reduce its gradient while the action goes on.
    ///
    /// It is needed only for a trained parameter that gets no gradient, as an idle expert's does not.
    pub fn finish_with(&mut self, name: &str) -> Result<()> {
        let at = self.parameter(name)?;
        self.progress[at] = Progress::Finished;
        if self.is_last {
            self.loan
                .context
                .finished_with(at)
                .map_err(|cause| Error::mismatch(cause.to_string()))?;
        }
        Ok(())
    }
}

fn widened(tensor: &Tensor) -> Cow<'_, Tensor> {
    match tensor.dtype() {
        DType::F32 => Cow::Borrowed(tensor),
        _ => Cow::Owned(tensor.cast(DType::F32)),
    }
}

/// Summed in `f32`, and then given the first's type.
fn sum<'a>(first: &Tensor, others: impl IntoIterator<Item = &'a Tensor>) -> Tensor {
    let mut total = first.cast(DType::F32);
    others.into_iter().for_each(|part| add(total.as_mut_slice(), widened(part).as_slice()));
    total.cast(first.dtype())
}

fn add(totals: &mut [f32], terms: &[f32]) {
    totals.iter_mut().zip(terms).for_each(|(total, term)| *total += term);
}

impl fmt::Debug for Forward<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Forward").finish_non_exhaustive()
    }
}

impl fmt::Debug for Backward<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Backward").finish_non_exhaustive()
    }
}
