//! Measures a link, by passing tensors to and fro.

use super::{Call, Channel, Contents, Link};
use crate::error::Halt;
use crate::watch::Watch;
use crate::{Error, Hardware};
use serde::{Deserialize, Serialize};
use std::time::Instant;
use sternwheel_kernels::{DType, Device, Span};

/// The elements of a small and of a large tensor, and how often each goes round.
const PROBES: [(usize, usize); 2] = [(16, 41), (1 << 19, 7)];

/// How long a tensor takes from one device to another.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names say it")]
pub struct LinkRate {
    pub latency_seconds: f64,
    pub bytes_per_second: f64,
}

impl LinkRate {
    /// For one tensor.
    pub fn seconds(&self, bytes: f64) -> f64 {
        self.latency_seconds + bytes / self.bytes_per_second
    }

    /// Between this process's first and last device.
    pub fn within_process(hardware: &Hardware, devices: usize, polls: bool) -> Result<Self, Error> {
        let ([near, far], watch) = (Channel::pair(1), &Watch { polls, ..Watch::default() });
        let (mut first, mut last) = (hardware.device(0, 1)?, hardware.device(devices - 1, 1)?);
        let rate = std::thread::scope(|scope| {
            let answer = move || Self::measure(&far, watch, &mut last, false);
            let answering = std::thread::Builder::new().spawn_scoped(scope, answer);
            let answering = answering.map_err(Halt::failed)?;
            let rate = Self::measure(&near, watch, &mut first, true);
            drop(near);
            let answered =
                answering.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            if matches!(rate, Err(Halt::Stopped)) { answered } else { rate }
        });
        rate.map_err(|halt| Error::Start(format!("the link cannot be measured: {halt:?}")))
    }

    /// Both ends call it. Each reads what it gets, since a tensor that only changed hands is still
    /// in the sender's cache.
    pub(crate) fn measure(
        link: &dyn Link,
        watch: &Watch,
        device: &mut Device,
        is_first: bool,
    ) -> Result<Self, Halt> {
        let call = &mut Call::untagged(watch, device);
        let mut one_way = |(len, laps): (usize, usize)| {
            let (mut own, mut times) = (call.device.zeros(DType::F32, &[len])?, Vec::new());
            if is_first {
                let opening = call.device.zeros(DType::F32, &[len])?;
                link.send(call, opening, Contents::All)?;
            }
            for lap in 1..=laps {
                let started = Instant::now();
                let (_, got) = link.receive(call, &|| "a trial of the link".into())?;
                call.copy(Span::read(&got), Span::write(&mut own))?;
                call.device.wait()?;
                let answer = std::mem::replace(&mut own, got);
                if !(is_first && lap == laps) {
                    link.send(call, answer, Contents::All)?;
                }
                times.push(started.elapsed().as_secs_f64() / 2.0);
            }
            times.sort_by(f64::total_cmp);
            Ok::<_, Halt>(times[laps / 2])
        };
        let (small, large) = (one_way(PROBES[0])?, one_way(PROBES[1])?);
        let bytes = (PROBES[1].0 * DType::F32.size()) as f64;
        Ok(Self {
            latency_seconds: small,
            bytes_per_second: bytes / (large - small).max(large / 8.0),
        })
    }
}
