//! Gives tensors memory on the GPU, and moves them to and from the host and other GPUs.

use super::memory::GpuMemory;
use super::{Cuda, Event, Result, Timing};
use crate::tensor::DeviceMemory;
use crate::{DType, Span, Tensor};

impl Cuda {
    pub fn resize(&mut self, tensor: &mut Tensor, dtype: DType, shape: &[usize]) -> Result {
        tensor.resize_on_gpu(dtype, shape, |memory: &mut GpuMemory, bytes| match memory.home() {
            Some(home) if home.context.ordinal != self.gpu.ordinal() => {
                panic!("a tensor from another GPU must be received first")
            }
            Some(home) if home.bytes >= bytes => Ok(()),
            None if bytes == 0 => Ok(()),
            _ => memory.settle(&self.gpu, &self.stream, bytes),
        })
    }

    pub fn upload(&mut self, tensor: &mut Tensor, source: &[u8]) -> Result {
        let Some(memory) = tensor.gpu_memory::<GpuMemory>().filter(|_| !source.is_empty()) else {
            return Ok(());
        };
        memory.upload(&self.stream, source).map_err(|error| self.gpu.advise(error))
    }

    pub fn download(&mut self, tensor: &mut Tensor) -> Result {
        let bytes = self.buffer(Span::read(tensor)).bytes();
        let Some(memory) = tensor.gpu_memory::<GpuMemory>().filter(|_| bytes > 0) else {
            return Ok(());
        };
        memory.download(&self.stream, bytes).map_err(|error| self.gpu.advise(error))
    }

    pub fn write(&mut self, source: &[u8], target: Span) -> Result {
        let target = self.buffer(target);
        assert_eq!(source.len(), target.bytes());
        if !source.is_empty() {
            // SAFETY: the bytes are borrowed until the wait below.
            unsafe { self.stream.upload(source.as_ptr(), target.address, source.len()) }?;
        }
        self.stream.wait()
    }

    pub fn read(&mut self, source: Span, target: &mut [u8]) -> Result {
        let source = self.buffer(source);
        assert_eq!(source.bytes(), target.len());
        if !target.is_empty() {
            // SAFETY: the bytes are borrowed until the wait below.
            unsafe { self.stream.download(source.address, target.as_mut_ptr(), target.len()) }?;
        }
        self.stream.wait()
    }

    /// Every earlier use of the tensor, on any GPU, is before `ready`.
    pub fn receive(&mut self, tensor: &mut Tensor, ready: &Event) -> Result {
        let bytes = tensor.len() * tensor.dtype().size();
        let own = self.gpu.ordinal();
        match tensor
            .gpu_memory::<GpuMemory>()
            .filter(|memory| memory.place().is_some_and(|at| at.0 != own))
        {
            None => self.stream.follow(ready),
            Some(memory) => {
                self.copies.follow(ready)?;
                memory.migrate(&self.gpu, &self.copies, bytes)?;
                self.stream.follow(&self.copies.record(Timing::Off)?)
            }
        }
    }
}
