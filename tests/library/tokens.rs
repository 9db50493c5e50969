//! Sequences of many lengths with masked labels, weights from the caller, and prediction.

use crate::support::*;
use std::cell::RefCell;
use std::ops::ControlFlow;
use sternwheel::*;

const TOKENS: usize = 11;

/// The head's input, and the table that it is tied to.
fn hidden(net: &Builder) -> (Value<'_>, Value<'_>) {
    let table = net.parameter("table", &[TOKENS, 8], Init::Normal(0.5));
    let x = net.sequence("ids", DType::I64, &[]).embedding_with(table);
    let x = x + x.linear("qkv", 24).causal_attention(2);
    (x.layer_norm("norm", 1e-5), table)
}

fn model(is_fused: bool) -> Program {
    let net = Builder::new();
    let ((x, table), next) = (hidden(&net), net.sequence("next", DType::I64, &[]));
    let loss = if is_fused {
        x.linear_cross_entropy(table, next)
    } else {
        x.linear_with(table, None).softmax_cross_entropy(next).mean()
    };
    net.finish(loss).unwrap()
}

/// Samples of these lengths, scored throughout. Each one's tokens follow from its length.
fn ragged(lengths: &[usize]) -> Batch {
    let shape = [lengths.len(), *lengths.iter().max().unwrap()];
    let column = |seed: u64, padding| {
        let row = |&len: &usize| {
            [
                labels(&[len], TOKENS as i64, seed + len as u64).as_slice(),
                &vec![padding; shape[1] - len],
            ]
            .concat()
        };
        Tensor::new(&shape, &Vec::from_iter(lengths.iter().flat_map(row))).unwrap()
    };
    Batch::new()
        .with("ids", column(0, 0))
        .with("next", column(100, Batch::MASKED))
        .with_lengths(lengths)
}

/// What SGD at rate 1 makes of each batch, from the unfused model on one sample at a time.
fn reference(steps: &[&[usize]]) -> Run {
    let mut trainer = Trainer::new(&model(false), &Optimizer::sgd(1.0), &strategy()).unwrap();
    let (mut weights, mut losses) = (trainer.weights().unwrap(), Vec::new());
    for lengths in steps {
        let (mut mean, mut loss) =
            (Vec::from_iter(weights.iter().map(|(name, tensor)| (name, zeros_like(tensor)))), 0.0);
        for &len in *lengths {
            let share = len as f32 / lengths.iter().sum::<usize>() as f32;
            trainer.set_weights(weights.clone()).unwrap();
            loss += share * trainer.step(&ragged(&[len])).unwrap().loss;
            for ((_, total), (_, own)) in mean.iter_mut().zip(trainer.weights().unwrap()) {
                total
                    .as_mut_slice::<f32>()
                    .iter_mut()
                    .zip(own.to_f32())
                    .for_each(|(total, term)| *total += share * term);
            }
        }
        weights = Weights::from_iter(mean);
        losses.push(loss);
    }
    Run { losses, norms: Vec::new(), weights }
}

fn zeros_like(tensor: &Tensor) -> Tensor {
    Tensor::zeros(DType::F32, tensor.shape())
}

#[track_caller]
fn assert_matches_reference(steps: &[&[usize]], layout: Strategy) {
    let batches = Vec::from_iter(steps.iter().map(|lengths| ragged(lengths)));
    assert_close(
        &run(&model(true), &Optimizer::sgd(1.0), &layout, &batches),
        &reference(steps),
        2e-5,
    );
}

#[test]
fn no_shape_is_cached_and_a_buffer_that_grows_loses_no_gradient() {
    for schedule in [Schedule::GPipe, Schedule::OneFOneB] {
        assert_matches_reference(
            &[&[5, 9, 3], &[12], &[2, 2, 40, 1]],
            strategy().stages(2).schedule(schedule),
        );
    }
    assert_matches_reference(&[&[5, 9, 3, 4, 1]], strategy().stages(3).microbatches(2));
}

#[test]
fn each_token_weighs_the_same_across_microbatches_and_replicas() {
    assert_matches_reference(&[&[1, 9]], strategy().microbatches(2));
    assert_matches_reference(&[&[1, 9]], strategy().replicas(2).stages(2));
}

#[test]
fn a_head_tied_across_stages_stays_tied_and_counts_once_in_the_norm() {
    let batches = Vec::from_iter((1..=20).map(|step| ragged(&[step, 3])));
    let with =
        |layout| run(&model(true), &Optimizer::adamw(0.02).clip_norm(0.3), &layout, &batches);
    let one = with(strategy());
    assert!(
        one == with(strategy().stages(3))
            && one == with(strategy().cut(["linear_cross_entropy.5"]))
    );
    let unfused =
        run(&model(false), &Optimizer::sgd(0.0).clip_norm(1.0), &strategy(), &[ragged(&[6])]);
    let fused = run(
        &model(true),
        &Optimizer::sgd(0.0).clip_norm(1.0),
        &strategy().stages(2),
        &[ragged(&[6])],
    );
    assert!((unfused.norms[0].unwrap() - fused.norms[0].unwrap()).abs() < 1e-5);
}

#[test]
fn a_microbatch_is_cut_to_its_own_longest_sample() {
    // Any padding that reached the model would spread its NaN through the weight's gradient.
    let net = Builder::new();
    let (x, table) =
        (net.sequence("x", DType::F32, &[1]), net.parameter("table", &[3, 2], Init::Normal(1.0)));
    let program = net
        .finish(
            x.linear("dense", 2).linear_cross_entropy(table, net.sequence("next", DType::I64, &[])),
        )
        .unwrap();
    let batch = Batch::new()
        .with("x", Tensor::new(&[2, 2, 1], &[1.0, f32::NAN, 2.0, 3.0]).unwrap())
        .with("next", Tensor::new(&[2, 2], &[0, Batch::MASKED, 1, 2]).unwrap());
    let is_finite = |batch| {
        run(&program, &Optimizer::sgd(1.0), &strategy(), &[batch])
            .weights
            .get("dense.weight")
            .unwrap()
            .to_f32()[0]
            .is_finite()
    };
    assert!(is_finite(batch.clone().with_lengths([1, 2])) && !is_finite(batch));
}

#[test]
fn a_batch_whose_lengths_or_labels_are_wrong_is_refused() {
    let start =
        |is_fused| Trainer::new(&model(is_fused), &Optimizer::sgd(1.0), &strategy()).unwrap();
    let stray = Tensor::new(&[1, 2], &[Batch::MASKED, -1]).unwrap();
    for (is_fused, batch, words) in [
        (true, ragged(&[2, 3]).with_lengths([3]), "2 samples, but 1 lengths"),
        (true, ragged(&[2, 3]).with_lengths([0, 3]), "the length of sample 0 is 0, outside 1 to 3"),
        (
            true,
            ragged(&[2, 3]).with_lengths([2, 2]),
            "`next` of sample 1 is not masked after its length of 2",
        ),
        (true, ragged(&[2]).with("next", stray), "`next` of sample 0 is -1"),
        (false, ragged(&[2, 3]), "`next` of sample 0 is -100"),
        (false, ragged(&[3, 3]).with_lengths([2, 3]), "a mean over every position"),
    ] {
        let error = start(is_fused).step(&batch).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn samples_may_be_gathered_by_the_caller_whose_error_ends_the_run() {
    let gather = |samples: &[usize]| {
        if samples.contains(&4) {
            Err("sample 4 is lost".into())
        } else {
            Ok(ragged(&[samples[0] + 1, samples[1] + 1]))
        }
    };
    let (data, mut tokens) = (Dataset::from_fn(6, gather).unwrap(), Vec::new());
    let mut trainer =
        Trainer::new(&model(true), &Optimizer::sgd(0.1), &strategy().stages(2)).unwrap();
    let ended = trainer.train(data.batches(2), |step| {
        tokens.push(step.tokens);
        ControlFlow::Continue(())
    });
    assert_eq!(
        (ended.unwrap_err().to_string(), tokens),
        ("sample 4 is lost".into(), vec![Some(3), Some(7)])
    );
    assert_eq!(trainer.evaluate(data.batches(2).steps(0..2)).unwrap().tokens, Some(10));
}

#[test]
fn each_stage_asks_for_its_own_weights_and_a_misfit_is_named() {
    let (asked, ones) = (RefCell::new(Vec::new()), Tensor::new(&[24], &[1.0f32; 24]).unwrap());
    let start = |wanted: &str| {
        Trainer::from_weights(
            &model(true),
            &Optimizer::sgd(1.0),
            &strategy().cut(["norm"]),
            |name| {
                asked.borrow_mut().push(name.to_owned());
                Ok((name == wanted).then(|| ones.clone()))
            },
        )
    };
    let bias = start("qkv.bias").unwrap().weights_where(|name| name == "qkv.bias").unwrap();
    assert_eq!(bias, Weights::from_iter([("qkv.bias", ones.clone())]));
    assert_eq!(
        asked.take(),
        ["table", "qkv.weight", "qkv.bias", "norm.weight", "norm.bias", "table"]
    );
    assert_eq!(
        start("norm.bias").unwrap_err().to_string(),
        "`norm.bias` has shape [24], but the model needs [8]"
    );
}

#[test]
fn a_data_set_keeps_each_samples_length() {
    let dataset = Dataset::new(ragged(&[7, 2, 5, 3])).unwrap();
    for batch in dataset.batches(3).shuffled(1).into_iter().map(Result::unwrap) {
        let rows = batch.get("next").unwrap().as_slice::<i64>().chunks(7);
        let scored = rows.map(|row| row.iter().filter(|&&label| label != Batch::MASKED).count());
        assert_eq!(batch.lengths().unwrap(), Vec::from_iter(scored));
    }
    let refusal = Dataset::new(ragged(&[7, 2]).with_lengths([7])).unwrap_err();
    assert_eq!(refusal.to_string(), "the batch has 2 samples, but 1 lengths");
}

#[test]
fn a_predictor_gives_the_logits_that_training_scores() {
    let net = Builder::new();
    let ((x, table), _unread) = (hidden(&net), net.labels("unread"));
    let shares = x.dropout(0.5).linear_with(table, None).softmax();
    let missing = Predictor::new(shares, target::device(), |_| Ok(None)).unwrap_err();
    assert!(missing.to_string().ends_with("` is missing"), "{missing}");
    let weights = run(&model(false), &Optimizer::sgd(1.0), &strategy(), &[]).weights;
    let predictor_of = |value| {
        Predictor::new(value, target::device(), |name| Ok(weights.get(name).cloned())).unwrap()
    };
    let ids = Batch::new().with("ids", labels(&[1, 2], 3, 0));
    assert_eq!(predictor_of(x.cast(DType::BF16)).predict(&ids).unwrap().dtype(), DType::F32);
    let mut predictor = predictor_of(shares);
    let refusal = predictor.predict(&Batch::new().with("idz", labels(&[1, 2], 3, 0)));
    assert_eq!(refusal.unwrap_err().to_string(), "the batch has no `ids`");
    for len in [7, 2] {
        let batch = ragged(&[len]);
        let shares = predictor.predict(&batch).unwrap();
        let rows = shares
            .as_slice::<f32>()
            .chunks(TOKENS)
            .zip(batch.get("next").unwrap().as_slice::<i64>());
        let loss = rows.map(|(row, &label)| -row[label as usize].ln()).sum::<f32>() / len as f32;
        assert!((loss - reference(&[&[len]]).losses[0]).abs() < 1e-5);
    }
    assert!(
        Predictor::new(table, target::device(), |_| Ok(None))
            .unwrap_err()
            .to_string()
            .contains("not the result of an op")
    );
}
