//! Compressed allreduce, sharding and loss scaling.

use crate::support::*;
use sternwheel::*;

/// Gives each replica one of `gradients` to hold. Returns their sum as the update saw it.
fn reduce(wire: DType, gradients: &[Vec<f32>]) -> (Vec<f32>, Step) {
    let (replicas, len, net) = (gradients.len(), gradients[0].len(), Builder::new());
    let loss = (net.input("x", &[len]) * net.parameter("w", &[len], Init::Constant(0.0))).mean();
    let program = net.finish(loss * (replicas * len) as f64).unwrap();
    let layout = strategy().replicas(replicas).allreduce(wire);
    let mut trainer = Trainer::new(&program, &Optimizer::sgd(1.0), &layout).unwrap();
    let batch = |x: &[f32]| Batch::new().with("x", Tensor::new(&[replicas, len], x).unwrap());
    let step = trainer.step(&batch(&gradients.concat())).unwrap();
    // Each replica scores one sample, so a probe in that sample reads that replica's weights.
    let probes = (0..replicas).map(|replica| {
        let mut x = vec![0.0; replicas * len];
        x[replica * len..][..len].copy_from_slice(floats(&[len], 99).as_slice());
        trainer.evaluate(Dataset::new(batch(&x)).unwrap().batches(replicas)).unwrap().loss
    });
    let probes: Vec<_> = probes.collect();
    assert!(probes.iter().all(|&probe| probe == probes[0]), "the replicas differ: {probes:?}");
    (trainer.weights().unwrap().get("w").unwrap().to_f32().iter().map(|w| -w).collect(), step)
}

#[test]
fn the_compressed_mean_is_close_at_any_magnitude_and_the_traffic_stays_bounded() {
    let norm = |values: &mut dyn Iterator<Item = f64>| values.map(|x| x * x).sum::<f64>().sqrt();
    for (exponent, replicas) in (-12..=12).zip((2..=8).cycle()) {
        let gradient = |seed| {
            floats(&[1001], seed).to_f32().iter().map(|x| x * 10f32.powi(exponent)).collect()
        };
        let gradients: Vec<Vec<f32>> = (0..replicas).map(gradient).collect();
        let exact =
            |at: usize| gradients.iter().map(|gradient| f64::from(gradient[at])).sum::<f64>();
        for (wire, tolerance) in [(DType::F32, 1e-6), (DType::F16, 1e-3), (DType::BF16, 5e-3)] {
            let (sum, step) = reduce(wire, &gradients);
            let error =
                norm(&mut sum.iter().enumerate().map(|(at, &found)| f64::from(found) - exact(at)));
            assert!(
                error < tolerance * norm(&mut (0..1001).map(exact)),
                "{wire}, 1e{exponent}, {replicas}"
            );
            assert!(step.replica_traffic / replicas < 2 * 1001 * wire.size() as u64);
        }
    }
}

#[test]
fn many_replicas_leave_small_parameters_to_a_few_and_find_the_same_update() {
    let net = Builder::new();
    // 16 of the 20 replicas have a piece of each bias, 17 of the first weight, and all of the second.
    let logits =
        net.input("x", &[70]).linear("a", 256).tanh().linear("b", 1100).tanh().linear("c", 3);
    let program = net.finish(logits.softmax_cross_entropy(net.labels("label")).mean()).unwrap();
    let labels = Vec::from_iter((0..40).map(|at| at % 3i64));
    let batch = Batch::new()
        .with("x", floats(&[40, 70], 1))
        .with("label", Tensor::new(&[40], &labels).unwrap());
    let train = |layout: Strategy| {
        let optimizer = Optimizer::momentum(0.1, 0.9).clip_norm(0.1);
        let mut trainer =
            Trainer::new(&program, &optimizer, &layout.threads(1).microbatches(1)).unwrap();
        (0..3).for_each(|_| drop(trainer.step(&batch).unwrap()));
        trainer.weights().unwrap()
    };
    let (alone, many) = (train(strategy()), strategy().replicas(20));
    for ((name, expected), (_, found)) in alone.iter().zip(train(many.clone()).iter()) {
        let gaps = expected
            .to_f32()
            .into_iter()
            .zip(found.to_f32())
            .map(|(one, other)| (one - other).abs());
        assert!(gaps.fold(0.0, f32::max) < 1e-6, "{name}");
    }
    let many = many.fp16_allreduce();
    assert!(train(many.clone()) == train(many.shard_optimizer(true)));
}

#[test]
fn f16_neither_overflows_nor_flushes_to_zero() {
    assert_eq!(reduce(DType::F16, &vec![vec![30000.0; 5]; 4]).0, [4.0 * 30000.0; 5]);
    assert!(
        reduce(DType::F16, &vec![vec![1e-7; 5]; 8])
            .0
            .iter()
            .all(|sum| (sum / 8e-7 - 1.0).abs() < 1e-3)
    );
}

#[test]
fn the_sum_over_replicas_is_taken_in_f32() {
    // In f16, 2048 + 1 is 2048, and the ones would be lost one by one.
    let gradients = [2048.0, 1.0, 1.0, 1.0, 1.0].map(|gradient| vec![gradient]);
    assert_eq!(reduce(DType::F16, &gradients).0, [2052.0]);
}

/// `a` is on stage 0 and `b` on stage 1. A huge `x` overflows the gradient of `a` alone.
fn overflowing() -> (Program, impl Fn(f32) -> Batch) {
    let net = Builder::new();
    let early =
        net.on_stage(0, || net.input("x", &[]) * net.parameter("a", &[], Init::Constant(0.0)));
    let late = net
        .on_stage(1, || early + net.input("y", &[]) * net.parameter("b", &[], Init::Constant(1.0)));
    let batch = |last: f32| {
        Batch::new().with("x", Tensor::new(&[2], &[1.0, last]).unwrap()).with("y", floats(&[2], 0))
    };
    (net.finish(late.mean()).unwrap(), batch)
}

#[test]
fn an_overflow_on_one_stage_of_one_replica_skips_the_step_everywhere() {
    let (program, batch) = overflowing();
    let optimizer = Optimizer::adam(0.1).loss_scaling(LossScaling::new(1024.0));
    for is_sharded in [false, true] {
        let layout = strategy().replicas(2).fp16_allreduce().shard_optimizer(is_sharded);
        let mut trainer = Trainer::new(&program, &optimizer, &layout).unwrap();
        let steps = [2.0, 3e38, 3.0, 5.0].map(|last| trainer.step(&batch(last)).unwrap());
        let expected = [(false, 1024.0), (true, 1024.0), (false, 512.0), (false, 512.0)];
        assert_eq!(steps.each_ref().map(|step| (step.skipped, step.loss_scale.unwrap())), expected);
        // Adam's moments and its count show in the later weights.
        let unbroken = run(&program, &optimizer, &layout, &[2.0, 3.0, 5.0].map(&batch));
        assert_eq!(
            (trainer.weights().unwrap(), steps[3].loss),
            (unbroken.weights, unbroken.losses[2])
        );
    }
}

#[test]
fn endless_skipping_ends_with_the_stage_named() {
    let (program, batch) = overflowing();
    let optimizer = Optimizer::sgd(0.1).loss_scaling(LossScaling::new(8.0));
    let mut trainer = Trainer::new(&program, &optimizer, &strategy()).unwrap();
    let error = (0..100).find_map(|_| trainer.step(&batch(f32::INFINITY)).err()).unwrap();
    let expected = "step 13, stage 0: after 10 skipped steps at the lowest loss scale, 1, the gradient of `a` is not finite";
    assert_eq!(error.to_string(), expected);
}

#[test]
fn clipping_sees_the_unscaled_gradient() {
    let (plain, batches) =
        (Optimizer::sgd(0.3).clip_norm(0.05), [mlp_batch(9, 0), mlp_batch(9, 1)]);
    let scaled = plain.clone().loss_scaling(LossScaling::new(4096.0));
    let layout = strategy().stages(2).replicas(2).fp16_allreduce();
    assert_eq!(run(&mlp(), &scaled, &layout, &batches), run(&mlp(), &plain, &layout, &batches));
}
