//! `launch`, with shell scripts as its ranks.

use crate::cluster::{ENDLESS, wait_for_steps};
use crate::support::*;
use std::time::Duration;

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
        0) touch $STERNWHEEL_LOSS_MARK; echo 'error: lost rank 1 (stage 1)' >&2; exit 1;;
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
        touch $STERNWHEEL_LOSS_MARK; echo 'error: lost rank 0' >&2; exit 1";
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

#[test]
fn a_slow_reader_gets_every_line() {
    // More than a pipe holds once they are labelled, but not before, so the ranks end at once.
    let folder = Folder::new();
    folder.write("rank.sh", "seq 9000; seq 9000 >&2; echo 'error: cold' >&2; exit 1");
    let script = r#""$1" launch --procs 2 -- sh rank.sh 2>&1 | (sleep 3; cat)"#;
    let stdout = folder.shell(script).finish().stdout;
    assert_eq!(stdout.lines().count(), 2 * 2 * 9000 + 1);
    assert!(stdout.ends_with(": cold\n"));
}

#[test]
fn a_pause_does_not_split_a_line() {
    let stdout = launch(&Folder::new(), "printf no; sleep 1.2; echo ' coal'").finish().stdout;
    assert_eq!(stdout.matches("] no coal\n").count(), 3, "{stdout}");
}

#[test]
fn a_stream_that_does_not_block_gets_every_line() {
    let (mut reader, writer) = std::os::unix::net::UnixStream::pair().unwrap();
    writer.set_nonblocking(true).unwrap();
    let mut launcher = target::program("sternwheel")
        .args(["launch", "--procs", "1", "--", "seq", "100000"])
        .stdout(std::os::fd::OwnedFd::from(writer))
        .spawn()
        .unwrap();
    std::thread::sleep(Duration::from_millis(300));
    assert_eq!(std::io::read_to_string(&mut reader).unwrap().lines().count(), 100_000);
    assert!(launcher.wait().unwrap().success());
}

#[test]
fn a_signal_ends_a_launcher_whose_lines_nobody_reads() {
    let folder = Folder::new();
    folder.write("rank.sh", "trap '' TERM; seq 9000; touch done; exit 3");
    let mut running =
        folder.shell(r#"mkfifo pipe; exec "$1" launch --procs 1 -- sh rank.sh 1<>pipe"#);
    wait_until(|| folder.path("done").exists());
    // One that comes before the rank has ended is only passed on.
    wait_until(|| {
        running.signal("TERM");
        running.has_ended()
    });
    assert_eq!(running.finish().status, -1);
}

#[cfg(target_os = "linux")]
#[test]
fn something_that_left_its_group_does_not_keep_the_launcher() {
    let folder = Folder::new();
    let script = "setsid sh -c 'touch left$RANK; while [ -e rank.sh ]; do sleep 0.1; done' &
        until [ -e left$RANK ]; do sleep 0.1; done; printf 'error: no coal' >&2; exit 3";
    assert_refused(&launch(&folder, script).finish(), 3, &["no coal"]);
}

#[test]
fn a_hangup_is_passed_on_except_under_nohup() {
    let ranks = r#""$1" launch --procs 1 -- sh -c 'kill -s HUP $PPID; sleep $0'"#;
    let finished = Folder::new().shell(&format!("nohup {ranks} 0.5")).finish();
    assert_eq!(finished.status, 0, "{}", finished.stderr);

    // With a handler here, children do not inherit a `nohup` that the tests run under.
    let is_fatal = std::sync::Arc::new(true.into());
    signal_hook::flag::register_conditional_default(signal_hook::consts::SIGHUP, is_fatal).unwrap();
    let finished = Folder::new().shell(&format!("{ranks} 600")).finish();
    assert_refused(&finished, 129, &["was ended by SIGHUP"]);
}

#[test]
fn a_launcher_that_is_killed_as_it_starts_leaves_no_rank() {
    let folder = Folder::new();
    folder.write("rank.sh", "sleep 1; touch left");
    for micros in (0..40).map(|at| 1000 + 400 * at) {
        let running = folder.start(&[], "launch --procs 8 -- sh rank.sh");
        std::thread::sleep(Duration::from_micros(micros));
        drop(running);
    }
    std::thread::sleep(Duration::from_millis(1500));
    assert!(!folder.path("left").exists());
}

#[test]
fn suspending_the_launcher_suspends_its_ranks_and_no_peer_counts_as_lost() {
    let folder = Folder::new();
    let running = folder
        .start(&[], &format!("launch --procs 2 -- $SELF {ENDLESS} parallel.peer_timeout_s=2"));
    let logged = || folder.path("log.jsonl").metadata().unwrap().len();
    wait_for_steps(&folder);
    running.signal("TSTP");
    wait_until(|| {
        let before = logged();
        std::thread::sleep(Duration::from_millis(2500));
        logged() == before
    });
    let before = logged();
    running.signal("CONT");
    wait_until(|| logged() > before + 1000);
    running.signal("USR1");
    assert_refused(&running.finish(), 1, &["stopped by a signal", "that step is saved"]);
}

#[test]
fn a_rank_that_is_still_ending_when_another_has_failed_is_not_killed() {
    let folder = Folder::new();
    // Rank 0 has trained, and cannot get its summary out until this script reads it.
    let script = r#"[ $RANK = 1 ] && { "$@"; exit 3; }
        mkfifo pipe; exec 9<> pipe; timeout 0.2 cat /dev/zero >&9
        (sleep 6; timeout 1 cat <&9 > /dev/null) & "$@" >&9 && touch ended"#;
    folder.write("rank.sh", script);
    assert_eq!(folder.run("launch --procs 2 -- sh rank.sh $SELF train job.toml").status, 3);
    assert!(folder.path("ended").exists());
}
