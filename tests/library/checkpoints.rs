//! Saving and loading from a program's own loop.

use crate::support::target;
use sternwheel::{
    Batch, Builder, Checkpoint, Checkpoints, Error, Optimizer, Strategy, Tensor, Trainer,
};

fn trainer(stages: usize) -> Trainer {
    let net = Builder::new();
    let logits = net
        .input("x", &[2])
        .linear("first", 5)
        .tanh()
        .linear("second", 3)
        .tanh()
        .linear("third", 2);
    let program = net.finish(logits.softmax_cross_entropy(net.labels("label")).mean()).unwrap();
    Trainer::new(
        &program,
        &Optimizer::adam(0.05),
        &Strategy::new().stages(stages).device(target::device()),
    )
    .unwrap()
}

fn losses(trainer: &mut Trainer, steps: usize) -> Vec<f32> {
    let x = Tensor::new(&[4, 2], &[0.0f32, 0.0, 0.0, 1.0, 1.0, 0.0, 1.0, 1.0]).unwrap();
    let batch =
        Batch::new().with("x", x).with("label", Tensor::new(&[4], &[0i64, 1, 1, 0]).unwrap());
    (0..steps).map(|_| trainer.step(&batch).unwrap().loss).collect()
}

#[test]
fn a_save_holds_its_own_step_while_training_goes_on_and_a_load_goes_back_to_it() {
    let (folder, mut first) = (tempfile::tempdir().unwrap(), trainer(2));
    let checkpoints = Checkpoints::new(folder.path()).attach("place.txt", "line 12");
    losses(&mut first, 5);
    let weights = first.weights().unwrap();
    first.save(&checkpoints).unwrap();
    let expected = losses(&mut first, 5);
    let saved = first.finish_saving().unwrap().unwrap();
    assert_eq!((saved.step, first.finish_saving()), (5, Ok(None)));
    assert!(Checkpoint::open(&saved.path).unwrap().weights().unwrap() == weights);
    for trainer in [&mut first, &mut trainer(3)] {
        let loaded = trainer.load(folder.path()).unwrap();
        assert_eq!(
            (trainer.steps(), loaded.attachment("place.txt")),
            (5, Ok(Some(b"line 12".into())))
        );
        assert_eq!(losses(trainer, 5), expected);
    }
}

#[test]
fn a_refused_save_or_load_leaves_the_trainer_and_the_folder_as_they_were() {
    let (folder, mut first, mut second) = (tempfile::tempdir().unwrap(), trainer(1), trainer(1));
    let checkpoints = Checkpoints::new(folder.path()).fact("data", "xor");
    let refusal = |result: Result<(), Error>| result.unwrap_err().to_string();
    let expected = losses(&mut first, 2);
    first.save(&checkpoints).unwrap();
    assert!(refusal(second.save(&checkpoints)).ends_with("another job is using this folder"));
    // It waits for its save.
    drop(first);
    assert!(refusal(second.save(&checkpoints)).ends_with("has not resumed from"));
    assert!(
        refusal(second.resume(&checkpoints.clone().fact("data", "and")).map(drop))
            .ends_with("`data` xor, but here that is and")
    );
    assert!(refusal(second.save(&checkpoints.clone().keep(0))).starts_with("keep"));
    assert!(matches!(second.load(folder.path().join("absent")), Err(Error::Read { .. })));
    assert_eq!(losses(&mut second, 2), expected);

    assert_eq!(second.resume(&checkpoints).unwrap().unwrap().step(), 2);
    assert!(
        refusal(second.save(&checkpoints.clone().attach("../up", "")))
            .contains("an attachment's name")
    );
    // Nothing has changed, so there is nothing to write. After new weights there is, but no place for it.
    assert_eq!(second.save(&checkpoints).and_then(|()| second.finish_saving()), Ok(None));
    second.set_weights(trainer(1).weights().unwrap()).unwrap();
    assert!(
        refusal(second.save(&checkpoints).and_then(|()| second.finish_saving().map(drop)))
            .ends_with("it exists already")
    );
    assert_eq!(folder.path().read_dir().unwrap().count(), 2);
    // Nor is there while the save before is still being written.
    losses(&mut second, 1);
    second.save(&checkpoints).unwrap();
    second.set_weights(trainer(1).weights().unwrap()).unwrap();
    assert!(second.save(&checkpoints).and_then(|()| second.finish_saving()).is_err());
}
