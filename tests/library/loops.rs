//! A trainer inside the caller's own loop, threads and runtime.

use crate::support::*;
use std::ops::ControlFlow::Continue;
use sternwheel::*;

fn trainer(optimizer: &Optimizer) -> Trainer {
    Trainer::new(&mlp(), optimizer, &strategy().stages(2).microbatches(3)).unwrap()
}

fn batches(count: u64) -> impl Iterator<Item = Result<Batch>> {
    (0..count).map(|seed| Ok(mlp_batch(7, seed)))
}

fn weights_after(steps: u64) -> Weights {
    let mut trainer = trainer(&Optimizer::adam(0.1));
    batches(steps).for_each(|batch| drop(trainer.step(&batch.unwrap()).unwrap()));
    trainer.weights().unwrap()
}

#[test]
fn a_source_that_fails_or_is_refused_keeps_the_steps_before_it_and_the_trainer() {
    let mut trainer = trainer(&Optimizer::adam(0.1));
    let failing =
        batches(2).map(|batch| Ok(batch?)).chain([Err(BoxError::from("the disk is gone"))]);
    assert_eq!(
        trainer.train_on(failing, |_| Continue(())).unwrap_err().to_string(),
        "the disk is gone"
    );
    let unfit = batches(3).skip(2).chain([Ok(Batch::new())]);
    assert_eq!(
        trainer.train_on(unfit, |_| Continue(())).unwrap_err().to_string(),
        "the batch has no `x`"
    );
    let mut numbers = Vec::new();
    let note = |step: &Step| {
        numbers.push(step.number);
        Continue(())
    };
    trainer.train_on(batches(5).skip(3), note).unwrap();
    assert_eq!((numbers, trainer.weights().unwrap()), (vec![4, 5], weights_after(5)));
}

#[test]
fn a_data_set_gives_the_same_batches_to_a_loop_of_ones_own() {
    let (data, mut trainer) =
        (Dataset::new(mlp_batch(20, 0)).unwrap(), trainer(&Optimizer::sgd(0.1)));
    let batches = data.batches(8).shuffled(1);
    assert_eq!(trainer.evaluate_on(batches.clone()), trainer.evaluate(batches));
    assert_eq!(trainer.evaluate_on(self::batches(0)).unwrap().samples, 0);
    assert!(matches!(Vec::from_iter(data.batches(0))[..], [Err(Error::Setting { .. })]));
}

#[test]
fn the_callers_rates_give_the_bits_of_the_same_schedule() {
    let mut scheduled = trainer(&Optimizer::adamw(0.5).piecewise([(1, 0.02), (2, 0.1)]));
    let mut own = trainer(&Optimizer::adamw(0.1));
    for (batch, rate) in batches(3).flatten().zip([Some(0.5), Some(0.02), None]) {
        own.set_rate(rate).unwrap();
        assert!(own.set_rate(f64::NAN).is_err());
        assert_eq!(own.step(&batch).unwrap().rate, scheduled.step(&batch).unwrap().rate);
    }
    assert_eq!(own.weights(), scheduled.weights());
}

#[test]
fn any_value_is_predicted_as_on_one_device_and_training_is_not_disturbed() {
    let net = Builder::new();
    let (ids, label) =
        (net.sequence("ids", DType::I64, &[]), net.sequence("label", DType::I64, &[]));
    let hidden = ids.embedding("table", 9, 6).linear("fused", 6);
    let split = hidden.tanh().dropout(0.5).reshape(&[2, 3]).named("reshaped");
    let last = split.flatten().linear("last", 9);
    // It would refuse the masked labels that stand in for those that are left out.
    net.metric("accuracy", last.accuracy(label).mean());
    let program = net
        .finish(last.linear_cross_entropy(net.parameter("head", &[9, 9], Init::Xavier), label))
        .unwrap();

    let unlabelled = Batch::new().with("ids", labels(&[7, 4], 9, 0));
    let batch = unlabelled.clone().with("label", labels(&[7, 4], 9, 1));
    let (optimizer, base) = (Optimizer::sgd(0.5), strategy().replicas(2).microbatches(3));
    let undisturbed = run(&program, &optimizer, &base, &[batch.clone(), batch.clone()]).weights;
    for layout in [base.clone(), base.clone().stages(3), base.stages(2).schedule(Schedule::ZbV)] {
        let mut trainer = Trainer::new(&program, &optimizer, &layout).unwrap();
        trainer.step(&batch).unwrap();
        let weights = trainer.weights().unwrap();
        for (name, value) in [("fused", hidden), ("reshaped", split), ("last", last)] {
            let mut alone =
                Predictor::new(value, target::device(), |name| Ok(weights.get(name).cloned()))
                    .unwrap();
            let expected = alone.predict(&unlabelled).unwrap();
            for batch in [&unlabelled, &batch] {
                let found = trainer.predict(batch, name).unwrap();
                let mut gaps =
                    found.to_f32().into_iter().zip(expected.to_f32()).map(|(a, b)| (a - b).abs());
                assert!(found.shape() == expected.shape() && gaps.all(|gap| gap < 1e-6), "{name}");
            }
        }
        let empty = Batch::new().with("ids", labels(&[0, 4], 9, 0));
        for (batch, name, cause) in [
            (&batch, "logits", "the model has no value `logits`"),
            (&batch, "head", "`head` is not computed for each sample"),
            (&Batch::new().with("label", labels(&[7, 4], 9, 1)), "last", "the batch has no `ids`"),
            (&empty, "last", "the batch has no samples"),
        ] {
            assert!(
                trainer.predict(batch, name).unwrap_err().to_string().starts_with(cause),
                "{cause}"
            );
        }
        trainer.step(&batch).unwrap();
        assert_eq!(trainer.weights().unwrap(), undisturbed);
    }
}

#[test]
fn another_thread_cancels_an_endless_run_between_two_steps() {
    let mut trainer = trainer(&Optimizer::adam(0.1));
    let (canceller, (tell, steps)) = (trainer.canceller(), std::sync::mpsc::channel());
    let other = std::thread::spawn(move || steps.iter().nth(4).map(|()| canceller.cancel()));
    let ended = trainer.train_on(batches(u64::MAX), |_| {
        let _ = tell.send(());
        Continue(())
    });
    assert_eq!((ended, other.join().unwrap()), (Err(Error::Cancelled), Some(())));
    let done = trainer.steps();

    trainer.canceller().cancel();
    assert_eq!(trainer.step(&mlp_batch(7, done)), Err(Error::Cancelled));
    trainer.step(&mlp_batch(7, done)).unwrap();
    assert_eq!(trainer.weights().unwrap(), weights_after(done + 1));
}

#[test]
fn two_trainers_run_at_once_inside_a_tokio_application() {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(async {
        // Made, used and dropped on the runtime's own thread.
        let expected = weights_after(20);
        let tasks = [(); 2].map(|()| {
            let mut trainer = trainer(&Optimizer::adam(0.1));
            tokio::task::spawn_blocking(move || {
                trainer.train_on(batches(20), |_| Continue(())).map(|()| trainer)
            })
        });
        for task in tasks {
            assert_eq!(task.await.unwrap().unwrap().weights().unwrap(), expected);
        }
    });
}

#[test]
fn patterns_of_several_calls_add_up() {
    let adam = || Optimizer::adamw(0.1);
    assert_eq!(adam().freeze(["a"]).freeze(["b"]), adam().freeze(["a", "b"]));
    assert_eq!(adam().no_decay(["a"]).no_decay(["b"]), adam().no_decay(["a", "b"]));
}

#[test]
fn a_first_users_mistakes_are_named_in_plain_words() {
    let mut trainer = Trainer::new(&mlp(), &Optimizer::sgd(0.1), &strategy()).unwrap();
    let refusal = trainer.evaluate(Dataset::mnist_sample().1.batches(8)).unwrap_err();
    assert!(matches!(refusal, Error::Mismatch { .. }));
    assert_eq!(
        format!("{refusal:?}"),
        "`x` is f32[1000, 1, 28, 28], but the model takes f32[batch, 6]"
    );

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("new/model.safetensors");
    trainer.weights().unwrap().save(&path).unwrap();
    let refusal = trainer.load(&path).unwrap_err().to_string();
    assert!(
        refusal.ends_with(
            "checkpoints are folders; for weights, use `Weights::load` and `set_weights`"
        ),
        "{refusal}"
    );
    trainer.set_weights(Weights::load(&path).unwrap()).unwrap();
}
