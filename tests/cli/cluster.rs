//! One job as several processes on loopback.

use crate::support::*;
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use sternwheel::{Tensor, Weights};

pub const ENDLESS: &str =
    "train job.toml parallel.stages=2 train.steps=100000000 output.log=log.jsonl";

pub fn start_rank(
    folder: &Folder,
    endpoints: &str,
    rank: usize,
    more: &[(&str, &str)],
    line: &str,
) -> Running {
    let rank = rank.to_string();
    folder.start(
        &[&[("PADDLE_TRAINER_ENDPOINTS", endpoints), ("PADDLE_TRAINER_ID", &rank)], more].concat(),
        line,
    )
}

/// A rank for each command line, the last one first.
pub fn start_ranks(folder: &Folder, lines: &[&str]) -> Vec<Running> {
    let endpoints = target::free_endpoints(lines.len());
    let mut ranks = Vec::from_iter(
        lines
            .iter()
            .enumerate()
            .rev()
            .map(|(rank, line)| start_rank(folder, &endpoints, rank, &[], line)),
    );
    ranks.reverse();
    ranks
}

#[track_caller]
pub fn assert_all_refused(ranks: Vec<Running>, status: i32, words: &[&str]) {
    ranks.into_iter().for_each(|rank| assert_refused(&rank.finish(), status, words));
}

pub fn wait_for_steps(folder: &Folder) {
    wait_until(|| folder.path("log.jsonl").metadata().is_ok_and(|about| about.len() > 500));
}

/// The losses, the norms and the weights.
pub fn result(folder: &Folder) -> (Vec<String>, Weights) {
    let lines = folder
        .log()
        .into_iter()
        .map(|line| format!("{} {} {}", line["event"], line["loss"], line["grad_norm"]));
    let result = (lines.collect(), folder.weights("out"));
    std::fs::remove_file(folder.path("out")).unwrap();
    result
}

pub const SPARSE: &str =
    "model.kind=embedding-mlp model.rows=37 model.width=4 optimizer.kind=adagrad train.epochs=2";

/// Replaces the data with what [`SPARSE`] reads.
pub fn write_ids(folder: &Folder) {
    let ids = Vec::from_iter((0..120).map(|at| at * at % 37));
    let labels =
        Tensor::new(&[40], &Vec::from_iter(ids.iter().step_by(3).map(|id| id % 2))).unwrap();
    folder.write_tensors(
        "data.safetensors",
        [("ids", Tensor::new::<i64>(&[40, 3], &ids).unwrap()), ("label", labels)],
    );
}

#[track_caller]
fn assert_processes_match_threads(folder: &Folder, [stages, replicas]: [usize; 2], job: &str) {
    let job = format!(
        "train job.toml parallel.stages={stages} output.log=log.jsonl output.weights=out {job}"
    );
    let alone = folder.succeed(&format!("{job} parallel.replicas={replicas}"));
    let expected = result(folder);
    let launched = folder
        .succeed(&format!("launch --procs {} -- $SELF {job} parallel.link=tcp", stages * replicas));
    assert!(result(folder) == expected, "{job}");
    assert_eq!(
        launched.stdout.lines().count(),
        alone.stdout.lines().count(),
        "only rank 0 reports"
    );
}

#[test]
fn processes_give_the_bits_of_threads() {
    let folder = Folder::new();
    let job = "train.steps=9 train.eval_every=4 data.eval_path=data.safetensors";
    assert_processes_match_threads(&folder, [2, 2], job);
    assert_processes_match_threads(
        &folder,
        [3, 1],
        &format!("{job} parallel.schedule=gpipe optimizer.clip_norm=0.1"),
    );
    // The short last batch leaves a replica with no samples.
    assert_processes_match_threads(
        &folder,
        [2, 3],
        &format!("{job} data.batch_size=49 parallel.allreduce=fp16 optimizer.clip_norm=0.1"),
    );
    assert_processes_match_threads(
        &folder,
        [1, 2],
        &format!("{job} parallel.shard_optimizer=true train.precision=fp16"),
    );

    write_ids(&folder);
    assert_processes_match_threads(&folder, [2, 2], SPARSE);
}

#[test]
fn a_tied_head_and_ragged_lines_cross_processes_unchanged() {
    let folder = Folder::with_language_models();
    let job =
        "model.dropout=0.1 optimizer.kind=adamw optimizer.lr=0.01 data.batch_size=3 train.steps=5";
    assert_processes_match_threads(
        &folder,
        [2, 2],
        &format!("{job} optimizer.clip_norm=0.5 parallel.shard_optimizer=true"),
    );
    assert_processes_match_threads(
        &folder,
        [3, 1],
        &format!("{job} train.precision=bf16 parallel.recompute=block"),
    );
}

#[test]
fn stages_may_be_assigned_by_hand_if_none_is_left_out() {
    const MANUAL: &str = "PADDLE_MANUAL_PIPELINE_STAGE";
    let (folder, job) = (
        Folder::new(),
        "train job.toml parallel.stages=2 optimizer.clip_norm=0.1 output.log=log.jsonl output.weights=out",
    );
    let assigned =
        |stages: &[&str]| {
            let endpoints = target::free_endpoints(stages.len());
            Vec::from_iter(stages.iter().enumerate().map(|(rank, stage)| {
                start_rank(&folder, &endpoints, rank, &[(MANUAL, stage)], job)
            }))
        };
    folder.succeed(&format!("{job} parallel.replicas=2"));
    let expected = result(&folder);
    for stages in [["1", "0", "1", "0"], ["1", "1", "0", "0"]] {
        assigned(&stages)
            .into_iter()
            .map(Running::finish)
            .for_each(|rank| assert_eq!(rank.status, 0, "{}", rank.stderr));
        assert!(result(&folder) == expected);
    }
    assert_all_refused(assigned(&["0", "0"]), 1, &["no rank runs stage 1"]);
    assert_refused(&folder.run_with(&[(MANUAL, "0")], job), 2, &["no rank runs stage 1"]);
    assert_eq!(folder.run_with(&[(MANUAL, "0")], "train job.toml").status, 0);
    let listing = folder.run_with(&[(MANUAL, "1")], "inspect job.toml parallel.stages=2").stdout;
    assert!(
        listing.contains("section 1")
            && !listing.contains("section 0")
            && !listing.contains("layers.0.weight"),
        "{listing}"
    );
}

#[test]
fn ranks_that_differ_are_told_how_before_any_update() {
    let folder = Folder::new();
    let job = "train job.toml output.log=log.jsonl";
    folder.write_tensors(
        "other.safetensors",
        [("x", zeros(&[100, 3])), ("label", Tensor::new(&[100], &[0i64; 100]).unwrap())],
    );
    for (change, status, words) in [
        (
            "model.hidden=[32]",
            1,
            "`layers.0.weight`: f32[16, 3] on rank 0, but f32[32, 3] on rank 1",
        ),
        ("train.seed=1", 1, "the seed: 0 on rank 0, but 1 on rank 1"),
        ("parallel.link=tcp", 1, "the link: auto on rank 0, but TCP on rank 1"),
        ("model.activation=relu", 1, "the ops or their cut"),
        ("data.path=other.safetensors", 2, "differ in `the training data`"),
        ("data.batch_size=8", 2, "`the job's steps`: it is 7 on rank 0, but 13 on rank 1"),
        ("data.shuffle=false", 2, "`data.shuffle`: it is true on rank 0, but false on rank 1"),
        ("checkpoint.dir=saves", 2, "`checkpoint.every`: it is not set on rank 0"),
        ("output.weights=out", 2, "rank 1 sets `output.weights`, but rank 0"),
    ] {
        assert_all_refused(
            start_ranks(&folder, &[job, &format!("{job} {change}")]),
            status,
            &[words],
        );
        assert!(!folder.path("log.jsonl").exists() || folder.log().is_empty());
    }
    folder.succeed("train job.toml output.weights=start");
    let started = start_ranks(&folder, &[job, &format!("{job} model.weights=start")]);
    assert_all_refused(started, 2, &["rank 1", "weights"]);
    let uneven = format!("{job} parallel.stages=2");
    assert_all_refused(
        start_ranks(&folder, &[&uneven[..]; 3]),
        2,
        &["`parallel.stages`", "3 processes"],
    );
}

#[test]
fn a_link_that_the_ranks_lack_is_refused_with_the_reason() {
    let folder = Folder::new();
    for (link, words) in [
        ("nccl", "cannot be NCCL: on rank 0, the job runs on the CPU"),
        ("mpi", "cannot be MPI: on rank 0"),
    ] {
        let job = format!("train job.toml parallel.device=cpu parallel.link={link}");
        assert_all_refused(start_ranks(&folder, &[&job[..]; 2]), 1, &[words]);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_rank_holds_only_its_own_stages_weights() {
    // Four layers of 36 MiB, each of which also has a gradient and a packed copy or two.
    let job = "train job.toml model.hidden=[3072,3072,3072,3072,3072] optimizer.kind=sgd optimizer.lr=0 \
               parallel.device=cpu parallel.stages=4 parallel.microbatches=1 train.steps=100000 output.log=log.jsonl";
    let [whole, part] = [1, 4].map(|size| {
        let folder = Folder::new();
        let ranks = start_ranks(&folder, &vec![job; size]);
        wait_for_steps(&folder);
        ranks.iter().map(Running::peak_kib).max().unwrap()
    });
    // Even for a moment, the other three layers alone would be another fifth of the whole.
    assert!(part < whole / 3, "{part} KiB of {whole}");
}

#[test]
fn a_failure_on_one_rank_is_what_every_rank_reports() {
    let folder = Folder::new();
    let diverging = "train job.toml parallel.stages=3 model.activation=relu optimizer.kind=sgd optimizer.lr=1e30";
    assert_all_refused(
        start_ranks(&folder, &[diverging; 3]),
        1,
        &["step 2, stage 2: the loss of microbatch"],
    );
    // Only rank 0 looks at the outputs, and by then the ranks have met.
    let ranks = start_ranks(&folder, &["train job.toml output.log=job.toml"; 2]);
    assert_all_refused(ranks, 2, &["the job uses that file"]);
}

#[test]
fn a_rank_that_is_killed_or_frozen_is_named_by_all_the_others() {
    for (victim, signal, words) in [
        (0, "KILL", "its connection closed"),
        (3, "KILL", "its connection closed"),
        (0, "STOP", "silent for 3s"),
        (2, "STOP", "silent for 3s"),
    ] {
        let (folder, job) = (Folder::new(), format!("{ENDLESS} parallel.peer_timeout_s=3"));
        let mut ranks = start_ranks(&folder, &[&job[..]; 4]);
        wait_for_steps(&folder);
        let lost = ranks.remove(victim);
        lost.signal(signal);
        let name = format!("lost rank {victim} (stage {} of replica {})", victim % 2, victim / 2);
        assert_all_refused(ranks, 1, &[&name, words, "waits for"]);
    }
}

#[test]
fn a_stall_with_everyone_alive_shows_who_waits_and_is_no_lost_peer() {
    let folder = Folder::new();
    // Opening a pipe that nobody reads holds rank 0 up, after the ranks have met.
    assert!(
        std::process::Command::new("mkfifo").arg(folder.path("pipe")).status().unwrap().success()
    );
    let job = "train job.toml parallel.stages=2 output.log=pipe parallel.peer_timeout_s=2 parallel.stall_timeout_s=5";
    let stalled = start_ranks(&folder, &[job; 2]);
    let [_first, second] = stalled.try_into().ok().unwrap();
    assert_refused(
        &second.finish(),
        1,
        &["no progress for 5s", "on rank 1, the trainer waits for rank 0 (stage 0) to go on"],
    );
}

#[test]
fn a_meeting_that_cannot_happen_is_explained_on_every_rank() {
    let (folder, job) = (Folder::new(), "train job.toml parallel.startup_timeout_s=2");
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    let endpoints = format!("{address},{}", target::free_endpoints(1));
    let [first, second] = [0, 1].map(|rank| start_rank(&folder, &endpoints, rank, &[], job));
    let alone = start_rank(&folder, &target::free_endpoints(3), 0, &[], job);
    assert_refused(&first.finish(), 1, &[&format!("rank 0 cannot listen on {address}")]);
    assert_refused(&second.finish(), 1, &[&format!("rank 1 cannot join rank 0 at {address}")]);

    // The resolver takes this short form for a name, and gives loopback, as it may for a machine's own.
    let variables =
        [("RANK", "0"), ("WORLD_SIZE", "4"), ("LOCAL_WORLD_SIZE", "2"), ("MASTER_ADDR", "127.1")];
    assert_refused(
        &folder.run_with(&variables, job),
        1,
        &["127.1 is 127.0.0.1 here", "IP address"],
    );

    assert_refused(&alone.finish(), 1, &["rank 0 is still waiting for ranks 1, 2"]);
}

#[test]
fn a_stray_silent_or_wrong_caller_disturbs_nothing() {
    let (folder, endpoints) = (Folder::new(), target::free_endpoints(2));
    let start = |endpoints: &str, rank, secret| {
        start_rank(&folder, endpoints, rank, &[("STERNWHEEL_SECRET", secret)], "train job.toml")
    };
    let (first, address) = (start(&endpoints, 0, "paddle"), endpoints.split(',').next().unwrap());
    wait_until(|| TcpStream::connect(address).is_ok());
    let mut strays = [(); 3].map(|()| TcpStream::connect(address).unwrap());
    strays[1]
        .write_all(b"GET / HTTP/1.1\r\nHost: localhost\r\nUser-Agent: a port scanner\r\n\r\n")
        .unwrap();
    strays[2].write_all(&[&b"sternwheel\x01\x00"[..], &[0xff; 100]].concat()).unwrap();
    assert_refused(&start(&endpoints, 1, "oar").finish(), 1, &["another STERNWHEEL_SECRET"]);
    let larger = format!("{endpoints},{}", target::free_endpoints(1));
    assert_refused(
        &start(&larger, 2, "paddle").finish(),
        1,
        &["its job has 3 ranks, and that of rank 0 has 2"],
    );
    for rank in [start(&endpoints, 1, "paddle"), first].map(Running::finish) {
        assert!(rank.status == 0 && !rank.stderr.contains("paddle"), "{}", rank.stderr);
    }
}

#[test]
#[ignore = "runs a rank as another user, which needs root; scripts/check-checkpoints runs it"]
fn as_root_another_users_rank_joins_only_with_the_secret() {
    use std::os::unix::{fs::PermissionsExt, process::CommandExt};
    let (folder, job) = (Folder::new(), "train job.toml parallel.startup_timeout_s=2");
    std::fs::set_permissions(folder.path(""), PermissionsExt::from_mode(0o755)).unwrap();
    std::fs::copy(target::program("sternwheel").get_program(), folder.path("copy")).unwrap();
    let run = |secret: &[(&str, &str)]| {
        let endpoints = target::free_endpoints(2);
        let own = start_rank(&folder, &endpoints, 0, secret, job);
        let mut other = std::process::Command::new(folder.path("copy"));
        other.uid(65534).envs(secret.iter().copied());
        let place = [("PADDLE_TRAINER_ENDPOINTS", &*endpoints), ("PADDLE_TRAINER_ID", "1")];
        [folder.start_as(other, &place, job).finish(), own.finish()]
    };
    let [other, own] = run(&[]);
    assert_refused(&other, 1, &["another user's"]);
    assert_refused(&own, 1, &["still waiting for rank 1"]);
    assert_eq!(
        run(&[("STERNWHEEL_SECRET", "one that both know")]).map(|ended| ended.status),
        [0, 0]
    );
}
