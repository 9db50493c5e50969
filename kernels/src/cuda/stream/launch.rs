//! Operands, grids and the packing of parameters. `common.cuh` has the other side of each type.

use super::{Cuda, Result, Unit};
use crate::tensor::walk::Walk;
use crate::{Activation, DType, DeviceError, Samples, Span, Store};
use smallvec::SmallVec;
use std::ffi::CStr;
use std::ops::Range;

pub const THREADS: usize = 256;

/// The most axes that a kernel can index, after neighbours that lie alike are merged.
const MAX_AXES: usize = 8;

/// Elements on this device's GPU.
#[derive(Clone, Copy)]
pub struct Buffer {
    pub address: u64,
    pub len: usize,
    pub dtype: DType,
}

impl Buffer {
    pub const NULL: Self = Self { address: 0, len: 0, dtype: DType::F32 };

    pub fn bytes(self) -> usize {
        self.len * self.dtype.size()
    }

    #[track_caller]
    pub fn slice(self, range: Range<usize>) -> Self {
        assert!(range.end <= self.len, "an operand is too short for its kernel");
        let address = self.address + (range.start * self.dtype.size()) as u64;
        Self { address, len: range.len(), ..self }
    }

    /// Itself, if it is that many floats. A GPU does not check bounds, so the host does.
    #[track_caller]
    pub fn floats(self, len: usize) -> Self {
        assert!(self.len == len && (self.dtype.is_float() || len == 0), "an operand does not fit");
        self
    }

    #[track_caller]
    pub fn floats_or_null(given: Option<Self>, len: usize) -> Self {
        given.map_or(Self::NULL, |buffer| buffer.floats(len))
    }

    /// Its address, for a kernel that takes a plain pointer to this type.
    #[track_caller]
    pub fn pointer(self, dtype: DType, len: usize) -> u64 {
        assert!(self.len == len && (self.dtype == dtype || len == 0), "an operand does not fit");
        self.address
    }
}

/// The `Form` of operands whose rows are this long. Null ones do not count.
pub fn form(operands: &[Buffer], width: usize) -> usize {
    const ANY: usize = 3;
    let mut given = operands.iter().filter(|buffer| buffer.address != 0).peekable();
    let Some(&&Buffer { dtype, .. }) = given.peek() else { return ANY };
    let is_alike = given.all(|buffer| buffer.dtype == dtype && buffer.address.is_multiple_of(16));
    if is_alike && width.is_multiple_of(8) { dtype as usize } else { ANY }
}

#[derive(Clone, Copy)]
pub struct Grid {
    pub blocks: usize,
    pub threads: usize,
}

impl Grid {
    pub fn blocks(blocks: usize) -> Self {
        Self { blocks, threads: THREADS }
    }
}

pub type Words = SmallVec<[u64; 64]>;

/// A kernel's parameter, which is a whole number of 8-byte words.
pub trait Argument {
    fn pack(&self, words: &mut Words);

    /// Those of the buffers in it.
    fn bytes(&self) -> usize {
        0
    }
}

macro_rules! arguments {
    ($($type:ty => |$value:ident| $words:expr),* $(,)?) => {$(
        impl Argument for $type {
            fn pack(&self, words: &mut Words) {
                let $value = self;
                words.extend($words);
            }
        }
    )*};
}

arguments! {
    u64 => |address| [*address],
    usize => |count| [*count as u64],
    bool => |holds| [u64::from(*holds)],
    f32 => |number| [u64::from(number.to_bits())],
    f64 => |number| [number.to_bits()],
    Store => |store| [u64::from(*store == Store::Add)],
    Option<Activation> => |activation| [activation.map_or(0, |activation| 1 + activation as u64)],
    Words => |words| words.iter().copied(),
}

impl Argument for Buffer {
    fn pack(&self, words: &mut Words) {
        words.extend([self.address, self.dtype as u64]);
    }

    fn bytes(&self) -> usize {
        Self::bytes(*self)
    }
}

impl<T: Argument, const N: usize> Argument for [T; N] {
    fn pack(&self, words: &mut Words) {
        self.iter().for_each(|argument| argument.pack(words));
    }

    fn bytes(&self) -> usize {
        self.iter().map(Argument::bytes).sum()
    }
}

/// A structure of these fields.
pub fn packed(arguments: &[&dyn Argument]) -> Words {
    let mut words = Words::new();
    arguments.iter().for_each(|argument| argument.pack(&mut words));
    words
}

/// A `Walk` over a shape, with one or two operands' strides.
pub fn walk<const N: usize>(shape: &[usize], strides: [&[usize]; N]) -> Result<Words> {
    let (walk, mut words) = (Walk::new(shape, strides), Words::from_elem(0, 1 + 3 * MAX_AXES));
    let rank = walk.axes().count();
    if rank > MAX_AXES {
        return Err(DeviceError::Unsupported(format!(
            "an op on a value of shape {shape:?} steps through {rank} axes, and a GPU kernel \
             through at most {MAX_AXES}"
        )));
    }
    words[0] = rank as u64;
    for (axis, words) in walk.axes().zip(words[1..].chunks_mut(3)) {
        let numbers = [axis.len].into_iter().chain(axis.strides);
        words.iter_mut().zip(numbers).for_each(|(word, number)| *word = number as u64);
    }
    Ok(words)
}

/// Some samples, with their `Samples`.
pub struct Group {
    pub count: usize,
    pub longest: usize,
    pub words: Words,
}

/// Uneven samples' starts travel among a launch's parameters, so one launch takes only so many.
pub fn groups(samples: &Samples) -> impl Iterator<Item = Group> {
    const MOST: usize = 64;
    let is_even = matches!(samples, Samples::Even { .. });
    let size = if is_even { samples.count().max(1) } else { MOST };
    (0..samples.count()).step_by(size).map(move |first| {
        let count = size.min(samples.count() - first);
        let longest = samples.longest(first..first + count);
        let starts: [usize; MOST + 1] =
            std::array::from_fn(|at| samples.start(first + at.min(count)));
        Group { count, longest, words: packed(&[&[first, count, longest], &is_even, &starts]) }
    })
}

/// A `Slide` for each of an image's two axes.
pub fn slides(sizes: [[usize; 2]; 5]) -> [[usize; 5]; 2] {
    [0, 1].map(|axis| sizes.map(|pair| pair[axis]))
}

impl Cuda {
    /// Panics unless the span is on this device's GPU.
    pub(in crate::cuda) fn buffer(&self, span: Span) -> Buffer {
        let (address, len, dtype) = span.on_gpu(self.gpu.ordinal());
        Buffer { address, len, dtype }
    }

    /// Blocks for as many jobs, up to a few times what the GPU runs at once. Kernels loop on.
    pub(in crate::cuda) fn block_each(&self, jobs: usize) -> Grid {
        Grid::blocks(jobs.min(32 * self.gpu.model().multiprocessors))
    }

    /// A block for each row, of one warp if the rows are short.
    pub(in crate::cuda) fn block_per_row(&self, rows: usize, width: usize) -> Grid {
        let threads = width.div_ceil(4).next_power_of_two().clamp(32, THREADS);
        Grid { threads, ..self.block_each(rows) }
    }

    pub(in crate::cuda) fn thread_each(&self, jobs: usize) -> Grid {
        self.block_each(jobs.div_ceil(THREADS))
    }

    pub(in crate::cuda) fn thread_per_quad(&self, len: usize) -> Grid {
        self.thread_each(len.div_ceil(4))
    }

    pub(in crate::cuda) fn thread_per_octet(&self, len: usize) -> Grid {
        self.thread_each(len.div_ceil(8))
    }

    pub(in crate::cuda) fn run(
        &mut self,
        name: &'static CStr,
        grid: Grid,
        with: &[&dyn Argument],
    ) -> Result {
        self.run_from((Unit::Common, name), grid, with)
    }

    pub(in crate::cuda) fn run_from(
        &mut self,
        name: (Unit, &'static CStr),
        grid: Grid,
        with: &[&dyn Argument],
    ) -> Result {
        if grid.blocks == 0 {
            return Ok(());
        }
        let function = match self.functions.get(&name) {
            Some(&function) => function,
            None => *self.functions.entry(name).or_insert(self.gpu.function(name.0, name.1)?),
        };
        self.log.count(with.iter().map(|argument| argument.bytes()).sum(), 0);
        self.log.note(name.1.to_string_lossy())?;
        let blocks = u32::try_from(grid.blocks).expect("no tensor needs that many blocks");
        let launched = self.stream.launch(function, blocks, grid.threads as u32, &packed(with));
        launched.map_err(|error| self.gpu.advise(error))
    }

    /// The address of so many counters for `is_last_of`.
    pub(in crate::cuda) fn tickets(&mut self, count: usize) -> Result<u64> {
        let bytes = count.max(4096).next_power_of_two() * size_of::<u32>();
        if let Some(tickets) = self.tickets.as_ref().filter(|tickets| tickets.bytes >= bytes) {
            return Ok(tickets.address);
        }
        let tickets = self.tickets.insert(self.gpu.allocate(bytes)?);
        self.stream.zero(tickets.address, tickets.bytes).map(|()| tickets.address)
    }

    /// Buffers of any contents, which last until the next call.
    pub(in crate::cuda) fn workspace<const N: usize>(
        &mut self,
        parts: [(DType, usize); N],
    ) -> Result<[Buffer; N]> {
        let room = |(dtype, len): (DType, usize)| (len * dtype.size()).next_multiple_of(256);
        let bytes = parts.map(room).iter().sum::<usize>().max(1 << 20);
        let kept = self.workspace.take().filter(|workspace| workspace.bytes >= bytes);
        let workspace = kept.map_or_else(|| self.gpu.allocate(bytes), Ok)?;
        let mut next = self.workspace.insert(workspace).address;
        Ok(parts.map(|(dtype, len)| {
            let address = next;
            next += room((dtype, len)) as u64;
            Buffer { address, len, dtype }
        }))
    }
}
