//! What a caller's section is lent for a forward pass.

use super::border::ports_of;
use super::loan::Loan;
use super::signature::{Count, Sent};
use crate::{Bundle, Error, Lent, Result, Tensor};
use std::fmt;

/// One microbatch's forward pass, at one [`Section`](crate::Section).
pub struct Forward<'a> {
    pub(super) loan: Loan<'a>,
    /// For each of the section's terms, with any loss first and any reported count last.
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

    /// The `f32` sum of a parameter's gradients in this step, unless it is frozen. A backward pass may add to
    /// it in place, and then [says so](crate::Backward::mark_added). It may move when the weights change.
    pub fn accumulator(&self, name: &str) -> Result<Option<Lent>> {
        self.loan.accumulator(name)
    }

    /// One of the signature's buffers. On a GPU, [lend](Tensor::lend) what `weight` returns instead.
    pub fn buffer(&mut self, name: &str) -> Result<&mut [f32]> {
        let at = self.loan.check_host("buffer").and_then(|()| self.loan.parameter(name))?;
        match self.loan.border.declared.parameters[at].is_buffer {
            true => Ok(self.loan.context.weights.values[at].as_mut_slice()),
            false => Err(Error::mismatch(format!("`{name}` is a parameter, and no buffer"))),
        }
    }

    /// A bundle that the signature receives.
    pub fn bundle(&mut self, name: &str) -> Result<Bundle> {
        let Loan { border, microbatch, .. } = self.loan;
        self.loan.unpack(name, &border.ports.forward.receives, &microbatch.inputs)
    }

    /// Sends one of the signature's bundles, with parts of so many bytes. Fill those before the action ends.
    pub fn send_bundle(&mut self, name: &str, note: &[u8], sizes: &[usize]) -> Result<Vec<Lent>> {
        self.loan.pack(name, &self.loan.border.ports.forward.sends, note, sizes)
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
        self.loan.check_host("send").and_then(|()| self.loan.check_bundle(name, false))?;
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
        if declared[at].1 == Sent::WithGradient && !value.dtype().is_float() {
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

    /// Adds to the microbatch's [`Count::Reported`], which starts at zero.
    pub fn report_count(&mut self, count: f64) -> Result<()> {
        if self.loan.border.declared.loss != Some(Count::Reported) {
            return Err(Error::mismatch("the signature has no loss with `Count::Reported`"));
        }
        if !count.is_finite() {
            return Err(Error::mismatch(format!("a count must be finite, not {count}")));
        }
        if let Some(Some(total)) = self.sums.last_mut() {
            *total += count as f32;
        }
        self.loan.context.weights.tally.count +=
            if self.loan.context.training { count } else { 0.0 };
        Ok(())
    }

    /// Has this training step change no weight, on any stage or rank. Its actions still run, and owe what
    /// they always do. [`Trainer::step`](crate::Trainer::step) does not count it.
    ///
    /// The program must have a [`Count::Reported`], or [`skip_unused`](crate::Sections::skip_unused).
    pub fn abandon_step(&mut self) -> Result<()> {
        self.loan.abandon_step()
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

impl fmt::Debug for Forward<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Forward").finish_non_exhaustive()
    }
}
