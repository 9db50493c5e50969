//! The library's `language` and `job` modules give what the command does.

use crate::support::*;

fn run_example(folder: &Folder, name: &str, arguments: &[&str]) -> Finished {
    let mut example = target::program(&format!("examples/{name}"));
    example.args(arguments);
    folder.start_as(example, &[], "").finish()
}

#[track_caller]
fn losses(finished: &Finished) -> Vec<f32> {
    assert_eq!((finished.status, &*finished.stderr), (0, ""), "the library printed, or failed");
    let lines = finished.stdout.lines().filter_map(|line| line.split_once(": loss "));
    lines.map(|(_, loss)| loss.parse().unwrap()).collect()
}

fn logged(folder: &Folder, job: &str) -> Vec<f32> {
    column(&folder.train(job), "step", "loss").into_iter().map(|loss| loss as f32).collect()
}

#[test]
fn lora_on_chats_saves_the_adapter_of_the_same_job() {
    let folder = Folder::with_language_models();
    let expected = logged(
        &folder,
        "job.toml model.pretrained=language/llama model.lora_rank=8 model.lora_alpha=16 train.epochs=2 \
         optimizer.kind=adamw optimizer.lr=2e-4 data.batch_size=8 data.shuffle=true output.adapter_dir=by-job",
    );
    let run =
        |to| run_example(&folder, "chat_lora", &["language/llama", "language/lines.jsonl", to]);
    assert!(expected.len() == 2 && losses(&run("by-example")) == expected);
    assert_eq!(folder.names("by-example"), folder.names("by-job"));
    for name in folder.names("by-job") {
        let [ours, theirs] =
            ["by-example", "by-job"].map(|by| folder.bytes(&format!("{by}/{name}")));
        assert!(ours == theirs, "{name}");
    }

    for (place, cause) in [("language/llama-adapter", "another model's"), ("job.toml", "job.toml")]
    {
        let refused = run(place);
        assert!(refused.status == 1 && refused.stderr.contains(cause), "{}", refused.stderr);
        assert_eq!(refused.stdout, "", "it is refused before any step");
    }
}

#[test]
fn a_job_file_gives_the_losses_and_the_weights_of_the_command() {
    let folder = Folder::new();
    let expected = logged(&folder, "job.toml parallel.stages=2 output.weights=by-command");
    let finished = run_example(&folder, "run_job", &["job.toml", "output.weights=by-example"]);
    assert!(expected.len() == 7 && losses(&finished) == expected);
    assert_eq!(folder.weights("by-example"), folder.weights("by-command"));
}

#[test]
fn a_jobs_errors_are_typed() {
    use sternwheel::Error;
    use sternwheel::job::Job;
    let folder = Folder::new();
    let job = || Job::open(folder.path("job.toml")).unwrap();
    let error = job().set("optimizer.lr=-1").unwrap().inspect().unwrap_err();
    assert!(
        matches!(&error, Error::Key { key, .. } if key == "optimizer.lr") && error.is_bad_input()
    );
    assert!(matches!(job().set("optimizer.rate=1"), Err(Error::Invalid { .. })));
    assert!(matches!(Job::open(folder.path("none.toml")), Err(Error::Read { .. })));
}

#[test]
fn an_observer_stops_a_job_and_its_checkpoint_is_kept() {
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
    struct Impatient(AtomicU64);
    impl sternwheel::job::Observer for Impatient {
        fn step(&self, step: &sternwheel::Step) {
            self.0.store(step.number, Relaxed);
        }

        fn stopped_by(&self) -> Option<&str> {
            (self.0.load(Relaxed) >= 3).then_some("boredom")
        }
    }
    let (folder, observer) = (Folder::new(), Impatient(0.into()));
    let (job, saves) = (sternwheel::job::Job::open(folder.path("job.toml")), folder.path("saves"));
    let job = job.unwrap().set("train.steps=1000").unwrap().set("parallel.device=cpu").unwrap();
    let error = job
        .set(&format!("checkpoint.dir={}", saves.display()))
        .unwrap()
        .train(&observer)
        .unwrap_err();
    assert!(matches!(error, sternwheel::Error::Unfinished { .. }), "{error}");
    assert!(error.to_string().starts_with("stopped by boredom after step"), "{error}");
    assert_eq!(sternwheel::Checkpoint::open(saves).unwrap().step(), observer.0.into_inner());
}
