//! What a job saves unasked, however it ends.

use crate::cluster::{start_ranks, wait_for_steps};
use crate::support::*;
use sternwheel::Checkpoint;

const ENDLESS: &str = "train job.toml train.steps=100000000 output.log=log.jsonl";
const SAVES: &str = "sternwheel-runs/job-1/checkpoints";

fn last_step(folder: &Folder) -> u64 {
    column(&folder.log(), "step", "step").pop().unwrap() as u64
}

fn saved_step(folder: &Folder, name: &str) -> u64 {
    Checkpoint::open(folder.path(name)).unwrap().step()
}

#[test]
fn a_job_that_names_no_place_gets_a_new_folder_each_time_and_says_so_first() {
    let folder = Folder::new();
    folder.succeed("train job.toml output.weights=named");
    folder.succeed("train job.toml output.autosave=false");
    assert!(!folder.path("sternwheel-runs").exists());
    for run in ["job-1", "job-2"] {
        let stderr = folder.succeed("train job.toml").stderr;
        assert!(
            stderr.find(run) < stderr.find("step 1/")
                && stderr.contains(run)
                && !stderr.contains("Resuming"),
            "{stderr}"
        );
        assert_eq!(folder.names(&format!("sternwheel-runs/{run}")), ["model.safetensors"]);
        assert!(
            folder.bytes(&format!("sternwheel-runs/{run}/model.safetensors"))
                == folder.bytes("named")
        );
    }
    // One that has nothing to save leaves no folder.
    assert_eq!(
        folder
            .run("train job.toml model.activation=relu optimizer.kind=sgd optimizer.lr=1e30")
            .status,
        1
    );
    assert_eq!(folder.names("sternwheel-runs"), ["job-1", "job-2"]);

    let folder = Folder::with_language_models();
    for (settings, file) in
        [("", "job-1/model.safetensors"), ("model.lora_rank=2", "job-2/adapter_model.safetensors")]
    {
        folder.succeed(&format!("train job.toml {settings}"));
        assert!(folder.path(&format!("sternwheel-runs/{file}")).exists());
        folder.succeed(&format!(
            "generate sternwheel-runs/{} --prompt The --max-tokens 2",
            &file[..5]
        ));
    }
}

#[test]
fn any_signal_that_would_end_a_job_saves_a_checkpoint_to_go_on_from() {
    for (signal, ranks) in
        [("HUP", 1), ("QUIT", 1), ("USR1", 2), ("USR2", 1), ("XCPU", 1), ("TERM", 2)]
    {
        // With a handler here, a job does not inherit that the tests ignore it.
        for ignorable in [signal_hook::consts::SIGHUP, signal_hook::consts::SIGQUIT] {
            signal_hook::flag::register_conditional_default(
                ignorable,
                std::sync::Arc::new(true.into()),
            )
            .unwrap();
        }
        let (folder, job) =
            (Folder::new(), format!("{ENDLESS} parallel.stages={ranks} parallel.link=tcp"));
        let running = start_ranks(&folder, &vec![&job[..]; ranks]);
        wait_for_steps(&folder);
        running[ranks - 1].signal(signal);
        running
            .into_iter()
            .for_each(|rank| assert_refused(&rank.finish(), 1, &["--set checkpoint.dir=", SAVES]));
        let total = last_step(&folder) + 2;
        assert_eq!(saved_step(&folder, SAVES) + 2, total);
        folder.succeed(&format!(
            "train job.toml train.steps={total} checkpoint.dir={SAVES} output.weights=resumed"
        ));
        folder.succeed(&format!("train job.toml train.steps={total} output.weights=unbroken"));
        assert!(folder.bytes("resumed") == folder.bytes("unbroken"));
    }
}

#[test]
fn without_autosave_a_signal_says_what_is_lost() {
    let folder = Folder::new();
    let running = folder.start(&[], &format!("{ENDLESS} output.autosave=false"));
    wait_for_steps(&folder);
    running.signal("TERM");
    assert_refused(&running.finish(), 1, &["`output.autosave` is off"]);
    assert!(!folder.path("sternwheel-runs").exists());
}

#[test]
fn a_long_job_has_a_checkpoint_beside_its_result_when_it_is_killed_or_ends() {
    let folder = Folder::new();
    let running =
        folder.start(&[], &format!("{ENDLESS} checkpoint.every_s=0.05 output.weights=far/out"));
    wait_until(|| Checkpoint::open(folder.path(&format!("far/{SAVES}"))).is_ok());
    drop(running);
    assert!(saved_step(&folder, &format!("far/{SAVES}")) > 0);
    folder.succeed(
        "train job.toml checkpoint.every_s=0 train.eval_every=2 data.eval_path=data.safetensors",
    );
    assert_eq!(folder.names(SAVES), ["step-00000007", "sternwheel.lock"]);
}

#[test]
fn a_signal_cuts_an_evaluation_short_and_saves() {
    for (length, saved) in [
        ("train.steps=9 train.eval_every=3", SAVES),
        ("train.steps=3", "sternwheel-runs/job-1/model.safetensors"),
    ] {
        let folder = Folder::with_language_models();
        folder.write("long.txt", "The wheel turns. ".repeat(100_000));
        // A pretrained model would be evaluated before step 1 too.
        let new = "kind = \"gpt2\"\nlayers = 1\nheads = 1\nwidth = 12\n#";
        let job = folder
            .read("job.toml")
            .replace("pretrained", new)
            .replace("[data]", "[data]\ntokenizer = \"bytes\"");
        folder.write("job.toml", job);
        let job = format!(
            "train job.toml data.path=language/text.txt data.eval_path=long.txt data.seq_len=8 data.batch_size=1 optimizer.lr=0.01 output.log=log.jsonl {length}"
        );
        let running = folder.start(&[], &job);
        // A signal between the last step and the evaluation must have the same effect.
        wait_until(|| {
            std::fs::read_to_string(folder.path("log.jsonl"))
                .is_ok_and(|log| log.lines().count() == 3)
        });
        running.signal("TERM");
        assert_refused(&running.finish(), 1, &["stopped by a signal"]);
        assert!(folder.path(saved).exists() && column(&folder.log(), "eval", "step").is_empty());
    }
}

#[test]
fn a_signal_while_tokenizing_leaves_no_draft() {
    let folder = Folder::with_language_models();
    assert!(
        std::process::Command::new("mkfifo").arg(folder.path("pipe")).status().unwrap().success()
    );
    let running = folder.start(&[("STERNWHEEL_CACHE", "own")], "train job.toml data.path=pipe");
    let mut pipe = std::fs::File::create(folder.path("pipe")).unwrap();
    std::io::Write::write_all(&mut pipe, "The wheel turns. ".repeat(9000).as_bytes()).unwrap();
    running.signal("TERM");
    assert_refused(&running.finish(), 1, &["before the first step"]);
    assert!(folder.names("own/tokens").is_empty() && !folder.path("sternwheel-runs").exists());
}

#[test]
fn a_job_whose_lines_nobody_reads_still_saves_on_a_signal() {
    let folder = Folder::new();
    let script = r#"mkfifo pipe; exec "$1" train job.toml --set train.steps=100000000 --set train.eval_every=1 \
        --set data.eval_path=data.safetensors --set output.log=log.jsonl 2<> pipe"#;
    let (running, logged) =
        (folder.shell(script), || folder.path("log.jsonl").metadata().unwrap().len());
    wait_for_steps(&folder);
    wait_until(|| {
        let before = logged();
        std::thread::sleep(std::time::Duration::from_millis(300));
        logged() == before
    });
    running.signal("TERM");
    assert_eq!((running.finish().status, saved_step(&folder, SAVES)), (1, last_step(&folder)));
}

#[test]
fn a_log_that_fails_costs_no_step() {
    let folder = Folder::new();
    let script = r#""$1" train job.toml --set train.steps=100000000 --set output.log=/dev/stdout | head -n 40"#;
    let stderr = folder.shell(script).finish().stderr;
    assert!(
        stderr.contains("cannot write /dev/stdout") && saved_step(&folder, SAVES) >= 40,
        "{stderr}"
    );
}

#[test]
fn an_output_that_fails_costs_neither_the_others_nor_the_training() {
    let folder = Folder::with_language_models();
    // Opening the log holds the job up, after its checks and before step 1.
    assert!(
        std::process::Command::new("mkfifo").arg(folder.path("pipe")).status().unwrap().success()
    );
    let outputs = "output.adapter_dir=gone/adapter output.weights=out output.model_dir=tuned output.trace=gone/trace";
    let running =
        folder.start(&[], &format!("train job.toml model.lora_rank=2 output.log=pipe {outputs}"));
    wait_until(|| folder.path("tuned").exists());
    std::thread::sleep(std::time::Duration::from_millis(200));
    std::fs::remove_dir_all(folder.path("gone")).unwrap();
    folder.write("gone", "now a file");
    folder.read("pipe");
    assert_refused(&running.finish(), 1, &["cannot write gone/adapter", "that step is saved"]);
    assert!(folder.path("out").exists() && folder.path("tuned/model.safetensors").exists());
    assert_eq!(saved_step(&folder, SAVES), 1);
}

#[test]
fn a_checkpoint_that_nobody_asked_for_fails_no_job() {
    let folder = Folder::new();
    folder.write("sternwheel-runs", "");
    for ranks in [1, 2] {
        let job = format!("train job.toml checkpoint.every_s=1e-6 output.weights=out{ranks}");
        let ended = folder.succeed(&format!("launch --procs {ranks} -- $SELF {job}"));
        assert!(
            ended.stderr.contains("no checkpoint is saved")
                && folder.path(&format!("out{ranks}")).exists()
        );
    }
}
