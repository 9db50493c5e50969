//! How long each launch takes: measured on the device where that is affordable, and otherwise worked
//! out from the device's rates.

use super::bench::{Bench, Measured, probe, square_product};
use crate::Result;
use crate::compile::digest;
use std::collections::BTreeMap;
use std::path::PathBuf;
use sternwheel_kernels::{DType, Head, Kernel, cache_folder, read_cached, write_cached};
use sternwheel_runtime::LinkRate;
use sternwheel_stages::Work;

/// The most memory that the operands of the launches being timed may take.
const MAX_BENCH_BYTES: f64 = (1 << 30) as f64;
/// A launch that does nothing, on a CPU and on a GPU.
const LAUNCH_SECONDS: [f64; 2] = [1e-7, 4e-6];

/// What a device sustains.
#[derive(Clone, Copy)]
pub struct Rates {
    pub multiply_adds_per_second: f64,
    pub bytes_per_second: f64,
}

impl Rates {
    /// Roughly a core's. It serves where only proportions count, and nothing may be timed.
    pub const NOMINAL: Self = Self { multiply_adds_per_second: 4e10, bytes_per_second: 4e10 };
}

/// What has been measured on one kind of device.
#[derive(Default, serde::Serialize, serde::Deserialize)]
struct Cache {
    /// By the launch's description.
    launches: BTreeMap<String, Measured>,
    link: Option<LinkRate>,
}

pub struct Timer {
    pub rates: Rates,
    pub is_cpu: bool,
    bench: Option<Bench>,
    cache: Cache,
}

fn key(work: &Work) -> String {
    format!("{:?} {:?} {:?}", work.kernel, work.inputs, work.outputs)
}

fn bytes(&(dtype, len): &(DType, usize)) -> f64 {
    len as f64 * dtype.size() as f64
}

fn operand_bytes(work: &Work) -> f64 {
    work.inputs.iter().chain(&work.outputs).map(bytes).sum()
}

impl Timer {
    pub fn stated(rates: Rates, is_cpu: bool) -> Self {
        Self { rates, is_cpu, bench: None, cache: Cache::default() }
    }

    /// Finds the device's rates from one large product in this type, and one large copy.
    pub fn measuring(bench: Bench, dtype: DType) -> Result<Self> {
        let (is_cpu, stored) =
            (bench.is_cpu(), cache_file(&bench).and_then(|path| read_cached(&path)));
        // A cache that cannot be read is measured again.
        let cache = stored.and_then(|bytes| serde_json::from_slice(&bytes).ok());
        let mut this = Self {
            rates: Rates::NOMINAL,
            is_cpu,
            bench: Some(bench),
            cache: cache.unwrap_or_default(),
        };
        let (side, len) = if is_cpu { (384, 1 << 21) } else { (4096, 1 << 26) };
        let run = vec![(DType::F32, len)];
        let probes = [square_product(dtype, side), probe(Kernel::Cast, run.clone(), run)];
        this.measure(&probes, 0.15)?;
        this.rates = Rates {
            multiply_adds_per_second: side.pow(3) as f64 / this.seconds(&probes[0]),
            bytes_per_second: operand_bytes(&probes[1]) / this.seconds(&probes[1]),
        };
        Ok(this)
    }

    /// Times the launches that have not been, as many as one round of about `seconds` has room for.
    pub fn measure<'a>(
        &mut self,
        works: impl IntoIterator<Item = &'a Work>,
        seconds: f64,
    ) -> Result<()> {
        let Some(bench) = &self.bench else { return Ok(()) };
        let (mut keys, mut chosen, mut room) =
            (BTreeMap::new(), Vec::new(), [seconds, MAX_BENCH_BYTES]);
        // A lookup's time is in its cache misses, which made-up ids would not have. A user's op may
        // refuse made-up operands, and its code may change under the cache.
        let can_be_timed = |work: &&Work| !matches!(work.kernel, Kernel::Rows(_) | Kernel::Host(_));
        for work in works.into_iter().filter(can_be_timed) {
            let (key, left) =
                (key(work), [room[0] - self.estimate(work), room[1] - operand_bytes(work)]);
            let is_new = !self.cache.launches.contains_key(&key) && !keys.contains_key(&key);
            if is_new && left.iter().all(|&left| left >= 0.0) {
                keys.insert(key, chosen.len());
                chosen.push(work);
                room = left;
            }
        }
        if !chosen.is_empty() {
            let found = bench.run(&chosen, seconds)?;
            self.cache.launches.extend(keys.into_iter().map(|(key, at)| (key, found[at].clone())));
            self.store();
        }
        Ok(())
    }

    /// The link within a process, which is measured only once.
    pub fn link(&mut self, measure: impl FnOnce() -> Result<LinkRate>) -> Result<LinkRate> {
        if let Some(rate) = self.cache.link {
            return Ok(rate);
        }
        let rate = *self.cache.link.insert(measure()?);
        self.store();
        Ok(rate)
    }

    /// A plan does not need its cache, so failing to write that fails nothing.
    fn store(&self) {
        let Some(path) = self.bench.as_ref().and_then(cache_file) else { return };
        let bytes = serde_json::to_vec(&self.cache).expect("it is plain data");
        if let Err(cause) = write_cached(&path, &bytes) {
            tracing::warn!("timings are not kept in {path:?}: {cause}");
        }
    }

    fn measured(&self, work: &Work) -> Option<&Measured> {
        self.bench.as_ref().and_then(|_| self.cache.launches.get(&key(work)))
    }

    pub fn is_measured(&self, work: &Work) -> bool {
        self.measured(work).is_some()
    }

    fn launch_seconds(&self) -> f64 {
        LAUNCH_SECONDS[usize::from(!self.is_cpu)]
    }

    pub fn seconds(&self, work: &Work) -> f64 {
        self.measured(work)
            .map_or_else(|| self.estimate(work), |timed| timed.seconds.max(self.launch_seconds()))
    }

    /// The longer of its arithmetic and its memory traffic.
    fn estimate(&self, work: &Work) -> f64 {
        let traffic = match work.kernel {
            // Only the named rows of a table are touched, but each is a miss.
            Kernel::Rows(rows) => 4.0 * bytes(&(DType::F32, work.inputs[1].1 * rows.width)),
            Kernel::Update(_) => 2.0 * operand_bytes(work),
            _ => operand_bytes(work),
        };
        let arithmetic = if let Kernel::Rows(_) = work.kernel { 0 } else { work.multiply_adds };
        let Rates { multiply_adds_per_second, bytes_per_second } = self.rates;
        self.launch_seconds()
            + (arithmetic as f64 / multiply_adds_per_second).max(traffic / bytes_per_second)
    }

    /// The bytes that it needs in each of the device's own buffers. Unmeasured, only a head's count.
    pub fn workspaces(&self, work: &Work) -> Vec<usize> {
        match (self.measured(work), &work.kernel) {
            (Some(measured), _) => measured.workspaces.clone(),
            (None, Kernel::Head(head)) => {
                let (rows, dtype) = (work.inputs[2].1, work.inputs[0].0);
                vec![match self.is_cpu {
                    true => rows.min(Head::CPU_RUN) * head.classes * DType::F32.size(),
                    false => {
                        let converted =
                            if work.inputs[1].0 == dtype && head.classes.is_multiple_of(8) {
                                0
                            } else {
                                work.inputs[1].1 * dtype.size()
                            };
                        rows.saturating_mul(head.classes * dtype.size()).min(Head::GPU_LOGIT_BYTES)
                            + converted
                    }
                }]
            }
            _ => Vec::new(),
        }
    }
}

fn cache_file(bench: &Bench) -> Option<PathBuf> {
    Some(cache_folder()?.join("timings").join(digest(bench.identity())))
}
