//! Jobs under Open MPI's `mpirun`. `scripts/check-mpi` runs them.

use crate::cluster::*;
use crate::support::*;
use std::process::Command;

/// Each program is a count of ranks, and then their command line. MPI keeps to shared memory and loopback.
fn mpirun(folder: &Folder, programs: &[(usize, String)]) -> Running {
    let programs =
        Vec::from_iter(programs.iter().map(|(ranks, line)| format!("-n {ranks} {line}")));
    let variables = [
        ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
        ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
        ("OMPI_MCA_btl", "self,vader"),
        ("OMPI_MCA_pml", "ob1"),
        ("OMPI_MCA_oob_tcp_if_include", "lo"),
        ("CUDA_VISIBLE_DEVICES", ""),
    ];
    folder.start_as(
        Command::new("mpirun"),
        &variables,
        &format!("--oversubscribe --bind-to none {}", programs.join(" : ")),
    )
}

#[track_caller]
fn assert_all_links_agree(folder: &Folder, job: &str) {
    let job =
        format!("train job.toml parallel.stages=2 output.log=log.jsonl output.weights=out {job}");
    folder.succeed(&format!("{job} parallel.replicas=2"));
    let expected = result(folder);
    for stage in [0, 1] {
        folder.write(
            &format!("stage{stage}"),
            format!("PADDLE_MANUAL_PIPELINE_STAGE={stage} exec \"$@\""),
        );
    }
    for (link, programs) in [
        ("MPI", vec![(4, format!("$SELF {job}"))]),
        ("TCP", vec![(4, format!("$SELF {job} parallel.link=tcp"))]),
        (
            "MPI",
            [1, 0, 1, 0]
                .map(|stage| (1, format!("sh stage{stage} $SELF {job} parallel.link=mpi")))
                .into(),
        ),
    ] {
        let Finished { status, stderr, .. } = mpirun(folder, &programs).finish();
        assert!(status == 0 && stderr.contains(&format!("linked by {link}")), "{stderr}");
        assert!(result(folder) == expected, "{programs:?}");
    }
}

#[test]
#[ignore = "needs Open MPI"]
fn under_mpirun_every_link_and_a_reversed_assignment_give_the_bits_of_threads() {
    // Wide enough for a bucket of several legs.
    let job = "model.hidden=[700,700] parallel.allreduce=fp16 optimizer.clip_norm=0.1 data.eval_path=data.safetensors";
    assert_all_links_agree(&Folder::new(), job);
    let job =
        "model.dropout=0.1 optimizer.kind=adamw optimizer.lr=0.01 data.batch_size=3 train.steps=5";
    assert_all_links_agree(
        &Folder::with_language_models(),
        &format!("{job} parallel.shard_optimizer=true"),
    );
    for schedule in ["interleaved", "zb-h1", "zb-v", "dualpipe-v"] {
        let job = format!("{job} train.steps=2 parallel.schedule={schedule}");
        assert_all_links_agree(&Folder::with_language_models(), &job);
    }
}

#[test]
#[ignore = "needs Open MPI"]
fn under_mpirun_a_failed_or_frozen_rank_ends_the_job() {
    let folder = Folder::new();
    let diverging = "$SELF train job.toml parallel.stages=2 model.activation=relu optimizer.kind=sgd optimizer.lr=1e30";
    let Finished { status, stderr, .. } = mpirun(&folder, &[(2, diverging.into())]).finish();
    assert!(status == 1 && stderr.contains("step 2, stage 1: the loss of microbatch"), "{stderr}");

    let (folder, job) = (Folder::new(), format!("$SELF {ENDLESS} parallel.peer_timeout_s=2"));
    folder.write("named", "echo $$ > pid; exec \"$@\"");
    let running = mpirun(&folder, &[(1, job.clone()), (1, format!("sh named {job}"))]);
    wait_for_steps(&folder);
    assert!(
        Command::new("sh")
            .args(["-c", &format!("kill -s STOP {}", folder.read("pid"))])
            .status()
            .unwrap()
            .success()
    );
    let Finished { status, stderr, .. } = running.finish();
    assert!(
        status == 1 && stderr.contains("lost rank 1 (stage 1): it was silent for 2s"),
        "{stderr}"
    );
}

#[test]
#[ignore = "needs Open MPI"]
fn under_mpirun_the_ranks_of_an_inner_launcher_take_tcp() {
    let Finished { status, stderr, .. } =
        mpirun(&Folder::new(), &[(2, "$SELF launch --procs 2 -- $SELF train job.toml".into())])
            .finish();
    assert!(status == 0 && stderr.matches("linked by TCP").count() == 2, "{stderr}");
}
