//! Sparse gradients give the results of dense ones.

use crate::support::*;
use sternwheel::*;

fn ids(values: &[i64]) -> Tensor {
    Tensor::new(&[values.len()], values).unwrap()
}

/// Looks a table up on two stages and, if `is_tied`, also scores with it. Ids that pass through
/// floats cannot be found by the feeder, which makes the same gradient dense.
fn lookups(is_sparse: bool, is_tied: bool) -> Program {
    let net = Builder::new();
    let table = net.parameter("table", &[9, 4], Init::Normal(1.0));
    let (pair, label) = (net.input_of("pair", DType::I64, &[2]), net.labels("label"));
    let rows = |column: usize| {
        let ids = pair.slice(1, column..column + 1).reshape(&[]);
        (if is_sparse { ids } else { ids.cast(DType::F32).cast(DType::I64) }).embedding_with(table)
    };
    let hidden = net.on_stage(0, || rows(0).linear("mix", 4).tanh());
    let loss = net.on_stage(1, || {
        let joined = hidden * rows(1);
        (if is_tied { joined.linear_with(table, None) } else { joined.linear("head", 9) })
            .softmax_cross_entropy(label)
            .mean()
    });
    net.finish(loss).unwrap()
}

#[test]
fn every_optimizer_gives_the_result_of_the_equal_dense_gradient() {
    let batches: Vec<_> = (0..6)
        .map(|step| {
            Batch::new().with("pair", labels(&[3, 2], 9, step)).with("label", labels(&[3], 9, step))
        })
        .collect();
    let optimizers = [
        Optimizer::sgd(0.3),
        Optimizer::sgd(0.3).weight_decay(0.1),
        Optimizer::momentum(0.1, 0.9).nesterov(),
        Optimizer::adagrad(0.1).clip_norm(0.2),
        Optimizer::adagrad(0.1).initial_accumulator(0.1).weight_decay(0.1),
        Optimizer::adam(0.05),
        Optimizer::adamw(0.05).clip_norm(0.2),
    ];
    let layouts = [
        strategy().stages(1),
        strategy().replicas(2),
        strategy().replicas(4).shard_optimizer(true),
    ];
    for is_tied in [false, true] {
        let [sparse, dense] = [true, false].map(|is_sparse| lookups(is_sparse, is_tied));
        let uses_sparse = |program: &Program| {
            program.inspect(&optimizers[0], &strategy()).unwrap().to_string().contains("sparse")
        };
        assert!(uses_sparse(&sparse) && !uses_sparse(&dense));
        for (optimizer, layout) in optimizers
            .iter()
            .flat_map(|optimizer| layouts.iter().map(move |layout| (optimizer, layout)))
        {
            assert_close(
                &run(&sparse, optimizer, layout, &batches),
                &run(&dense, optimizer, layout, &batches),
                1e-6,
            );
        }
    }
}

/// The gradient of each sample's row is that sample's `x`.
fn given_gradients(rows: usize, samples: usize) -> Program {
    let net = Builder::new();
    let table = net.parameter("table", &[rows, 1], Init::Constant(0.0));
    net.finish(
        (net.labels("ids").embedding_with(table) * net.input("x", &[1])).mean() * samples as f64,
    )
    .unwrap()
}

fn table_after(
    optimizer: &Optimizer,
    layout: &Strategy,
    rows: &[i64],
    gradients: &[f32],
) -> Vec<f32> {
    let batch = Batch::new()
        .with("ids", ids(rows))
        .with("x", Tensor::new(&[rows.len(), 1], gradients).unwrap());
    run(&given_gradients(7, rows.len()), optimizer, layout, &[batch])
        .weights
        .get("table")
        .unwrap()
        .to_f32()
}

#[test]
fn rows_accumulate_over_microbatches() {
    let table = table_after(
        &Optimizer::sgd(1.0),
        &strategy().microbatches(3),
        &[2, 5, 2, 5, 5, 6],
        &[1.0, 2.0, 4.0, 8.0, 16.0, 32.0],
    );
    assert_eq!(table, [0.0, 0.0, -5.0, 0.0, 0.0, -26.0, -32.0]);
}

#[test]
fn a_repeated_row_is_summed_before_adagrad_squares_it() {
    for layout in [strategy().microbatches(1), strategy().microbatches(2), strategy().replicas(2)] {
        // 3 / (√9 + 1), where squaring first would give 3 / (√5 + 1).
        let table =
            table_after(&Optimizer::adagrad(1.0).epsilon(1.0), &layout, &[4, 4], &[1.0, 2.0]);
        assert_eq!(table, [0.0, 0.0, 0.0, 0.0, -0.75, 0.0, 0.0]);
    }
}

#[test]
fn replicas_exchange_only_the_touched_rows() {
    for layout in [strategy().replicas(2), strategy().replicas(2).shard_optimizer(true)] {
        let mut trainer =
            Trainer::new(&given_gradients(100_000, 4), &Optimizer::adagrad(0.1), &layout).unwrap();
        let step = trainer.step(
            &Batch::new().with("ids", ids(&[7, 99_999, 7, 12])).with("x", floats(&[4, 1], 0)),
        );
        assert_eq!(step.unwrap().replica_traffic, 2 * 3 * 4);
    }
}

#[test]
fn an_id_outside_the_table_names_its_sample() {
    let mut trainer =
        Trainer::new(&given_gradients(7, 2), &Optimizer::sgd(0.1), &strategy()).unwrap();
    let error = trainer
        .step(&Batch::new().with("ids", ids(&[6, 7])).with("x", floats(&[2, 1], 0)))
        .unwrap_err();
    assert_eq!(error.to_string(), "`ids` of sample 1 is 7, outside 0 to 6");

    let mut trainer =
        Trainer::new(&lookups(true, false), &Optimizer::sgd(0.1), &strategy()).unwrap();
    let pair = Tensor::new(&[2, 2], &[0i64, 1, 2, -1]).unwrap();
    let error =
        trainer.step(&Batch::new().with("pair", pair).with("label", ids(&[0, 0]))).unwrap_err();
    // The feeder cannot tell which columns of `pair` are ids, so the lookup finds this one.
    let message = error.to_string();
    assert!(message.contains("of sample 1: id -1 is outside the table"), "{message}");
}

#[test]
fn of_two_lookups_that_are_added_the_one_with_the_stray_id_is_named() {
    let net = Builder::new();
    let pair = net.input_of("pair", DType::I64, &[2]);
    let [words, places] = [0, 1].map(|column| pair.slice(1, column..column + 1).reshape(&[]));
    let rows = words.embedding("words", 9, 4) + places.embedding("places", 3, 4);
    let program = net.finish(rows.softmax_cross_entropy(net.labels("label")).mean()).unwrap();
    for (given, cause) in
        [([8, 2, 9, 2], "`words` of sample 1: id 9"), ([8, 3, 8, 2], "`places` of sample 0: id 3")]
    {
        let mut trainer = Trainer::new(&program, &Optimizer::sgd(0.1), &strategy()).unwrap();
        let pair = Tensor::new::<i64>(&[2, 2], &given).unwrap();
        let batch = Batch::new().with("pair", pair).with("label", ids(&[0, 0]));
        let message = trainer.step(&batch).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_16_bit_table_takes_sparse_updates_with_and_without_masters() {
    let gradient = Tensor::new(&[2, 1], &[1.0f32, 2.0]).unwrap();
    for (has_masters, expected) in [(true, 1.0 - 0.1 * 0.75), (false, 0.924_804_7)] {
        let table = Tensor::new(&[3, 1], &[1.0f32; 3]).unwrap().cast(DType::F16);
        let optimizer = Optimizer::adagrad(0.1).epsilon(1.0).multi_precision(has_masters);
        let mut updater = Updater::new(&optimizer, Weights::from_iter([("table", table)])).unwrap();
        updater.step(&[("table", Gradient::Rows(&[1, 1], &gradient))]).unwrap();
        assert_eq!(updater.weights().get("table").unwrap().to_f32(), [1.0, expected, 1.0]);
        assert_eq!(updater.weight("table").unwrap().to_f32(), [1.0, 0.924_804_7, 1.0]);
    }
}

#[test]
fn a_bare_gradient_that_does_not_fit_is_refused() {
    let start = Weights::from_iter([("a", floats(&[3, 2], 0)), ("frozen", floats(&[1], 0))]);
    let mut updater = Updater::new(&Optimizer::sgd(0.1).freeze(["frozen"]), start.clone()).unwrap();
    let (whole, row) = (floats(&[3, 2], 1), floats(&[1, 2], 1));
    let cases: [(&[_], _); 5] = [
        (&[], "`a` has no gradient"),
        (&[("a", Gradient::Dense(&row))], "the gradient of `a` is f32[1, 2], not floats of [3, 2]"),
        (&[("a", Gradient::Rows(&[3], &row))], "the gradient of `a` has row 3, outside 0 to 2"),
        (
            &[("a", Gradient::Dense(&whole)), ("a", Gradient::Dense(&whole))],
            "`a` has two gradients",
        ),
        (&[("frozen", Gradient::Dense(&whole))], "no weight `frozen` is being trained"),
    ];
    for (gradients, expected) in cases {
        assert_eq!(updater.step(gradients).unwrap_err().to_string(), expected);
    }
    assert_eq!(updater.weights(), start);
}
