//! Each kernel at seeded, awkward sizes: close to its oracle on every instruction set that this
//! processor has, and with the same bits on any number of threads. The same tests run on a GPU.

#[path = "../bench/mod.rs"]
mod bench;
mod fusion;
mod transformer;

use bench::*;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use sternwheel_kernels::*;

#[test]
fn products() {
    let mut bench = Bench::new();
    let layouts = [RightLayout::Plain, RightLayout::Transposed, RightLayout::Packed];
    let packs = !is_on_gpu();
    for round in 0..262 {
        let store = bench.pick(&[Store::Set, Store::Set, Store::Add]);
        let activation = Some(bench.pick(Activation::ALL)).filter(|_| store == Store::Set);
        let product = Product {
            count: bench.pick(&[1, 1, 1, 3]),
            rows: bench.pick(&[0, 1, 2, 5, 6, 7, 13, 20]),
            depth: bench.pick(&[1, 2, 9, 40, 300]),
            columns: bench.pick(&[1, 2, 8, 15, 16, 17, 47, 64, 65, 140, 330]),
            left_transposed: bench.rng.random(),
            right: bench.pick(&layouts[..2 + usize::from(packs)]),
            activation: bench.pick(&[None, activation]),
            store,
        };
        // These are large enough for a CPU to look ahead, and to copy the left factor.
        let sizes = [[31, 263, 470], [530, 257, 70], [700, 3, 200]];
        let [rows, depth, columns] = if round < 250 {
            [product.rows, product.depth, product.columns]
        } else {
            sizes[round % 3]
        };
        let (count, product) = (product.count, Product { rows, depth, columns, ..product });
        let packed = columns.next_multiple_of(PANEL);
        let stored = if product.right == RightLayout::Packed { packed } else { columns };
        let mut inputs =
            vec![bench.floats(count * rows * depth), bench.floats(count * depth * stored)];
        if store == Store::Set && bench.rng.random() {
            inputs.push(bench.floats(columns));
        }
        bench.check(Kernel::Product(product), &inputs, count * rows * columns);
        if packs {
            let weight = bench.floats(columns * depth);
            bench.check(Kernel::Pack { depth, columns }, &[weight], depth * packed);
        }
    }
}

#[test]
fn convolutions() {
    let mut bench = Bench::new();
    for round in 0..156 {
        let window = [bench.pick(&[1, 2, 3, 5]), bench.pick(&[1, 3, 5, 9])];
        let (channels, extras): (_, &[usize]) =
            if bench.rng.random_ratio(1, 5) { (70, &[0, 2]) } else { (3, &[0, 1, 7, 12, 23]) };
        let conv = Conv {
            samples: bench.pick(&[0, 1, 2, 7]),
            channels: bench.pick(&[1, channels]),
            filters: bench.pick(&[1, 4, 9]),
            image: window.map(|size| size + bench.pick(extras)),
            window,
            stride: [bench.pick(&[1, 1, 2]), bench.pick(&[1, 1, 3])],
            padding: [bench.pick(&[0, 0, 1]), bench.pick(&[0, 0, 2])],
            has_sparse_gradient: bench.rng.random(),
        };
        // These are large enough for a CPU to skip the zeros.
        let (samples, channels, image, window) =
            [(1, 17, [50, 36], [3, 3]), (7, 37, [21, 26], [2, 2]), (19, 10, [14, 20], [5, 5])]
                [round % 3];
        let sparse = Conv { samples, channels, image, window, has_sparse_gradient: true, ..conv };
        let sparse = if samples == 1 { Conv { stride: [2, 1], ..sparse } } else { sparse };
        let conv = if round < 150 { conv } else { sparse };
        let image = bench.floats(conv.samples * conv.channels * count(&conv.image));
        let weight = bench.floats(conv.filters * conv.channels * count(&conv.window));
        let mut features = bench.floats(conv.samples * conv.filters * count(&conv.output()));
        let zeros = bench.pick(&[0.0, 0.8, 0.8, 0.99]);
        for slope in features.as_mut_slice::<f32>() {
            *slope *= f32::from(!bench.rng.random_bool(zeros));
        }
        let inputs = [image.clone(), weight.clone(), bench.floats(conv.filters)];
        let (activation, given) =
            (bench.pick(&[None, Some(Activation::Relu)]), bench.pick(&[2, 3]));
        bench.check(Kernel::Conv(conv, activation), &inputs[..given], features.len());
        let store = bench.pick(&[Store::Set, Store::Add]);
        let inputs = [features.clone(), image.clone()];
        bench.check(Kernel::ConvWeightGradient(conv, store), &inputs, weight.len());
        bench.check(Kernel::ConvInputGradient(conv), &[features, weight], image.len());
    }
}

#[test]
fn pools_give_ties_to_the_first_element() {
    let mut bench = Bench::new();
    for _ in 0..200 {
        let (window, stride) =
            bench.pick(&[([2, 2], [2, 2]), ([2, 2], [2, 2]), ([3, 2], [1, 2]), ([1, 3], [2, 4])]);
        let pool = Pool {
            kind: bench.pick(&[PoolKind::Max, PoolKind::Max, PoolKind::Average]),
            planes: bench.pick(&[0, 1, 3, 11]),
            image: [bench.pick(&[3, 4, 24]), bench.pick(&[4, 7, 10, 24, 70])],
            window,
            stride,
        };
        let image = bench.coarse(pool.planes * count(&pool.image));
        let gradient = bench.floats(pool.planes * count(&pool.output()));
        bench.check(Kernel::Pool(pool), std::slice::from_ref(&image), gradient.len());
        bench.check(Kernel::PoolGradient(pool), &[gradient, image.clone()], image.len());
    }
}

#[test]
fn elementwise_functions_and_sums() {
    use Binary::*;
    let mut bench = Bench::new();
    let mut ops = vec![Add, Subtract, Multiply, SquaredError, BinaryCrossEntropy];
    ops.extend([BinaryCrossEntropySlope, BinaryCrossEntropyTargetSlope]);
    ops.extend(Activation::ALL.iter().copied().map(ActivationGradient));
    for op in ops.into_iter().cycle().take(300) {
        let (shape, part) = bench.shapes();
        let mut sides = [shape.clone(), part.clone()];
        sides.rotate_left(bench.pick(&[0, 1]));
        let low = if op == ActivationGradient(Activation::Relu) { -1.0 } else { 0.05 };
        let inputs = sides.each_ref().map(|side| bench.between(count(side), low, 0.95));
        let ([left, right], len) = (sides, count(&shape));
        bench.check(Kernel::Binary { op, left, right, shape: shape.clone() }, &inputs, len);

        let x = [bench.between(len, -6.0, 6.0)];
        let activation = bench.pick(Activation::ALL);
        bench.check(Kernel::Activate(activation), &x, len);
        bench.check(Kernel::Scale(-0.3), &x, len);
        bench.check(Kernel::Norm, &x, 1);
        bench.check(Kernel::Zero, &[], len);
        let (store, factor) = bench.pick(&[(Store::Set, 0.25), (Store::Add, 1.0)]);
        bench.check(Kernel::Sum { from: shape, to: part.clone(), factor, store }, &x, count(&part));
    }
}

#[test]
fn moves_of_every_element_type() {
    let mut bench = Bench::new();
    for dtype in [DType::F32, DType::F16, DType::BF16, DType::I64].into_iter().cycle().take(120) {
        let (shape, _) = bench.shapes();
        let strides: Shape = shape.iter().map(|_| bench.pick(&[0, 1, 2, 18])).collect();
        let (rows, widths) = (bench.pick(&[0, 1, 5]), [3, 1, 17]);
        let [source, gathered, whole, parts @ ..] =
            [2000, count(&shape), rows * 21, rows * 3, rows, rows * 17]
                .map(|len| bench.between(len, -99.0, 99.0).cast(dtype));
        bench.check_into(&Kernel::Gather { shape, strides, offset: 3 }, &[source], &[gathered]);
        let whole = [whole];
        bench.check_into(&Kernel::Concat { widths: Shape::from_slice(&widths) }, &parts, &whole);
        bench.check_into(&Kernel::Pad { before: 3, width: 17, after: 1 }, &parts[2..], &whole);
    }
}

#[test]
fn class_scores() {
    let mut bench = Bench::new();
    for _ in 0..60 {
        let (rows, classes) = (bench.pick(&[0, 1, 6]), bench.pick(&[1, 2, 10, 16, 77]));
        let len = rows * classes;
        let labels: Vec<i64> =
            (0..rows).map(|_| bench.rng.random_range(0..classes as i64)).collect();
        let (logits, probabilities) =
            (bench.between(len, -20.0, 20.0), bench.between(len, 0.01, 1.0));
        bench.check(Kernel::Softmax { classes }, std::slice::from_ref(&logits), len);
        let inputs = [probabilities.clone(), bench.floats(len)];
        bench.check(Kernel::SoftmaxGradient { classes }, &inputs, len);
        for (scores, x) in [(Scores::Logits, logits), (Scores::Probabilities, probabilities)] {
            let inputs = [x, vector(&labels), bench.floats(rows)];
            bench.check(Kernel::CrossEntropy { classes, scores }, &inputs[..2], rows);
            bench.check(Kernel::CrossEntropyGradient { classes, scores }, &inputs, len);
        }
        let inputs = [bench.coarse(len), vector(&labels)];
        bench.check(Kernel::Accuracy { classes }, &inputs, rows);
    }
}

#[test]
fn products_with_a_weight_of_another_type() {
    let mut bench = Bench::new();
    let sizes = [[1, 1, 1], [1, 77, 300], [1, 128, 9], [5, 77, 30], [7, 600, 48], [33, 515, 410]];
    for (round, [rows, depth, columns]) in sizes.into_iter().cycle().take(72).enumerate() {
        let right = [RightLayout::Plain, RightLayout::Transposed][round / 6 % 2];
        let (dtype, held) = (
            [DType::F32, DType::BF16][round / 12 % 2],
            [DType::BF16, DType::F16, DType::I64][round / 24],
        );
        // These are not changed by rounding to 16 bits.
        let weight = if dtype == DType::F32 {
            bench.floats(depth * columns)
        } else {
            bench.coarse(depth * columns)
        };
        let weight = vector(&Vec::from_iter(
            weight.to_f32().iter().map(|&x| if dtype == DType::F32 { x } else { x.floor() }),
        ));
        let weight = if held == DType::I64 {
            nf4::quantize(weight.as_slice()).unwrap()
        } else {
            weight.cast(held)
        };
        let inputs =
            [bench.floats(rows * depth).cast(dtype), weight, bench.floats(columns).cast(dtype)];
        let (kernel, y) = (
            Kernel::Product(Product { right, ..Product::plain(1, [rows, depth, columns]) }),
            bench.floats(rows * columns),
        );
        let given = bench.pick(&[2, 3]);
        bench.check_into(&kernel, &inputs[..given], &[y.cast(dtype)]);
    }
}

#[test]
fn updates() {
    let mut bench = Bench::new();
    for &rule in Rule::EXAMPLES {
        for (width, (l2, decay)) in
            [1, 5, 37, 300, 2].into_iter().zip([(0.05, 0.2), (0.0, 0.0)].into_iter().cycle())
        {
            let ids: Vec<i64> = (3..14).filter(|_| bench.rng.random()).collect();
            let factor = if width == 2 { f32::NAN } else { 0.5 };
            let scalars = vector(&UpdateScalars::new(rule, 3, 0.1, factor).to_array());
            let inputs = [scalars, vector(&ids)];
            for (sparse, rows) in [(None, 11), (Some(SparseRows { width, first: 3 }), ids.len())] {
                let mut tensors = vec![bench.floats(11 * width), bench.floats(rows * width)];
                tensors.extend(rule.state().iter().map(|_| bench.between(11 * width, 0.0, 1.0)));
                tensors
                    .extend((sparse.is_none() && width > 5).then(|| tensors[0].cast(DType::F16)));
                let inputs = &inputs[..1 + usize::from(sparse.is_some())];
                bench.check_into(
                    &Kernel::Update(Update { rule, l2, decay, sparse }),
                    inputs,
                    &tensors,
                );
            }
        }
    }
}

#[test]
fn rows_move_between_tables_and_lists() {
    let mut bench = Bench::new();
    let ids = [vector(&[7i64, 2, 7, 9, 2, 2]), vector(&[2i64, 5, 7, 9])];
    let sides = [Rows::InOrder, Rows::Table { first: 2 }, Rows::Listed];
    for _ in 0..100 {
        let (width, store) = (bench.pick(&[1, 17, 300]), bench.pick(&[Store::Set, Store::Add]));
        let rows = RowMove { width, from: bench.pick(&sides), to: bench.pick(&sides), store };
        let source =
            bench.floats(8 * width).cast(bench.pick(&[DType::F32, DType::F16, DType::BF16]));
        let inputs = [source, ids[0].clone(), ids[1].clone()];
        bench.check(Kernel::Rows(rows), &inputs, 8 * width);
        let inputs = [bench.floats(6 * width), ids[0].clone()];
        bench.check(Kernel::ScatterRows { height: 10, width }, &inputs, 10 * width);
    }
}

#[test]
fn compression_brings_any_magnitude_into_range() {
    let mut bench = Bench::new();
    for dtype in [DType::F16, DType::BF16] {
        for (size, len) in [1e-37, 1e-12, 1.0, 7e4, 1e38].into_iter().zip([1, 37, 2500, 100, 5]) {
            let (x, outputs) = (
                bench.between(len, -size, size),
                [Tensor::zeros(dtype, &[len]), vector(&[0.0f32])],
            );
            bench.check_into(&Kernel::Largest, std::slice::from_ref(&x), &outputs[1..]);
            bench.check_into(&Kernel::Compress, &[x.clone(), vector(&[3.0 * size])], &outputs);
            bench.check_into(&Kernel::Compress, &[x], &outputs);
            let inputs = [bench.floats(len).cast(dtype), vector(&[0.25f32])];
            bench.check(Kernel::Decompress(Store::Set), &inputs, len);
            bench.check(Kernel::Decompress(Store::Add), &inputs, len);
        }
        let (x, outputs) = (
            vector(&[1.0, f32::INFINITY, f32::NAN]),
            [Tensor::zeros(dtype, &[3]), vector(&[0.0f32])],
        );
        let top = launch(&mut device(), &Kernel::Largest, std::slice::from_ref(&x), &outputs[1..]);
        assert!(top[0].to_f32()[0].is_nan());
        let sent = launch(&mut device(), &Kernel::Compress, &[x], &outputs)[0].to_f32();
        assert!(sent[..2] == [1.0, f32::INFINITY] && sent[2].is_nan());
    }
}

#[test]
fn sixteen_bit_operands_are_computed_in_f32() {
    let mut bench = Bench::new();
    for dtype in [DType::F16, DType::BF16] {
        let product = Product {
            count: 1,
            rows: 5,
            depth: 300,
            columns: 19,
            left_transposed: false,
            right: RightLayout::Transposed,
            activation: None,
            store: Store::Set,
        };
        let [left, right, output] = [1500, 5700, 95].map(|len| bench.floats(len).cast(dtype));
        let inputs = [left, right];
        bench.check_into(&Kernel::Product(product), &inputs, &[output]);
        bench.check(Kernel::Product(Product { store: Store::Add, ..product }), &inputs, 95);
    }
}

#[test]
fn casts_round_to_nearest_even_or_toward_zero() {
    let through = |dtype, values: &[f32]| vector(values).cast(dtype).to_f32();
    let step = 2f32.powi(-11);
    assert_eq!(
        through(DType::F16, &[1.0 + step, 1.0 + 3.0 * step, 65519.0, 65520.0, 2f32.powi(-25)]),
        [1.0, 1.0 + 4.0 * step, 65504.0, f32::INFINITY, 0.0]
    );
    assert_eq!(through(DType::I64, &[-1.9, 2.9]), [-1.0, 2.0]);
    let mut rng = ChaCha8Rng::seed_from_u64(1);
    let any_bits =
        |n: u32| if n.is_multiple_of(2) { rng.random() } else { rng.random::<u32>() << 15 };
    let values: Vec<f32> = (0..50_000).map(any_bits).map(f32::from_bits).collect();
    let expected: Vec<_> = values.iter().map(|&x| half::bf16::from_f32(x)).collect();
    assert!(vector(&values).cast(DType::BF16) == vector(&expected));
}

#[test]
fn a_label_outside_the_classes_is_an_error() {
    let (scores, loss) = (vector(&[0.0f32; 6]), [vector(&[0.0f32; 2])]);
    let kernel = Kernel::CrossEntropy { classes: 3, scores: Scores::Logits };
    for label in [-1i64, 3] {
        let inputs = [scores.clone(), vector(&[2, label])];
        let result = try_launch(&mut device(), &kernel, &inputs, &loss, 0);
        assert_eq!(result, Err(Stray::Label { position: 1, label, classes: 3 }.into()));
    }
}

#[test]
fn an_id_outside_its_operand_is_an_error() {
    let (table, listed) = (Rows::Table { first: 2 }, Rows::Listed);
    for (from, to) in [(table, Rows::InOrder), (Rows::InOrder, table), (Rows::InOrder, listed)] {
        for id in [i64::MIN, 1, 5, i64::MAX] {
            let kernel = Kernel::Rows(RowMove { width: 1, from, to, store: Store::Add });
            let inputs = [vector(&[1.0f32; 3]), vector(&[4, id, 2]), vector(&[2i64, 3, 4])];
            for mut device in [device(), Device::eager_cpu(3, InstructionSet::best()).unwrap()] {
                let result = try_launch(&mut device, &kernel, &inputs, &inputs[..1], 0);
                assert_eq!(result, Err(Stray::Row { position: 1, id }.into()));
            }
        }
    }
}

#[test]
fn casts_between_any_two_types_are_the_hosts() {
    let edges = [0.0, -0.0, -1.9, 65520.0, 3e-8, 1e-40, 1e19, -1e19, f32::INFINITY, f32::NAN];
    let x = vector(&[&edges[..], &Bench::new().between(999, -9.0, 9.0).to_f32()].concat());
    let (dtypes, device) = ([DType::F32, DType::F16, DType::BF16, DType::I64], &mut device());
    for (from, to) in dtypes.into_iter().flat_map(|from| dtypes.map(|to| (from, to))) {
        let (x, y) = (x.cast(from), Tensor::zeros(to, x.shape()));
        let found = &launch(device, &Kernel::Cast, std::slice::from_ref(&x), &[y])[0];
        let bits = |tensor: &Tensor| {
            Vec::from_iter(tensor.to_f32().iter().map(|x| (!x.is_nan()).then(|| x.to_bits())))
        };
        assert_eq!(bits(found), bits(&x.cast(to)), "{from} to {to}");
    }
}

/// Sizes at which a GPU divides the work among blocks, and combines their results.
#[test]
fn long_sums_rows_and_lists() {
    let mut bench = Bench::new();
    let shapes: [[&[usize]; 2]; 5] = [
        [&[3, 2000, 25], &[3, 1, 25]],
        [&[40_001], &[]],
        [&[3001, 5], &[5]],
        [&[9, 3, 1100], &[3, 1]],
        [&[300, 2, 70], &[1, 70]],
    ];
    for [from, to] in shapes {
        let (x, store) =
            ([bench.between(count(from), -0.1, 0.2)], bench.pick(&[Store::Set, Store::Add]));
        bench.check(
            Kernel::Sum { from: from.into(), to: to.into(), factor: 1.0, store },
            &x,
            count(to),
        );
        bench.check(Kernel::Norm, &x, 1);
        bench.check_into(&Kernel::Compress, &x, &[x[0].cast(DType::F16), vector(&[0.0f32])]);
        bench.check_into(&Kernel::Largest, &x, &[vector(&[0.0f32])]);
    }
    for classes in [300, 2050] {
        let inputs = [bench.between(2 * classes, -9.0, 9.0), vector(&[299i64, 7]), bench.floats(2)];
        let scores = Scores::Logits;
        bench.check(Kernel::Softmax { classes }, &inputs[..1], 2 * classes);
        bench.check(Kernel::CrossEntropy { classes, scores }, &inputs[..2], 2);
        bench.check(Kernel::CrossEntropyGradient { classes, scores }, &inputs, 2 * classes);
        let tied = [bench.coarse(2 * classes), vector(&[0i64, 1])];
        bench.check(Kernel::Accuracy { classes }, &tied, 2);
    }
    for len in [1, 2049, 7000, 35_000] {
        let ids: Vec<i64> = (0..len).map(|_| bench.rng.random_range(0..900)).collect();
        let inputs = [bench.floats(len * 5), vector(&ids)];
        bench.check(Kernel::ScatterRows { height: 900, width: 5 }, &inputs, 4500);
    }
}

#[test]
fn the_gradient_factor_unscales_clips_and_skips() {
    let mut bench = Bench::new();
    for norms in
        [bench.between(700, 0.0, 9.0), vector(&[1e30f32, 0.0]), vector(&[1.0, f32::INFINITY])]
    {
        for clip_norm in [None, Some(2.0), Some(1e3)] {
            bench.check(
                Kernel::GradientFactor { clip_norm },
                &[norms.clone(), vector(&[4.0f32])],
                1,
            );
        }
    }
}

#[test]
fn updates_launched_together_have_the_bits_of_a_cpus() {
    let (mut bench, rule) = (Bench::new(), Rule::Adam { betas: [0.9, 0.999], epsilon: 1e-8 });
    let mut weight = |index: usize| {
        let len = bench.pick(&[0, 1, 7, 4096, 9001]);
        let mut tensors =
            Vec::from([-1.0, -1.0, -1.0, 0.0].map(|low| bench.between(len, low, 1.0)));
        tensors.extend(index.is_multiple_of(3).then(|| tensors[0].cast(DType::BF16)));
        tensors
    };
    let weights: Vec<_> = (0..53).map(&mut weight).collect();
    let [found, expected] = [device(), Device::cpu(1).unwrap()].map(|mut device| {
        let scalars =
            device.place(vector(&UpdateScalars::new(rule, 3, 0.1, 0.5).to_array())).unwrap();
        let place = |tensors: &Vec<Tensor>| {
            Vec::from_iter(tensors.iter().map(|x| device.place(x.clone()).unwrap()))
        };
        let mut weights: Vec<_> = weights.iter().map(place).collect();
        let mut launches = Vec::new();
        for (index, tensors) in weights.iter_mut().enumerate() {
            let update = Update { rule, l2: 0.01 * index as f32, decay: 0.1, sparse: None };
            let outputs: Vec<_> = tensors.iter_mut().map(Span::write).collect();
            launches.push(Launch::new(Kernel::Update(update), &[Span::read(&scalars)], &outputs));
        }
        device.launch_together(&launches).unwrap();
        drop(launches);
        Vec::from_iter(weights.iter().flatten().map(|tensor| device.fetch(tensor).unwrap()))
    });
    assert!(found == expected && found != weights.concat());
}

#[test]
#[should_panic(expected = "overlaps an operand")]
fn an_output_may_not_overlap_an_input() {
    let mut device = device();
    let mut arena = device.zeros(DType::F32, &[8]).unwrap();
    let span = Span::write(&mut arena);
    let _ = device.launch(&Kernel::Cast, &[span.slice(0..5)], &[span.slice(3..8)]);
}
