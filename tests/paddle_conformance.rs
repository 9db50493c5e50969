//! Paddle's own tests of fp16 allreduce, Adagrad, multi-precision and its deprecated memory calls,
//! and the values of its optimizers and loss scaler.

#[allow(dead_code, reason = "other tests use the rest")]
mod support;

use serde_json::Value as Json;
use sternwheel::fleet::{self, DistributedStrategy, Minimized};
use sternwheel::*;
use support::*;

fn vector(values: &[f32]) -> Tensor {
    Tensor::new(&[values.len()], values).unwrap()
}

#[track_caller]
fn assert_within(tolerance: f32, found: &[f32], expected: &[f32], what: &str) {
    assert_eq!(found.len(), expected.len(), "{what}");
    for (at, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!((found - expected).abs() <= tolerance, "{what}[{at}]: {found}, not {expected}");
    }
}

fn minimize(loss: Mean, optimizer: Optimizer, fp16_allreduce: bool) -> Minimized {
    let mut strategy = DistributedStrategy::default();
    strategy.fp16_allreduce = fp16_allreduce;
    fleet::distributed_optimizer(optimizer, &strategy, &fleet::RoleMaker::from_env().unwrap())
        .minimize(loss)
        .unwrap()
}

/// The network of Paddle's fp16 allreduce test. Its biases start at zero, so after one step
/// they show any rounding of their gradients.
fn three_layers(dtype: DType, fp16_allreduce: bool) -> Minimized {
    let net = Builder::new();
    let hidden =
        net.input_of("x", dtype, &[32]).linear("fc_0", 64).tanh().linear("fc_1", 64).tanh();
    let loss = hidden.linear("fc_2", 2).softmax().cross_entropy(net.labels("y")).mean();
    minimize(loss, Optimizer::sgd(0.01), fp16_allreduce)
}

fn three_layers_batch(dtype: DType) -> Batch {
    Batch::new().with("x", floats(&[16, 32], 0).cast(dtype)).with("y", labels(&[16], 2, 0))
}

#[test]
fn fp16_allreduce_casts_each_f32_gradient_down_and_back() {
    // The test runs itself again to get Paddle's variables, since changing its own is unsafe.
    let variables = [("PADDLE_TRAINER_ID", "0"), ("PADDLE_TRAINER_ENDPOINTS", "127.0.0.1:36001")];
    if variables.iter().any(|(name, value)| std::env::var(name).as_deref() != Ok(value)) {
        let mut again = std::process::Command::new(std::env::current_exe().unwrap());
        let output = again.arg("fp16_allreduce_casts_each").envs(variables).output().unwrap();
        let stdout = String::from_utf8_lossy(&output.stdout);
        return assert!(stdout.contains("ok. 1 passed"), "{stdout}");
    }
    let casts = |dtype| {
        let job = three_layers(dtype, true);
        assert!(job.trainer().unwrap().step(&three_layers_batch(dtype)).unwrap().loss.is_finite());
        job.listing().ops().iter().filter(|op| op.kind == "cast").cloned().collect::<Vec<_>>()
    };
    let of_f32 = casts(DType::F32);
    assert_eq!(of_f32.len(), 12);
    assert!(of_f32.iter().all(|op| op.outputs[0].contains("cast_fp16")));
    assert_eq!(casts(DType::F16), []);
}

#[test]
fn a_float16_network_is_left_alone() {
    let [plain, compressed] = [false, true].map(|fp16_allreduce| {
        let mut trainer = three_layers(DType::F16, fp16_allreduce).trainer().unwrap();
        trainer.step(&three_layers_batch(DType::F16)).unwrap();
        trainer.weights().unwrap()
    });
    assert!(plain == compressed);
}

#[test]
fn the_casts_are_what_runs() {
    let batch = three_layers_batch(DType::F32);
    let [exact, rounded] = [false, true].map(|fp16_allreduce| {
        let mut trainer = three_layers(DType::F32, fp16_allreduce).trainer().unwrap();
        trainer.step(&batch).unwrap();
        trainer.weights().unwrap().get("fc_1.bias").unwrap().to_f32()
    });
    // A power of two moves no bit of a normal number, so any such scale rounds as the wire's does.
    let gradient: Vec<_> = exact.iter().map(|bias| bias / -0.01 * 4096.0).collect();
    let expected: Vec<_> =
        vector(&gradient).cast(DType::F16).to_f32().iter().map(|g| -0.01 * (g / 4096.0)).collect();
    assert!(rounded == expected && rounded != exact);

    let [whole, half] = [DType::F32, DType::F16].map(|wire| {
        let (program, layout) =
            (three_layers(DType::F32, false), strategy().replicas(2).allreduce(wire));
        Trainer::new(program.program(), &Optimizer::sgd(0.01), &layout)
            .unwrap()
            .step(&batch)
            .unwrap()
            .replica_traffic
    });
    // Each replica sends half of its 6402 gradients, and then half of the sums. Each of those four
    // messages has a 4-byte scale for each of the 6 tensors, and pads the last bias to a word.
    assert_eq!((whole, half), (2 * 6402 * 4, 2 * 6402 * 2 + 4 * (6 * 4 + 2)));
}

#[test]
fn dense_adagrad_is_its_formula() {
    for (optimizer, epsilon) in
        [(Optimizer::adagrad(0.01).epsilon(1e-8), 1e-8), (Optimizer::adagrad(0.01), 1e-6)]
    {
        let start = floats(&[123, 321], 0);
        let mut updater =
            Updater::new(&optimizer, Weights::from_iter([("p", start.clone())])).unwrap();
        let (mut weights, mut squares) = (start.to_f32(), vec![0.0f32; start.len()]);
        // The first gradient is small enough for epsilon to matter.
        for (seed, size) in [(1, 1e-6), (2, 1.0)] {
            let mut gradient = floats(&[123, 321], seed);
            gradient.as_mut_slice::<f32>().iter_mut().for_each(|g| *g *= size);
            updater.step(&[("p", Gradient::Dense(&gradient))]).unwrap();
            for ((p, h), g) in weights.iter_mut().zip(&mut squares).zip(gradient.to_f32()) {
                *h += g * g;
                *p -= 0.01 * g / (h.sqrt() + epsilon);
            }
            assert_within(2e-7, &updater.weight("p").unwrap().to_f32(), &weights, "weight");
            assert_eq!(updater.state("p")[0].to_f32(), squares);
        }
    }
}

#[test]
fn sparse_adagrad_sums_repeated_rows_first() {
    let mut values = [1.0f32; 48];
    (values[0], values[2 * 12 + 8]) = (2.0, 4.0);
    let optimizer = Optimizer::adagrad(2.0).epsilon(2.0).initial_accumulator(2.0);
    let table = Tensor::new(&[10, 12], &[5.0f32; 120]).unwrap();
    let mut updater = Updater::new(&optimizer, Weights::from_iter([("table", table)])).unwrap();
    updater
        .step(&[("table", Gradient::Rows(&[0, 4, 7, 4], &Tensor::new(&[4, 12], &values).unwrap()))])
        .unwrap();
    let (squares, weights) =
        (updater.state("table")[0].to_f32(), updater.weight("table").unwrap().to_f32());
    for at in 0..120 {
        let (gradient, expected) = match (at / 12, at % 12) {
            (0, 0) | (4, _) => (2.0, 6.0f32),
            (7, 8) => (4.0, 18.0),
            (0 | 7, _) => (1.0, 3.0),
            _ => (0.0, 2.0),
        };
        assert_eq!(squares[at], expected, "at {at}");
        assert!(
            (weights[at] - (5.0 - 2.0 * gradient / (expected.sqrt() + 2.0))).abs() < 1e-6,
            "at {at}"
        );
    }
}

/// A dense layer from 5 features to 3, with a squared error over 8 samples.
struct Regression {
    x: Tensor,
    target: Tensor,
    start: Weights,
}

impl Regression {
    fn new() -> Self {
        let start =
            Weights::from_iter([("fc.weight", floats(&[3, 5], 1)), ("fc.bias", floats(&[3], 2))]);
        Self { x: floats(&[8, 5], 3), target: floats(&[8, 3], 4), start }
    }

    fn outputs(&self, weights: &Weights) -> Vec<f32> {
        let [weight, bias] =
            ["fc.weight", "fc.bias"].map(|name| weights.get(name).unwrap().to_f32());
        let x = self.x.to_f32();
        (0..24)
            .map(|at| {
                bias[at % 3]
                    + (0..5).map(|k| x[at / 3 * 5 + k] * weight[at % 3 * 5 + k]).sum::<f32>()
            })
            .collect()
    }

    fn as_program(&self, optimizer: &Optimizer, precision: Precision, steps: usize) -> Weights {
        let net = Builder::new();
        let loss =
            net.input("x", &[5]).linear("fc", 3).squared_error(net.input("target", &[3])).mean();
        let mut trainer =
            Trainer::new(&net.finish(loss).unwrap(), optimizer, &strategy().precision(precision))
                .unwrap();
        trainer.set_weights(self.start.clone()).unwrap();
        let batch = Batch::new().with("x", self.x.clone()).with("target", self.target.clone());
        assert!((0..steps).all(|_| !trainer.step(&batch).unwrap().skipped));
        trainer.weights().unwrap()
    }

    /// With the test's own autodiff, which rounds its outputs and gradients to `f16`.
    fn on_bare_tensors(&self, optimizer: &Optimizer, steps: usize) -> Weights {
        let narrow = self.start.iter().map(|(name, tensor)| (name, tensor.cast(DType::F16)));
        let mut updater = Updater::new(optimizer, narrow.collect()).unwrap();
        for _ in 0..steps {
            let weights = self
                .start
                .iter()
                .map(|(name, _)| (name, updater.weight(name).unwrap().clone()))
                .collect();
            let (outputs, x) =
                (vector(&self.outputs(&weights)).cast(DType::F16).to_f32(), self.x.to_f32());
            let slope = |at: usize| {
                updater.loss_scale() * 2.0 * (outputs[at] - self.target.to_f32()[at]) / 24.0
            };
            let weight: Vec<f32> = (0..15)
                .map(|at| (0..8).map(|n| slope(n * 3 + at / 5) * x[n * 5 + at % 5]).sum())
                .collect();
            let bias: Vec<f32> = (0..3).map(|at| (0..8).map(|n| slope(n * 3 + at)).sum()).collect();
            let [weight, bias] =
                [Tensor::new(&[3, 5], &weight).unwrap(), vector(&bias)].map(|g| g.cast(DType::F16));
            let gradients =
                [("fc.weight", Gradient::Dense(&weight)), ("fc.bias", Gradient::Dense(&bias))];
            assert!(!updater.step(&gradients).unwrap().skipped);
        }
        updater.weights()
    }
}

fn flat(weights: &Weights) -> Vec<f32> {
    weights.iter().flat_map(|(_, tensor)| tensor.to_f32()).collect()
}

fn change(from: &Weights, to: &Weights) -> Vec<f32> {
    flat(to).iter().zip(flat(from)).map(|(to, from)| to - from).collect()
}

fn relative_gap(found: &[f32], expected: &[f32]) -> f32 {
    let gap: f32 =
        found.iter().zip(expected).map(|(found, expected)| (found - expected).powi(2)).sum();
    (gap / expected.iter().map(|x| x * x).sum::<f32>()).sqrt()
}

fn through_f16(weights: &Weights) -> Weights {
    weights.iter().map(|(name, tensor)| (name, tensor.cast(DType::F16).cast(DType::F32))).collect()
}

#[test]
fn multi_precision_adagrad_follows_the_f32_run() {
    let case = Regression::new();
    for (scale, rate) in
        [1024.0, 128.0].into_iter().flat_map(|scale| [0.5, 0.1, 0.001].map(|rate| (scale, rate)))
    {
        let expected = case.as_program(&Optimizer::adagrad(rate), Precision::F32, 5);
        let optimizer = Optimizer::adagrad(rate).loss_scaling(LossScaling::new(scale));
        let runs = [
            (case.start.clone(), case.as_program(&optimizer, Precision::F16, 5)),
            (through_f16(&case.start), case.on_bare_tensors(&optimizer, 5)),
        ];
        for (start, found) in runs {
            assert_ne!(found, expected);
            assert_within(0.1, &flat(&found), &flat(&expected), "weights");
            assert_within(
                0.1,
                &case.outputs(&through_f16(&found)),
                &case.outputs(&expected),
                "outputs",
            );
            let gap = relative_gap(&change(&start, &found), &change(&case.start, &expected));
            assert!(gap < 0.02, "the changes differ by {gap} at rate {rate} and scale {scale}");
        }
    }
}

#[test]
fn updates_too_small_for_f16_need_masters() {
    // Between 2 and 4 an f16 moves in steps of 0.002, and these updates are at most 0.0005.
    let start = Weights::from_iter([
        ("fc.weight", Tensor::new(&[3, 5], &[3.0f32; 15]).unwrap()),
        ("fc.bias", vector(&[3.0; 3])),
    ]);
    let case = Regression { start, ..Regression::new() };
    let expected =
        change(&case.start, &case.as_program(&Optimizer::adagrad(5e-4), Precision::F32, 100));
    for has_masters in [true, false] {
        let optimizer = Optimizer::adagrad(5e-4)
            .loss_scaling(LossScaling::new(128.0))
            .multi_precision(has_masters);
        for found in [
            case.as_program(&optimizer, Precision::F16, 100),
            case.on_bare_tensors(&optimizer, 100),
        ] {
            assert_eq!(through_f16(&found) != case.start, has_masters);
            assert!(!has_masters || relative_gap(&change(&case.start, &found), &expected) < 0.02);
        }
    }
}

/// Counts warnings.
struct Warnings(std::sync::Arc<std::sync::atomic::AtomicUsize>);

impl tracing::Subscriber for Warnings {
    fn enabled(&self, metadata: &tracing::Metadata) -> bool {
        *metadata.level() == tracing::Level::WARN
    }
    fn event(&self, _: &tracing::Event) {
        self.0.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
    }
    fn new_span(&self, _: &tracing::span::Attributes) -> tracing::Id {
        tracing::Id::from_u64(1)
    }
    fn record(&self, _: &tracing::Id, _: &tracing::span::Record) {}
    fn record_follows_from(&self, _: &tracing::Id, _: &tracing::Id) {}
    fn enter(&self, _: &tracing::Id) {}
    fn exit(&self, _: &tracing::Id) {}
}

#[test]
#[allow(deprecated, reason = "they are what is tested")]
fn the_deprecated_memory_calls_warn_and_change_nothing() {
    let simple_fc_net = || {
        let (net, layer) = (Builder::new(), Linear::new(100).bias(Some(Init::Constant(1.0))));
        let hidden =
            net.input("image", &[784]).linear("fc_0", layer).relu().linear("fc_1", layer).relu();
        let loss = hidden.linear("fc_2", 10).softmax().cross_entropy(net.labels("label")).mean();
        minimize(loss, Optimizer::adam(0.001), false)
    };
    let listing =
        |job: &Minimized| job.program().inspect(&Optimizer::adam(0.001), &Strategy::new()).unwrap();
    for call in [fleet::memory_optimize, fleet::release_memory] {
        let (job, count) = (simple_fc_net(), std::sync::Arc::default());
        tracing::subscriber::with_default(Warnings(std::sync::Arc::clone(&count)), || {
            call(job.program())
        });
        assert_eq!(count.load(std::sync::atomic::Ordering::Relaxed), 1);
        assert_eq!(&listing(&job), simple_fc_net().listing());
        assert_eq!(listing(&job).ops().iter().filter(|op| op.kind == "adam").count(), 6);
    }
}

fn reference() -> Json {
    serde_json::from_str(include_str!("data/optimizers.json")).unwrap()
}

fn list(json: &Json) -> impl Iterator<Item = &Json> {
    json.as_array().unwrap().iter()
}

fn numbers(json: &Json) -> Vec<f32> {
    list(json).map(|x| x.as_f64().unwrap() as f32).collect()
}

/// Only the settings that Paddle was given are passed, so the defaults are tested too.
fn optimizer(settings: &Json) -> Optimizer {
    let number = |key: &str| settings[key].as_f64();
    let rate =
        number("learning_rate").or(settings["piecewise"]["values"][0].as_f64()).unwrap_or(0.001);
    let mut optimizer = match settings["type"].as_str().unwrap() {
        "SGD" => Optimizer::sgd(rate),
        "Momentum" => Optimizer::momentum(rate, number("momentum").unwrap()),
        "Adagrad" => Optimizer::adagrad(rate),
        "Adam" => Optimizer::adam(rate),
        "AdamW" => Optimizer::adamw(rate),
        other => panic!("no optimizer {other}"),
    };
    for (key, value) in settings.as_object().unwrap() {
        optimizer = match (key.as_str(), value.as_f64().unwrap_or(f64::NAN)) {
            ("type" | "learning_rate" | "momentum" | "beta2", _) => optimizer,
            ("use_nesterov", _) => optimizer.nesterov(),
            ("beta1", first) => optimizer.betas(first, number("beta2").unwrap()),
            ("epsilon", epsilon) => optimizer.epsilon(epsilon),
            ("initial_accumulator_value", initial) => optimizer.initial_accumulator(initial),
            ("l2_decay" | "weight_decay", decay) => optimizer.weight_decay(decay),
            ("clip_global_norm", limit) => optimizer.clip_norm(limit),
            ("piecewise", _) => {
                let rates = list(&value["values"]).skip(1).map(|rate| rate.as_f64().unwrap());
                optimizer.piecewise(
                    list(&value["boundaries"]).map(|step| step.as_u64().unwrap()).zip(rates),
                )
            }
            (other, _) => panic!("no setting {other}"),
        };
    }
    optimizer
}

fn assert_weight_and_state(updater: &Updater, name: &str, expected: &Json, case: &str) {
    assert_within(
        1e-5,
        &updater.weight(name).unwrap().to_f32(),
        &numbers(&expected["param"]),
        case,
    );
    let state: Vec<_> = ["velocity", "moment", "moment1", "moment2"]
        .iter()
        .filter_map(|key| expected.get(key))
        .collect();
    assert_eq!(updater.state(name).len(), state.len());
    for (found, expected) in updater.state(name).iter().zip(state) {
        assert_within(1e-5, &found.to_f32(), &numbers(expected), case);
    }
}

#[test]
fn every_dense_case_matches_in_weights_and_state() {
    let dense = &reference()["dense"];
    assert_eq!(dense["cases"].as_object().unwrap().len(), 20);
    for (case, expected) in dense["cases"].as_object().unwrap() {
        let start = ["w", "b"].map(|name| (name, vector(&numbers(&dense["initial"][name]))));
        let mut updater =
            Updater::new(&optimizer(&expected["optimizer"]), Weights::from_iter(start)).unwrap();
        for (gradients, after) in list(&dense["grads"]).zip(list(&expected["steps"])) {
            let [w, b] = ["w", "b"].map(|name| vector(&numbers(&gradients[name])));
            let update =
                updater.step(&[("w", Gradient::Dense(&w)), ("b", Gradient::Dense(&b))]).unwrap();
            assert_eq!(Some(update.rate), after["learning_rate"].as_f64());
            ["w", "b"]
                .iter()
                .for_each(|name| assert_weight_and_state(&updater, name, &after[name], case));
        }
    }
}

#[test]
fn every_sparse_case_matches_on_bare_tensors_and_through_a_pipeline() {
    let sparse = &reference()["sparse"];
    assert_eq!(sparse.as_object().unwrap().len(), 5);
    for (case, expected) in sparse.as_object().unwrap() {
        let shape: Vec<_> =
            numbers(&expected["shape"]).into_iter().map(|len| len as usize).collect();
        let start = Weights::from_iter([(
            "t.weight",
            Tensor::new(&shape, &numbers(&expected["initial"])).unwrap(),
        )]);
        let optimizer = optimizer(&expected["optimizer"]);
        let mut updater = Updater::new(&optimizer, start.clone()).unwrap();
        // The mean of rows times x has the gradient x / count.
        let net = Builder::new();
        let loss = (net.labels("ids").embedding("t", shape[0], shape[1])
            * net.input("x", &shape[1..]))
        .mean();
        let layout = strategy().stages(2).replicas(2).shard_optimizer(true);
        let mut trainer = Trainer::new(&net.finish(loss).unwrap(), &optimizer, &layout).unwrap();
        trainer.set_weights(start).unwrap();
        for (gradient, after) in list(&expected["grads"]).zip(list(&expected["steps"])) {
            let ids: Vec<_> = list(&gradient["rows"]).map(|row| row.as_i64().unwrap()).collect();
            let mut values =
                Tensor::new(&[ids.len(), shape[1]], &numbers(&gradient["values"])).unwrap();
            updater.step(&[("t.weight", Gradient::Rows(&ids, &values))]).unwrap();
            assert_weight_and_state(&updater, "t.weight", after, case);

            let count = values.len() as f32;
            values.as_mut_slice::<f32>().iter_mut().for_each(|x| *x *= count);
            trainer
                .step(
                    &Batch::new()
                        .with("ids", Tensor::new(&[ids.len()], &ids).unwrap())
                        .with("x", values),
                )
                .unwrap();
            assert_within(
                1e-5,
                &flat(&trainer.weights().unwrap()),
                &numbers(&after["param"]),
                case,
            );
        }
    }
}

#[test]
fn loss_scales_follow_both_of_paddles_scalers() {
    let cases = &reference()["loss_scale"];
    assert_eq!(cases.as_object().unwrap().len(), 3);
    for (case, expected) in cases.as_object().unwrap() {
        let number = |key: &str| expected["settings"][key].as_f64().unwrap() as f32;
        let floored = LossScaling::new(number("init_loss_scaling"))
            .growth(number("incr_ratio"), number("incr_every_n_steps") as u32)
            .backoff(number("decr_ratio"), number("decr_every_n_nan_or_inf") as u32);
        for (scaler, scaling) in
            [("static", floored), ("dygraph", floored.minimum(f32::MIN_POSITIVE))]
        {
            let start = Weights::from_iter([("w", vector(&[0.0]))]);
            let mut updater =
                Updater::new(&Optimizer::sgd(1.0).loss_scaling(scaling), start).unwrap();
            let mut taken = 0.0;
            for (overflow, after) in
                numbers(&expected["overflow"]).into_iter().zip(numbers(&expected[scaler]))
            {
                let gradient =
                    vector(&[if overflow == 1.0 { f32::INFINITY } else { updater.loss_scale() }]);
                assert_eq!(
                    updater.step(&[("w", Gradient::Dense(&gradient))]).unwrap().skipped,
                    overflow == 1.0
                );
                assert_eq!(updater.loss_scale(), after, "{case}, {scaler}");
                taken += 1.0 - overflow;
                assert_within(1e-5, &flat(&updater.weights()), &[-taken], case);
            }
        }
    }
}
