//! Every kernel as its plain definition, in `f64`: the explanation and the test oracle.
//!
//! Integers are held as floats, and no conversion rounds. It shares no code with a device but the
//! optimizers' formulas and dropout's draws, and may import only `kernel`.

mod attention;
mod cached_attention;
mod conv;
mod dropout;
mod elementwise;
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
mod wire;

use crate::{Kernel, Store};

/// Runs a kernel. The outputs must already have their lengths.
pub fn run(kernel: &Kernel, inputs: &[&[f64]], outputs: &mut [Vec<f64>]) {
    match kernel {
        Kernel::Update(update) => return optimizer::update(update, inputs, outputs),
        Kernel::Head(head) => return head::head(head, inputs, outputs),
        Kernel::CachedAttention(sizes) => {
            return cached_attention::attend_cached(sizes, inputs, outputs);
        }
        Kernel::Compress => return wire::compress(inputs, outputs),
        _ => {}
    }
    let y = &mut outputs[0];
    match kernel {
        Kernel::Product(crate::Product { store: Store::Add, .. })
        | Kernel::ConvWeightGradient(_, Store::Add)
        | Kernel::NormalizeWeightGradient(_, Store::Add)
        | Kernel::Rows(_)
        | Kernel::Decompress(Store::Add)
        | Kernel::Sum { store: Store::Add, .. } => {}
        _ => y.fill(0.0),
    }
    match *kernel {
        Kernel::Host(_) => unreachable!("a function of the host's is its own definition"),
        Kernel::Product(ref sizes) => product::multiply(sizes, inputs, y),
        Kernel::Pack { depth, columns } => product::pack(depth, columns, inputs[0], y),
        Kernel::Conv(ref conv, activation) => conv::conv(conv, activation, inputs, y),
        Kernel::ConvInputGradient(ref conv) => conv::each_term(conv, |feature, pixel, tap| {
            y[pixel] += inputs[0][feature] * inputs[1][tap];
        }),
        Kernel::ConvWeightGradient(ref conv, _) => conv::each_term(conv, |feature, pixel, tap| {
            y[tap] += inputs[0][feature] * inputs[1][pixel];
        }),
        Kernel::Pool(ref pool) => pool::each_share(pool, inputs[0], |pooled, pixel, share| {
            y[pooled] += share * inputs[0][pixel];
        }),
        Kernel::PoolGradient(ref pool) => {
            let image = inputs.get(1).copied().unwrap_or_default();
            pool::each_share(pool, image, |pooled, pixel, share| {
                y[pixel] += share * inputs[0][pooled];
            });
        }
        Kernel::Activate(f) => {
            *y = inputs[0].iter().map(|&x| elementwise::activate(f, x)).collect()
        }
        Kernel::Scale(factor) => *y = inputs[0].iter().map(|x| x * f64::from(factor)).collect(),
        Kernel::Binary { op, ref left, ref right, ref shape } => {
            for (at, y) in y.iter_mut().enumerate() {
                let a = inputs[0][layout::broadcast_source(at, shape, left)];
                let b = inputs[1][layout::broadcast_source(at, shape, right)];
                *y = elementwise::binary(op, a, b);
            }
        }
        Kernel::Sum { ref from, ref to, factor, .. } => reduce::sum(from, to, factor, inputs[0], y),
        Kernel::Gather { ref shape, ref strides, offset } => {
            layout::gather(shape, strides, &inputs[0][offset.min(inputs[0].len())..], y);
        }
        Kernel::Concat { ref widths } => layout::concat(widths, inputs, y),
        Kernel::Pad { before, width, after } => {
            for (at, &x) in inputs[0].iter().enumerate() {
                y[at / width * (before + width + after) + before + at % width] = x;
            }
        }
        Kernel::Cast => y.copy_from_slice(inputs[0]),
        Kernel::Zero => {}
        Kernel::Softmax { classes } => {
            *y = inputs[0].chunks(classes).flat_map(scores::softmax).collect()
        }
        Kernel::SoftmaxGradient { classes } => scores::softmax_gradient(classes, inputs, y),
        Kernel::CrossEntropy { classes, scores } => {
            scores::cross_entropy(classes, scores, inputs, y)
        }
        Kernel::CrossEntropyGradient { classes, scores } => {
            scores::cross_entropy_gradient(classes, scores, inputs, y);
        }
        Kernel::Accuracy { classes } => scores::accuracy(classes, inputs, y),
        Kernel::Normalize(sizes) => normalize::normalize(sizes, inputs, y),
        Kernel::NormalizeGradient(sizes) => normalize::normalize_gradient(sizes, inputs, y),
        Kernel::NormalizeWeightGradient(sizes, _) => {
            normalize::normalize_weight_gradient(sizes, inputs, y)
        }
        Kernel::Gate(gate) => gate::gate(gate, false, inputs, y),
        Kernel::GateGradient(gate) => gate::gate(gate, true, inputs, y),
        Kernel::Rotate(ref rotary) => rotary::rotate(rotary, inputs[0], inputs.get(1).copied(), y),
        Kernel::Attention(ref sizes) => {
            attention::attend(sizes, inputs[0], None, inputs.get(1).copied(), y)
        }
        Kernel::AttentionGradient(ref sizes) => {
            attention::attend(sizes, inputs[0], Some(inputs[1]), inputs.get(3).copied(), y)
        }
        Kernel::Dropout(dropout, ref samples) => dropout::drop_out(dropout, samples, inputs, y),
        Kernel::Largest => y[0] = wire::largest(inputs[0]),
        Kernel::Norm => y[0] = reduce::norm(inputs[0]),
        Kernel::GradientFactor { clip_norm } => {
            y[0] = optimizer::gradient_factor(clip_norm, inputs[0], inputs[1][0]);
        }
        Kernel::Rows(ref rows) => rows::run(rows, inputs, y),
        Kernel::ScatterRows { width, .. } => {
            for (at, x) in inputs[0].iter().enumerate() {
                y[inputs[1][at / width] as usize * width + at % width] += x;
            }
        }
        Kernel::Decompress(_) => {
            y.iter_mut().zip(inputs[0]).for_each(|(y, x)| *y += x / inputs[1][0])
        }
        Kernel::Update(_) | Kernel::Head(_) | Kernel::CachedAttention(_) | Kernel::Compress => {
            unreachable!("it returned above")
        }
    }
}

/// The position along each axis of element `at` in a row-major array.
fn unravel(mut at: usize, shape: &[usize]) -> Vec<usize> {
    let mut index = vec![0; shape.len()];
    for (position, len) in index.iter_mut().zip(shape).rev() {
        (*position, at) = (at % len, at / len);
    }
    index
}
