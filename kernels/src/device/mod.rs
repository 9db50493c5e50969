//! The place where kernels run.
//!
//! It may import anything else in the crate.

mod report;

pub use report::gpu_report;

use crate::cpu::Cpu;
use crate::cuda::{Cuda, Event, Timing};
use crate::tensor::meter::{Charge, Meter};
use crate::tensor::span::{Operands, check_overlaps, with_host_memory};
use crate::{Body, Communicator, Fusion, InstructionSet, Launch, Transfer};
use crate::{DType, DeviceError, Gpu, Kernel, OnHost, Span, Stray, Tensor};
use smallvec::{SmallVec, smallvec};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, mem};

type Result<T = ()> = std::result::Result<T, DeviceError>;

/// One compute device, used by one actor. Its work takes effect in the order it is asked for.
///
/// A CPU does the work at once. A GPU queues it, so errors may come only from [`wait`](Self::wait).
/// A tensor is used by one device at a time, and goes to another with a [`Ready`].
pub struct Device {
    backend: Backend,
    meter: Arc<Meter>,
    workspace: Charge,
    /// On the host: the result and the inputs of the last function that it ran there.
    copies: Vec<Tensor>,
}

enum Backend {
    /// With the time of what was timed since the last wait.
    Cpu(Box<Cpu>, Duration),
    Cuda(Box<Cuda>),
}

/// A point in one device's work, which another can be told to follow.
#[must_use]
pub struct Ready(Option<Event>);

/// A point in one device's work whose time can be read later.
pub struct Stamp(Moment);

enum Moment {
    Host(Instant),
    Gpu(Event),
}

impl Device {
    fn new(backend: Backend) -> Self {
        Self { backend, meter: Arc::default(), workspace: Charge::default(), copies: Vec::new() }
    }

    /// Counts its memory together with that of other handles on the same device.
    #[must_use]
    pub fn metered(self, meter: &Arc<Meter>) -> Self {
        Self { meter: meter.clone(), ..self }
    }

    /// A CPU device of this many threads, the caller's included.
    pub fn cpu(threads: usize) -> io::Result<Self> {
        let cpu = Cpu::new(threads, InstructionSet::best(), Cpu::GRAIN)?;
        Ok(Self::new(Backend::Cpu(cpu.into(), Duration::ZERO)))
    }

    /// A CPU device for tests: it uses these instructions, and shares out even the smallest work.
    pub fn eager_cpu(threads: usize, instructions: InstructionSet) -> io::Result<Self> {
        Ok(Self::new(Backend::Cpu(Cpu::new(threads, instructions, 1)?.into(), Duration::ZERO)))
    }

    /// Streams of its own on a GPU. With `allows_tf32`, `f32` products may round their factors.
    pub fn cuda(gpu: &Gpu, allows_tf32: bool) -> Result<Self> {
        Ok(Self::new(Backend::Cuda(Box::new(Cuda::new(gpu, allows_tf32)?))))
    }

    /// Whether results can be read without a wait, and products gain from [`Kernel::Pack`].
    pub fn is_cpu(&self) -> bool {
        matches!(self.backend, Backend::Cpu(..))
    }

    /// On a GPU, its ordinal and the `CUstream` on which this device queues its work.
    pub fn stream(&self) -> Option<(usize, usize)> {
        if let Backend::Cuda(cuda) = &self.backend { Some(cuda.stream.handle()) } else { None }
    }

    fn on_gpu(&mut self, work: impl FnOnce(&mut Cuda) -> Result) -> Result {
        if let Backend::Cuda(cuda) = &mut self.backend { work(cuda) } else { Ok(()) }
    }

    /// Starts to queue transfers that run at once, so that none waits for another.
    pub fn transfer(&mut self, among: &Communicator, group: &[(Transfer, Span)]) -> Result {
        self.on_gpu(|cuda| among.launch(cuda, group))
    }

    /// Runs a kernel over the operands that its description lists.
    ///
    /// # Panics
    /// If the operands do not fit the description or are on another device, or an output overlaps
    /// another operand.
    pub fn launch(&mut self, kernel: &Kernel, inputs: &[Span], outputs: &[Span]) -> Result {
        if let Kernel::Host(work) = kernel {
            return self.run_on_host(work, inputs, outputs[0]);
        }
        match &mut self.backend {
            Backend::Cpu(cpu, _) => Ok(with_host_memory(inputs, outputs, |inputs, outputs| {
                cpu.run(kernel, inputs, outputs)
            })?),
            Backend::Cuda(cuda) => {
                check_overlaps(inputs, outputs);
                cuda.launch(kernel, inputs, outputs)
            }
        }
    }

    fn run_on_host(&mut self, work: &OnHost, inputs: &[Span], output: Span) -> Result {
        let Self { backend, copies, meter, .. } = self;
        copies.resize_with(copies.len().max(1 + inputs.len()), Tensor::default);
        let (result, given) = copies[..=inputs.len()].split_first_mut().expect("it has a first");
        for ((copy, &input), shape) in given.iter_mut().zip(inputs).zip(&work.inputs) {
            copy.resize(input.dtype(), shape)?;
            match backend {
                Backend::Cpu(..) => with_host_memory(&[input], &[], |input, _| {
                    copy.as_mut_bytes().copy_from_slice(input[0].bytes);
                    copy.count_in(meter);
                }),
                Backend::Cuda(cuda) => cuda.read(input, copy.as_mut_bytes())?,
            }
        }
        result.resize(DType::F32, &[output.count()])?;
        result.as_mut_bytes().fill(0);
        (work.function)(given, result.as_mut_slice()).map_err(DeviceError::Function)?;
        if let Backend::Cuda(cuda) = backend {
            return cuda.write(result.as_bytes(), output);
        }
        result.count_in(meter);
        with_host_memory(&[], &[output], |_, y| y[0].bytes.copy_from_slice(result.as_bytes()));
        Ok(())
    }

    /// The same, with the words for any stray index that it meets, whenever that comes to light.
    pub fn launch_explaining(
        &mut self,
        kernel: &Kernel,
        inputs: &[Span],
        outputs: &[Span],
        explain: impl FnOnce(Stray) -> String + Send + 'static,
    ) -> Result {
        let Backend::Cuda(cuda) = &mut self.backend else {
            return match self.launch(kernel, inputs, outputs) {
                Err(DeviceError::Stray(stray)) => Err(DeviceError::Explained(explain(stray))),
                result => result,
            };
        };
        check_overlaps(inputs, outputs);
        cuda.strays.explain.push_back(Box::new(explain));
        let result = cuda.launch(kernel, inputs, outputs);
        cuda.strays.explain.clear();
        result
    }

    /// Runs several kernels in order. Updates that follow each other must share no output, because
    /// a GPU runs them at once.
    pub fn launch_together(&mut self, launches: &[Launch]) -> Result {
        if let Backend::Cuda(cuda) = &mut self.backend {
            launches.iter().for_each(|launch| check_overlaps(&launch.inputs, &launch.outputs));
            return cuda.launch_together(launches);
        }
        launches.iter().try_for_each(|next| self.launch(&next.kernel, &next.inputs, &next.outputs))
    }

    /// Runs launches that have this fusion, in one pass over memory if it can. Given the place of one that
    /// reads indices, `explain` makes the words for its strays.
    pub fn launch_fused<E: FnOnce(Stray) -> String + Send + 'static>(
        &mut self,
        fusion: Fusion,
        launches: &[Launch],
        explain: impl Fn(usize) -> E,
    ) -> Result {
        let has_indices = |at: &usize| launches[*at].kernel.indices().is_some();
        let done = match (&mut self.backend, fusion.body) {
            (Backend::Cuda(cuda), _) => {
                let outputs = Operands::from_iter(launches.iter().map(|launch| launch.outputs[0]));
                for (at, launch) in launches.iter().enumerate() {
                    check_overlaps(&launch.inputs, &outputs[at..]);
                }
                for explain in (0..launches.len()).filter(has_indices).map(explain) {
                    cuda.strays.explain.push_back(Box::new(explain));
                }
                let result = cuda.launch_fused(fusion, launches);
                cuda.strays.explain.clear();
                return result;
            }
            // A CPU finds a sum's terms, and rows that were looked up, in its cache.
            (Backend::Cpu(..), Body::Single | Body::LookupsAdd) => 0,
            (Backend::Cpu(cpu, _), body) => {
                cpu.run_fused(body, launches.first_chunk().expect("it starts with a pair"));
                2
            }
        };
        launches.iter().enumerate().skip(done).try_for_each(|(at, next)| match has_indices(&at) {
            true => self.launch_explaining(&next.kernel, &next.inputs, &next.outputs, explain(at)),
            false => self.launch(&next.kernel, &next.inputs, &next.outputs),
        })
    }

    /// Counts the time that the device spends on this work.
    pub fn timed<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> Result<T> {
        let started = Instant::now();
        let first = match &self.backend {
            Backend::Cpu(..) => None,
            Backend::Cuda(cuda) => Some(cuda.stream.record(Timing::On)?),
        };
        let result = work(self);
        match (&mut self.backend, first) {
            (Backend::Cpu(_, busy), _) => *busy += started.elapsed(),
            (Backend::Cuda(cuda), first) => {
                let last = cuda.stream.record(Timing::On)?;
                cuda.stretches.extend(first.map(|first| [first, last]));
            }
        }
        Ok(result)
    }

    /// Blocks until all its work is done. Returns the time that was counted since the last wait.
    pub fn wait(&mut self) -> Result<Duration> {
        let workspace = self.workspaces().iter().sum();
        self.workspace.raise(&self.meter, workspace);
        match &mut self.backend {
            Backend::Cpu(_, busy) => Ok(mem::take(busy)),
            Backend::Cuda(cuda) => cuda.wait(),
        }
    }

    /// The bytes in each buffer that its kernels keep for themselves. Each grows to the largest need.
    pub fn workspaces(&self) -> SmallVec<[usize; 16]> {
        match &self.backend {
            Backend::Cpu(cpu, _) => cpu.workspaces().map(Tensor::capacity).collect(),
            Backend::Cuda(cuda) => smallvec![cuda.workspace_bytes()],
        }
    }

    /// Marks the end of its work so far.
    pub fn stamp(&mut self) -> Result<Stamp> {
        Ok(Stamp(match &self.backend {
            Backend::Cpu(..) => Moment::Host(Instant::now()),
            Backend::Cuda(cuda) => Moment::Gpu(cuda.stream.record(Timing::On)?),
        }))
    }

    /// Waits for its work, and returns what reads its stamps so far on the host's clock.
    pub fn clock(&mut self) -> Result<impl Fn(&Stamp) -> Result<Instant> + use<>> {
        let last = self.stamp()?;
        if let Moment::Gpu(event) = &last.0 {
            event.wait()?;
        }
        let now = Instant::now();
        Ok(move |stamp: &Stamp| match (&stamp.0, &last.0) {
            (Moment::Host(time), _) => Ok(*time),
            (Moment::Gpu(event), Moment::Gpu(last)) => Ok(now - last.since(event)?),
            (Moment::Gpu(_), Moment::Host(_)) => panic!("the stamp is another device's"),
        })
    }

    /// Whether all its work is done. It does not block.
    pub fn is_idle(&self) -> Result<bool> {
        if let Backend::Cuda(cuda) = &self.backend { cuda.stream.is_idle() } else { Ok(true) }
    }

    /// Whether resizing a tensor to this many bytes would allocate on a GPU, which waits for all of it.
    pub fn would_grow(&self, tensor: &mut Tensor, bytes: usize) -> bool {
        !self.is_cpu() && tensor.capacity() < bytes
    }

    /// Gives a tensor, which is empty or this device's, a type and a shape. Memory only grows.
    /// If it was all zeros it still is; any other contents last only while it need not grow.
    pub fn resize(&mut self, tensor: &mut Tensor, dtype: DType, shape: &[usize]) -> Result {
        match &mut self.backend {
            Backend::Cpu(..) => tensor.resize(dtype, shape)?,
            Backend::Cuda(cuda) => cuda.resize(tensor, dtype, shape)?,
        }
        self.count(tensor);
        Ok(())
    }

    /// Counts a tensor that got its memory some other way as this device's.
    pub fn count(&self, tensor: &mut Tensor) {
        tensor.count_in(&self.meter);
    }

    /// A tensor of zeros on the device.
    pub fn zeros(&mut self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let mut tensor = Tensor::default();
        self.resize(&mut tensor, dtype, shape).map(|()| tensor)
    }

    /// Resizes a tensor to at least so many bytes, of no meaning.
    pub fn make_room(&mut self, tensor: &mut Tensor, bytes: usize) -> Result<()> {
        self.resize(tensor, DType::F32, &[bytes.div_ceil(DType::F32.size())])
    }

    /// Moves a tensor from the host to the device, and waits for that.
    pub fn place(&mut self, mut host: Tensor) -> Result<Tensor> {
        if self.is_cpu() {
            self.count(&mut host);
            return Ok(host);
        }
        let mut tensor = self.zeros(host.dtype(), host.shape())?;
        self.write(host.as_bytes(), &mut tensor).map(|()| tensor)
    }

    /// Overwrites a tensor with as many bytes, and waits for that.
    pub fn write(&mut self, bytes: &[u8], tensor: &mut Tensor) -> Result {
        let Backend::Cuda(cuda) = &mut self.backend else {
            tensor.as_mut_bytes().copy_from_slice(bytes);
            return Ok(());
        };
        cuda.write(bytes, Span::write(tensor))
    }

    /// Waits for a copy of a tensor on the host.
    pub fn fetch(&mut self, tensor: &Tensor) -> Result<Tensor> {
        let mut copy = Tensor::try_zeros(tensor.dtype(), tensor.shape())?;
        self.read(tensor, 0, &mut copy).map(|()| copy)
    }

    /// Fills a tensor of the host with another's elements from `start` on, and waits for that.
    pub fn read(&mut self, tensor: &Tensor, start: usize, host: &mut Tensor) -> Result {
        let (size, end) = (tensor.dtype().size(), start + host.len());
        let Backend::Cuda(cuda) = &mut self.backend else {
            host.as_mut_bytes().copy_from_slice(&tensor.as_bytes()[start * size..end * size]);
            return Ok(());
        };
        cuda.read(Span::read(tensor).slice(start..end), host.as_mut_bytes())
    }

    /// Resizes and fills a tensor without waiting. The bytes stay as its [`host_copy`](crate::host_copy).
    pub fn upload(
        &mut self,
        bytes: &[u8],
        tensor: &mut Tensor,
        dtype: DType,
        shape: &[usize],
    ) -> Result {
        self.resize(tensor, dtype, shape)?;
        assert_eq!(bytes.len(), Span::read(tensor).bytes());
        match &mut self.backend {
            Backend::Cpu(..) => self.write(bytes, tensor),
            Backend::Cuda(cuda) => cuda.upload(tensor, bytes),
        }
    }

    /// Asks for a tensor's [`host_copy`](crate::host_copy), which is there after the next wait.
    pub fn download(&mut self, tensor: &mut Tensor) -> Result {
        self.on_gpu(|cuda| cuda.download(tensor))
    }

    /// The end of its work so far.
    pub fn ready(&mut self) -> Result<Ready> {
        let Backend::Cuda(cuda) = &self.backend else { return Ok(Ready(None)) };
        cuda.stream.record(Timing::Off).map(Some).map(Ready)
    }

    /// Puts its later work after that point of a device on the same GPU, whose tensors it takes.
    pub fn follow(&mut self, ready: &Ready) -> Result {
        self.on_gpu(|cuda| ready.0.iter().try_for_each(|event| cuda.stream.follow(event)))
    }

    /// Takes over a tensor from any device of its kind, copying it if that is on another GPU.
    pub fn receive(&mut self, tensor: &mut Tensor, ready: &Ready) -> Result {
        self.on_gpu(|cuda| ready.0.iter().try_for_each(|event| cuda.receive(tensor, event)))
    }

    /// The same for a tensor whose contents are finished with. It is left empty, and not copied.
    pub fn reclaim(&mut self, tensor: &mut Tensor, ready: &Ready) -> Result {
        tensor.clear();
        self.receive(tensor, ready)
    }
}
