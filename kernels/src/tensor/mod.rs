//! An owned, contiguous, row-major tensor.
//!
//! It imports nothing else in the crate.

pub(crate) mod convert;
mod dtype;
pub(crate) mod lent;
pub(crate) mod meter;
pub(crate) mod simd;
pub(crate) mod span;
pub(crate) mod walk;

pub use dtype::{DType, Element};

use lent::{Keeper, Lent, Lines};
use meter::{Charge, Meter};
use smallvec::{SmallVec, smallvec};
use span::{Input, Output};
use std::any::Any;
use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

/// The length of each axis, outermost first.
pub type Shape = SmallVec<[usize; 4]>;

/// Tensors start on a cache line, so that no aligned vector load straddles two.
pub const ALIGNMENT: usize = 64;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Line([u8; ALIGNMENT]);

/// Why a tensor could not be made.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TensorError {
    /// The number of values is not what the shape holds.
    #[error("{found} values do not fill a tensor of shape {shape:?}")]
    #[non_exhaustive]
    Length {
        /// The shape asked for.
        shape: Vec<usize>,
        /// How many values were given.
        found: usize,
    },
    /// The system refused the memory.
    #[error("not enough memory for a {dtype} tensor of shape {shape:?}")]
    #[non_exhaustive]
    OutOfMemory {
        /// The element type asked for.
        dtype: DType,
        /// The shape asked for.
        shape: Vec<usize>,
    },
}

/// A contiguous, row-major array that owns its memory.
///
/// ```
/// # use sternwheel_kernels::{DType, Tensor};
/// let tensor = Tensor::new(&[2, 2], &[1.0f32, 2.0, 3.0, 4.5])?;
/// assert_eq!(tensor.cast(DType::I64).as_slice::<i64>(), [1, 2, 3, 4]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Tensor {
    dtype: DType,
    shape: Shape,
    len: usize,
    lines: Lines,
    /// In place of the lines, for a tensor that a GPU has resized. Only a section that asks for that is given one.
    gpu: Option<Box<dyn DeviceMemory>>,
    charge: Charge,
}

/// A GPU's memory, as far as a tensor knows it.
pub(crate) trait DeviceMemory: Any + Send + Sync + UnwindSafe + RefUnwindSafe {
    /// The bytes that it has room for.
    fn capacity(&self) -> usize;
    /// The GPU's ordinal, and the address on it.
    fn place(&self) -> Option<(usize, u64)>;
    /// What keeps the memory at that address.
    fn keeper(&self) -> Option<Keeper>;
    /// What was last uploaded or downloaded. Panics if a download has not been waited for.
    fn mirrored(&self) -> &[u8];
}

fn element_count(shape: &[usize]) -> Option<usize> {
    shape.iter().try_fold(1usize, |count, &axis| count.checked_mul(axis))
}

/// The elements, and the lines that hold them.
fn measure(dtype: DType, shape: &[usize]) -> Option<(usize, usize)> {
    let len = element_count(shape)?;
    Some((len, len.checked_mul(dtype.size())?.checked_next_multiple_of(ALIGNMENT)? / ALIGNMENT))
}

/// A product reads across many rows at once, and with small pages each would miss the TLB.
fn ask_for_huge_pages<T>(memory: &mut [T]) {
    const HUGE_PAGE: usize = 2 << 20;
    let range = memory.as_mut_ptr_range();
    let (start, end) =
        (range.start.addr().next_multiple_of(HUGE_PAGE), range.end.addr() / HUGE_PAGE * HUGE_PAGE);
    if start < end {
        #[cfg(target_os = "linux")]
        // SAFETY: the pages are ours, and the advice changes no contents. It may be refused.
        unsafe {
            libc::madvise(range.start.with_addr(start).cast(), end - start, libc::MADV_HUGEPAGE)
        };
    }
}

/// A tensor's elements on the host. For one on a GPU, they are those last uploaded or downloaded.
pub fn host_copy<T: Element>(tensor: &Tensor) -> &[T] {
    match &tensor.gpu {
        _ if tensor.is_empty() => &[],
        Some(memory) => &bytemuck::cast_slice(memory.mirrored())[..tensor.len],
        None => tensor.as_slice(),
    }
}

impl Tensor {
    /// Its elements start at a multiple of this many bytes.
    pub const ALIGNMENT: usize = ALIGNMENT;

    /// Copies `values` into a tensor of this shape.
    pub fn new<T: Element>(shape: &[usize], values: &[T]) -> Result<Self, TensorError> {
        if element_count(shape) != Some(values.len()) {
            return Err(TensorError::Length { shape: shape.to_vec(), found: values.len() });
        }
        let mut tensor = Self::default();
        tensor.resize(T::DTYPE, shape)?;
        tensor.as_mut_slice().copy_from_slice(values);
        Ok(tensor)
    }

    /// A tensor of zeros.
    ///
    /// # Panics
    /// If the memory is refused. [`try_zeros`](Self::try_zeros) returns an error instead.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Self {
        Self::try_zeros(dtype, shape).unwrap_or_else(|error| panic!("{error}"))
    }

    /// A tensor of zeros, or an error if the memory is refused.
    pub fn try_zeros(dtype: DType, shape: &[usize]) -> Result<Self, TensorError> {
        let mut tensor = Self::default();
        tensor.resize(dtype, shape).map(|()| tensor)
    }

    /// Changes the type and shape. The bytes stay as they are, and any that it never held are zero.
    /// Memory only grows, so a tensor that is reused soon stops allocating.
    pub fn resize(&mut self, dtype: DType, shape: &[usize]) -> Result<(), TensorError> {
        self.assert_on_host();
        let refused = || TensorError::OutOfMemory { dtype, shape: shape.to_vec() };
        let (len, lines) = measure(dtype, shape).ok_or_else(refused)?;
        if lines > self.lines.len() {
            self.lines.reserve(lines).ok_or_else(refused)?;
            ask_for_huge_pages(self.lines.spare_capacity_mut());
            self.lines.resize(lines, Line([0; ALIGNMENT]));
        }
        (self.dtype, self.shape, self.len) = (dtype, Shape::from_slice(shape), len);
        Ok(())
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The elements' bytes, in native order.
    pub fn as_bytes(&self) -> &[u8] {
        self.assert_on_host();
        &bytemuck::cast_slice(&self.lines[..])[..self.len * self.dtype.size()]
    }

    /// The elements' bytes, for writing.
    pub fn as_mut_bytes(&mut self) -> &mut [u8] {
        self.assert_on_host();
        &mut bytemuck::cast_slice_mut(&mut self.lines[..])[..self.len * self.dtype.size()]
    }

    /// The elements.
    ///
    /// # Panics
    /// If `T` is not the tensor's element type.
    #[track_caller]
    pub fn as_slice<T: Element>(&self) -> &[T] {
        assert_eq!(self.dtype, T::DTYPE, "the tensor holds another element type");
        bytemuck::cast_slice(self.as_bytes())
    }

    /// The elements, for writing.
    ///
    /// # Panics
    /// If `T` is not the tensor's element type.
    #[track_caller]
    pub fn as_mut_slice<T: Element>(&mut self) -> &mut [T] {
        assert_eq!(self.dtype, T::DTYPE, "the tensor holds another element type");
        bytemuck::cast_slice_mut(self.as_mut_bytes())
    }

    /// The elements of any type, converted to `f32`.
    pub fn to_f32(&self) -> Vec<f32> {
        self.cast(DType::F32).as_slice().to_vec()
    }

    /// For each row along the last axis, the place of its first highest element: the class that scores
    /// predict. Elements are compared as `f32`, and a NaN loses to any number.
    ///
    /// ```
    /// # use sternwheel_kernels::Tensor;
    /// let logits = Tensor::new(&[2, 3], &[0.1f32, 2.0, 2.0, f32::NAN, -3.0, -1.0])?;
    /// assert_eq!(logits.argmax(), [1, 2]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn argmax(&self) -> Vec<usize> {
        let best = |row: &[f32]| {
            let top = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            row.iter().position(|&score| score == top).unwrap_or(0)
        };
        self.to_f32().chunks(self.shape.last().map_or(1, |&len| len.max(1))).map(best).collect()
    }

    /// A copy in another element type. Floats round to nearest, and to integers toward zero.
    ///
    /// # Panics
    /// If the memory is refused.
    #[must_use]
    pub fn cast(&self, dtype: DType) -> Self {
        let mut copy = Self::zeros(dtype, &self.shape);
        let source = Input { dtype: self.dtype, bytes: self.as_bytes() };
        let target = &mut Output { dtype, bytes: copy.as_mut_bytes() };
        convert::convert(simd::InstructionSet::best().arch(), source, target);
        copy
    }

    /// The same, with no copy if it has that type already.
    #[must_use]
    pub fn into_dtype(self, dtype: DType) -> Self {
        if self.dtype == dtype { self } else { self.cast(dtype) }
    }

    /// The elements' memory, wherever it is, for another framework to wrap.
    pub fn lend(&self) -> Lent {
        let bytes = self.len * self.dtype.size();
        match self.gpu.as_ref().and_then(|memory| memory.place().zip(memory.keeper())) {
            Some(((gpu, address), _keeper)) => {
                Lent { address: address as usize, bytes, gpu: Some(gpu), _keeper }
            }
            None => {
                let address = self.as_ptr().expose_provenance();
                Lent { address, bytes, gpu: None, _keeper: self.lines.keeper() }
            }
        }
    }

    /// Its type and shape for a message, such as `f32[2, 3]`.
    #[doc(hidden)]
    pub fn form(&self) -> String {
        format!("{}{:?}", self.dtype, self.shape)
    }

    /// Unlike a slice, this pointer leaves earlier ones to the same memory valid.
    pub(crate) fn as_mut_ptr(&mut self) -> *mut u8 {
        self.lines.as_mut_ptr().cast()
    }

    #[track_caller]
    fn assert_on_host(&self) {
        assert!(self.gpu.is_none(), "the tensor is on a GPU");
    }

    /// Leaves it no elements, and its memory.
    pub(crate) fn clear(&mut self) {
        (self.shape, self.len) = (smallvec![0], 0);
    }

    /// `fit` must give the memory at least that many bytes.
    pub(crate) fn resize_on_gpu<M: DeviceMemory + Default, E: From<TensorError>>(
        &mut self,
        dtype: DType,
        shape: &[usize],
        fit: impl FnOnce(&mut M, usize) -> Result<(), E>,
    ) -> Result<(), E> {
        assert!(self.lines.is_empty(), "the tensor is on the host");
        let refused = || TensorError::OutOfMemory { dtype, shape: shape.to_vec() };
        let (len, lines) = measure(dtype, shape).ok_or_else(refused)?;
        self.clear();
        self.gpu.get_or_insert_with(|| Box::<M>::default());
        fit(self.gpu_memory().expect("it was just made"), lines * ALIGNMENT)?;
        (self.dtype, self.shape, self.len) = (dtype, Shape::from_slice(shape), len);
        Ok(())
    }

    /// The bytes that it has room for.
    pub(crate) fn capacity(&self) -> usize {
        self.gpu.as_ref().map_or(self.lines.len() * ALIGNMENT, |memory| memory.capacity())
    }

    pub(crate) fn count_in(&mut self, meter: &Arc<Meter>) {
        self.charge.raise(meter, self.capacity());
    }

    pub(crate) fn gpu_memory<M: DeviceMemory>(&mut self) -> Option<&mut M> {
        (self.gpu.as_deref_mut()? as &mut dyn Any).downcast_mut()
    }

    /// The ordinal of its GPU, and its address there.
    pub(crate) fn gpu_place(&self) -> Option<(usize, u64)> {
        self.gpu.as_ref()?.place()
    }

    pub(crate) fn as_ptr(&self) -> *const u8 {
        self.lines.as_ptr().cast()
    }
}

impl Clone for Tensor {
    fn clone(&self) -> Self {
        self.assert_on_host();
        // A refusal of memory is then a panic that says so, and not an abort.
        let mut copy = Self::zeros(self.dtype, &self.shape);
        copy.as_mut_bytes().copy_from_slice(self.as_bytes());
        copy
    }
}

/// An empty `f32` tensor, which holds no memory.
impl Default for Tensor {
    fn default() -> Self {
        let (lines, gpu, charge) = Default::default();
        Self { dtype: DType::F32, shape: smallvec![0], len: 0, lines, gpu, charge }
    }
}

/// Tensors are equal when their type, shape and *bits* are.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        self.dtype == other.dtype
            && self.shape == other.shape
            && self.as_bytes() == other.as_bytes()
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)?;
        match self.dtype {
            _ if self.len > 32 || self.gpu.is_some() => Ok(()),
            DType::I64 => write!(f, " {:?}", self.as_slice::<i64>()),
            _ => write!(f, " {:?}", self.to_f32()),
        }
    }
}
