//! Presents a caller's section to the runtime. It keeps the stashes, and sees that nothing owed is left out.

use super::backward::{Backward, Progress};
use super::border::{Border, value_of};
use super::loan::Loan;
use super::{Count, Forward, Section};
use crate::{BoxError, Place, Result, Tensor};
use std::collections::VecDeque;
use sternwheel_stages::{self as stages, Acted, Context, Microbatch};

fn unsent<'a>(ports: &'a [String], sends: &[Tensor]) -> Option<&'a str> {
    sends.iter().position(Tensor::is_empty).map(|port| value_of(&ports[port]))
}

/// What I leaves for W, if anything.
type Postponed<S> = Option<(<S as Section>::Stash, Vec<Progress>)>;

pub struct Host<S: Section> {
    section: S,
    border: Border,
    has_started: bool,
    /// From F and from I, oldest first. Each action takes microbatches in order.
    stashes: VecDeque<S::Stash>,
    postponed: VecDeque<Postponed<S>>,
}

impl<S: Section> Host<S> {
    pub fn new(section: S, border: Border) -> Self {
        let (stashes, postponed) = Default::default();
        Self { section, border, has_started: false, stashes, postponed }
    }

    /// Runs a backward pass or a half of one, and returns what that leaves for W.
    fn go_back(
        &mut self,
        context: &mut Context,
        microbatch: &Microbatch,
        progress: Option<Vec<Progress>>,
        is_last: bool,
        run: impl FnOnce(&mut S, &mut Backward) -> Result<Option<S::Stash>, BoxError>,
    ) -> Result<Postponed<S>, BoxError> {
        let (border, specs) = (&self.border, &self.border.ports.parameters);
        let progress = progress.unwrap_or_else(|| vec![Progress::Untouched; specs.len()]);
        let loan = Loan { border, context: context.reborrow(), microbatch };
        let mut action = Backward { loan, progress, is_last };
        let (left, progress) = (run(&mut self.section, &mut action)?, action.progress);
        if let Some(name) = unsent(&border.ports.backward.sends, context.sends) {
            return Err(format!("the gradient of `{name}` was not sent").into());
        }
        let mut trained = specs.iter().zip(&progress).filter(|(spec, _)| !spec.uses.is_empty());
        match trained.find(|pair| *pair.1 == Progress::Untouched) {
            Some((spec, _))
                if left.is_none()
                    && !border.skips_unused
                    && !context.weights.tally.is_abandoned =>
            {
                Err(format!(
                    "`{}` got no gradient; if it has none, say so with `finish_with`",
                    spec.name
                )
                .into())
            }
            _ => Ok(left.map(|stash| (stash, progress))),
        }
    }
}

impl<S: Section> stages::Section for Host<S> {
    fn signature(&self) -> &stages::Signature {
        &self.border.ports
    }

    fn start(&mut self, place: Place) -> Acted {
        self.section.start(place).map(|()| self.has_started = true)
    }

    fn forward(&mut self, context: &mut Context, microbatch: &Microbatch) -> Acted {
        let border @ Border { declared, ports, earlier, .. } = &self.border;
        if context.fetch.as_ref().is_some_and(|(name, _)| earlier.iter().any(|value| value == name))
        {
            return Ok(());
        }
        let loan = Loan { border, context: context.reborrow(), microbatch };
        let is_sent = vec![false; declared.sends.len()];
        let mut action = Forward { loan, sums: vec![None; ports.terms.len()], is_sent };
        if declared.loss == Some(Count::Reported) {
            action.sums[ports.terms.len() - 1] = Some(0.0);
        }
        let (stash, reported) = (self.section.forward(&mut action)?, action.sums);
        let metrics = declared.metrics.iter().map(|pair| pair.0.as_str());
        let names = declared.loss.iter().map(|_| "loss").chain(metrics).chain(["count"]);
        let mut sums = vec![0.0; context.sums.len()];
        for ((sum, &term), name) in reported.into_iter().zip(&ports.terms).zip(names) {
            sums[term] = sum.ok_or_else(|| format!("`{name}` was not reported"))?;
        }
        if !ports.terms.is_empty() {
            context.device.write(bytemuck::cast_slice(&sums), context.sums)?;
        }
        let wanted = context.fetch.as_ref().filter(|(_, fetched)| fetched.is_empty());
        let wanted = wanted
            .map(|pair| pair.0)
            .filter(|name| declared.sends.iter().any(|pair| pair.0 == *name));
        if let Some(name) = unsent(&ports.forward.sends, context.sends).or(wanted) {
            return Err(format!("`{name}` was not sent").into());
        }
        self.stashes.extend(context.training.then_some(stash));
        Ok(())
    }

    fn backward(&mut self, context: &mut Context, microbatch: &Microbatch) -> Acted {
        let stash = self.stashes.pop_front().expect("B follows F");
        let run =
            |section: &mut S, action: &mut Backward| section.backward(action, stash).map(|()| None);
        self.go_back(context, microbatch, None, true, run).map(drop)
    }

    fn backward_input(&mut self, context: &mut Context, microbatch: &Microbatch) -> Acted {
        let stash = self.stashes.pop_front().expect("I follows F");
        let run = |section: &mut S, action: &mut Backward| section.backward_input(action, stash);
        let left = self.go_back(context, microbatch, None, false, run)?;
        self.postponed.push_back(left);
        Ok(())
    }

    fn backward_weights(&mut self, context: &mut Context, microbatches: &[Microbatch]) -> Acted {
        for (at, microbatch) in microbatches.iter().enumerate() {
            if let Some((stash, progress)) = self.postponed.pop_front().expect("W follows I") {
                let run = |section: &mut S, action: &mut Backward| {
                    section.backward_weights(action, stash).map(|()| None)
                };
                self.go_back(
                    context,
                    microbatch,
                    Some(progress),
                    at + 1 == microbatches.len(),
                    run,
                )?;
            }
        }
        Ok(())
    }
}

impl<S: Section> Drop for Host<S> {
    fn drop(&mut self) {
        // The stashes may need what `start` set up.
        self.stashes.clear();
        self.postponed.clear();
        if self.has_started {
            self.section.stop();
        }
    }
}
