//! The CPU back end: it routes each kernel to its family's file.
//!
//! It may import the kernels' descriptions and the other plain types.

mod attention;
mod cached_attention;
mod cast;
mod conv;
mod dropout;
mod elementwise;
mod gate;
mod head;
mod layout;
mod math;
mod matrix;
mod normalize;
mod optimizer;
mod pool;
mod product;
mod reduce;
mod rotary;
mod rows;
mod rowwise;
mod scores;
mod threads;
mod wire;

use crate::tensor::span::{Input, Operands, Output, with_host_memory};
use crate::{Body, DType, InstructionSet, Kernel, Launch, RowMove, Stray, Tensor};
use bytemuck::{cast_slice, cast_slice_mut};
use threads::Team;

pub(crate) struct Cpu {
    team: Team,
    /// `f32` stand-ins for 16-bit operands, by position.
    widened: Vec<Tensor>,
    /// For each of its threads, a device of that one alone. Those have none of their own.
    members: Vec<Cpu>,
    ropes: rotary::Tables,
}

fn is_narrow(dtype: DType) -> bool {
    dtype.size() == 2
}

impl Cpu {
    /// The least work worth another thread, in multiply-adds: about the 5 µs of handing it over and back.
    pub const GRAIN: usize = 300_000;

    pub fn new(threads: usize, set: InstructionSet, grain: usize) -> std::io::Result<Self> {
        let with = |threads, members| {
            Ok(Self {
                team: Team::new(threads, set.arch(), grain)?,
                widened: Vec::new(),
                ropes: Default::default(),
                members,
            })
        };
        with(
            threads,
            (0..threads.max(1)).map(|_| with(1, Vec::new())).collect::<std::io::Result<_>>()?,
        )
    }

    /// Does two launches in one pass.
    pub fn run_fused(&mut self, body: Body, [first, second]: &[Launch; 2]) {
        let (result, outputs) = (first.outputs[0], [first.outputs[0], second.outputs[0]]);
        let others = second.inputs.iter().copied().filter(|input| !input.is(result));
        let spans = Operands::from_iter(first.inputs.iter().copied().chain(others));
        with_host_memory(&spans, &outputs, |inputs, outputs| {
            let (before, after) = inputs.split_at(first.inputs.len());
            match (body, &first.kernel) {
                (Body::ProductAdd, Kernel::Product(sizes)) => {
                    product::run(&mut self.team, sizes, before, Some(after[0]), &mut outputs[1]);
                }
                _ => {
                    let mut after = after.iter().copied();
                    let after = second
                        .inputs
                        .iter()
                        .map(|input| (!input.is(result)).then(|| after.next()).flatten());
                    let (before, after) = (
                        Operands::from_iter(before.iter().copied().map(Some)),
                        Operands::from_iter(after),
                    );
                    self.run_rowwise(
                        &[(&first.kernel, &before), (&second.kernel, &after)],
                        outputs,
                    );
                }
            }
        });
    }

    pub fn workspaces(&self) -> impl Iterator<Item = &Tensor> {
        self.team.workspaces().chain(&self.widened)
    }

    pub fn run(
        &mut self,
        kernel: &Kernel,
        inputs: &[Input],
        outputs: &mut [Output],
    ) -> Result<(), Stray> {
        let team = &mut self.team;
        match kernel {
            Kernel::Cast => cast::run(team, inputs[0], &mut outputs[0]),
            Kernel::Zero => outputs[0].bytes.fill(0),
            Kernel::Gather { shape, strides, offset } => {
                layout::gather(team, shape, strides, *offset, inputs[0], &mut outputs[0]);
            }
            Kernel::Concat { widths } => layout::concat(widths, inputs, &mut outputs[0]),
            &Kernel::Pad { before, width, after } => {
                layout::pad([before, width, after], inputs[0], &mut outputs[0]);
            }
            Kernel::Rows(rows) => return rows::run(team, rows, inputs, &mut outputs[0]),
            Kernel::Compress => {
                let (x, bound) = (
                    cast_slice(inputs[0].bytes),
                    inputs.get(1).map(|bound| *bytemuck::from_bytes(bound.bytes)),
                );
                let scale = wire::compress(team.arch(), x, bound, &mut outputs[0]);
                outputs[1].bytes.copy_from_slice(&scale.to_ne_bytes());
            }
            &Kernel::Decompress(store) => {
                let (scale, y) =
                    (*bytemuck::from_bytes(inputs[1].bytes), cast_slice_mut(outputs[0].bytes));
                wire::decompress(team.arch(), inputs[0], scale, store, y);
            }
            Kernel::Update(_) if outputs.last().is_some_and(|last| is_narrow(last.dtype)) => {
                let (copy, outputs) = outputs.split_last_mut().expect("it has a last");
                arithmetic(team, kernel, inputs, outputs)?;
                cast::convert(
                    team.arch(),
                    Input { dtype: DType::F32, bytes: outputs[0].bytes },
                    copy,
                );
            }
            Kernel::Product(sizes) => product::run(team, sizes, inputs, None, &mut outputs[0]),
            Kernel::Rotate(sizes) => {
                rotary::run(team, &mut self.ropes, sizes, inputs, &mut outputs[0])
            }
            Kernel::Head(head) => {
                return head::run(team, head, head.sort(inputs.iter().copied(), outputs));
            }
            _ if inputs.iter().any(|x| is_narrow(x.dtype))
                || outputs.iter().any(|y| is_narrow(y.dtype)) =>
            {
                if self.members.is_empty() || rowwise::rows_of(kernel).is_none() {
                    return self.run_widened(kernel, inputs, outputs);
                }
                self.run_rowwise(
                    &[(kernel, &Operands::from_iter(inputs.iter().copied().map(Some)))],
                    outputs,
                );
            }
            _ => return arithmetic(team, kernel, inputs, outputs),
        }
        Ok(())
    }

    /// 16-bit storage with `f32` arithmetic, for every kernel at once.
    fn run_widened(
        &mut self,
        kernel: &Kernel,
        inputs: &[Input],
        outputs: &mut [Output],
    ) -> Result<(), Stray> {
        let team = &mut self.team;
        self.widened
            .resize_with(self.widened.len().max(inputs.len() + outputs.len()), Tensor::default);
        let (results, stand_ins) = self.widened.split_at_mut(outputs.len());
        let widen = inputs.iter().zip(stand_ins).map(|(&input, stand_in)| {
            if !is_narrow(input.dtype) {
                return input;
            }
            Input { dtype: DType::F32, bytes: cast_slice(cast::widened(team, input, stand_in)) }
        });
        let inputs: Operands<_> = widen.collect();
        let wide = outputs.iter_mut().zip(&mut *results).map(|(output, result)| {
            match is_narrow(output.dtype) {
                true => f32_output(result, output.bytes.len() / 2),
                false => Output { dtype: output.dtype, bytes: output.bytes },
            }
        });
        arithmetic(team, kernel, &inputs, &mut wide.collect::<Operands<_>>())?;
        for (output, result) in
            outputs.iter_mut().zip(results).filter(|pair| is_narrow(pair.0.dtype))
        {
            cast::run(team, Input { dtype: DType::F32, bytes: result.as_bytes() }, output);
        }
        Ok(())
    }
}

fn f32_output(buffer: &mut Tensor, len: usize) -> Output<'_> {
    Output { dtype: DType::F32, bytes: cast_slice_mut(threads::floats(buffer, len)) }
}

fn arithmetic(
    team: &mut Team,
    kernel: &Kernel,
    inputs: &[Input],
    outputs: &mut [Output],
) -> Result<(), Stray> {
    let x = |index: usize| -> &[f32] {
        assert_eq!(inputs[index].dtype, DType::F32);
        cast_slice(inputs[index].bytes)
    };
    let optional = |index: usize| (index < inputs.len()).then(|| x(index));
    let labels = |classes| scores::checked_labels(cast_slice(inputs[1].bytes), classes);
    let counters =
        |index: usize| inputs.get(index).map_or(&[][..], |input| cast_slice(input.bytes));
    let mut outputs = outputs.iter_mut().map(|output| cast_slice_mut::<u8, f32>(output.bytes));
    let y = outputs.next().expect("every kernel has an output");
    match *kernel {
        Kernel::Pack { depth, columns } => product::pack(team, depth, columns, x(0), y),
        Kernel::Conv(ref sizes, activation) => {
            conv::forward(team, sizes, x(0), x(1), optional(2), activation, y);
        }
        Kernel::ConvInputGradient(ref sizes) => conv::input_gradient(team, sizes, x(0), x(1), y),
        Kernel::ConvWeightGradient(ref sizes, store) => {
            conv::weight_gradient(team, sizes, x(0), x(1), store, y);
        }
        Kernel::Pool(ref sizes) => pool::forward(team, sizes, x(0), y),
        Kernel::PoolGradient(ref sizes) => pool::gradient(team, sizes, x(0), optional(1), y),
        Kernel::Activate(activation) => elementwise::activate(team, activation, x(0), y),
        Kernel::Scale(factor) => elementwise::scale(team, factor, x(0), y),
        Kernel::Binary { op, ref left, ref right, ref shape } => {
            elementwise::binary(team, op, shape, [(x(0), left), (x(1), right)], y);
        }
        Kernel::Sum { ref from, ref to, factor, store } => {
            reduce::sum(team.arch(), from, to, factor, store, x(0), y);
        }
        Kernel::Normalize(sizes) => {
            normalize::forward(team, sizes, x(0), optional(1), optional(2), y)
        }
        Kernel::NormalizeGradient(sizes) => {
            normalize::gradient(team, sizes, x(0), x(1), optional(2), y)
        }
        Kernel::NormalizeWeightGradient(sizes, store) => {
            normalize::weight_gradient(team, sizes, x(0), x(1), store, y)
        }
        Kernel::Gate(gate) => gate::forward(team, gate, x(0), optional(1), y),
        Kernel::GateGradient(gate) => gate::gradient(team, gate, x(0), x(1), optional(2), y),
        Kernel::CachedAttention(ref sizes) => {
            let cache = outputs.next().expect("the cache is an output");
            cached_attention::run(team, sizes, x(0), cast_slice(inputs[1].bytes), y, cache);
        }
        Kernel::Attention(ref sizes) => attention::forward(team, sizes, x(0), counters(1), y),
        Kernel::AttentionGradient(ref sizes) => {
            attention::gradient(team, sizes, x(0), x(1), counters(3), y)
        }
        Kernel::Dropout(dropout, ref samples) => {
            dropout::run(team, dropout, samples, x(0), counters(1), y)
        }
        Kernel::Largest => y[0] = wire::largest(team.arch(), x(0)),
        Kernel::Norm => y[0] = reduce::norm(team.arch(), x(0)),
        Kernel::Softmax { classes } => scores::softmax(team, classes, x(0), y),
        Kernel::SoftmaxGradient { classes } => {
            scores::softmax_gradient(team, classes, x(0), x(1), y);
        }
        Kernel::CrossEntropy { classes, scores } => {
            scores::cross_entropy(team, classes, scores, x(0), labels(classes)?, y);
        }
        Kernel::CrossEntropyGradient { classes, scores } => {
            scores::cross_entropy_gradient(team, classes, scores, x(0), labels(classes)?, x(2), y);
        }
        Kernel::Accuracy { classes } => scores::accuracy(classes, x(0), labels(classes)?, y),
        Kernel::ScatterRows { width, .. } => {
            y.fill(0.0);
            let rows = RowMove::scatter(width);
            let mut table = Output { dtype: DType::F32, bytes: cast_slice_mut(y) };
            rows::run(team, &rows, inputs, &mut table)?;
        }
        Kernel::GradientFactor { clip_norm } => {
            y[0] = optimizer::gradient_factor(clip_norm, x(0), x(1)[0]);
        }
        Kernel::Update(update) => {
            let scalars = *bytemuck::from_bytes(inputs[0].bytes);
            let rows = inputs.get(1).map_or(&[][..], |rows| cast_slice(rows.bytes));
            optimizer::update(team, update, scalars, rows, y, outputs);
        }
        Kernel::Rows(_)
        | Kernel::Product(_)
        | Kernel::Head(_)
        | Kernel::Rotate(_)
        | Kernel::Host(_)
        | Kernel::Compress
        | Kernel::Decompress(_)
        | Kernel::Cast
        | Kernel::Zero
        | Kernel::Gather { .. }
        | Kernel::Concat { .. }
        | Kernel::Pad { .. } => unreachable!("{kernel:?} takes its operands as they are"),
    }
    Ok(())
}
