//! What a caller's section is lent for any action. Every name and shape is checked, so that a mistake ends
//! the job at its source.

use super::border::{Border, ports_of};
use super::bundle::{self, Bundle};
use crate::{Error, Lent, Result, Tensor};
use sternwheel_stages::{Context, Microbatch};

/// What every action has.
pub struct Loan<'a> {
    pub border: &'a Border,
    pub context: Context<'a>,
    pub microbatch: &'a Microbatch,
}

impl Loan<'_> {
    pub fn parameter(&self, name: &str) -> Result<usize> {
        let missing = || Error::mismatch(format!("the signature has no parameter `{name}`"));
        self.border.parameters.get(name).copied().ok_or_else(missing)
    }

    pub fn input(&self, name: &str) -> Result<&Tensor> {
        let port = ports_of(&self.border.ports.forward.receives, name).next();
        let missing = || Error::mismatch(format!("the signature does not receive `{name}`"));
        Ok(&self.microbatch.inputs[port.ok_or_else(missing)?])
    }

    /// Refuses what would touch a GPU's memory from the host.
    pub fn check_host(&self, method: &str) -> Result<()> {
        let cause =
            || format!("`{method}` is for the host; on a GPU, use bundles and accumulators");
        self.context.device.is_cpu().then_some(()).ok_or_else(|| Error::mismatch(cause()))
    }

    pub fn send(&mut self, port: usize, mut tensor: Tensor) {
        self.context.device.count(&mut tensor);
        self.context.sends[port] = tensor;
    }

    pub fn check_bundle(&self, name: &str, is_wanted: bool) -> Result<()> {
        match (self.border.bundles.iter().any(|bundle| bundle == name), is_wanted) {
            (false, true) => Err(Error::mismatch(format!("`{name}` is not a bundle"))),
            (true, false) => Err(Error::mismatch(format!("`{name}` is a bundle"))),
            _ => Ok(()),
        }
    }

    pub fn unpack(&mut self, name: &str, ports: &[String], wires: &[Tensor]) -> Result<Bundle> {
        self.check_bundle(name, true)?;
        let missing = || Error::mismatch(format!("no `{name}` comes to this action"));
        let wire = ports_of(ports, name).find_map(|port| wires.get(port)).ok_or_else(missing)?;
        bundle::unpack(self.context.device, wire)
    }

    pub fn pack(
        &mut self,
        name: &str,
        ports: &[String],
        note: &[u8],
        sizes: &[usize],
    ) -> Result<Vec<Lent>> {
        self.check_bundle(name, true)?;
        let wire = ports_of(ports, name).next().and_then(|port| self.context.sends.get_mut(port));
        match wire {
            Some(wire) if wire.is_empty() => bundle::pack(self.context.device, wire, note, sizes),
            Some(_) => Err(Error::mismatch(format!("`{name}` is sent twice"))),
            None => Err(Error::mismatch(format!("no section waits for `{name}` from this action"))),
        }
    }

    pub fn accumulator(&self, name: &str) -> Result<Option<Lent>> {
        Ok(self.context.weights.gradients[self.parameter(name)?].first().map(Tensor::lend))
    }

    pub fn abandon_step(&mut self) -> Result<()> {
        if !self.border.has_tally {
            return Err(Error::mismatch(
                "a step can be abandoned only with `Count::Reported` or `skip_unused`",
            ));
        }
        self.context.weights.tally.is_abandoned |= self.context.training;
        Ok(())
    }
}
