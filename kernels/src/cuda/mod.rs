//! The CUDA back end: it routes each kernel to its family's file, which launches the `.cu` file of
//! the same name. No kernel uses a floating-point atomic, so a rerun repeats its bits.
//!
//! It may import the kernels' descriptions and the other plain types. Without the `cuda` feature,
//! `absent.rs` takes its place.

mod attention;
mod cached_attention;
mod cast;
mod columns;
mod conv;
mod dropout;
mod elementwise;
mod fused_attention;
mod fusion;
mod gate;
mod head;
mod layout;
mod normalize;
mod optimizer;
mod pool;
mod product;
mod reduce;
mod rotary;
mod rows;
mod scores;
mod stream;
mod vendor;
mod wire;

pub use stream::communicator::Communicator;
pub use stream::compile::{Unit, compile_kernels};
pub use stream::gpu::Gpu;
pub use stream::report::report;
pub use vendor::driver::{Event, Timing};
pub use vendor::nccl::Nccl;

use crate::{DeviceError, Kernel, Launch, Span, Store};
use gate::Beside;
use normalize::Gradients;
use std::collections::HashMap;
use std::ffi::CStr;
use std::time::Duration;
use stream::launch::Buffer;
use vendor::driver::{Allocation, Function, Stream};

type Result<T = ()> = std::result::Result<T, DeviceError>;

/// One actor's streams on a GPU.
pub(crate) struct Cuda {
    pub stream: Stream,
    /// Copies from other GPUs run here, beside the kernels.
    copies: Stream,
    functions: HashMap<(Unit, &'static CStr), Function>,
    products: product::Products,
    /// What a kernel needs between its own launches.
    workspace: Option<Allocation>,
    /// The counters by which the last of some blocks knows itself. Each launch leaves them at zero.
    tickets: Option<Allocation>,
    log: stream::log::Log,
    pub strays: stream::strays::Strays,
    /// The ends of each stretch of work that was timed since the last wait.
    pub stretches: Vec<[Event; 2]>,
    gpu: Gpu,
}

impl Cuda {
    pub fn new(gpu: &Gpu, allows_tf32: bool) -> Result<Self> {
        let stream = || Stream::new(gpu.context()).map_err(|error| gpu.advise(error));
        Ok(Self {
            stream: stream()?,
            copies: stream()?,
            functions: HashMap::new(),
            products: product::Products::new(allows_tf32),
            workspace: None,
            tickets: None,
            log: stream::log::Log::open()?,
            strays: Default::default(),
            stretches: Vec::new(),
            gpu: gpu.clone(),
        })
    }

    /// Returns when all the work so far is done, with the time of what was timed.
    pub fn wait(&mut self) -> Result<Duration> {
        self.ask_for_strays()?;
        self.stream.wait()?;
        self.strays.check()?;
        self.stretches.drain(..).map(|[start, end]| end.since(&start)).sum()
    }

    pub fn workspace_bytes(&self) -> usize {
        self.workspace.as_ref().map_or(0, |workspace| workspace.bytes)
    }

    /// Dense updates that follow each other become one launch.
    pub fn launch_together(&mut self, launches: &[Launch]) -> Result {
        for run in launches.chunk_by(optimizer::share_a_launch) {
            match run {
                [only] => self.launch(&only.kernel, &only.inputs, &only.outputs)?,
                _ => {
                    let members = run.iter().map(|launch| (&launch.kernel, &launch.outputs[..]));
                    optimizer::update_dense(self, run[0].inputs[0], members)?;
                }
            }
        }
        Ok(())
    }

    pub fn launch(&mut self, kernel: &Kernel, inputs: &[Span], outputs: &[Span]) -> Result {
        let (operands, y) = (self.buffers(inputs), self.buffer(outputs[0]));
        let (x, optional) = (&operands[..], |index: usize| operands.get(index).copied());
        match *kernel {
            Kernel::Product(ref sizes) => product::run(self, sizes, [x[0], x[1]], optional(2), y),
            Kernel::Pack { .. } => panic!("cuBLASLt takes weights as they lie"),
            Kernel::Conv(ref sizes, activation) => {
                conv::forward(self, sizes, [x[0], x[1]], optional(2), activation, y)
            }
            Kernel::ConvInputGradient(ref sizes) => {
                conv::input_gradient(self, sizes, x[0], x[1], y)
            }
            Kernel::ConvWeightGradient(ref sizes, store) => {
                conv::weight_gradient(self, sizes, x[0], x[1], store, y)
            }
            Kernel::Pool(ref sizes) => pool::forward(self, sizes, x[0], y),
            Kernel::PoolGradient(ref sizes) => pool::gradient(self, sizes, x[0], optional(1), y),
            Kernel::Activate(activation) => {
                elementwise::activate(self, Some(activation), x[0], None, y)
            }
            Kernel::Scale(factor) => elementwise::scale(self, factor, x[0], y),
            Kernel::Binary { op, ref left, ref right, ref shape } => {
                elementwise::binary(self, op, shape, [(x[0], left), (x[1], right)], y)
            }
            Kernel::Sum { ref from, ref to, factor, store } => {
                reduce::sum(self, from, to, factor, store, x[0], y)
            }
            Kernel::Normalize(sizes) => {
                normalize::forward(self, sizes, None, x[0], [1, 2].map(optional), y)
            }
            Kernel::NormalizeGradient(sizes) => {
                let wanted = Gradients { of_input: Some(y), ..Default::default() };
                normalize::gradient(self, sizes, x, Store::Set, wanted)
            }
            Kernel::NormalizeWeightGradient(sizes, store) => {
                let wanted = Gradients { sums: [Some(y), None, None], ..Default::default() };
                normalize::gradient(self, sizes, x, store, wanted)
            }
            Kernel::Gate(gate) => gate::run(self, gate, false, x, y, Beside::default()),
            Kernel::GateGradient(gate) => gate::run(self, gate, true, x, y, Beside::default()),
            Kernel::Rotate(ref sizes) => rotary::run(self, sizes, x[0], optional(1), y),
            Kernel::CachedAttention(ref sizes) => {
                cached_attention::run(self, sizes, [x[0], x[1]], [y, self.buffer(outputs[1])])
            }
            Kernel::Attention(ref sizes) => attention::forward(self, sizes, x[0], optional(1), y),
            Kernel::AttentionGradient(ref sizes) => {
                attention::gradient(self, sizes, [x[0], x[1], x[2]], optional(3), y)
            }
            Kernel::Head(ref head) => {
                let operands = head.sort(x.iter().copied(), self.buffers(outputs));
                head::run(self, head, operands)
            }
            Kernel::Dropout(dropout, ref samples) => {
                dropout::run(self, dropout, samples, x[0], x[1], y)
            }
            Kernel::Norm => reduce::norm(self, x[0], y),
            Kernel::Gather { ref shape, ref strides, offset } => {
                layout::gather(self, shape, strides, offset, x[0], y)
            }
            Kernel::Concat { ref widths } => layout::concat(self, widths, x, y),
            Kernel::Pad { before, width, after } => {
                layout::pad(self, [before, width, after], x[0], y)
            }
            Kernel::Cast => cast::convert(self, x[0], y),
            Kernel::Zero => cast::zero(self, y),
            Kernel::Softmax { classes } => scores::per_class(self, c"softmax", classes, [x[0], y]),
            Kernel::SoftmaxGradient { classes } => {
                scores::per_class(self, c"softmax_gradient", classes, [x[0], x[1], y])
            }
            Kernel::CrossEntropy { classes, scores } => {
                scores::per_label(self, classes, Some(scores), [x[0], x[1]], y)
            }
            Kernel::CrossEntropyGradient { classes, scores } => {
                scores::cross_entropy_gradient(self, classes, scores, [x[0], x[1], x[2]], y)
            }
            Kernel::Accuracy { classes } => scores::per_label(self, classes, None, [x[0], x[1]], y),
            Kernel::Rows(ref moved) => rows::run(self, moved, [x[0], x[1]], optional(2), y),
            Kernel::ScatterRows { width, .. } => rows::scatter(self, width, [x[0], x[1]], y),
            Kernel::Compress => wire::compress(self, x[0], optional(1), y, self.buffer(outputs[1])),
            Kernel::Largest => wire::largest(self, x[0], y),
            Kernel::Decompress(store) => wire::decompress(self, x[0], x[1], store, y),
            Kernel::GradientFactor { clip_norm } => {
                optimizer::gradient_factor(self, clip_norm, x[0], x[1], y)
            }
            Kernel::Host(_) => unreachable!("the device runs it"),
            Kernel::Update(ref update) => match update.sparse {
                Some(rows) => optimizer::update_sparse(self, update, rows, [x[0], x[1]], outputs),
                None => optimizer::update_dense(self, inputs[0], [(kernel, outputs)].into_iter()),
            },
        }
    }

    fn buffers(&self, spans: &[Span]) -> crate::tensor::span::Operands<Buffer> {
        spans.iter().map(|&span| self.buffer(span)).collect()
    }
}
