//! Jobs that need more memory or threads than they may have.

use crate::cluster::wait_for_steps;
use crate::support::*;

const TEXT_JOB: &str = "train gpt-small --set data.path=language/text.txt --set parallel.device=cpu --set parallel.threads=1";

#[test]
fn a_job_that_cannot_fit_is_refused_with_what_would() {
    let folder = Folder::with_language_models();
    folder.write("long.txt", "The wheel turns. ".repeat(9000));
    for (sizes, remedy) in [
        ("model.layers=64 --set model.width=12288", "with its stages on"),
        (
            "data.path=long.txt --set data.batch_size=1000 --set parallel.microbatches=1",
            "it would fit with `microbatch_size = 1`",
        ),
    ] {
        let ended =
            folder.shell(&format!("ulimit -v 4000000; \"$1\" {TEXT_JOB} --set {sizes}")).finish();
        assert_refused(&ended, 2, &["of this machine's memory", remedy]);
    }
}

#[test]
fn under_any_cap_on_memory_a_job_ends_with_one_message() {
    let (folder, mut failures) = (Folder::with_language_models(), 0);
    for mib in (100..500).step_by(25) {
        let job = "--set model.layers=2 --set data.seq_len=8 --set train.steps=1 --set output.weights=out";
        let ended =
            folder.shell(&format!("ulimit -v {}; \"$1\" {TEXT_JOB} {job}", mib << 10)).finish();
        if ended.status != 0 {
            assert_refused(&ended, ended.status.clamp(1, 2), &[]);
            assert_eq!(ended.stderr.matches("error: ").count(), 1, "{}", ended.stderr);
            failures += 1;
        }
    }
    assert!(failures > 0);
}

#[test]
fn threads_that_cannot_start_are_one_message() {
    let folder = Folder::with_language_models();
    for command in ["train job.toml", "preview job.toml", "launch --procs 2 -- true"] {
        // No thread can have a stack of a pebibyte.
        let ended = folder.run_with(
            &[("RUST_MIN_STACK", "1125899906842624"), ("STERNWHEEL_CACHE", "own")],
            command,
        );
        assert_refused(&ended, 1, &["cannot"]);
    }
}

#[test]
fn memory_grows_in_step_with_the_replicas() {
    let [one, few, many] = [1, 25, 200].map(|replicas| {
        let folder = Folder::with_language_models();
        let job = "train job.toml parallel.device=cpu parallel.threads=1 optimizer.clip_norm=1 output.log=log.jsonl";
        let running = folder.start(&[], &format!("{job} train.steps=100000000 parallel.replicas={replicas}"));
        wait_for_steps(&folder);
        running.peak_kib()
    });
    assert!(many - one < 12 * (few - one), "{one}, {few} and {many} KiB");
}
