//! Every kernel as its plain definition, in `f64`: the explanation and the test oracle.
//!
//! Nothing here is shared with a device's code. Integers are held as floats, and
//! no conversion rounds.

mod elementwise;
mod images;
mod layout;
mod optimizer;
mod product;
mod rows;
mod scores;
mod transformer;

use crate::{Kernel, Store};

/// Runs a kernel. The outputs must already have their lengths.
pub fn run(kernel: &Kernel, inputs: &[&[f64]], outputs: &mut [Vec<f64>]) {
    match kernel {
        Kernel::Update(update) => return optimizer::update(update, inputs, outputs),
        Kernel::Head(head) => return transformer::head(*head, inputs, outputs),
        Kernel::Compress => {
            let top = inputs.get(1).map_or_else(|| largest(inputs[0]), |bound| bound[0]);
            let scale = (14.0 - top.log2().floor()).min(126.0).exp2();
            outputs[0] = inputs[0].iter().map(|x| x * scale).collect();
            return outputs[1][0] = scale;
        }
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
        Kernel::Conv(ref conv, activation) => images::conv(conv, activation, inputs, y),
        Kernel::ConvInputGradient(ref conv) => images::each_term(conv, |feature, pixel, tap| {
            y[pixel] += inputs[0][feature] * inputs[1][tap];
        }),
        Kernel::ConvWeightGradient(ref conv, _) => {
            images::each_term(conv, |feature, pixel, tap| {
                y[tap] += inputs[0][feature] * inputs[1][pixel];
            })
        }
        Kernel::Pool(ref pool) => images::each_share(pool, inputs[0], |pooled, pixel, share| {
            y[pooled] += share * inputs[0][pixel];
        }),
        Kernel::PoolGradient(ref pool) => {
            let image = inputs.get(1).copied().unwrap_or_default();
            images::each_share(pool, image, |pooled, pixel, share| {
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
        Kernel::Sum { ref from, ref to, factor, .. } => {
            for (at, x) in inputs[0].iter().enumerate() {
                y[layout::broadcast_source(at, from, to)] += f64::from(factor) * x;
            }
        }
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
        Kernel::Normalize(sizes) => transformer::normalize(sizes, inputs, y),
        Kernel::NormalizeGradient(sizes) => transformer::normalize_gradient(sizes, inputs, y),
        Kernel::NormalizeWeightGradient(sizes, _) => {
            transformer::normalize_weight_gradient(sizes, inputs, y)
        }
        Kernel::Gate(gate) => transformer::gate(gate, false, inputs, y),
        Kernel::GateGradient(gate) => transformer::gate(gate, true, inputs, y),
        Kernel::Rotate(ref rotary) => transformer::rotate(rotary, inputs[0], y),
        Kernel::Attention(ref sizes) => {
            transformer::attend(sizes, inputs[0], None, inputs.get(1).copied(), y)
        }
        Kernel::AttentionGradient(ref sizes) => {
            transformer::attend(sizes, inputs[0], Some(inputs[1]), inputs.get(3).copied(), y)
        }
        Kernel::Dropout(dropout) => transformer::drop_out(dropout, inputs, y),
        Kernel::Largest => y[0] = largest(inputs[0]),
        Kernel::Norm => y[0] = inputs[0].iter().map(|x| x * x).sum::<f64>().sqrt(),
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
        Kernel::Update(_) | Kernel::Head(_) | Kernel::Compress => unreachable!("it returned above"),
    }
}

fn largest(x: &[f64]) -> f64 {
    x.iter().map(|x| x.abs()).max_by(f64::total_cmp).unwrap_or(0.0)
}

/// The position along each axis of element `at` in a row-major array.
fn unravel(mut at: usize, shape: &[usize]) -> Vec<usize> {
    let mut index = vec![0; shape.len()];
    for (position, len) in index.iter_mut().zip(shape).rev() {
        (*position, at) = (at % len, at / len);
    }
    index
}
