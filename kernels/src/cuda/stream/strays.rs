//! Labels and ids that are out of range. A kernel notes the first on the GPU and goes on, and the
//! host reads the note when it next waits.

use super::{Cuda, Result};
use crate::{DType, DeviceError, Stray, Tensor, host_copy};
use std::collections::VecDeque;

/// Says where a stray came from.
pub type Explain = Box<dyn FnOnce(Stray) -> String + Send>;

struct Suspect {
    /// For a launch that reads labels; the others read ids.
    classes: Option<usize>,
    explain: Option<Explain>,
}

#[derive(Default)]
pub struct Strays {
    /// The launch, counted from 1, the position and the index. Zeros until there is one.
    record: Tensor,
    /// The launches since the last wait that could have met one.
    suspects: Vec<Suspect>,
    /// For the next launches that could meet one, in order.
    pub explain: VecDeque<Explain>,
}

impl Strays {
    /// After a wait, says what was found.
    pub(in crate::cuda) fn check(&mut self) -> Result {
        if self.suspects.is_empty() {
            return Ok(());
        }
        let &[launch, position, index] = host_copy::<i64>(&self.record) else { unreachable!() };
        let mut suspects = self.suspects.drain(..);
        let Some(before) = (launch as usize).checked_sub(1) else { return Ok(()) };
        let Suspect { classes, explain } = suspects.nth(before).expect("it was counted");
        self.record = Tensor::default();
        let stray = match (classes, position as usize) {
            (Some(classes), position) => Stray::Label { position, label: index, classes },
            (None, position) => Stray::Row { position, id: index },
        };
        Err(explain
            .map_or(DeviceError::Stray(stray), |explain| DeviceError::Explained(explain(stray))))
    }
}

impl Cuda {
    /// An `Alarm` for a launch that reads labels of this many classes, or else ids.
    pub(in crate::cuda) fn alarm(&mut self, classes: Option<usize>) -> Result<[u64; 2]> {
        let mut record = std::mem::take(&mut self.strays.record);
        self.resize(&mut record, DType::I64, &[3])?;
        let address = self.buffer(crate::Span::read(&record)).address;
        let explain = self.strays.explain.pop_front();
        self.strays.record = record;
        self.strays.suspects.push(Suspect { classes, explain });
        Ok([address, self.strays.suspects.len() as u64])
    }

    pub(in crate::cuda) fn ask_for_strays(&mut self) -> Result {
        let mut record = std::mem::take(&mut self.strays.record);
        let asked =
            if self.strays.suspects.is_empty() { Ok(()) } else { self.download(&mut record) };
        self.strays.record = record;
        asked
    }
}
