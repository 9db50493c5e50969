//! The kernels that transformers are made of.

use crate::bench::*;
use rand::RngExt;
use sternwheel_kernels::*;

#[test]
fn norms_gates_rotations_and_dropout() {
    let mut bench = Bench::new();
    for round in 0..40 {
        // A GPU divides the widest among blocks.
        let width = if round < 38 { bench.pick(&[2, 7, 64, 150]) } else { 4066 + round };
        let rows = if round < 38 { bench.pick(&[0, 1, 6]) } else { 9 };
        let (len, centers) = (rows * width, bench.rng.random());
        let (x, sizes) = (
            bench.between(len, -7.0, 9.0),
            Normalize { width, centers, epsilon: 0.1, offset: bench.pick(&[0.0, 1.0]) },
        );
        let inputs = [x.clone(), bench.floats(width), bench.floats(width)];
        bench.check(Kernel::Normalize(sizes), &inputs[..1 + round % 3], len);
        let inputs = [x.clone(), bench.floats(len), bench.floats(width)];
        bench.check(Kernel::NormalizeGradient(sizes), &inputs[..2 + round % 2], len);
        let (tall, store) = (
            bench.pick(&[len, width * if round < 38 { 300 } else { 40 }]),
            bench.pick(&[Store::Set, Store::Add]),
        );
        let inputs = [bench.between(tall, -7.0, 9.0), bench.floats(tall)];
        bench.check(Kernel::NormalizeWeightGradient(sizes, store), &inputs, width);

        let gate = bench.pick(&[Gate::Gelu, Gate::GeluTanh, Gate::Silu]);
        let inputs = [x.clone(), bench.floats(len), bench.floats(len)];
        bench.check(Kernel::Gate(gate), &inputs[..1 + round % 2], len);
        bench.check(Kernel::GateGradient(gate), &inputs[..2 + round % 2], len);

        let samples = samples(&mut bench, rows, 3);
        let dropout = Dropout { share: 0.3, key: bench.rng.random() };
        let inputs = [bench.floats(samples.total() * width), counters(&samples)];
        bench.check(Kernel::Dropout(dropout, samples), &inputs, inputs[0].len());

        let (sequence, heads, pairs) =
            (bench.pick(&[1, 5, 700]), bench.pick(&[1, 3]), bench.pick(&[1, 9]));
        let frequencies = (0..pairs).map(|_| bench.rng.random_range(-1.0..1.0)).collect();
        let (width, factor) = (2 * pairs + bench.pick(&[0, 0, 3, 20]), bench.pick(&[1.0, 1.25]));
        let samples = self::samples(&mut bench, if sequence == 5 { 70 } else { 2 }, sequence);
        let mut inputs = vec![bench.floats(samples.total() * heads * width)];
        let positions =
            Vec::from_iter((0..samples.total()).map(|_| bench.rng.random_range(0..90_000i64)));
        inputs.extend(bench.rng.random_bool(0.5).then(|| vector(&positions)));
        bench.check(
            Kernel::Rotate(Rotary { samples, heads, width, frequencies, factor }),
            &inputs,
            inputs[0].len(),
        );
    }
}

/// Of one length, or of any up to that.
fn samples(bench: &mut Bench, count: usize, len: usize) -> Samples {
    let mut lengths = Vec::from_iter((0..count).map(|_| bench.rng.random_range(1..=len)));
    lengths.iter_mut().skip(1).take(1).for_each(|second| *second = len);
    if count < 2 || bench.rng.random_ratio(1, 3) {
        Samples::Even { count, len }
    } else {
        Samples::of(lengths)
    }
}

fn counters(samples: &Samples) -> Tensor {
    vector(&Vec::from_iter((0..samples.count() as i64).flat_map(|at| [(at + 1) % 3, 40 + at])))
}

fn scoring(bench: &mut Bench) -> Scoring {
    let window = bench.pick(&[None, Some(1), Some(5), Some(30), Some(70)]);
    Scoring { scale: bench.pick(&[0.1, 0.4]), cap: bench.pick(&[None, Some(0.7)]), window }
}

#[test]
fn cached_attention() {
    let mut bench = Bench::new();
    for _ in 0..24 {
        let ((heads, groups), width) =
            (bench.pick(&[(1, 1), (4, 2), (3, 1)]), bench.pick(&[1, 16, 70]));
        let (sequence, first, scoring) =
            (bench.pick(&[1, 3, 90]), bench.pick(&[0, 41]), scoring(&mut bench));
        let sizes = Attention {
            samples: Samples::of([sequence]),
            heads,
            groups,
            width,
            scoring,
            dropout: None,
        };
        let [x, y] = sizes.pitches().map(|pitch| bench.floats(sequence * pitch));
        let positions = vector(&Vec::from_iter(first..first + sequence as i64));
        let cache = bench.floats(140 * 2 * groups * width);
        bench.check_into(&Kernel::CachedAttention(sizes), &[x, positions], &[y, cache]);
    }
}

#[test]
fn attention() {
    let mut bench = Bench::new();
    let odd =
        [1, 2, 7, 48, 49, 101].into_iter().cycle().take(18).chain([300; 3]).map(|len| (len, None));
    // A GPU fuses these widths, in tiles of up to 128 positions.
    let usual =
        [1, 17, 64, 96, 97, 150].into_iter().flat_map(|len| [64, 128].map(|width| (len, width)));
    let usual = usual.chain([(300, 64), (290, 64), (70, 96), (140, 96), (40, 256), (90, 256)]);
    let usual = usual.map(|(len, width)| (len, Some(width)));
    for (round, (sequence, usual)) in odd.chain(usual).enumerate() {
        let (heads, groups) = bench.pick(&[(1, 1), (3, 3), (4, 2), (3, 1)]);
        let count = if sequence <= 2 && usual.is_none() { 70 } else { bench.pick(&[1, 2, 3]) };
        let (samples, width) =
            (samples(&mut bench, count, sequence), usual.unwrap_or(bench.pick(&[1, 5, 16, 33])));
        let dropout =
            Some(Dropout { share: 0.25, key: bench.rng.random() }).filter(|_| bench.rng.random());
        let scoring = match usual {
            Some(_) if round % 3 == 0 => Scoring::plain(width),
            // As in any model, wide heads get a scale that keeps their terms below 1.
            Some(_) => Scoring { scale: Scoring::plain(width).scale, ..scoring(&mut bench) },
            None => scoring(&mut bench),
        };
        let sizes = Attention { samples, heads, groups, width, scoring, dropout };
        let [x, gradient] =
            sizes.pitches().map(|pitch| bench.floats(sizes.samples.total() * pitch));
        let counters = dropout.map(|_| counters(&sizes.samples));
        let inputs: Vec<_> = [x.clone()].into_iter().chain(counters.clone()).collect();
        let kernel = Kernel::Attention(sizes.clone());
        bench.check(kernel.clone(), &inputs, gradient.len());
        let result =
            launch(&mut Device::cpu(1).unwrap(), &kernel, &inputs, std::slice::from_ref(&gradient))
                .remove(0);
        let inputs: Vec<_> = [x.clone(), gradient, result].into_iter().chain(counters).collect();
        bench.check(Kernel::AttentionGradient(sizes), &inputs, x.len());
    }
}

#[test]
fn heads() {
    let mut bench = Bench::new();
    for round in 0..36 {
        let (rows, width, classes) =
            (bench.pick(&[0, 1, 19, 330]), bench.pick(&[1, 24]), bench.pick(&[1, 7, 301, 2100]));
        let (head, masked) = (
            Head {
                width,
                classes,
                own: 0..classes,
                gradients: [round % 2 == 1, round % 4 > 1],
                cap: bench.pick(&[None, Some(1.5)]),
            },
            bench.pick(&[0.0, 0.2, 1.0]),
        );
        let label = |_| {
            if bench.rng.random_bool(masked) {
                MASKED
            } else {
                bench.rng.random_range(0..classes as i64)
            }
        };
        let labels = vector(&Vec::from_iter((0..rows).map(label)));
        let dtype = [DType::F32, DType::F16, DType::BF16][round % 3];
        let held = if dtype == DType::F32 {
            bench.pick(&[DType::F32, DType::BF16, DType::F16])
        } else {
            dtype
        };
        let [x, weight] = [(rows, dtype), (classes, held)]
            .map(|(count, dtype)| bench.floats(count * width).cast(dtype));
        let (mut inputs, mut outputs) = (vec![x.clone(), weight, labels], vec![bench.floats(1)]);
        inputs.extend(head.gradients.contains(&true).then(|| vector(&[0.25f32])));
        outputs.extend(head.gradients[0].then_some(x));
        outputs.extend(head.gradients[1].then(|| bench.floats(classes * width)));
        bench.check_into(&Kernel::Head(head), &inputs, &outputs);
    }
}

#[test]
fn a_head_in_three_parts_gives_the_wholes_result() {
    let (mut bench, rows, width, classes) = (Bench::new(), 9, 6, 3500);
    for (dtype, cap) in [(DType::F32, None), (DType::F32, Some(2.0)), (DType::BF16, None)] {
        let labels = vector(&[3499, 0, MASKED, 1023, 1024, 3071, 3072, 7, 2000]);
        let [x, weight] =
            [rows, classes].map(|count| bench.between(count * width, -2.0, 2.0).cast(dtype));
        let zeros = |len| Tensor::zeros(DType::F32, &[len]);
        let (seed, tally, wide, of_weight) =
            (vector(&[0.5f32]), zeros(rows * Head::TALLY), zeros(x.len()), zeros(weight.len()));
        let (mut oracle, device) = (Bench::new(), &mut device());
        let mut run = |own, trains: bool, more: &[&Tensor], outputs: &[&Tensor]| {
            let kernel = Kernel::Head(Head { width, classes, own, gradients: [trains; 2], cap });
            let inputs =
                Vec::from_iter([&x, &weight, &labels].iter().chain(more).copied().cloned());
            let outputs = Vec::from_iter(outputs.iter().copied().cloned());
            if dtype == DType::F32 {
                oracle.check_into(&kernel, &inputs, &outputs);
            }
            launch(device, &kernel, &inputs, &outputs)
        };
        let whole = run(0..classes, true, &[&seed], &[&zeros(1), &x, &of_weight]);
        let first = run(0..1024, false, &[], &[&tally]);
        let second = run(1024..3072, false, &[&first[0]], &[&tally]);
        let last =
            run(3072..classes, true, &[&second[0], &seed], &[&zeros(1), &wide, &tally, &of_weight]);
        let back = run(1024..3072, true, &[&last[2], &seed, &last[1]], &[&wide, &last[3]]);
        let back = run(0..1024, true, &[&last[2], &seed, &back[0]], &[&x, &back[1]]);
        let tolerance = if !is_on_gpu() {
            0.0
        } else if dtype == DType::F32 {
            1e-5
        } else {
            2e-2
        };
        for (found, expected) in [&last[0], &back[0], &back[1]].into_iter().zip(&whole) {
            let mut pairs = found.to_f32().into_iter().zip(expected.to_f32());
            assert!(
                pairs.all(|(found, expected)| (found - expected).abs()
                    <= tolerance * (1.0 + expected.abs())),
                "{dtype}"
            );
        }
    }
}

#[test]
fn a_heads_many_unlikely_classes_are_not_rounded_away() {
    // The label's class comes first, and the others together hold 1e-3 of the probability.
    let (classes, logit) = (50_000, 2e-8f32.ln());
    let weight = Vec::from_iter(
        (0..classes).flat_map(|class| [if class < 2 { 0.0 } else { logit }, f32::from(class > 0)]),
    );
    let inputs = [vector(&[1.0f32, 0.0]), vector(&weight), vector(&[0i64]), vector(&[1.0f32])];
    let head = Kernel::Head(Head {
        width: 2,
        classes,
        own: 0..classes,
        gradients: [true, false],
        cap: None,
    });
    let found = launch(
        &mut Device::cpu(1).unwrap(),
        &head,
        &inputs,
        &[vector(&[0.0f32]), inputs[0].clone()],
    );
    assert!((found[0].to_f32()[0] - 2.001f32.ln()).abs() < 1e-6, "{found:?}");
    assert!((found[1].to_f32()[1] - 1.001 / 2.001).abs() < 2e-5, "{found:?}");
}
