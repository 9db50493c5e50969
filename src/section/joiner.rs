//! Connects the signatures of a caller's sections, and checks that they fit.

use super::border::Border;
use super::signature::{Count, Declared, Sent, Signature};
use crate::{BoxError, DType, Dim};
use std::collections::{HashMap, HashSet};
use sternwheel_stages::{self as stages, Objective, ParameterSpec, Ports, Score, Type, Usage};

#[derive(Default)]
pub struct Joiner {
    /// The inputs and the parameters. It has no ops, and keeps all names apart.
    pub declared: stages::Program,
    pub objective: Objective,
    pub borders: Vec<Border>,
    parameters: HashMap<String, Declared>,
    /// For each value, its section and how it travels.
    senders: HashMap<String, (usize, Sent)>,
}

impl Joiner {
    pub fn add(&mut self, declared: Signature) -> Result<(), BoxError> {
        let receives = [&declared.receives[..], &declared.targets].concat();
        let mut seen = HashSet::new();
        let mut names =
            receives.iter().chain(declared.parameters.iter().map(|listed| &listed.name));
        if let Some(name) = names.find(|name| !seen.insert(*name)) {
            return Err(format!("`{name}` is listed twice").into());
        }
        let ports = stages::Signature {
            parameters: self.add_parameters(&declared)?,
            backward: Ports { sends: self.connect(&declared)?, receives: Vec::new() },
            forward: Ports { receives, sends: Vec::new() },
            terms: self.add_terms(&declared)?,
        };
        let earlier = self.senders.keys().cloned().collect();
        for (name, sent) in &declared.sends {
            self.declared.claim(name)?;
            self.senders.insert(name.clone(), (self.borders.len(), *sent));
        }
        let parameters = ports.parameters.iter().map(|spec| spec.name.clone()).zip(0..).collect();
        let (bundles, skips_unused, has_tally) = Default::default();
        self.borders.push(Border {
            declared,
            ports,
            parameters,
            earlier,
            bundles,
            skips_unused,
            has_tally,
        });
        Ok(())
    }

    /// Tells each section what follows from all the others.
    pub fn close(&mut self, skips_unused: bool) -> Result<(), String> {
        let bundled = self.senders.iter().filter(|(_, (_, sent))| *sent == Sent::Bundled);
        let bundles = Vec::from_iter(bundled.map(|(name, _)| name.clone()));
        for name in &bundles {
            let readers =
                self.borders.iter().filter(|border| border.declared.receives.contains(name));
            if readers.count() != 1 {
                return Err(format!("exactly one section must receive the bundle `{name}`"));
            }
        }
        let loss = &self.objective.loss;
        if loss.divisor.is_some() && loss.parts.len() > 1 {
            return Err("a loss with a reported count must be the only one".into());
        }
        for border in &mut self.borders {
            (border.bundles, border.skips_unused) = (bundles.clone(), skips_unused);
            border.has_tally = skips_unused || loss.divisor.is_some();
        }
        Ok(())
    }

    fn add_parameters(&mut self, declared: &Signature) -> Result<Vec<ParameterSpec>, BoxError> {
        let mut specs = Vec::new();
        for listed @ Declared { name, dtype, shape, init, is_buffer } in &declared.parameters {
            match self.parameters.insert(name.clone(), listed.clone()) {
                None => _ = self.declared.parameter(name, Type::fixed(*dtype, shape), *init)?,
                Some(first) if first.is_buffer || *is_buffer => {
                    return Err(format!("the buffer `{name}` is in an earlier section too").into());
                }
                Some(first) if first == *listed => {}
                Some(first) if first.dtype != *dtype => {
                    return Err(format!(
                        "`{name}` is {dtype}, but {} in an earlier one",
                        first.dtype
                    )
                    .into());
                }
                Some(Declared { shape: other, init: first, .. }) => {
                    let here = format!("`{name}` is {shape:?} from {init:?}");
                    return Err(
                        format!("{here}, but {other:?} from {first:?} in an earlier one").into()
                    );
                }
            }
            let (name, shape, uses) = (name.clone(), shape[..].into(), vec![Usage::Dense]);
            specs.push(ParameterSpec { name, dtype: *dtype, shape, uses });
        }
        Ok(specs)
    }

    /// Gives ports to the senders of what a section receives. Returns those of its own gradients.
    fn connect(&mut self, declared: &Signature) -> Result<Vec<String>, String> {
        let is_input = |name: &String| self.objective.feeds.iter().any(|feed| feed.name == *name);
        if let Some(name) = declared.targets.iter().find(|name| !is_input(name)) {
            return Err(format!("its target `{name}` is not an input"));
        }
        let (index, mut gradients) = (self.borders.len(), Vec::new());
        for name in declared.receives.iter().filter(|name| !is_input(name)) {
            let missing = || {
                format!(
                    "it receives `{name}`, which is no input and which no earlier section sends"
                )
            };
            let &(sender, sent) = self.senders.get(name).ok_or_else(missing)?;
            let ports = &mut self.borders[sender].ports;
            if !ports.forward.sends.contains(name) {
                ports.forward.sends.push(name.clone());
            }
            let port = (sent != Sent::Detached).then(|| format!("{name}@GRAD.{index}"));
            ports.backward.receives.extend(port.clone());
            gradients.extend(port);
        }
        Ok(gradients)
    }

    fn add_terms(&mut self, declared: &Signature) -> Result<Vec<usize>, String> {
        let Objective { feeds, terms, loss, metrics, .. } = &mut self.objective;
        let (first, named) = (terms.len(), declared.metrics.iter());
        let losses = declared.loss.iter().map(|count| (None, count));
        // A reported count is a term of its own, after the section's others.
        let is_reported = declared.loss == Some(Count::Reported);
        let divisor = is_reported.then_some(first + 1 + declared.metrics.len());
        loss.divisor = loss.divisor.or(divisor);
        for (name, count) in losses.chain(named.map(|(name, count)| (Some(name), count))) {
            match name {
                None => loss.parts.push((terms.len(), 1.0)),
                Some(name) if metrics.iter().any(|pair| pair.0 == *name) => {
                    return Err(format!("the metric `{name}` is already taken"));
                }
                Some(name) => {
                    let divisor = divisor.filter(|_| *count == Count::Reported);
                    metrics.push((name.clone(), Score { divisor, ..Score::term(terms.len()) }))
                }
            }
            terms.push(match count {
                Count::Reported if is_reported => stages::Count::Reported,
                Count::Reported => return Err("only its loss can have a count reported".into()),
                Count::Samples => stages::Count::Elements(vec![Dim::Batch]),
                Count::Labels(name)
                    if feeds
                        .iter()
                        .any(|feed| feed.name == *name && feed.ty.dtype == DType::I64) =>
                {
                    stages::Count::Labels(name.clone())
                }
                Count::Labels(name) => {
                    return Err(format!("it counts `{name}`, which is not an `i64` input"));
                }
            });
        }
        terms.extend(divisor.map(|_| stages::Count::Reported));
        Ok((first..terms.len()).collect())
    }
}
