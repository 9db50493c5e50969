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
mod scores;
mod threads;
mod wire;

use crate::tensor::span::{Input, Operands, Output};
use crate::{DType, InstructionSet, Kernel, RowMove, Stray, Tensor};
use bytemuck::{cast_slice, cast_slice_mut};
use threads::Team;

pub(crate) struct Cpu {
    team: Team,
    /// `f32` stand-ins for 16-bit operands, by position.
    widened: Vec<Tensor>,
}

fn is_narrow(dtype: DType) -> bool {
    dtype.size() == 2
}

impl Cpu {
    /// The least work worth another thread, in multiply-adds: about the 50 µs of two wake-ups.
    pub const GRAIN: usize = 2_000_000;

    pub fn new(threads: usize, set: InstructionSet, grain: usize) -> std::io::Result<Self> {
        Ok(Self { team: Team::new(threads, set.arch(), grain)?, widened: Vec::new() })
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
            Kernel::Cast => cast::convert(team.arch(), inputs[0], &mut outputs[0]),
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
            Kernel::Product(sizes)
                if (inputs[0].dtype, inputs[1].dtype) == (DType::F32, DType::BF16)
                    && product::is_one_row(sizes) =>
            {
                let (bias, y) = (
                    inputs.get(2).map(|bias| cast_slice(bias.bytes)),
                    cast_slice_mut(outputs[0].bytes),
                );
                product::one_row(
                    team,
                    cast_slice(inputs[0].bytes),
                    cast_slice(inputs[1].bytes),
                    bias,
                    y,
                );
            }
            _ if inputs.iter().any(|x| is_narrow(x.dtype))
                || outputs.iter().any(|y| is_narrow(y.dtype)) =>
            {
                return self.run_widened(kernel, inputs, outputs);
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
        let arch = self.team.arch();
        self.widened
            .resize_with(self.widened.len().max(inputs.len() + outputs.len()), Tensor::default);
        let (results, stand_ins) = self.widened.split_at_mut(outputs.len());
        let widen = inputs.iter().zip(stand_ins).map(|(&input, stand_in)| {
            if !is_narrow(input.dtype) {
                return input;
            }
            let mut wide = f32_output(stand_in, input.bytes.len() / 2);
            cast::convert(arch, input, &mut wide);
            Input { dtype: DType::F32, bytes: wide.bytes }
        });
        let inputs: Operands<_> = widen.collect();
        let wide = outputs.iter_mut().zip(&mut *results).map(|(output, result)| {
            match is_narrow(output.dtype) {
                true => f32_output(result, output.bytes.len() / 2),
                false => Output { dtype: output.dtype, bytes: output.bytes },
            }
        });
        arithmetic(&mut self.team, kernel, &inputs, &mut wide.collect::<Operands<_>>())?;
        for (output, result) in
            outputs.iter_mut().zip(results).filter(|pair| is_narrow(pair.0.dtype))
        {
            cast::convert(arch, Input { dtype: DType::F32, bytes: result.as_bytes() }, output);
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
        Kernel::Product(ref sizes) => product::run(team, sizes, x(0), x(1), optional(2), y),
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
        Kernel::Rotate(ref sizes) => rotary::run(
            team,
            sizes,
            x(0),
            inputs.get(1).map(|positions| cast_slice(positions.bytes)),
            y,
        ),
        Kernel::CachedAttention(ref sizes) => {
            let cache = outputs.next().expect("the cache is an output");
            cached_attention::run(team, sizes, x(0), cast_slice(inputs[1].bytes), y, cache);
        }
        Kernel::Attention(ref sizes) => attention::forward(team, sizes, x(0), counters(1), y),
        Kernel::AttentionGradient(ref sizes) => {
            attention::gradient(team, sizes, x(0), x(1), counters(3), y)
        }
        Kernel::Head(head) => {
            let (labels, seed) = (cast_slice(inputs[2].bytes), optional(3).map(|seed| seed[0]));
            y[0] =
                head::run(team, head, [x(0), x(1)], labels, seed, head.gradients_among(outputs))?;
        }
        Kernel::Dropout(dropout) => dropout::run(team, dropout, x(0), counters(1), y),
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
