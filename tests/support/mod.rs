//! Small models, batches and comparisons.

pub mod target;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use std::time::Duration;
use sternwheel::*;

/// Every test's deadline: a hang becomes an error.
pub fn strategy() -> Strategy {
    Strategy::new().device(target::device()).threads(1).stall_timeout(Duration::from_secs(60))
}

pub const GIB: f64 = (1 << 30) as f64;

/// Each named schedule, and the sections that it has on a stage.
pub const SCHEDULES: [(Schedule, usize); 6] = [
    (Schedule::GPipe, 1),
    (Schedule::OneFOneB, 1),
    (Schedule::ZbH1, 1),
    (Schedule::Interleaved, 2),
    (Schedule::ZbV, 2),
    (Schedule::DualPipeV, 2),
];

/// Has the planner time nothing, so that it always finds the same.
pub fn on_paper(strategy: Strategy) -> Strategy {
    strategy.device_rates(0.1, 20.0).link_rate(10.0)
}

/// Residual blocks of two dense layers each, between a first layer and a last that share a weight.
pub fn tower(blocks: usize, width: usize) -> Program {
    let net = Builder::new();
    let tied = net.parameter("tied", &[width, width], Init::Xavier);
    let first = net.input("x", &[width]).linear_with(tied, None);
    let top = (0..blocks).fold(first, |x, at| {
        net.block(|| {
            x + x.linear(&format!("in{at}"), 2 * width).tanh().linear(&format!("out{at}"), width)
                * 0.3
        })
    });
    let logits = (top + first).linear_with(tied, None);
    net.finish(logits.softmax_cross_entropy(net.labels("label")).mean()).unwrap()
}

pub fn tower_batch(samples: usize, width: usize) -> Batch {
    let seed = samples as u64;
    Batch::new()
        .with("x", floats(&[samples, width], seed))
        .with("label", labels(&[samples], 3, seed))
}

/// The events of a trainer's trace.
pub fn traced(trainer: &Trainer) -> Vec<serde_json::Value> {
    let mut json = Vec::new();
    trainer.trace().write_perfetto(&mut json).unwrap();
    serde_json::from_slice::<serde_json::Value>(&json).unwrap()["traceEvents"]
        .as_array()
        .unwrap()
        .clone()
}

pub fn floats(shape: &[usize], seed: u64) -> Tensor {
    let (mut rng, mut tensor) = (ChaCha8Rng::seed_from_u64(seed), Tensor::zeros(DType::F32, shape));
    tensor.as_mut_slice().fill_with(|| rng.random_range(-1.0f32..1.0));
    tensor
}

pub fn labels(shape: &[usize], classes: i64, seed: u64) -> Tensor {
    let (mut rng, mut tensor) =
        (ChaCha8Rng::seed_from_u64(!seed), Tensor::zeros(DType::I64, shape));
    tensor.as_mut_slice().fill_with(|| rng.random_range(0..classes));
    tensor
}

/// Four dense layers, from 6 features to 3 classes.
pub fn mlp() -> Program {
    let net = Builder::new();
    let (x, label) = (net.input("x", &[6]), net.labels("label"));
    let logits = x.linear("a", 9).tanh().linear("b", 9).tanh().linear("c", 9).tanh().linear("d", 3);
    net.metric("accuracy", logits.accuracy(label).mean());
    net.finish(logits.softmax_cross_entropy(label).mean()).unwrap()
}

pub fn mlp_batch(samples: usize, seed: u64) -> Batch {
    Batch::new().with("x", floats(&[samples, 6], seed)).with("label", labels(&[samples], 3, seed))
}

/// What a run leaves behind, all of which the layout must not change.
#[derive(Debug, PartialEq)]
pub struct Run {
    pub losses: Vec<f32>,
    pub norms: Vec<Option<f64>>,
    pub weights: Weights,
}

pub fn run(
    program: &Program,
    optimizer: &Optimizer,
    strategy: &Strategy,
    batches: &[Batch],
) -> Run {
    let mut trainer = Trainer::new(program, optimizer, strategy).unwrap();
    let steps = batches.iter().map(|batch| trainer.step(batch).unwrap());
    let (losses, norms) = steps.map(|step| (step.loss, step.gradient_norm)).unzip();
    Run { losses, norms, weights: trainer.weights().unwrap() }
}

#[track_caller]
pub fn assert_close(found: &Run, expected: &Run, tolerance: f32) {
    let compare = |name: &str, found: &[f32], expected: &[f32]| {
        assert_eq!(found.len(), expected.len());
        for (found, expected) in found.iter().zip(expected) {
            assert!((found - expected).abs() <= tolerance, "{name}: {found}, not {expected}");
        }
    };
    compare("loss", &found.losses, &expected.losses);
    for (name, tensor) in expected.weights.iter() {
        compare(name, &found.weights.get(name).unwrap().to_f32(), &tensor.to_f32());
    }
}

/// Holds the loss and gradients to those in a file of `tests/data`, which also has the weights and inputs.
pub fn assert_reference_gradients(
    program: &Program,
    file: &str,
    batch: impl Fn(&dyn Fn(&str) -> Tensor) -> Batch,
) {
    let stored = Weights::load(target::root().join("tests/data").join(file)).unwrap();
    let get = |name: &str| stored.get(name).unwrap().clone();
    let start = stored
        .iter()
        .filter_map(|(name, tensor)| Some((name.strip_prefix("weight/")?, tensor.clone())));
    let start = Weights::from_iter(start);
    for (stages, precision, tolerance) in [
        (1, Precision::F32, 2e-6),
        (4, Precision::F32, 2e-6),
        (2, Precision::F16, 5e-3),
        (2, Precision::BF16Mixed, 4e-2),
    ] {
        let layout = strategy().stages(stages).microbatches(2).precision(precision);
        let mut trainer =
            Trainer::new(program, &Optimizer::sgd(1.0).loss_scaling(None), &layout).unwrap();
        trainer.set_weights(start.clone()).unwrap();
        let loss = trainer.step(&batch(&get)).unwrap().loss;
        assert!(
            (loss - get("loss").to_f32()[0]).abs() < tolerance,
            "{file}, {precision:?}: {loss}"
        );
        for (name, after) in trainer.weights().unwrap().iter() {
            let [before, gradient] =
                ["weight", "gradient"].map(|part| get(&format!("{part}/{name}")).to_f32());
            for ((before, after), expected) in before.iter().zip(after.to_f32()).zip(gradient) {
                let found = before - after;
                assert!(
                    (found - expected).abs() < tolerance,
                    "{precision:?}, {name}: {found}, not {expected}"
                );
            }
        }
    }
}
