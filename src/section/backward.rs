//! What a caller's section is lent for a backward pass.

use super::border::ports_of;
use super::loan::Loan;
use crate::{Bundle, DType, Error, Gradient, Lent, Result, Tensor};
use std::borrow::Cow;
use std::fmt;
use sternwheel_kernels::host_copy;
use sternwheel_runtime::fit_gradient;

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

    /// As in [`Forward::first_sample`](crate::Forward::first_sample).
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
        self.loan.check_host("gradient").and_then(|()| self.loan.check_bundle(name, false))?;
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

    /// What came back for a bundle that the section sent.
    pub fn gradient_bundle(&mut self, name: &str) -> Result<Bundle> {
        let Loan { border, microbatch, .. } = self.loan;
        self.loan.unpack(name, &border.ports.backward.receives, &microbatch.gradients)
    }

    /// Answers a bundle that it received, as [`Forward::send_bundle`](crate::Forward::send_bundle) sends one.
    pub fn send_gradient_bundle(
        &mut self,
        name: &str,
        note: &[u8],
        sizes: &[usize],
    ) -> Result<Vec<Lent>> {
        self.loan.pack(name, &self.loan.border.ports.backward.sends, note, sizes)
    }

    /// The gradient of the sum that it reported as its loss: any loss scale, over the whole batch's count.
    /// A [reported](crate::Count::Reported) count is not in it.
    pub fn loss_gradient(&self) -> Result<f32> {
        Ok(host_copy(self.loan.context.seeds)[self.loan.border.loss_term()?])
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
        self.loan.check_host("send_gradient").and_then(|()| self.loan.check_bundle(name, false))?;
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
        self.loan.check_host("add_gradient")?;
        let (at, weights) = (self.parameter(name)?, &mut *self.loan.context.weights);
        let (rows, values) = fit_gradient(name, gradient.into(), weights.values[at].shape())
            .map_err(Error::mismatch)?;
        let values = widened(values);
        self.progress[at] = Progress::Added;
        weights.tally.used.insert(at);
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

    /// As in [`Forward::accumulator`](crate::Forward::accumulator).
    pub fn accumulator(&self, name: &str) -> Result<Option<Lent>> {
        self.parameter(name).and_then(|_| self.loan.accumulator(name))
    }

    /// Says that it has added to a parameter's accumulator in place.
    pub fn mark_added(&mut self, name: &str) -> Result<()> {
        let at = self.parameter(name)?;
        self.progress[at] = Progress::Added;
        self.loan.context.weights.tally.used.insert(at);
        Ok(())
    }

    /// As in [`Forward::abandon_step`](crate::Forward::abandon_step).
    pub fn abandon_step(&mut self) -> Result<()> {
        self.loan.abandon_step()
    }

    /// Says that this microbatch will not touch a parameter again. On a step's last microbatch, replicas
    /// can then reduce its gradient while the action goes on.
    ///
    /// It is needed only for a trained parameter that gets no gradient, as an idle expert's does not,
    /// and not even then under [`skip_unused`](crate::Sections::skip_unused).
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

impl fmt::Debug for Backward<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Backward").finish_non_exhaustive()
    }
}
