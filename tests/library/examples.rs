//! The examples, as built programs, against Paddle's own runs of its three pipeline tests.

use crate::support::target;
use std::process::Stdio;

fn output_of(example: &str, args: &[&str]) -> String {
    let output = target::program(&format!("examples/{example}")).args(args).output();
    let output = output.expect(
        "`cargo test` builds the examples; with --test, run `cargo build --examples` first",
    );
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

const EXAMPLES: [(&str, f64); 3] = [
    ("pipeline_mnist", 5e-3),
    ("pipeline_mnist_multi_device", 1e-5),
    ("pipeline_mnist_one_device", 1e-5),
];

#[test]
fn their_five_losses_are_paddles() {
    let reference: serde_json::Value =
        serde_json::from_str(include_str!("../data/mnist_cnn.json")).unwrap();
    for (example, tolerance) in EXAMPLES {
        let output = output_of(example, &["--paddle-test"]);
        assert_eq!(output.lines().count(), 5);
        for (line, expected) in
            output.lines().zip(reference["paddle_tests"][example]["losses"].as_array().unwrap())
        {
            let gap = line.parse::<f64>().unwrap() - expected.as_f64().unwrap();
            assert!(gap.abs() < tolerance, "{example}: {line}, not {expected}");
        }
    }
}

#[test]
fn without_the_flag_they_learn_the_digits() {
    for (example, _) in EXAMPLES {
        let output = output_of(example, &[]);
        let accuracy: f64 =
            output.rsplit_once("test accuracy: ").unwrap().1.trim().parse().unwrap();
        assert!(accuracy > 0.93, "{example}: {accuracy}");
    }
}

#[test]
fn with_amp_their_losses_move_but_little() {
    for (example, _) in &EXAMPLES[..2] {
        let losses = |args| {
            output_of(example, args).lines().map(|line| line.parse().unwrap()).collect::<Vec<f64>>()
        };
        let (plain, mixed) = (losses(&["--paddle-test"]), losses(&["--paddle-test", "--amp"]));
        assert!(plain != mixed && mixed.len() == 5);
        assert!(
            plain.iter().zip(&mixed).all(|(plain, mixed)| (plain - mixed).abs() < 0.05),
            "{mixed:?}"
        );
    }
}

#[test]
fn the_gradient_examples_show_what_they_say() {
    let numbers = |line: &str| {
        line.split_whitespace().filter_map(|word| word.parse().ok()).collect::<Vec<f64>>()
    };
    let output = output_of("fp16_allreduce", &[]);
    let [whole, half] = [0, 1].map(|line| numbers(output.lines().nth(line).unwrap()));
    assert!(
        (half[0] / whole[0] - 0.5).abs() < 0.001 && (half[1] - whole[1]).abs() < 0.005,
        "{output}"
    );
    let output = output_of("sparse_adagrad", &[]);
    assert!(
        numbers(output.lines().nth(9).unwrap())[0] < 0.05 && output.ends_with("[0.0, 9.0, 0.0]\n"),
        "{output}"
    );
}

#[test]
fn the_custom_op_fits_its_wave() {
    let output = output_of("custom_op", &[]);
    let found: f32 = output.trim().rsplit_once(' ').unwrap().1.parse().unwrap();
    assert!((found - 1f32.sin()).abs() < 0.1, "{output}");
}

/// Each worker's five losses, under the variables that Paddle's test harness sets. GPUs are linked by NCCL.
fn of_two_workers(example: &str, args: &[&str]) -> [Vec<f64>; 2] {
    let endpoints = target::free_endpoints(2);
    let is_on_gpus = target::device() == sternwheel::Device::Cuda;
    let start = |rank: &str| {
        let mut command = target::program(&format!("examples/{example}"));
        if is_on_gpus {
            command.envs(target::for_nccl(rank.parse().unwrap(), 2));
        }
        command
            .args(args)
            .envs([("PADDLE_TRAINER_ID", rank), ("PADDLE_TRAINER_ENDPOINTS", &endpoints)]);
        command.envs(
            (example == "pipeline_mnist_one_device")
                .then_some(("PADDLE_MANUAL_PIPELINE_STAGE", "0")),
        );
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    ["0", "1"].map(start).map(|worker| {
        let output = worker.wait_with_output().unwrap();
        let (said, link) =
            (String::from_utf8(output.stderr).unwrap(), if is_on_gpus { "NCCL" } else { "TCP" });
        assert!(
            output.status.success() && said.contains(&format!("linked by {link}")),
            "{example}: {said}"
        );
        String::from_utf8(output.stdout)
            .unwrap()
            .lines()
            .map(|line| line.parse().unwrap())
            .collect()
    })
}

#[test]
fn two_worker_processes_match_one_process_of_one_stage() {
    let (plain, amp): (&[_], &[_]) = (&["--paddle-test"], &["--paddle-test", "--amp"]);
    for (example, workers, baseline, gap) in [
        ("pipeline_mnist", plain, plain, 0.0),
        ("pipeline_mnist", amp, amp, 0.0),
        ("pipeline_mnist", amp, plain, 0.05),
        ("pipeline_mnist_multi_device", plain, plain, 0.0),
        ("pipeline_mnist_multi_device", amp, plain, 0.05),
        ("pipeline_mnist_one_device", plain, plain, 1e-6),
    ] {
        let expected = output_of(example, &[baseline, &["--baseline"]].concat());
        let [first, second] = of_two_workers(example, workers);
        assert!(first == second && first.len() == 5, "{example}: {first:?} {second:?}");
        for (found, expected) in first.iter().zip(expected.lines()) {
            assert!(
                (found - expected.parse::<f64>().unwrap()).abs() <= gap,
                "{example}: {found}, not {expected}"
            );
        }
    }
}
