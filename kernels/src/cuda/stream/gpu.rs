//! A GPU that is ready for work: its context, with our kernels loaded.

use super::vendor::cublas::CublasLt;
use super::vendor::driver::{Allocation, Context, Driver, Function, Model, Module};
use super::vendor::libraries::OLDEST;
use super::vendor::nvrtc::Nvrtc;
use super::{Result, Unit, compile, selection};
use crate::DeviceError;
use parking_lot::Mutex;
use std::collections::btree_map::{BTreeMap, Entry};
use std::collections::hash_map::{self, HashMap};
use std::ffi::CStr;
use std::fmt;
use std::sync::Arc;

/// A GPU, which any number of [`Device`](crate::Device)s may share.
#[derive(Clone)]
pub struct Gpu(Arc<Opened>);

struct Opened {
    modules: Mutex<HashMap<Unit, Module>>,
    nvrtc: Nvrtc,
    context: Arc<Context>,
    model: Model,
    cublas: CublasLt,
}

pub fn start_driver() -> Result<Driver> {
    match Driver::start()? {
        Driver { gpus: 0, .. } => Err(DeviceError::NoGpu("the NVIDIA driver sees no GPU".into())),
        Driver { version: [major, minor], .. } if major < OLDEST => {
            Err(DeviceError::Installation(format!(
                "the NVIDIA driver runs only CUDA {major}.{minor}; install driver 525 or later"
            )))
        }
        driver => Ok(driver),
    }
}

fn mebibytes(bytes: usize) -> usize {
    bytes.div_ceil(1 << 20)
}

/// Says what to do about a lack of memory.
fn advise(
    error: DeviceError,
    ordinal: usize,
    model: &Model,
    context: Option<&Context>,
) -> DeviceError {
    let DeviceError::Exhausted(what) = error else { return error };
    let free = context.and_then(|context| context.free_bytes().ok());
    let free = free.map_or(String::new(), |free| format!(", with {} MiB free", free >> 20));
    DeviceError::OutOfMemory(format!(
        "GPU {ordinal} ({}, {} MiB) has no room for {what}{free}; use more GPUs, smaller \
         microbatches or a 16-bit precision, or stop other programs that use it",
        model.name,
        mebibytes(model.bytes)
    ))
}

impl Gpu {
    /// A GPU for each of this many devices, as the environment assigns them.
    pub fn for_devices(devices: usize) -> Result<Vec<Self>> {
        let driver = start_driver()?;
        let ordinals = selection::assign(devices, driver.gpus, |name| std::env::var_os(name))?;
        let open = |&ordinal: &usize| Ok((ordinal, Self::open(driver, ordinal)?));

        let gpus: BTreeMap<_, _> = ordinals.iter().map(open).collect::<Result<_>>()?;
        for gpu in gpus.values() {
            for peer in gpus.values().filter(|peer| peer.ordinal() != gpu.ordinal()) {
                gpu.context().reach(peer.context()).map_err(|error| gpu.advise(error))?;
            }
        }
        Ok(ordinals.iter().map(|ordinal| gpus[ordinal].clone()).collect())
    }

    /// The bytes of each GPU that the environment lets this process have.
    pub fn memories() -> Result<Vec<u64>> {
        let driver = start_driver()?;
        let mut ordinals =
            selection::assign(driver.gpus, driver.gpus, |name| std::env::var_os(name))?;
        ordinals.dedup();
        ordinals.into_iter().map(|ordinal| Ok(driver.model(ordinal)?.bytes as u64)).collect()
    }

    /// A context takes a good part of a second to make, so each lasts as long as the process.
    pub(in crate::cuda) fn open(driver: Driver, ordinal: usize) -> Result<Self> {
        static OPENED: Mutex<BTreeMap<usize, Gpu>> = Mutex::new(BTreeMap::new());
        match OPENED.lock().entry(ordinal) {
            Entry::Occupied(known) => Ok(known.get().clone()),
            Entry::Vacant(place) => Ok(place.insert(Self::load(driver, ordinal)?).clone()),
        }
    }

    fn load(driver: Driver, ordinal: usize) -> Result<Self> {
        let (model, newest) = (driver.model(ordinal)?, driver.version[0]);
        let (nvrtc, cublas) = (Nvrtc::load(newest)?, CublasLt::load(newest)?);
        let context = Context::retain(driver, ordinal);
        let context = context.map_err(|error| advise(error, ordinal, &model, None))?;
        let gpu =
            Self(Arc::new(Opened { modules: Mutex::default(), nvrtc, context, model, cublas }));
        // A compiler that does not know this GPU must show before the job starts.
        gpu.function(Unit::Common, c"scale").map(|_| gpu)
    }

    /// Its number among the visible GPUs.
    pub fn ordinal(&self) -> usize {
        self.0.context.ordinal
    }

    /// Tells it from every other GPU, on any machine.
    pub fn uuid(&self) -> [u8; 16] {
        self.model().uuid
    }

    pub(in crate::cuda) fn model(&self) -> &Model {
        &self.0.model
    }

    pub(in crate::cuda) fn context(&self) -> &Arc<Context> {
        &self.0.context
    }

    pub(in crate::cuda) fn cublas(&self) -> &CublasLt {
        &self.0.cublas
    }

    pub(in crate::cuda) fn function(&self, unit: Unit, name: &CStr) -> Result<Function> {
        let mut modules = self.0.modules.lock();
        if let hash_map::Entry::Vacant(place) = modules.entry(unit) {
            let cubin = compile::cached(&self.0.nvrtc, unit, self.model().architecture)?;
            // SAFETY: it is fresh from NVRTC, or has the checksum of what was.
            let module = unsafe { Module::load(self.context(), &cubin) };
            place.insert(module.map_err(|error| self.advise(error))?);
        }
        modules[&unit].function(name).map_err(|error| self.advise(error))
    }

    pub(in crate::cuda) fn advise(&self, error: DeviceError) -> DeviceError {
        advise(error, self.ordinal(), self.model(), Some(self.context()))
    }

    pub(in crate::cuda) fn allocate(&self, bytes: usize) -> Result<Allocation> {
        Allocation::new(self.context(), bytes).map_err(|error| match error {
            DeviceError::Exhausted(_) => {
                self.advise(DeviceError::Exhausted(format!("{} MiB more", mebibytes(bytes))))
            }
            error => error,
        })
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {} ({})", self.ordinal(), self.model().name)
    }
}
