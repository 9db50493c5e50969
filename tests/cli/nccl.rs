//! Jobs whose ranks are linked by NCCL. `scripts/check-cuda` runs them against a stand-in.

use crate::cluster::*;
use crate::support::*;

fn start_ranks(folder: &Folder, size: usize, on_last: &[(&str, &str)], line: &str) -> Vec<Running> {
    let (endpoints, line) =
        (target::free_endpoints(size), &format!("{line} parallel.stall_timeout_s=30"));
    let start = |rank| {
        let own = target::for_nccl(rank, size);
        let more = own
            .iter()
            .map(|(name, value)| (*name, &value[..]))
            .chain(on_last.iter().copied().filter(|_| rank + 1 == size));
        start_rank(folder, &endpoints, rank, &Vec::from_iter(more), line)
    };
    (0..size).map(start).collect()
}

/// With a tolerance of 0, to the bit. NCCL's sum is ours only for two replicas in `f32`.
#[track_caller]
fn assert_matches_one_process(
    folder: &Folder,
    [stages, replicas]: [usize; 2],
    tolerance: f64,
    job: &str,
) {
    let job = format!(
        "train job.toml parallel.stages={stages} output.log=log.jsonl output.weights=out {job}"
    );
    let numbers = || {
        let (log, weights) = (folder.log(), result(folder).1);
        let weights = weights.iter().flat_map(|(_, tensor)| tensor.to_f32()).map(f64::from);
        Vec::from_iter(
            ["step", "eval"]
                .into_iter()
                .flat_map(|event| column(&log, event, "loss"))
                .chain(weights),
        )
    };
    folder.succeed(&format!("{job} parallel.replicas={replicas}"));
    let expected = numbers();
    for rank in start_ranks(folder, stages * replicas, &[], &job)
        .into_iter()
        .map(Running::finish)
        .enumerate()
    {
        assert!(
            rank.1.status == 0 && (rank.0 > 0 || rank.1.stderr.contains("linked by NCCL")),
            "{job}: {}",
            rank.1.stderr
        );
    }
    let found = numbers();
    assert_eq!(found.len(), expected.len());
    for (found, expected) in found.iter().zip(expected) {
        assert!((found - expected).abs() <= tolerance, "{job}: {found}, not {expected}");
    }
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn over_nccl_every_schedule_gives_the_bits_of_one_process() {
    let folder = Folder::new();
    let job = "model.hidden=[16,8,8] train.steps=8 train.eval_every=4 data.eval_path=data.safetensors optimizer.clip_norm=0.1";
    for (layout, settings) in [
        ([4, 1], "parallel.schedule=1f1b"),
        ([4, 1], "parallel.schedule=1f1b parallel.microbatches=2"),
        ([3, 1], "parallel.schedule=gpipe"),
        // The short last batch leaves a replica with no samples.
        ([2, 2], "parallel.schedule=1f1b data.batch_size=33"),
        ([2, 2], "parallel.schedule=gpipe parallel.shard_optimizer=true"),
        ([3, 1], "parallel.schedule=zb-h1"),
        ([2, 1], "parallel.schedule=interleaved parallel.microbatches=3"),
        ([3, 1], "parallel.schedule=dualpipe-v"),
        ([2, 2], "parallel.schedule=zb-v data.batch_size=33"),
    ] {
        assert_matches_one_process(&folder, layout, 0.0, &format!("{job} {settings}"));
    }
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn over_nccl_ties_and_ragged_lines_give_the_bits_of_one_process() {
    let folder = Folder::with_language_models();
    let job =
        "model.dropout=0.1 optimizer.kind=adamw optimizer.lr=0.01 data.batch_size=3 train.steps=3";
    assert_matches_one_process(&folder, [3, 1], 0.0, job);
    // The tie's two ends share a stage in a V, and do not when interleaved.
    for schedule in ["zb-v", "interleaved"] {
        assert_matches_one_process(
            &folder,
            [2, 1],
            0.0,
            &format!("{job} parallel.schedule={schedule}"),
        );
    }
    assert_matches_one_process(
        &folder,
        [2, 2],
        0.0,
        &format!("{job} optimizer.clip_norm=0.5 parallel.shard_optimizer=true"),
    );
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn over_nccl_sixteen_bit_sums_agree_to_rounding_at_any_magnitude() {
    let folder = Folder::new();
    let job = "optimizer.kind=sgd optimizer.lr=0.5 train.steps=4";
    for (layout, tolerance, settings) in [
        ([2, 2], 1e-3, "parallel.allreduce=fp16"),
        ([1, 3], 1e-2, "parallel.allreduce=bf16 parallel.shard_optimizer=true"),
        // Gradients far beyond both ends of f16's range.
        (
            [1, 4],
            1e-2,
            "parallel.allreduce=fp16 train.precision=bf16-mixed optimizer.loss_scale=1e12",
        ),
        (
            [1, 4],
            1e-2,
            "parallel.allreduce=fp16 train.precision=bf16-mixed optimizer.loss_scale=1e-12",
        ),
        // Every step overflows, and all replicas must skip it.
        ([2, 2], 0.0, "train.precision=fp16 optimizer.loss_scale=1e9"),
    ] {
        assert_matches_one_process(&folder, layout, tolerance, &format!("{job} {settings}"));
    }
    write_ids(&folder);
    let job = format!("{SPARSE} optimizer.initial_accumulator=0.1");
    assert_matches_one_process(
        &folder,
        [2, 2],
        0.0,
        &format!("{job} parallel.shard_optimizer=true"),
    );
    // The table's gradient stays in f32, so a bucket has two types.
    assert_matches_one_process(&folder, [1, 3], 1e-2, &format!("{job} train.precision=bf16"));
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn over_nccl_a_lost_or_failed_rank_ends_the_others() {
    for (victim, signal) in
        [0, 1, 2, 3, 0, 1, 2, 3].map(|victim| (victim, "KILL")).into_iter().chain([(3, "STOP")])
    {
        let folder = Folder::new();
        let mut ranks =
            start_ranks(&folder, 4, &[], &format!("{ENDLESS} parallel.peer_timeout_s=3"));
        wait_for_steps(&folder);
        let lost = ranks.remove(victim);
        lost.signal(signal);
        assert_all_refused(
            ranks,
            1,
            &[&format!("lost rank {victim} (stage {} of replica {})", victim % 2, victim / 2)],
        );
    }
    let diverging = "train job.toml parallel.stages=2 model.activation=relu optimizer.kind=sgd optimizer.lr=1e30";
    assert_all_refused(
        start_ranks(&Folder::new(), 2, &[], diverging),
        1,
        &["step 2, stage 1: the loss of microbatch"],
    );
}

#[test]
#[ignore = "needs the emulator"]
fn emulated_an_error_inside_nccl_is_reported_by_all_and_no_spoilt_step_is() {
    let folder = Folder::new();
    let expected = column(&folder.train("job.toml parallel.stages=2"), "step", "loss");
    let failing = |group| start_ranks(&folder, 2, &[("EMULATED_NCCL_FAULT", group)], ENDLESS);
    assert_all_refused(failing("0"), 1, &["cannot start: the link actor of stage 1: NCCL failed"]);
    assert_all_refused(
        failing("25"),
        1,
        &["step 3, the link actor of stage 1: NCCL failed with ncclSystemError"],
    );
    assert_eq!(column(&folder.log(), "step", "loss"), expected[..2]);
}

#[test]
#[ignore = "needs the emulator"]
fn emulated_a_rank_that_dies_while_the_other_loads_a_kernel_is_named() {
    for group in ["2", "3", "4"] {
        let folder = Folder::new();
        let mut ranks = start_ranks(&folder, 2, &[("EMULATED_NCCL_DEATH", group)], ENDLESS);
        let dying = ranks.pop().unwrap();
        assert_all_refused(ranks, 1, &["lost rank 1"]);
        assert_eq!(dying.finish().status, 9);
    }
}

#[test]
#[ignore = "needs the emulator"]
fn emulated_auto_says_why_it_goes_without_nccl() {
    let launched = Folder::new().succeed("launch --procs 3 -- $SELF train job.toml");
    assert!(
        launched.stderr.contains("linked by TCP. NCCL is not used: ranks 0 and 2 share a GPU"),
        "{}",
        launched.stderr
    );
}
