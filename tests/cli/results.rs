//! What becomes of the files that are where a job saves.

use crate::cluster::start_ranks;
use crate::support::*;

const IN_PLACE: &str = "train job.toml model.weights=own output.weights=own";

#[test]
fn another_jobs_result_is_kept_and_the_same_jobs_is_not_kept_twice() {
    let folder = Folder::with_language_models();
    let job = "train job.toml model.lora_rank=2 output.weights=out/all output.model_dir=tuned output.adapter_dir=adapter";
    let files = ["out/all", "tuned/model.safetensors", "adapter/adapter_model.safetensors"];
    folder.succeed(job);
    folder.write("tuned/notes.txt", "mine");
    let (first, names) = (files.map(|name| folder.bytes(name)), folder.names("tuned"));
    folder.succeed(&format!("{job} parallel.stages=2"));
    assert_eq!((folder.names("out"), folder.names("tuned")), (vec!["all".into()], names));

    let said = folder.succeed(&format!("{job} model.pretrained=language/llama")).stdout;
    let kept = [
        "out/all.old-1",
        "tuned/old-1/model.safetensors",
        "adapter/old-1/adapter_model.safetensors",
    ];
    assert!(kept.map(|name| folder.bytes(name)) == first && said.contains("tuned/old-1"), "{said}");
    assert_eq!(folder.json("tuned/config.json")["model_type"], "llama");
    assert_eq!(folder.read("tuned/notes.txt"), "mine");
    folder.succeed("generate tuned/old-1 --prompt The --max-tokens 2");

    folder.succeed("train job.toml checkpoint.dir=saves");
    assert!(folder.succeed("export saves tuned").stdout.contains("tuned/old-2"));
}

#[test]
fn another_tools_folder_is_refused_and_its_single_files_are_set_aside() {
    let folder = Folder::with_language_models();
    folder.write("vocabulary/tokenizer.json", "{}");
    for (settings, file) in [
        ("model.lora_rank=2 output.adapter_dir=language/llama-adapter", "adapter_config.json"),
        ("output.model_dir=vocabulary", "tokenizer.json"),
    ] {
        assert_refused(
            &folder.run(&format!("train job.toml {settings}")),
            2,
            &["another model's", file],
        );
    }
    for key in ["weights", "log", "trace", "timeline"] {
        folder.write(key, "mine");
        for _ in 0..2 {
            folder.succeed(&format!("train job.toml output.{key}={key}"));
        }
        assert!(
            folder.read(&format!("{key}.old-1")) == "mine"
                && !folder.path(&format!("{key}.old-2")).exists()
        );
    }
}

#[test]
fn a_job_that_fails_replaces_nothing() {
    let folder = Folder::new();
    folder.succeed("train job.toml output.weights=own");
    let good = folder.bytes("own");
    let diverging = format!("{IN_PLACE} optimizer.lr=1e6 train.precision=fp16");
    for held_out in ["", "data.eval_path=data.safetensors"] {
        let ended = folder.run(&format!("{diverging} {held_out}"));
        assert_refused(&ended, 1, &["loss is not finite"]);
        assert!(
            folder.bytes("own") == good && ended.stderr.contains("its weights are in \"own.new-"),
            "{}",
            ended.stderr
        );
    }
}

#[test]
fn a_script_trains_on_in_place_and_a_restart_does_not() {
    let folder = Folder::new();
    folder.succeed("train job.toml output.weights=own");
    for (from, to) in [("own", "second"), ("second", "third"), ("third", "fourth")] {
        folder.succeed(&format!("train job.toml model.weights={from} output.weights={to}"));
    }
    let names = folder.names("");
    folder.succeed(IN_PLACE);
    assert!(folder.bytes("own") == folder.bytes("second") && folder.names("") == names);
    // The first time, the rank fails after the job has ended well.
    folder.write("rank.sh", "\"$@\" && ! mkdir once 2> /dev/null");
    let launch = format!("launch --procs 1 --max-restarts 1 -- sh rank.sh $SELF {IN_PLACE}");
    assert!(folder.succeed(&launch).stdout.contains("result already"));
    assert!(folder.bytes("own") == folder.bytes("third"));
    folder.succeed(&launch);
    assert!(folder.bytes("own") == folder.bytes("fourth"));
}

#[test]
fn a_job_that_replaces_its_first_weights_can_be_made_longer() {
    let folder = Folder::new();
    folder.succeed("train job.toml output.weights=own");
    folder.succeed("train job.toml model.weights=own output.weights=unbroken train.steps=6");
    for steps in [3, 3, 6] {
        folder.succeed(&format!("{IN_PLACE} checkpoint.dir=saves train.steps={steps}"));
    }
    assert!(folder.bytes("own") == folder.bytes("unbroken"));
}

#[test]
fn only_rank_0_need_name_the_outputs() {
    let (folder, job) = (Folder::new(), "train job.toml parallel.stages=2 parallel.link=tcp");
    let ranks =
        start_ranks(&folder, &[&format!("{job} output.weights=out output.log=log.jsonl"), job]);
    assert!(ranks.into_iter().all(|rank| rank.finish().status == 0));
    folder.succeed(&format!("{job} output.weights=alone"));
    assert!(
        folder.bytes("out") == folder.bytes("alone") && !folder.path("sternwheel-runs").exists()
    );
}

#[test]
fn a_restart_that_puts_the_first_weights_back_trains_them_again() {
    let folder = Folder::new();
    folder.succeed("train job.toml output.weights=start");
    folder.succeed("train job.toml model.weights=start output.weights=expected");
    folder.write("rank.sh", "cp start own && \"$@\" && ! mkdir once 2> /dev/null");
    folder.succeed(&format!("launch --procs 1 --max-restarts 1 -- sh rank.sh $SELF {IN_PLACE}"));
    assert!(folder.bytes("own") == folder.bytes("expected"));
}

/// Runs a job in place, and holds it at its log while something else happens.
fn meanwhile(folder: &Folder, settings: &str, happening: impl FnOnce()) -> Finished {
    folder.shell("mkfifo log").finish();
    let job = folder.start(&[], &format!("{IN_PLACE} output.log=log train.steps=2000 {settings}"));
    let mut log = std::fs::File::open(folder.path("log")).unwrap();
    happening();
    std::io::copy(&mut log, &mut std::io::sink()).unwrap();
    job.finish()
}

#[test]
fn first_weights_that_another_job_has_replaced_are_kept() {
    let folder = Folder::new();
    folder.succeed("train job.toml output.weights=own");
    folder.succeed("train job.toml output.weights=other train.seed=5");
    let other = folder.bytes("other");
    let ended = meanwhile(&folder, "", || {
        std::fs::rename(folder.path("other"), folder.path("own")).unwrap()
    });
    assert!(ended.status == 0 && folder.bytes("own.old-1") == other, "{}", ended.stderr);
}

#[test]
fn a_job_whose_trace_fails_replaces_nothing() {
    let folder = Folder::new();
    folder.succeed("train job.toml output.weights=own");
    let good = folder.bytes("own");
    let block = || std::fs::create_dir_all(folder.path("step.svg/full")).unwrap();
    assert_refused(&meanwhile(&folder, "output.timeline=step.svg", block), 1, &["step.svg"]);
    assert!(folder.bytes("own") == good);
}

#[test]
fn weights_may_be_saved_again_in_an_adapters_folder() {
    let folder = Folder::with_language_models();
    let job = "train job.toml model.lora_rank=2 output.adapter_dir=out output.weights=out/model.safetensors";
    folder.succeed(job);
    let first = folder.bytes("out/model.safetensors");
    folder.succeed(&format!("{job} train.steps=2"));
    assert!(
        folder.bytes("out/model.safetensors") != first
            && folder.bytes("out/model.safetensors.old-1") == first
    );
}
