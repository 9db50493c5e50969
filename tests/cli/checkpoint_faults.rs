//! Checkpoints that are damaged, foreign or cannot be written, and what is left of the others.

use crate::cluster::{assert_all_refused, start_ranks, wait_for_steps};
use crate::support::*;
use std::process::Command;
use sternwheel::Checkpoint;

const JOB: &str = "train job.toml checkpoint.dir=saves checkpoint.every=2 parallel.stages=2";

/// With checkpoints of steps 2 and 4.
fn saved() -> Folder {
    let folder = Folder::new();
    folder.succeed(&format!("{JOB} train.steps=4"));
    folder
}

fn edit(folder: &Folder, name: &str, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = folder.bytes(name);
    change(&mut bytes);
    folder.write(name, bytes);
}

fn replace(from: &'static str, to: &'static str) -> impl Fn(&mut Vec<u8>) {
    move |bytes| *bytes = str::from_utf8(bytes).unwrap().replace(from, to).into()
}

#[test]
fn a_damaged_checkpoint_is_named_and_kept_and_the_one_before_it_is_used() {
    let unbroken = Folder::new();
    unbroken.succeed(&format!("{JOB} train.steps=6 output.weights=out"));
    let part = "part-0001.safetensors";
    type Harm<'a> = &'a dyn Fn(&mut Vec<u8>);
    let harms: [(_, Harm, _); 7] = [
        (part, &|bytes| *bytes.last_mut().unwrap() ^= 1, "does not match its checksum"),
        (part, &|bytes| bytes[7] ^= 0x80, part),
        (part, &|bytes| bytes.truncate(100), "it has 100 bytes"),
        ("manifest.json", &Vec::clear, "EOF"),
        (
            "manifest.json",
            &replace("\"updates\": 4", "\"updates\": 5"),
            "does not match its own checksum",
        ),
        (
            "manifest.json",
            &replace("part-0001", "../step-00000002/part-0001"),
            "no file of a checkpoint's own folder",
        ),
        (
            "manifest.json",
            &replace("part-0001.safetensors", "attached-/../../../job.toml"),
            "no file of a checkpoint's own folder",
        ),
    ];
    for ((file, harm, words), ranks) in harms.into_iter().zip([1, 2].into_iter().cycle()) {
        let (folder, name) = (saved(), format!("saves/step-00000004/{file}"));
        edit(&folder, &name, harm);
        assert_refused(&folder.run("export saves/step-00000004 plain"), 2, &[&name, words]);
        let said = folder
            .succeed(&format!(
                "launch --procs {ranks} -- $SELF {JOB} train.steps=6 output.weights=out"
            ))
            .stderr;
        assert!(
            [&name, words, "warning", "Resuming after step 2"]
                .iter()
                .all(|words| said.contains(words)),
            "{said}"
        );
        assert!(folder.weights("out") == unbroken.weights("out"));
        assert!(folder.names("saves")[2].ends_with(".damaged"));
    }
}

#[test]
fn with_no_sound_checkpoint_the_job_stops_and_changes_nothing() {
    let folder = saved();
    std::fs::remove_file(folder.path("saves/step-00000002/manifest.json")).unwrap();
    std::fs::remove_file(folder.path("saves/step-00000004/part-0000.safetensors")).unwrap();
    folder.write("log.jsonl", "earlier");
    let (before, job) = (folder.names("saves"), format!("{JOB} output.log=log.jsonl"));
    assert_all_refused(
        start_ranks(&folder, &[&job[..]; 2]),
        2,
        &["none of its checkpoints is sound", "step-00000004/part-0000"],
    );
    assert_eq!((folder.names("saves"), folder.read("log.jsonl")), (before, "earlier".into()));
}

#[test]
fn a_checkpoint_of_another_job_or_a_newer_format_is_refused_with_the_difference() {
    let folder = saved();
    let before = folder.names("saves");
    for (change, words) in [
        ("model.hidden=[8]", "its `layers.0.bias` has shape [16], but the model needs [8]"),
        ("model.hidden=[16,2]", "it lacks the model's `layers.2.bias`"),
        ("model.activation=relu", "`model.activation` tanh, but here that is relu"),
        ("optimizer.kind=momentum", "the optimizer adam, but here that is momentum"),
        ("optimizer.freeze=['bias']", "`layers.0.bias` was trained, but here it is frozen"),
        ("data.batch_size=8", "`data.batch_size` 16, but here that is 8"),
        ("train.seed=1", "`train.seed` 0, but here that is 1"),
        ("train.steps=3", "is of step 4, but the job has only 3 steps"),
    ] {
        assert_refused(&folder.run(&format!("{JOB} {change}")), 2, &["`checkpoint.dir`", words]);
    }
    folder.write("saves/step-00000004/manifest.json", r#"{"format": 3, "anything": []}"#);
    assert_refused(&folder.run(JOB), 2, &["format 3", "upgrade"]);
    assert_eq!(folder.names("saves"), before);
    assert_refused(&folder.run("train job.toml checkpoint.keep=2"), 2, &["no `checkpoint.dir`"]);
    assert_refused(&folder.run(&format!("{JOB} checkpoint.keep=0")), 2, &["above 0"]);
}

#[test]
fn pruning_deletes_only_what_sternwheel_wrote() {
    let folder = saved();
    let theirs = [
        "notes.txt",
        "step-00000002/notes.txt",
        "step-3/part-0000.safetensors",
        "step-00000001.0123456789abcdef.partial/notes.txt",
    ];
    theirs.iter().for_each(|name| folder.write(&format!("saves/{name}"), "mine"));
    folder.succeed(&format!("{JOB} train.steps=9 checkpoint.keep=2"));
    theirs.iter().for_each(|name| assert_eq!(folder.read(&format!("saves/{name}")), "mine"));
    let whole =
        |step: &u64| Checkpoint::open(folder.path(&format!("saves/step-{step:08}"))).is_ok();
    assert_eq!(Vec::from_iter((0..10).filter(whole)), [2, 8, 9]);
}

#[test]
fn a_folder_that_is_in_use_unshared_or_no_folder_is_found_before_step_1() {
    let folder = Folder::new();
    let _running = folder.start(&[], &format!("{JOB} train.steps=100000000 output.log=log.jsonl"));
    wait_for_steps(&folder);
    assert_refused(&folder.run(JOB), 2, &["another job is using this folder"]);
    assert_refused(
        &folder.run(&format!("{JOB} checkpoint.dir=job.toml/saves")),
        2,
        &["cannot write job.toml/saves"],
    );
    let lines = ["here", "there"].map(|name| format!("{JOB} checkpoint.dir={name}"));
    assert_all_refused(
        start_ranks(&folder, &[&lines[0], &lines[1]]),
        2,
        &["rank 1 does not see", "share the folder"],
    );
}

#[test]
fn weights_that_are_not_finite_push_no_checkpoint_out() {
    let (folder, job) = (Folder::new(), format!("{JOB} optimizer.kind=sgd checkpoint.keep=1"));
    folder.succeed(&format!("{job} train.steps=2"));
    let ended =
        folder.run(&format!("{job} train.steps=3 optimizer.lr=1e38 optimizer.weight_decay=1e38"));
    assert_refused(&ended, 1, &["the weight of `layers.0.bias` is not finite"]);
    assert_eq!(folder.names("saves"), ["step-00000002", "sternwheel.lock"]);
}

#[test]
#[ignore = "mounts a small disk, which needs root; scripts/check-checkpoints runs it"]
fn as_root_a_full_or_read_only_disk_leaves_the_earlier_checkpoints_whole() {
    let folder = Folder::new();
    let job = format!("{JOB} model.hidden=[4000] checkpoint.keep=9");
    folder.succeed(&format!("{job} train.steps=2 checkpoint.dir=before"));
    // There is room for two checkpoints, and for one of the third's two parts.
    let script = r#"mkdir -p saves after; mount -t tmpfs -o size=700k none saves; cp -r before/* saves
        mount -o remount,$1 saves; shift; "$@"; status=$?; cp -r saves/* after; exit $status"#;
    folder.write("small-disk", script);
    let run = |mode, ranks| {
        let line = format!(
            "--mount sh small-disk {mode} $SELF launch --procs {ranks} -- $SELF {job} train.steps=20"
        );
        folder.start_as(Command::new("unshare"), &[], &line).finish()
    };
    assert_refused(&run("ro", 2), 2, &["cannot write saves", "Read-only file system"]);
    for ranks in [1, 2] {
        assert_refused(
            &run("rw", ranks),
            1,
            &["cannot write saves/step-00000006", "No space left on device"],
        );
        assert_eq!(folder.names("after"), ["step-00000002", "step-00000004", "sternwheel.lock"]);
        for step in [2, 4] {
            assert_eq!(
                Checkpoint::open(folder.path(&format!("after/step-0000000{step}"))).unwrap().step(),
                step
            );
        }
    }
}

#[test]
fn a_job_whose_folder_was_replaced_leaves_the_new_one_alone() {
    let folder = Folder::new();
    let first = folder.start(&[], &format!("{JOB} train.steps=100000000 output.log=log.jsonl"));
    wait_for_steps(&folder);
    first.signal("STOP");
    wait_until(|| std::fs::remove_dir_all(folder.path("saves")).is_ok());
    folder.succeed(&format!("{JOB} train.steps=2 train.seed=1"));
    let before = folder.names("saves");
    first.signal("CONT");
    assert_refused(&first.finish(), 1, &["saves"]);
    assert_eq!(folder.names("saves"), before);
}

#[test]
fn one_checkpoint_is_no_folder_of_them_and_a_misnamed_one_is_passed_over() {
    let folder = saved();
    let inside = folder.run("train job.toml checkpoint.dir=saves/step-00000002");
    assert_refused(&inside, 2, &["checkpoint.dir", "name the folder above it"]);
    folder.copy(&folder.path("saves/step-00000002"), "saves/step-00000099");
    folder.write("saves/manifest.json", "someone else's");
    let exported = folder.succeed("export saves plain");
    assert!(exported.stdout.contains("step 4") && exported.stderr.contains("it holds step 2"));
}

#[test]
fn a_save_that_failed_costs_neither_the_next_one_nor_the_final_weights() {
    let folder = Folder::new();
    // The job opens its log once it has taken the folder, and cannot get far until the pipe is read.
    assert!(Command::new("mkfifo").arg(folder.path("pipe")).status().unwrap().success());
    let job = "train job.toml checkpoint.dir=saves checkpoint.every=1500 train.steps=1600";
    let job = folder.start(&[], &format!("{job} output.weights=out output.log=pipe"));
    let mut log = std::fs::File::open(folder.path("pipe")).unwrap();
    std::fs::create_dir(folder.path("saves/step-00001500")).unwrap();
    std::io::copy(&mut log, &mut std::io::sink()).unwrap();
    assert_refused(&job.finish(), 1, &["step-00001500", "it exists already"]);
    assert!(
        Checkpoint::open(folder.path("saves")).unwrap().weights().unwrap() == folder.weights("out")
    );
}

#[test]
fn a_restart_does_not_turn_a_diverged_run_into_a_success() {
    let job = "train job.toml model.activation=relu optimizer.kind=sgd optimizer.lr=1000 \
               optimizer.loss_scale=1 train.precision=fp16 train.steps=6 checkpoint.dir=saves";
    let finished = Folder::new().run(&format!("launch --procs 1 --max-restarts 1 -- $SELF {job}"));
    assert_refused(&finished, 1, &["the last loss is not finite"]);
    assert!(finished.stderr.contains("Restart 1 of 1"));
}

#[test]
fn lora_does_not_resume_on_another_base() {
    for saved in ["train.precision=bf16 output.model_dir=tuned", "output.adapter_dir=adapter"] {
        let folder = Folder::with_language_models();
        folder.succeed("train job.toml output.model_dir=other");
        let job = format!("train job.toml model.lora_rank=2 checkpoint.dir=saves {saved}");
        folder.succeed(&format!("{job} train.steps=1"));
        let moved = folder.run(&format!("{job} train.steps=2 model.pretrained=other"));
        assert_refused(&moved, 2, &["another base model"]);
        folder.succeed(&format!("{job} train.steps=2"));
    }
}

#[test]
fn ranks_that_find_different_newest_checkpoints_do_not_mix_them() {
    let folder = saved();
    let eval = |step| {
        format!(
            "eval job.toml data.eval_path=data.safetensors parallel.stages=2 model.weights=saves/step-0000000{step}"
        )
    };
    assert_all_refused(
        start_ranks(&folder, &[&eval(2), &eval(4)]),
        2,
        &["the ranks differ in `the base model`"],
    );
}

#[test]
fn launch_waits_for_the_save_of_a_job_that_a_script_started() {
    let folder = Folder::new();
    folder.write("wrapper.sh", "\"$@\"\necho done\n");
    let job =
        "train job.toml checkpoint.dir=saves checkpoint.every=100000000 train.steps=100000000";
    let launch = folder
        .start(&[], &format!("launch --procs 2 -- sh wrapper.sh $SELF {job} output.log=log.jsonl"));
    wait_for_steps(&folder);
    launch.signal("TERM");
    assert_ne!(launch.finish().status, 0);
    let last = column(&folder.log(), "step", "step").pop();
    assert_eq!(Some(Checkpoint::open(folder.path("saves")).unwrap().step() as f64), last);
}
