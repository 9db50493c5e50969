//! Jobs that stop, are stopped or are killed, and then go on.

use crate::cluster::{SPARSE, start_ranks, wait_for_steps, write_ids};
use crate::support::*;
use rand::{RngExt, SeedableRng};
use serde_json::Value as Json;
use std::collections::BTreeMap;
use std::time::Duration;
use sternwheel::{Checkpoint, Weights};

const OUTPUTS: &str = "output.log=log.jsonl output.weights=out";

/// What the log says of each step once its resumes have superseded what they do, and the weights.
fn outcome(folder: &Folder) -> (BTreeMap<u64, Json>, Weights) {
    let mut steps = BTreeMap::new();
    for mut line in folder.log() {
        let step = line["step"].as_u64().unwrap();
        if line["event"] == "resume" {
            steps.retain(|&number, _| number <= step);
        } else if line["event"] == "step" {
            line["step_ms"].take();
            assert!(steps.insert(step, line).is_none(), "step {step} ran twice");
        }
    }
    let weights = folder.weights("out");
    std::fs::remove_file(folder.path("out")).unwrap();
    (steps, weights)
}

/// Runs a job to each of some steps in turn, under a layout each. One that starts with a count is launched.
fn in_legs(folder: &Folder, job: &str, legs: &[(u64, &str)]) -> (BTreeMap<u64, Json>, Weights) {
    let _ = std::fs::remove_dir_all(folder.path("saves"));
    for (steps, layout) in legs {
        let train = format!(
            "train job.toml {OUTPUTS} checkpoint.dir=saves checkpoint.every=2 {job} train.steps={steps}"
        );
        folder.succeed(&match layout.split_once(" ranks") {
            Some((ranks, layout)) => {
                format!("launch --procs {ranks} -- $SELF {train} parallel.link=tcp {layout}")
            }
            None => format!("{train} {layout}"),
        });
    }
    let stops = legs[..legs.len() - 1].iter().map(|leg| leg.0 as f64);
    assert_eq!(column(&folder.log(), "resume", "step"), Vec::from_iter(stops));
    outcome(folder)
}

const WARMING: &str =
    "optimizer.warmup_steps=6 optimizer.lr_schedule=cosine optimizer.decay_steps=20";

#[test]
fn a_resumed_run_has_the_bits_of_an_unbroken_one_under_any_layout() {
    let legs = [
        (3, "parallel.stages=2"),
        (5, "parallel.stages=1"),
        (6, "parallel.stages=3 parallel.schedule=gpipe"),
        (9, "parallel.stages=4"),
        (11, "2 ranks parallel.stages=2"),
        (14, "parallel.stages=2"),
    ];
    let check = |folder: &Folder, job: &str| {
        let expected = in_legs(folder, &format!("{WARMING} {job}"), &[(14, "")]);
        assert!(in_legs(folder, &format!("{WARMING} {job}"), &legs) == expected, "{job}");
        expected.0
    };
    // The first stop comes while the scale is still falling.
    let folder = Folder::new();
    let steps =
        check(&folder, "model.hidden=[16,8,8] train.precision=fp16 optimizer.loss_scale=16777216");
    assert!(
        steps[&3]["skipped"] == true
            && steps.values().filter(|line| line["skipped"] == false).count() > 6,
        "{steps:?}"
    );
    write_ids(&folder);
    check(&folder, &format!("{} model.hidden=[8,8]", SPARSE.replace("train.epochs=2", "")));
    let tied = "model.dropout=0.1 data.shuffle=true data.batch_size=2 optimizer.kind=adamw optimizer.lr=0.01";
    check(&Folder::with_language_models(), tied);
}

#[test]
fn sharding_changes_no_bit_of_a_resume_and_other_replicas_only_round() {
    let folder = Folder::new();
    let sparse = SPARSE.replace("train.epochs=2", "optimizer.initial_accumulator=0.1");
    for job in ["train.precision=bf16", "optimizer.kind=momentum", &sparse] {
        if job == sparse {
            write_ids(&folder);
        }
        let expected = in_legs(&folder, job, &[(9, "parallel.replicas=2")]);
        let legs = [
            (2, "parallel.replicas=2 parallel.shard_optimizer=true"),
            (5, "4 ranks parallel.stages=2"),
            (7, "2 ranks parallel.shard_optimizer=true"),
            (9, "parallel.replicas=2 parallel.stages=2 parallel.shard_optimizer=true"),
        ];
        assert!(in_legs(&folder, job, &legs) == expected, "{job}");

        let legs = [
            (4, "parallel.replicas=3 parallel.shard_optimizer=true"),
            (6, ""),
            (9, "parallel.replicas=5"),
        ];
        let (steps, _) = in_legs(&folder, job, &legs);
        assert_eq!(steps.len(), 9);
        for (found, expected) in steps.values().zip(expected.0.values()) {
            let gap = found["loss"].as_f64().unwrap() - expected["loss"].as_f64().unwrap();
            let tolerance = if job.contains("bf16") { 5e-3 } else { 1e-6 };
            assert!(
                gap.abs() < tolerance && found["samples"] == expected["samples"],
                "{found}, not {expected}"
            );
        }
    }
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn on_gpus_a_run_moves_to_the_cpu_and_back() {
    let folder = Folder::new();
    let expected = in_legs(&folder, "", &[(6, "")]).0;
    let found = in_legs(
        &folder,
        "",
        &[(2, "parallel.stages=2"), (4, "parallel.device=cpu"), (6, "parallel.replicas=2")],
    )
    .0;
    let gap = found[&6]["loss"].as_f64().unwrap() - expected[&6]["loss"].as_f64().unwrap();
    assert!(gap.abs() < 1e-5, "{gap}");
}

#[test]
fn a_signal_to_one_rank_or_to_all_saves_the_step_that_it_ends_with() {
    let job = format!(
        "train job.toml {OUTPUTS} checkpoint.dir=saves parallel.stages=2 parallel.link=tcp"
    );
    for (signal, size, targets, every) in [
        ("INT", 1, 0..1, 1 << 30),
        ("TERM", 2, 1..2, 1 << 30),
        ("TERM", 2, 1..2, 1),
        ("INT", 2, 0..2, 7),
    ] {
        let (folder, endless) =
            (Folder::new(), format!("{job} train.steps=100000000 checkpoint.every={every}"));
        let ranks = start_ranks(&folder, &vec![&endless[..]; size]);
        wait_for_steps(&folder);
        ranks[targets].iter().for_each(|rank| rank.signal(signal));
        let ended = Vec::from_iter(ranks.into_iter().map(Running::finish));
        let last = column(&folder.log(), "step", "step").len() as u64;
        ended.iter().for_each(|rank| {
            assert_refused(rank, 1, &[&format!("stopped by a signal after step {last} ")])
        });
        assert_eq!(Checkpoint::open(folder.path("saves")).unwrap().step(), last);

        folder.succeed(&format!("{job} train.steps={}", last + 3));
        let resumed = outcome(&folder);
        assert!(resumed == in_legs(&folder, "", &[(last + 3, "")]));
    }
}

#[test]
fn a_second_signal_ends_the_job_at_once() {
    let folder = Folder::new();
    let endless = "train job.toml output.log=log.jsonl checkpoint.dir=saves train.steps=100000000 parallel.peer_timeout_s=1000";
    let [first, second] = start_ranks(&folder, &[endless; 2]).try_into().ok().unwrap();
    wait_for_steps(&folder);
    // With its peer frozen, the step cannot end.
    second.signal("STOP");
    first.signal("TERM");
    std::thread::sleep(Duration::from_millis(500));
    first.signal("TERM");
    let Finished { status, stderr, .. } = first.finish();
    assert!(status == -1 && stderr.contains("another signal ends the job"), "{stderr}");
}

#[test]
fn launch_restarts_a_failed_job_but_not_a_faulty_or_an_interrupted_one() {
    let (folder, job) = (
        Folder::new(),
        format!("train job.toml {OUTPUTS} checkpoint.dir=saves checkpoint.every=10"),
    );
    let expected = in_legs(&folder, "checkpoint.every=1000", &[(300, "parallel.replicas=2")]);
    std::fs::remove_dir_all(folder.path("saves")).unwrap();
    // The first time, rank 1 is killed as soon as there is a checkpoint.
    let unlucky = "[ $RANK = 1 ] && mkdir once && { until ls saves/step-*/manifest.json | grep -qv partial; do :; done; kill -s KILL $$; } 2> /dev/null & exec \"$@\"";
    folder.write("unlucky", unlucky);
    let launched = folder.succeed(&format!("launch --procs 2 --max-restarts 2 -- sh unlucky $SELF {job} train.steps=300 parallel.link=tcp"));
    assert!(
        launched.stderr.contains("Restart 1 of 2, after rank 1 was ended by SIGKILL")
            && launched.stderr.contains("Resuming"),
        "{}",
        launched.stderr
    );
    assert!(outcome(&folder) == expected);

    let restarts = |ended: Finished| (ended.status, ended.stderr.matches("Restart ").count());
    assert_eq!(restarts(folder.run("launch --procs 2 --max-restarts 2 -- false")), (1, 2));
    assert_eq!(
        restarts(folder.run("launch --procs 2 --max-restarts 2 -- $SELF train absent.toml")),
        (2, 0)
    );
    std::fs::remove_file(folder.path("log.jsonl")).unwrap();
    let running = folder.start(
        &[],
        &format!("launch --procs 2 --max-restarts 2 -- $SELF {job} train.steps=100000000"),
    );
    wait_for_steps(&folder);
    running.signal("INT");
    assert_eq!(restarts(running.finish()), (1, 0));
}

/// Kills a random rank at a random moment, under changing layouts. Nearly every moment is in a save.
fn soak(kills: usize) {
    let (folder, mut rng) = (Folder::new(), rand_chacha::ChaCha8Rng::seed_from_u64(7));
    let model = "model.hidden=[64,64,64] optimizer.lr=0.001 optimizer.warmup_steps=30 parallel.replicas=2 parallel.device=cpu";
    let job = format!(
        "train job.toml {model} {OUTPUTS} checkpoint.dir=saves checkpoint.every=2 checkpoint.keep=1"
    );
    let (mut newest, mut drafts) = (0, 0);
    for _ in 0..kills {
        let stages = rng.random_range(1..4);
        let line = format!(
            "{job} train.steps=100000000 parallel.stages={stages} parallel.shard_optimizer={}",
            rng.random::<bool>()
        );
        let logged = || folder.path("log.jsonl").metadata().map_or(0, |about| about.len());
        let (before, mut ranks) = (
            logged(),
            start_ranks(
                &folder,
                &vec![&line[..]; if rng.random_bool(0.2) { 1 } else { 2 * stages }],
            ),
        );
        // Some die while they meet or load. The test ends their peers, who would wait for them.
        let is_early = rng.random_bool(0.2);
        wait_until(|| is_early || logged() > before);
        std::thread::sleep(Duration::from_micros(rng.random_range(0..60_000)));
        drop(ranks.swap_remove(rng.random_range(0..ranks.len())));
        for rank in std::mem::take(&mut ranks).into_iter().filter(|_| !is_early) {
            assert_refused(&rank.finish(), 1, &["lost rank"]);
        }

        let names = folder.names("saves");
        drafts += usize::from(names.iter().any(|name| name.ends_with(".partial")));
        let log = if logged() > 0 { folder.log() } else { Vec::new() };
        let finished = column(&log, "checkpoint", "step")
            .last()
            .map_or(newest, |&step| newest.max(step as u64));
        if finished > 0 || names.iter().any(|name| name.starts_with("step-") && !name.contains('.'))
        {
            let checkpoint = Checkpoint::open(folder.path("saves")).unwrap();
            assert!(
                checkpoint.step() >= finished && checkpoint.passed_over().count() == 0,
                "{names:?}"
            );
            newest = checkpoint.step();
        }
    }
    println!("{kills} kills, of which {drafts} left a draft; the job reached step {newest}");
    assert!(newest > 0 && drafts > 0);
    folder.succeed(&format!("{job} train.steps={}", newest + 3));
    assert_eq!(folder.names("saves"), [&format!("step-{:08}", newest + 3), "sternwheel.lock"]);
    let survived = outcome(&folder);
    assert!(
        survived
            == in_legs(&folder, &format!("{model} checkpoint.every=1000000"), &[(newest + 3, "")])
    );
}

#[test]
fn no_kill_loses_a_finished_checkpoint_or_changes_the_result() {
    soak(20);
}

#[test]
#[ignore = "takes a minute; scripts/check-checkpoints runs it"]
fn long_soak_of_200_kills() {
    soak(200);
}

#[test]
fn export_and_eval_read_a_checkpoint_of_any_layout() {
    let folder = Folder::new();
    let job = "job.toml data.eval_path=data.safetensors train.precision=bf16";
    let log = folder.train(&format!("{job} checkpoint.dir=saves output.weights=out parallel.stages=2 parallel.replicas=2 parallel.shard_optimizer=true"));
    folder.succeed("export saves plain");
    assert!(folder.weights("plain/model.safetensors") == folder.weights("out"));
    for source in
        ["checkpoint.dir=saves", "model.weights=saves", "model.weights=saves/step-00000007"]
    {
        let line: Json = serde_json::from_str(
            &folder.succeed(&format!("eval {job} {source} parallel.replicas=2 --json")).stdout,
        )
        .unwrap();
        assert_eq!(line["loss"].as_f64(), column(&log, "eval", "loss").pop());
    }
    assert_refused(
        &folder.run(&format!("eval {job} model.weights=saves model.activation=relu")),
        2,
        &["`model.activation` tanh"],
    );
    assert_refused(&folder.run("export plain elsewhere"), 2, &["plain: it holds no checkpoint"]);

    for (model, lora) in [("gpt2", ""), ("llama", "model.lora_rank=2 model.lora_alpha=5")] {
        let folder = Folder::with_language_models();
        folder.succeed(&format!("train job.toml model.pretrained=language/{model} {lora} train.steps=3 parallel.stages=2 checkpoint.dir=saves output.model_dir=tuned"));
        assert_refused(
            &folder.run(&format!("export saves language/{model}")),
            2,
            &["another model's config.json"],
        );
        // Only LoRA's checkpoints need the model that they started from.
        std::fs::remove_dir_all(folder.path("language/gpt2")).unwrap();
        folder.succeed("export saves plain");
        assert_eq!(folder.names("plain"), folder.names("tuned"));
        for name in folder.names("plain") {
            assert!(
                folder.bytes(&format!("plain/{name}")) == folder.bytes(&format!("tuned/{name}")),
                "{name}"
            );
        }
    }
}

/// `tests/data/README.md` says how it was made. It must never be made again.
#[test]
fn a_checkpoint_of_each_format_still_resumes_and_exports() {
    resume_and_export("checkpoint-1", "");
    resume_and_export("checkpoint-2", "--base language/gpt2");
}

fn resume_and_export(fixture: &str, flags: &str) {
    let folder = Folder::with_language_models();
    folder.copy(&target::root().join("tests/data").join(fixture), ".");
    folder.succeed(&format!("export saves plain {flags}"));
    folder.succeed("generate plain --prompt The --max-tokens 2");
    let found = column(&folder.train("fixture.toml"), "step", "loss");
    let unbroken = Vec::from_iter(
        folder.read("unbroken.jsonl").lines().map(|line| serde_json::from_str(line).unwrap()),
    );
    let expected = &column(&unbroken, "step", "loss")[5..];
    assert_eq!(
        column(&folder.log(), "step", "loss_scale"),
        column(&unbroken, "step", "loss_scale")[5..]
    );
    assert!(
        found.len() == 5
            && found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 5e-3),
        "{found:?}, not {expected:?}"
    );
}
