//! Times launches on a real device, with made-up operands.
//!
//! They take turns, so that each finds the caches much as it would in a step. Meanwhile the cores of
//! the job's other devices are kept busy, since those share caches, clock rate and often a core.

use crate::{Error, Result};
use rand::{RngExt, SeedableRng};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;
use sternwheel_kernels::{
    DType, Device, DeviceError, InstructionSet, Kernel, Product, Span, Tensor,
};
use sternwheel_runtime::Hardware;
use sternwheel_stages::Work;

const MAX_ROUNDS: usize = 101;
/// What is left of a gradient by a pool of four and a ReLU that most of the winners pass.
const SPARSE_SHARE: f64 = 0.18;

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Measured {
    /// The median of the rounds.
    pub seconds: f64,
    /// What it needs in each of the device's own buffers.
    pub workspaces: Vec<usize>,
}

pub struct Bench {
    pub hardware: Hardware,
    pub threads: usize,
    /// The cores that other devices will be using.
    pub busy_cores: usize,
}

struct Trial<'a> {
    kernel: &'a Kernel,
    inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
}

impl<'a> Trial<'a> {
    /// Floats are small and of both signs. Integers are 0, which is always a label and an id.
    fn new(device: &mut Device, work: &'a Work) -> Result<Self, DeviceError> {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        let pattern = Vec::from_iter((0..4099).map(|_| rng.random_range(-0.25f32..0.25)));
        let sparse = pattern.iter().map(|&x| if rng.random_bool(SPARSE_SHARE) { x } else { 0.0 });
        let has_sparse_gradient = matches!(
            work.kernel,
            Kernel::ConvInputGradient(conv) | Kernel::ConvWeightGradient(conv, _) if conv.has_sparse_gradient
        );
        let first = if has_sparse_gradient { sparse.collect() } else { pattern.clone() };
        let input = |(at, &(dtype, len)): (usize, &(DType, usize))| {
            let pattern = if at == 0 { &first } else { &pattern };
            let pattern = Tensor::new(&[pattern.len()], pattern)?.cast(dtype);
            let mut tensor = Tensor::try_zeros(dtype, &[len])?;
            for part in tensor.as_mut_bytes().chunks_mut(pattern.as_bytes().len()) {
                part.copy_from_slice(&pattern.as_bytes()[..part.len()]);
            }
            device.place(tensor)
        };
        let inputs = work.inputs.iter().enumerate().map(input).collect::<Result<_, _>>()?;
        let outputs = work.outputs.iter().map(|&(dtype, len)| device.zeros(dtype, &[len]));
        Ok(Self { kernel: &work.kernel, inputs, outputs: outputs.collect::<Result<_, _>>()? })
    }

    fn run(&mut self, device: &mut Device) -> Result<f64, DeviceError> {
        let inputs = Vec::from_iter(self.inputs.iter().map(Span::read));
        let outputs = Vec::from_iter(self.outputs.iter_mut().map(Span::write));
        device.timed(|device| device.launch(self.kernel, &inputs, &outputs))??;
        Ok(device.wait()?.as_secs_f64())
    }
}

fn failed(cause: impl std::fmt::Display) -> Error {
    Error::start(format!("cannot time the ops: {cause}"))
}

/// Ends the other cores' work however the timing ends.
struct Timing<'a>(&'a AtomicBool);

impl Drop for Timing<'_> {
    fn drop(&mut self) {
        self.0.store(false, Relaxed);
    }
}

impl Bench {
    pub fn is_cpu(&self) -> bool {
        matches!(self.hardware, Hardware::Cpu)
    }

    /// All that its timings depend on. One home folder may serve machines of many kinds.
    pub fn identity(&self) -> String {
        let processors = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let device = match &self.hardware {
            Hardware::Cpu => format!(
                "{:?} {} {} {}",
                processors.lines().find(|line| line.starts_with("model name")),
                InstructionSet::best(),
                self.threads,
                self.busy_cores
            ),
            Hardware::Cuda { gpus, allows_tf32 } => {
                format!("{} {} {allows_tf32}", gpus[0], gpus[gpus.len() - 1])
            }
        };
        format!("{} {} {device}", env!("CARGO_PKG_VERSION"), cfg!(debug_assertions))
    }

    /// After a round to warm up, it starts new ones until `seconds` have passed.
    pub fn run(&self, works: &[&Work], seconds: f64) -> Result<Vec<Measured>> {
        let is_timing = &AtomicBool::new(true);
        std::thread::scope(|scope| {
            let _timing = Timing(is_timing);
            for _ in 0..self.busy_cores {
                let thread = std::thread::Builder::new().name("sw-load".into());
                thread.spawn_scoped(scope, || keep_busy(is_timing)).map_err(failed)?;
            }
            self.time(works, seconds)
        })
    }

    fn time(&self, works: &[&Work], seconds: f64) -> Result<Vec<Measured>> {
        let open = || self.hardware.device(0, self.threads).map_err(Error::from_runtime);
        let (mut device, mut trials) = (open()?, Vec::new());
        for work in works {
            // On a device of its own, to see what it alone needs there.
            let mut own = open()?;
            let mut trial = Trial::new(&mut own, work).map_err(failed)?;
            trial.run(&mut own).map_err(failed)?;
            trials.push((trial, own.workspaces().to_vec(), Vec::new()));
        }
        let started = Instant::now();
        for _ in 0..MAX_ROUNDS {
            for (trial, _, times) in &mut trials {
                times.push(trial.run(&mut device).map_err(failed)?);
            }
            if started.elapsed().as_secs_f64() > seconds {
                break;
            }
        }
        let measured = |(_, workspaces, mut times): (_, _, Vec<f64>)| {
            times.sort_by(f64::total_cmp);
            Measured { seconds: times[(times.len() - 1) / 2], workspaces }
        };
        Ok(trials.into_iter().map(measured).collect())
    }
}

/// A product of squares, as a launch that belongs to no layer.
pub fn square_product(dtype: DType, side: usize) -> Work {
    let kernel = Kernel::Product(Product::plain(1, [side; 3]));
    let square = (dtype, side * side);
    probe(kernel, vec![square; 2], vec![square])
}

/// A launch that belongs to no layer.
pub fn probe(kernel: Kernel, inputs: Vec<(DType, usize)>, outputs: Vec<(DType, usize)>) -> Work {
    Work { layer: 0, kernel, inputs, outputs, multiply_adds: 0, kept_bytes: 0 }
}

fn keep_busy(is_timing: &AtomicBool) -> Option<()> {
    let (mut device, work) = (Device::cpu(1).ok()?, square_product(DType::F32, 256));
    let mut trial = Trial::new(&mut device, &work).ok()?;
    while is_timing.load(Relaxed) {
        trial.run(&mut device).ok()?;
    }
    Some(())
}
