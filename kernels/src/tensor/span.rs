//! Borrowed runs of device memory: the operands of kernels.
//!
//! Many values share one arena, which `&mut` cannot express. Writable spans are therefore
//! copyable, as `&Cell` is. Their memory is reached only inside a launch, which first checks that
//! no output overlaps another operand.

use crate::{DType, Tensor};
use std::marker::PhantomData;
use std::ops::Range;

/// A typed run of elements on a device.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    start: *mut u8,
    len: usize,
    dtype: DType,
    writable: bool,
    /// The ordinal of the GPU that `start` points into, or `None` for the host.
    gpu: Option<u16>,
    borrow: PhantomData<&'a Tensor>,
}

impl<'a> Span<'a> {
    fn of(tensor: &'a Tensor, on_host: *mut u8, writable: bool) -> Self {
        let (start, gpu) = tensor.gpu_place().map_or((on_host, None), |(ordinal, address)| {
            (std::ptr::without_provenance_mut(address as usize), Some(ordinal as u16))
        });
        Self { start, len: tensor.len(), dtype: tensor.dtype(), writable, gpu, borrow: PhantomData }
    }

    /// A whole tensor, as an input.
    pub fn read(tensor: &'a Tensor) -> Self {
        Self::of(tensor, tensor.as_ptr().cast_mut(), false)
    }

    /// A whole tensor, as an input or an output.
    pub fn write(tensor: &'a mut Tensor) -> Self {
        let on_host = tensor.as_mut_ptr();
        Self::of(tensor, on_host, true)
    }

    /// `len` elements of any type, starting `offset` bytes in. Panics if they do not fit.
    pub fn region(self, offset: usize, dtype: DType, len: usize) -> Self {
        let end = len.checked_mul(dtype.size()).and_then(|bytes| bytes.checked_add(offset));
        assert!(end.is_some_and(|end| end <= self.bytes()), "a region must lie inside its span");
        Self { start: self.start.wrapping_add(offset), len, dtype, ..self }
    }

    /// A range of the elements. Panics if it does not fit.
    pub fn slice(self, range: Range<usize>) -> Self {
        self.region(range.start * self.dtype.size(), self.dtype, range.len())
    }

    /// The number of elements.
    pub fn count(self) -> usize {
        self.len
    }

    pub(crate) fn dtype(self) -> DType {
        self.dtype
    }

    /// Their size.
    pub fn bytes(self) -> usize {
        self.len * self.dtype.size()
    }

    pub(crate) fn is(self, other: Self) -> bool {
        (self.start, self.len) == (other.start, other.len)
    }

    /// Its address, length and type. Panics unless it is empty or on that GPU.
    pub(crate) fn on_gpu(self, ordinal: usize) -> (u64, usize, DType) {
        let is_there = self.gpu == Some(ordinal as u16);
        assert!(is_there || self.len == 0, "an operand is not on GPU {ordinal}");
        (if self.len == 0 { 0 } else { self.start.addr() as u64 }, self.len, self.dtype)
    }

    fn overlaps(self, other: Self) -> bool {
        let end = |span: Self| span.start.addr() + span.bytes();
        self.start.addr().max(other.start.addr()) < end(self).min(end(other))
    }
}

/// Several tensors, any of which can be lent as a writable span at the same time.
pub struct Spans<'a> {
    tensors: *mut Tensor,
    count: usize,
    borrow: PhantomData<&'a mut [Tensor]>,
}

impl<'a> Spans<'a> {
    /// Borrows the tensors.
    pub fn new(tensors: &'a mut [Tensor]) -> Self {
        Self { tensors: tensors.as_mut_ptr(), count: tensors.len(), borrow: PhantomData }
    }

    /// One of the tensors. Panics if there is no such one.
    pub fn get(&self, index: usize) -> Span<'a> {
        assert!(index < self.count, "no tensor {index} among {}", self.count);
        // SAFETY: the index is in bounds and the slice is borrowed exclusively for 'a. This
        // reference ends at once: the span keeps only a pointer to the tensor's heap memory.
        Span::write(unsafe { &mut *self.tensors.add(index) })
    }
}

/// An operand that a CPU kernel reads.
#[derive(Clone, Copy)]
pub(crate) struct Input<'a> {
    pub dtype: DType,
    pub bytes: &'a [u8],
}

impl Input<'_> {
    /// Some of its elements.
    pub fn part(self, own: Range<usize>) -> Self {
        Self {
            bytes: &self.bytes[own.start * self.dtype.size()..own.end * self.dtype.size()],
            ..self
        }
    }
}

/// An operand that a CPU kernel writes.
pub(crate) struct Output<'a> {
    pub dtype: DType,
    pub bytes: &'a mut [u8],
}

impl Output<'_> {
    /// Splits its first elements off.
    pub fn take(&mut self, len: usize) -> Self {
        let bytes = self.bytes.split_off_mut(..len * self.dtype.size()).expect("it has so many");
        Self { dtype: self.dtype, bytes }
    }
}

pub(crate) type Operands<T> = smallvec::SmallVec<[T; 4]>;

/// Panics if an output is read-only or overlaps an operand.
pub(crate) fn check_overlaps(inputs: &[Span], outputs: &[Span]) {
    for (index, output) in outputs.iter().enumerate() {
        let mut others = inputs.iter().chain(&outputs[..index]);
        assert!(output.writable, "output {index} is read-only");
        assert!(!others.any(|other| output.overlaps(*other)), "output {index} overlaps an operand");
    }
}

/// Lends the spans' memory as slices. Panics if they overlap, or are on a GPU.
pub(crate) fn with_host_memory<R>(
    inputs: &[Span],
    outputs: &[Span],
    kernel: impl FnOnce(&[Input], &mut [Output]) -> R,
) -> R {
    check_overlaps(inputs, outputs);
    assert!(inputs.iter().chain(outputs).all(|span| span.gpu.is_none()), "an operand is on a GPU");
    let read = inputs.iter().map(|span| Input {
        dtype: span.dtype,
        // SAFETY: the span borrows this memory. Spans stay on their thread, so only this launch
        // can write to it, and none of its outputs overlaps it.
        bytes: unsafe { std::slice::from_raw_parts(span.start, span.bytes()) },
    });
    let written = outputs.iter().map(|span| Output {
        dtype: span.dtype,
        // SAFETY: the span came from an exclusive borrow, and overlaps no other operand.
        bytes: unsafe { std::slice::from_raw_parts_mut(span.start, span.bytes()) },
    });
    kernel(&read.collect::<Operands<_>>(), &mut written.collect::<Operands<_>>())
}
