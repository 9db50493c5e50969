//! The trainer as an embedding program uses it.

use crate::support::*;
use std::ops::ControlFlow;
use sternwheel::*;

fn trainer() -> Trainer {
    Trainer::new(&mlp(), &Optimizer::momentum(0.1, 0.9), &strategy().stages(2)).unwrap()
}

#[test]
fn a_refused_batch_names_its_fault_and_leaves_the_trainer_as_it_was() {
    let good = mlp_batch(4, 0);
    let cases = [
        (Batch::new().with("x", floats(&[4, 6], 0)), "the batch has no `label`"),
        (
            good.clone().with("y", floats(&[4], 0)),
            "the model has no input `y`; it has `x`, `label`",
        ),
        (
            good.clone().with("x", floats(&[4, 7], 0)),
            "`x` is f32[4, 7], but the model takes f32[batch, 6]",
        ),
        (
            good.clone().with("label", floats(&[4], 0)),
            "`label` is f32[4], but the model takes i64[batch]",
        ),
        (
            good.clone().with("x", floats(&[5, 6], 0)),
            "the batch axis is 4 long in `label`, but 5 in `x`",
        ),
        (
            good.clone().with("label", Tensor::new(&[4], &[0i64, 1, 3, 2]).unwrap()),
            "`label` of sample 2 is 3, outside 0 to 2",
        ),
    ];
    let (mut tried, mut fresh) = (trainer(), trainer());
    for (batch, expected) in cases {
        assert_eq!(tried.step(&batch).unwrap_err().to_string(), expected);
    }
    assert_eq!(tried.step(&good).unwrap().number, fresh.step(&good).unwrap().number);
    assert_eq!(tried.weights(), fresh.weights());
}

#[test]
fn prefetching_and_evaluating_in_between_change_nothing() {
    let (data, mut stepped, mut streamed) =
        (Dataset::new(mlp_batch(20, 0)).unwrap(), trainer(), trainer());
    let mut losses = Vec::new();
    streamed
        .train(data.batches(20).epochs(5), |step| {
            losses.push(step.loss);
            ControlFlow::Continue(())
        })
        .unwrap();
    for loss in losses {
        let [whole, uneven] = [20, 7].map(|size| stepped.evaluate(data.batches(size)).unwrap());
        let step = stepped.step(&mlp_batch(20, 0)).unwrap();
        assert_eq!((step.loss, whole.loss, uneven.samples), (loss, loss, 20));
        assert!((uneven.loss - loss).abs() < 1e-6 && uneven.metrics == step.metrics);
    }
    assert_eq!(stepped.weights(), streamed.weights());
}

#[test]
fn weights_survive_a_file_and_reach_every_stage_and_replica() {
    let (folder, mut first) = (tempfile::tempdir().unwrap(), trainer());
    first.step(&mlp_batch(8, 0)).unwrap();
    let path = folder.path().join("weights.safetensors");
    first.weights().unwrap().save(&path).unwrap();
    let mut second =
        Trainer::new(&mlp(), &Optimizer::sgd(0.1), &strategy().stages(3).replicas(2)).unwrap();
    second.step(&mlp_batch(8, 5)).unwrap();
    second.set_weights(Weights::load(&path).unwrap()).unwrap();
    assert_eq!(first.weights(), second.weights());
    assert_eq!(
        first.step(&mlp_batch(8, 1)).unwrap().loss,
        second.step(&mlp_batch(8, 1)).unwrap().loss
    );
}

#[test]
fn settings_that_cannot_be_honoured_are_refused() {
    let sgd = || Optimizer::sgd(0.1);
    let cases = [
        (Optimizer::sgd(f64::NAN), strategy(), "lr: it must be finite and at least 0, not NaN"),
        (sgd().betas(0.9, 0.9), strategy(), "betas: only adam and adamw have this setting"),
        (
            Optimizer::adam(0.1).betas(0.9, 1.0),
            strategy(),
            "betas: it must be at least 0 and below 1, not 1.0",
        ),
        (
            sgd().piecewise([(5, 0.1), (5, 0.2)]),
            strategy(),
            "boundaries: each must be greater than the one before",
        ),
        (sgd(), strategy().stages(0), "stages: it must be from 1 to 256, not 0"),
        (
            sgd(),
            strategy().stages(10),
            "stages: this model can be cut into at most 9 stages, not 10",
        ),
        (sgd(), strategy().microbatches(0), "microbatches: it must be from 1 to 4096, not 0"),
        (
            sgd(),
            strategy().cut(["c", "b"]),
            "cut: `b` is the first layer, or is not after the layer listed before it",
        ),
        (sgd(), strategy().cut(["c"]).stages(3), "cut: it makes 2 stages, but `stages` is 3"),
    ];
    for (optimizer, strategy, expected) in cases {
        assert_eq!(Trainer::new(&mlp(), &optimizer, &strategy).unwrap_err().to_string(), expected);
    }
}

#[test]
fn a_failure_in_a_stream_ends_it_with_the_step_and_the_stage() {
    let mut samples = mlp_batch(12, 0);
    samples.get_mut("x").unwrap().as_mut_slice()[9 * 6] = f32::NAN;
    let result = trainer().train(Dataset::new(samples).unwrap().batches(4).epochs(1000), |_| {
        ControlFlow::Continue(())
    });
    assert!(matches!(result, Err(Error::NonFinite { step: 3, stage: 1, .. })), "{result:?}");
}

#[test]
fn every_step_before_a_failure_is_reported() {
    let mut samples = mlp_batch(12, 0);
    samples.get_mut("x").unwrap().as_mut_slice()[6 * 6] = f32::NAN;
    let (data, layout) = (Dataset::new(samples).unwrap(), strategy().stages(2).replicas(3));
    for _ in 0..100 {
        let (mut trainer, mut reported) =
            (Trainer::new(&mlp(), &Optimizer::sgd(0.1), &layout).unwrap(), 0);
        let result = trainer.train(data.batches(6).epochs(9), |step| {
            reported = step.number;
            ControlFlow::Continue(())
        });
        assert!(
            matches!((reported, &result), (1, Err(Error::NonFinite { step: 2, .. }))),
            "{result:?}"
        );
    }
}

#[test]
fn a_label_that_only_a_kernel_can_check_is_an_error() {
    let net = Builder::new();
    let label = net.input("label", &[]).cast(DType::I64);
    let program = net.finish(
        net.input("x", &[2]).linear("fc", 3).softmax_cross_entropy(label).named("loss").mean(),
    );
    let mut trainer = Trainer::new(&program.unwrap(), &Optimizer::sgd(0.1), &strategy()).unwrap();
    let batch = Batch::new()
        .with("x", floats(&[1, 2], 0))
        .with("label", Tensor::new(&[1], &[7.0f32]).unwrap());
    let message = trainer.step(&batch).unwrap_err().to_string();
    assert_eq!(message, "step 1, stage 0: `loss` of sample 0: label 7 is not one of the 3 classes");
}
