//! `launch`, with shell scripts as its ranks.

use crate::support::*;

fn launch(folder: &Folder, script: &str) -> Running {
    folder.write("rank.sh", script);
    folder.start(&[], "launch --procs 3 -- sh rank.sh")
}

/// Each rank leaves a child of its own, which holds a pipe open for as long as it lives.
const LINGERING: &str = "sleep 600 > pipe & touch ready$RANK; wait";

/// Returns once every rank's child has ended.
fn with_lingering_ranks(end: impl FnOnce(Running)) {
    let folder = Folder::new();
    assert!(
        std::process::Command::new("mkfifo").arg(folder.path("pipe")).status().unwrap().success()
    );
    let running = launch(&folder, LINGERING);
    let pipe = folder.path("pipe");
    let reader = std::thread::spawn(move || std::fs::read(pipe));
    wait_until(|| (0..3).all(|rank| folder.path(&format!("ready{rank}")).exists()));
    end(running);
    wait_until(|| reader.is_finished());
}

#[test]
fn each_rank_gets_its_variables_and_its_lines_a_label() {
    let finished = launch(
        &Folder::new(),
        "printf \"$RANK of $WORLD_SIZE ${#STERNWHEEL_SECRET}\"; echo note >&2",
    )
    .finish();
    let mut lines: Vec<_> = finished.stdout.lines().collect();
    lines.sort_unstable();
    assert_eq!(
        (finished.status, lines),
        (0, vec!["[rank 0] 0 of 3 64", "[rank 1] 1 of 3 64", "[rank 2] 2 of 3 64"])
    );
    assert!(finished.stderr.contains("[rank 2] note\n"), "{}", finished.stderr);
    assert_refused(
        &Folder::new().run("launch --procs 2 -- ./nothing"),
        2,
        &["cannot run \"./nothing\""],
    );
}

#[test]
fn the_first_cause_is_the_last_line_and_its_status_is_passed_on() {
    let script = "case $RANK in
        0) echo 'error: lost rank 1 (stage 1)' >&2; exit 1;;
        1) sleep 0.2; echo 'error: out of coal' >&2; echo 'backtrace' >&2; exit 7;;
        2) trap '' TERM; sleep 600;;
    esac";
    assert_refused(&launch(&Folder::new(), script).finish(), 7, &["rank 1: out of coal"]);
    assert_refused(
        &launch(&Folder::new(), "[ $RANK != 2 ] || kill -s KILL $$").finish(),
        137,
        &["rank 2 was ended by SIGKILL"],
    );
}

#[test]
fn an_error_is_shown_once_and_a_running_ranks_is_not_kept_back() {
    let script = "[ $RANK = 0 ] && { echo 'error: no coal' >&2; exit 1; }
        echo 'error: lost rank 0' >&2; exit 1";
    let stderr = launch(&Folder::new(), script).finish().stderr;
    assert_eq!(stderr, "[rank 1] error: lost rank 0\nerror: rank 0: no coal\n");

    let folder = Folder::new();
    let running =
        launch(&folder, "echo 'error: a leak' >&2; until [ -e mended ]; do sleep 0.1; done");
    wait_until(|| running.stderr().matches("] error: a leak\n").count() == 3);
    folder.write("mended", "");
    assert_eq!(running.finish().status, 0);
}

#[test]
fn a_signal_is_passed_on_and_nothing_outlives_the_launcher() {
    with_lingering_ranks(|running| {
        running.signal("TERM");
        assert_refused(&running.finish(), 143, &["was ended by SIGTERM"]);
    });
    with_lingering_ranks(|running| running.signal("KILL"));
}
