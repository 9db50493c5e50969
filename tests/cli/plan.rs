//! `plan`, and jobs that follow one.

use crate::cluster::{assert_all_refused, start_ranks};
use crate::support::*;
use serde_json::Value as Json;
use sternwheel::Device;

const STATED: &str = "plan.device_tflops=400 plan.memory_gb_per_s=3000 plan.link_gb_per_s=50";

fn plan(folder: &Folder, line: &str) -> Json {
    serde_json::from_str(&folder.succeed(&format!("plan {line} --json")).stdout).unwrap()
}

fn numbers(list: &Json) -> Vec<f64> {
    list.as_array().unwrap().iter().map(|value| value.as_f64().unwrap()).collect()
}

#[test]
fn it_predicts_the_memory_that_training_reports() {
    let folder = Folder::new();
    folder.write("text.txt", "the river runs ".repeat(400));
    let small = "gpt-small data.path=text.txt model.layers=2 model.width=48 data.seq_len=32";
    for job in [
        "mnist".into(),
        format!("{small} parallel.schedule=zb-v"),
        format!("{small} train.precision=bf16"),
    ] {
        let job = format!("{job} parallel.device=cpu train.steps=4");
        let summary = folder.succeed(&format!("train {job}")).stdout;
        let line = summary.lines().find(|line| line.starts_with("Tensor memory")).unwrap();
        let held = line
            .split(',')
            .map(|part| part.split(' ').nth_back(1).unwrap().parse::<f64>().unwrap());
        let predicted = numbers(&plan(&folder, &job)["peak_bytes"]);
        assert_eq!(predicted.len(), 2);
        for (predicted, held) in predicted.iter().map(|bytes| bytes / 1048576.0).zip(held) {
            assert!((predicted / held - 1.0).abs() < 0.05, "{job}: {predicted}, not {held}");
        }
    }
}

#[test]
fn timings_are_kept_so_that_plan_inspect_and_train_agree() {
    let (folder, job) = (
        Folder::new(),
        "job.toml model.hidden=[16,16,16] parallel.stages=2 parallel.schedule=auto",
    );
    let first = plan(&folder, job);
    assert_eq!(plan(&folder, job), first);
    assert!(
        first["step_ms"].as_f64().unwrap() > 0.0
            && (0.0..1.0).contains(&first["bubble"].as_f64().unwrap())
    );
    assert_eq!(first["runners_up"].as_array().unwrap().len(), 5);
    let cut = Vec::from_iter(
        first["cut"].as_array().unwrap().iter().map(|value| value.as_str().unwrap()),
    );
    let words =
        format!("planned as {}, cut at {}", first["schedule"].as_str().unwrap(), cut.join(", "));
    assert!(folder.succeed(&format!("train {job}")).stderr.contains(&words), "{words}");
    let given = format!("parallel.schedule={} parallel.cut={}", first["schedule"], first["cut"]);
    let listing = |more| folder.succeed(&format!("inspect {job} {more}")).stdout;
    assert_eq!(listing(""), listing(&given));
    if target::device() == Device::Cpu {
        let [cache] = &folder.names("cache/timings")[..] else { panic!() };
        folder.write(&format!("cache/timings/{cache}"), "{ cut short");
        assert_eq!(plan(&folder, job)["microbatches"], 8);
    }
}

#[test]
fn ranks_follow_one_plan_and_every_schedule_gives_the_same_bits_over_tcp() {
    let folder = Folder::with_language_models();
    let job = "train job.toml train.steps=2 optimizer.lr=0.1 model.dropout=0.1 parallel.replicas=2 parallel.microbatches=3 output.weights=out";
    folder.succeed(job);
    let expected = folder.weights("out");
    for schedule in ["auto", "interleaved", "zb-h1", "zb-v", "dualpipe-v"] {
        folder.succeed(&format!(
            "launch --procs 4 -- $SELF {job} parallel.link=tcp parallel.schedule={schedule}"
        ));
        assert!(folder.weights("out") == expected, "{schedule}");
    }
    let printed =
        folder.succeed("launch --procs 2 -- $SELF plan job.toml parallel.stages=2 --json").stdout;
    assert!(printed.starts_with("[rank 0] {") && printed.lines().count() == 1, "{printed}");
    let tight = format!("{job} parallel.memory_limit_gib=1e-6");
    assert_all_refused(
        start_ranks(&folder, &[&tight[..]; 2]),
        2,
        &["memory_limit_gib", "would need"],
    );
}

#[test]
fn a_head_that_is_more_than_a_stages_share_is_divided() {
    let found = plan(&Folder::new(), "$ROOT/benches/jobs/llama-1b.toml");
    assert!(found["bubble"].as_f64().unwrap() <= 0.1, "{found}");
}

#[test]
fn a_70b_llama_is_planned_from_its_config_alone() {
    let folder = Folder::new();
    let job = format!("$ROOT/benches/jobs/llama-70b.toml {STATED}");
    let unsharded = folder.start(&[], &format!("plan {job} parallel.shard_optimizer=false"));
    let found = plan(&folder, &job);
    let peaks = numbers(&found["peak_bytes"]);
    assert!(peaks.len() == 16 * 64 && peaks.iter().all(|&bytes| bytes <= 76.0 * 1073741824.0));
    // 16-bit weights and f32 gradients on every replica, and 12 bytes a weight divided among them.
    let weights = 70.554e9;
    assert!(peaks.iter().sum::<f64>() > weights * (64.0 * 6.0 + 12.0));
    // Six operations for each weight and token, but for the table's, and a little for attention.
    let floor_ms = 6.0 * (weights - 1.05e9) * 2048.0 * 4096.0 / 1024.0 / 400e12 * 1e3;
    let [step_ms, bubble] = ["step_ms", "bubble"].map(|key| found[key].as_f64().unwrap());
    assert!((1.0..1.33).contains(&(step_ms * (1.0 - bubble) / floor_ms)), "{found}");
    // Interleaving halves 1F1B's idle 15 parts in 47, and fits once enough is recomputed.
    assert!(found["schedule"] == "interleaved" && bubble < 0.25, "{found}");
    assert_refused(
        &unsharded.finish(),
        2,
        &["memory_limit_gib", "would fit with `shard_optimizer = true`"],
    );
}

#[test]
fn it_prints_a_timeline_and_draws_it() {
    let folder = Folder::new();
    let text = folder.succeed(&format!("plan mnist {STATED} --svg plan.svg")).stdout;
    assert!(text.starts_with("1f1b on 2 stages x 1 replica") && !text.contains('\x1b'), "{text}");
    let rows = Vec::from_iter(text.lines().filter(|line| line.starts_with("stage ")));
    assert!(
        rows.len() == 2 && rows[0].starts_with("stage 0 |F0") && rows[1].starts_with("stage 1 | "),
        "{text}"
    );
    assert!(folder.read("plan.svg").starts_with("<svg ") && text.contains("\nzb-h1 "));
    assert_refused(&folder.run("plan job.toml --svg job.toml"), 2, &["--svg", "something else"]);
    assert_refused(
        &folder.run("plan job.toml plan.device_tflops=1"),
        2,
        &["plan.memory_gb_per_s", "missing"],
    );
}

#[test]
fn a_schedule_file_runs_and_its_faults_name_their_place() {
    let (folder, job) = (Folder::new(), "job.toml parallel.schedule_file=table.csv");
    let expected = column(&folder.train("job.toml parallel.microbatches=2"), "step", "loss");
    assert_refused(
        &folder.run(&format!("train {job}")),
        2,
        &["parallel.schedule_file", "table.csv"],
    );
    let table = fenced(include_str!("../../docs/schedules.md"), "csv");
    folder.write("table.csv", format!("\u{feff}{}", table.replace('\n', "\r\n")));
    assert_eq!(column(&folder.train(job), "step", "loss"), expected);
    let short = folder.run(&format!("train {job} parallel.microbatch_size=1 output.log=log.jsonl"));
    assert_refused(&short, 2, &["parallel.schedule_file", "but a batch makes"]);
    assert_eq!(column(&folder.log(), "step", "loss"), expected);
    assert_refused(
        &folder.run(&format!("train {job} output.log=table.csv")),
        2,
        &["something else"],
    );
    assert_refused(
        &folder.run(&format!("train {job} parallel.schedule=gpipe")),
        2,
        &["together with"],
    );
    for (table, cause) in [
        (&b"0F0,0B0,0F1,0B1\n1F0,1F1,1B0,1B1"[..], "stage 0 waits at 0B0"),
        (b"0F0,0F1,0B0,0B1\n1F0,1F1,1B0", "1B1 is missing"),
        (b"0F0,0F1,0B0,0B1\n1F0,1Z1", "row 2, cell 2"),
        (b"\xff\xfe0\0F\x000\0", "UTF-8"),
    ] {
        folder.write("table.csv", table);
        assert_refused(&folder.run(&format!("train {job}")), 2, &["parallel.schedule_file", cause]);
    }
}

#[test]
fn a_batch_larger_than_the_data_is_planned_at_the_size_of_the_data() {
    let (folder, job) =
        (Folder::new(), "job.toml data.batch_size=10000000 parallel.memory_limit_gib=0.01");
    folder.succeed(&format!("train {job}"));
    folder.succeed(&format!("plan {job}"));
}
