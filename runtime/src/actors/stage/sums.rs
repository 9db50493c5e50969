//! A stage's sums of the objective's terms. They stay on the device until the step ends, so that no
//! forward pass waits for a GPU.

use crate::error::Halt;
use sternwheel_kernels::{DType, Device, Kernel, Span, Tensor, host_copy};
use sternwheel_stages::Score;

#[derive(Default)]
pub struct Sums {
    /// Where a forward pass leaves its sums.
    pub latest: Tensor,
    /// Every sum of the step so far, and for each its microbatch and its term.
    sums: Tensor,
    entries: Vec<(usize, usize)>,
    settled: usize,
    /// For each term, the total of the settled sums, in microbatch order.
    pub totals: Vec<f64>,
}

impl Sums {
    pub fn open(
        &mut self,
        device: &mut Device,
        terms: usize,
        microbatches: usize,
    ) -> Result<(), Halt> {
        self.entries.clear();
        (self.settled, self.totals) = (0, vec![0.0; terms]);
        device.resize(&mut self.latest, DType::F32, &[terms])?;
        Ok(device.resize(&mut self.sums, DType::F32, &[microbatches, terms])?)
    }

    /// Keeps the latest sums of these terms.
    pub fn enter(
        &mut self,
        device: &mut Device,
        microbatch: usize,
        terms: &[usize],
    ) -> Result<(), Halt> {
        for &term in terms {
            let (sum, at) = (Span::read(&self.latest).slice(term..term + 1), self.entries.len());
            device.launch(
                &Kernel::Cast,
                &[sum],
                &[Span::write(&mut self.sums).slice(at..at + 1)],
            )?;
            self.entries.push((microbatch, term));
        }
        Ok(())
    }

    /// Asks for the sums on the host.
    pub fn close(&mut self, device: &mut Device) -> Result<(), Halt> {
        if self.entries.is_empty() { Ok(()) } else { Ok(device.download(&mut self.sums)?) }
    }

    /// Adds up the sums that are new, once the host has them. Those of `finite` must be so.
    pub fn settle(&mut self, finite: Option<&Score>) -> Result<(), Halt> {
        for (at, &(microbatch, term)) in self.entries.iter().enumerate().skip(self.settled) {
            let sum = host_copy::<f32>(&self.sums)[at];
            if !sum.is_finite() && finite.is_some_and(|score| score.includes(term)) {
                return Err(Halt::NonFinite(format!("the loss of microbatch {microbatch}")));
            }
            self.totals[term] += f64::from(sum);
        }
        self.settled = self.entries.len();
        Ok(())
    }
}
