//! Fused launches against the same ones apart.

use crate::bench::*;
use rand::RngExt;
use sternwheel_kernels::*;

/// Kernels with their inputs' places among the tensors. Their results are the last tensors.
type Run<'a> = [(&'a Kernel, &'a [usize])];

/// Holds the run to be one fusion, which on each device gives the bits of its launches apart.
fn check(bench: &mut Bench, run: &Run, tensors: &[Tensor]) {
    let first = tensors.len() - run.len();
    let named = |(&(kernel, inputs), result)| Named { kernel, inputs, result, is_read_once: true };
    let fusion = Fusion::of(&Vec::from_iter(run.iter().zip(first..).map(named))).unwrap();
    assert_eq!(fusion.launches(), run.len());
    let unwritten = match fusion.body {
        Body::LookupsAdd => 2,
        Body::ProductAdd | Body::NormalizeGradientAdd => 1,
        _ => 0,
    };
    for device in bench.devices() {
        let [fused, apart] = [true, false].map(|fuses| {
            let mut placed =
                Vec::from_iter(tensors.iter().map(|tensor| device.place(tensor.clone()).unwrap()));
            let spans = Spans::new(&mut placed);
            let launches =
                Vec::from_iter(run.iter().zip(first..).map(|(&(kernel, inputs), at)| {
                    let inputs = Vec::from_iter(inputs.iter().map(|&input| spans.get(input)));
                    Launch::new(kernel.clone(), &inputs, &[spans.get(at)])
                }));
            if fuses {
                device.launch_fused(fusion, &launches, |_| |stray: Stray| stray.to_string())
            } else {
                device.launch_together(&launches)
            }
            .unwrap();
            drop(launches);
            Vec::from_iter(placed[first + unwritten..].iter().map(|y| device.fetch(y).unwrap()))
        });
        assert!(fused == apart, "{run:?} in {}", tensors[0].dtype());
    }
}

fn add(rows: usize, width: usize) -> Kernel {
    let shape = Shape::from_slice(&[rows, width]);
    Kernel::Binary { op: Binary::Add, left: shape.clone(), right: shape.clone(), shape }
}

fn sum(rows: usize, width: usize) -> Kernel {
    let (from, to) = ([rows, width][..].into(), [width][..].into());
    Kernel::Sum { from, to, factor: 1.0, store: Store::Add }
}

#[test]
fn fused_launches_have_the_bits_of_separate_ones() {
    let mut bench = Bench::new();
    for round in 0..84 {
        let (rows, width) =
            bench.pick(&[(1, 64), (7, 5), (300, 5), (7, 450), (300, 64), (37, 1032)]);
        let dtype = [DType::F32, DType::F16, DType::BF16][round % 3];
        let (len, add, sum) = (rows * width, &add(rows, width), &sum(rows, width));
        let norm = Normalize { width, centers: bench.rng.random(), epsilon: 0.1, offset: 1.0 };
        let product =
            Product { right: RightLayout::Transposed, ..Product::plain(1, [rows, width, width]) };
        let (of_input, of_weight) =
            (&Kernel::NormalizeGradient(norm), &Kernel::NormalizeWeightGradient(norm, Store::Add));
        let slope = &Kernel::GateGradient(Gate::Silu);
        // Three values, two vectors, a matrix, and then the results.
        let run: &Run = match round % 7 {
            0 => &[(&Kernel::Product(product), &[0, 5, 3]), (add, bench.pick(&[&[6, 1], &[1, 6]]))],
            1 => &[(add, &[0, 1]), (&Kernel::Normalize(norm), &[6, 3, 4])],
            2 => &[
                (of_input, &[0, 1, 3]),
                (add, &[2, 6]),
                (sum, &[7]),
                (of_weight, &[0, 1]),
                (sum, &[1]),
            ],
            3 => &[(slope, &[0, 1, 2]), (&Kernel::Gate(Gate::Silu), &[0, 1])],
            4 => &[(slope, &[0, 1]), (sum, &[6])],
            5 => &[(of_input, &[0, 1]), (sum, &[6])],
            _ => &[(of_weight, &[0, 1]), (sum, &[1])],
        };
        let mut tensors = Vec::from(
            [len, len, len, width, width, width * width].map(|len| bench.floats(len).cast(dtype)),
        );
        tensors.extend(run.iter().map(|&(kernel, _)| {
            if kernel == sum || kernel == of_weight {
                bench.floats(width)
            } else {
                bench.floats(len).cast(dtype)
            }
        }));
        check(&mut bench, run, &tensors);
    }
}

/// On a GPU, a norm's blocks are wider than a sum's, and so many rows fill all of either.
#[test]
fn a_long_sum_has_one_order_beside_a_wide_norm_and_alone() {
    let (mut bench, rows, width) = (Bench::new(), 1100, 1032);
    let norm = Normalize { width, centers: false, epsilon: 0.1, offset: 0.0 };
    let tensors = [rows, rows, 1, 1].map(|rows| bench.floats(rows * width));
    let of_weight = Kernel::NormalizeWeightGradient(norm, Store::Add);
    check(&mut bench, &[(&of_weight, &[0, 1]), (&sum(rows, width), &[1])], &tensors);
}

#[test]
fn attention_sums_its_gradient_as_a_separate_sum_does() {
    let mut bench = Bench::new();
    // A GPU sums so few rows in runs of four, and beside attention only if each sample starts one.
    for (lengths, width, dtype) in [
        (&[140, 4, 70][..], 64, DType::BF16),
        (&[68, 1], 96, DType::F16),
        (&[8, 66], 128, DType::BF16),
        (&[20, 7], 256, DType::F16),
        (&[1], 64, DType::F16),
        (&[], 64, DType::F16),
        (&[7, 9], 64, DType::BF16),
        (&[8, 8], 64, DType::F32),
        (&[8, 8], 3, DType::BF16),
    ] {
        let (samples, scoring) = (Samples::of(lengths.iter().copied()), Scoring::plain(width));
        let (rows, (heads, groups)) = (samples.total(), bench.pick(&[(2, 2), (2, 1)]));
        let sizes = Attention { samples, heads, groups, width, scoring, dropout: None };
        let [long, short] = sizes.pitches();
        let mut tensors = Vec::from(
            [long, short, short, long].map(|pitch| bench.floats(rows * pitch).cast(dtype)),
        );
        tensors.push(bench.floats(long));
        let gradient = Kernel::AttentionGradient(sizes);
        check(&mut bench, &[(&gradient, &[0, 1, 2]), (&sum(rows, long), &[3])], &tensors);
    }
}

#[test]
fn two_lookups_and_their_add_have_the_bits_of_separate_launches() {
    let mut bench = Bench::new();
    for _ in 0..40 {
        let (rows, width) = (bench.pick(&[0, 1, 70]), bench.pick(&[1, 13, 64]));
        let types = [(); 3].map(|()| bench.pick(&[DType::F32, DType::F16, DType::BF16]));
        let mut tensors = Vec::new();
        for (height, dtype) in [11, 3].into_iter().zip(types) {
            let ids = Vec::from_iter((0..rows).map(|_| bench.rng.random_range(0..height as i64)));
            tensors.extend([bench.floats(height * width).cast(dtype), vector(&ids)]);
        }
        tensors.extend([(); 3].map(|()| bench.floats(rows * width).cast(types[2])));
        let (from, to) = (Rows::Table { first: 0 }, Rows::InOrder);
        let lookup = &Kernel::Rows(RowMove { width, from, to, store: Store::Set });
        let run: &Run = &[(lookup, &[0, 1]), (lookup, &[2, 3]), (&add(rows, width), &[5, 4])];
        check(&mut bench, run, &tensors);
    }
}

#[test]
fn a_fused_activation_has_the_bits_of_a_separate_one() {
    let mut bench = Bench::new();
    let (image, window, stride, padding) = ([9, 11], [3, 3], [1, 1], [1, 0]);
    let conv = Conv {
        samples: 2,
        channels: 3,
        filters: 5,
        image,
        window,
        stride,
        padding,
        has_sparse_gradient: false,
    };
    let inputs = [594, 135, 5].map(|len| bench.floats(len));
    let (output, device) = ([bench.floats(810)], &mut device());
    let plain = Kernel::Conv(conv, None);
    for &activation in Activation::ALL {
        let between = launch(device, &plain, &inputs, &output);
        let separate = launch(device, &Kernel::Activate(activation), &between, &output);
        assert_eq!(
            launch(device, &plain.fused_with(activation).unwrap(), &inputs, &output),
            separate
        );
    }
}

#[test]
fn a_fused_relu_does_not_hide_a_nan() {
    let (left, right) = (vector(&[f32::NAN; 64]), vector(&[1.0f32; 64]));
    let product = Product {
        count: 1,
        rows: 8,
        depth: 8,
        columns: 8,
        left_transposed: false,
        right: RightLayout::Transposed,
        activation: Some(Activation::Relu),
        store: Store::Set,
    };
    let inputs = [left, right.clone(), vector(&[0.0f32; 8])];
    let found = launch(&mut device(), &Kernel::Product(product), &inputs, &[right])[0].to_f32();
    assert!(found.iter().all(|x| x.is_nan()));
}
