//! Sound jobs.

use crate::support::*;
use serde_json::{Value as Json, json};
use sternwheel::{Tensor, Weights};

#[test]
fn the_preset_learns_the_sample_and_says_that_it_is_one() {
    let folder = Folder::new();
    let finished = folder.succeed("train mnist output.log=log.jsonl");
    assert!(column(&folder.log(), "eval", "accuracy")[0] >= 0.95);
    assert!(finished.stderr.contains("sample of MNIST") && finished.stderr.contains("samples/s"));
    assert!(finished.stdout.contains("accuracy") && finished.stdout.contains("stage 1"));
}

#[test]
fn mnist_follows_paddles_losses_with_the_same_bits_on_one_two_and_three_stages() {
    let reference: Json = serde_json::from_str(include_str!("../data/mnist_cnn.json")).unwrap();
    let folder = Folder::new();
    let [one, two, three] = [1, 2, 3].map(|stages| {
        let log = folder.train(&format!(
            "mnist parallel.stages={stages} model.weights=$ROOT/tests/data/mnist_cnn.safetensors \
             optimizer.lr=0.01 optimizer.lr_schedule=constant \
             data.shuffle=false train.steps=20 optimizer.clip_norm=1e9 output.weights=out.safetensors"
        ));
        let weights = Weights::load(folder.path("out.safetensors")).unwrap();
        (column(&log, "step", "loss"), column(&log, "step", "grad_norm"), weights)
    });
    assert!(one == two && one == three);
    assert_eq!(one.0.len(), 20);
    for (step, loss) in one.0.iter().enumerate() {
        let gap = (loss - reference["losses"][step].as_f64().unwrap()).abs();
        assert!(gap < if step < 5 { 1e-5 } else { 2e-3 }, "step {step} is off by {gap}");
    }
    assert!((one.1[0] - reference["grad_global_norms"][0].as_f64().unwrap()).abs() < 1e-4);
}

#[test]
fn the_log_has_every_step_and_evaluation() {
    let log = Folder::new().train(
        "job.toml data.eval_path=data.safetensors train.epochs=2 train.eval_every=5 \
         optimizer.lr_schedule=piecewise optimizer.boundaries=[12] optimizer.rates=[0.01]",
    );
    assert_eq!(column(&log, "step", "step"), (1..=14).map(f64::from).collect::<Vec<_>>());
    assert_eq!(column(&log, "step", "samples")[5..8], [16.0, 4.0, 16.0]);
    assert_eq!(column(&log, "step", "lr")[11..], [0.05, 0.01, 0.01]);
    assert!(column(&log, "step", "step_ms").iter().all(|&ms| ms > 0.0));
    assert_eq!(column(&log, "eval", "step"), [5.0, 10.0, 14.0]);
    assert!(column(&log, "eval", "accuracy")[2] > 0.9);
}

#[test]
fn eval_finds_what_training_saved() {
    let (folder, job) = (Folder::new(), "job.toml data.eval_path=data.safetensors");
    let log = folder.train(&format!("{job} output.weights=new/w.safetensors"));
    for key in ["model.weights", "output.weights"] {
        let printed = folder
            .succeed(&format!("eval {job} {key}=new/w.safetensors parallel.stages=2 --json"))
            .stdout;
        let found: Json = serde_json::from_str(&printed).unwrap();
        assert!(
            ["loss", "accuracy"].iter().all(|&field| found[field] == log.last().unwrap()[field])
        );
    }
    let weights = Weights::load(folder.path("new/w.safetensors")).unwrap();
    assert_eq!(weights.get("layers.1.weight").unwrap().shape(), [2, 16]);
}

#[test]
fn inspect_lists_each_op_with_its_place() {
    let listing: Json =
        serde_json::from_str(&Folder::new().succeed("inspect mnist --json").stdout).unwrap();
    let ops = listing["ops"].as_array().unwrap();
    let conv2 = json!({"type": "conv2d", "role": "forward", "section": 1, "stage": 1,
        "inputs": ["pool1", "conv2.weight", "conv2.bias"], "outputs": ["conv2"]});
    assert!(ops.contains(&conv2));
    assert_eq!(
        ops.iter().filter(|op| op["type"] == "momentum" && op["role"] == "update").count(),
        6
    );
}

#[test]
fn init_prints_the_preset_as_a_job_file() {
    let folder = Folder::new();
    folder.write("mine.toml", folder.succeed("init mnist").stdout);
    let [preset, file] = ["mnist", "mine.toml"]
        .map(|job| column(&folder.train(&format!("{job} train.steps=2")), "step", "loss"));
    assert_eq!((preset.len(), &preset), (2, &file));
}

#[test]
fn a_job_saved_on_windows_in_another_folder_trains_the_same() {
    let folder = Folder::new();
    let moved = MLP_JOB.replace("data.safetensors", "../data.safetensors").replace('\n', "\r\n");
    folder.write("jobs/job.toml", format!("\u{feff}{}", moved.trim_end()));
    let [clean, saved] =
        ["job.toml", "jobs/job.toml"].map(|job| column(&folder.train(job), "step", "loss"));
    assert_eq!((clean.len(), &clean), (7, &saved));
}

#[test]
fn idx_files_are_read_gzipped_or_not_under_either_spelling() {
    let folder = Folder::new();
    for (name, renamed) in
        [("images-idx3-ubyte", "images.idx3-ubyte"), ("labels-idx1-ubyte", "labels-idx1-ubyte.gz")]
    {
        let packed =
            std::fs::File::open(target::root().join(format!("data/mnist-sample/train-{name}.gz")))
                .unwrap();
        let mut plain = Vec::new();
        std::io::copy(&mut flate2::read::GzDecoder::new(packed), &mut plain).unwrap();
        folder.write(&format!("plain/train-{renamed}"), plain);
    }
    let losses = |data| {
        column(&folder.train(&format!("mnist model.kind=mlp train.steps=3 {data}")), "step", "loss")
    };
    let [built_in, gzipped, plain] =
        ["", "data.path=$ROOT/data/mnist-sample", "data.path=plain"].map(losses);
    assert!(built_in.len() == 3 && built_in == gzipped && built_in == plain);
}

#[test]
fn embedding_mlp_learns_from_ids_with_everything_switched_on() {
    let folder = Folder::new();
    let ids: Vec<i64> = (0..200).map(|n| n * 37 % 50).collect();
    let label: Vec<i64> = ids.chunks(2).map(|pair| i64::from(pair[0] % 3 == 0)).collect();
    let [ids, label] =
        [Tensor::new(&[100, 2], &ids), Tensor::new(&[100], &label)].map(Result::unwrap);
    folder.write_tensors("data.safetensors", [("ids", ids), ("label", label)]);
    let job = "job.toml model.kind=embedding-mlp model.width=8 data.eval_path=data.safetensors";
    let log = folder.train(&format!(
        "{job} model.rows=50 optimizer.kind=adagrad optimizer.lr=0.2 train.steps=30 output.weights=w.st \
         optimizer.lr_schedule=linear optimizer.warmup_steps=10 optimizer.loss_scale=1e8 train.precision=fp16 \
         parallel.stages=2 parallel.replicas=2 parallel.allreduce=fp16 parallel.shard_optimizer=true"
    ));
    assert_eq!(column(&log, "eval", "accuracy"), [1.0]);
    assert_eq!([0, 5, 10, 20].map(|step| column(&log, "step", "lr")[step]), [0.0, 0.1, 0.2, 0.1]);
    assert!(
        log[0]["skipped"] == true && log[0]["grad_norm"].is_null() && log[29]["skipped"] == false
    );
    assert_eq!(column(&log, "step", "loss_scale")[..2], [1e8, 5e7]);
    assert_eq!(
        Weights::load(folder.path("w.st")).unwrap().get("embedding.weight").unwrap().shape(),
        [50, 8]
    );

    let refused = folder.run(&format!("train {job} model.rows=49"));
    assert_eq!(refused.status, 2);
    assert_eq!(
        refused.stderr,
        "error: data.safetensors: `ids` of sample 13 is 49, outside 0 to 48\n"
    );
}

#[test]
#[cfg(unix)]
fn weights_are_saved_through_a_link_and_keep_their_permissions() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let folder = Folder::new();
    folder.write("real.st", "old");
    std::fs::set_permissions(folder.path("real.st"), PermissionsExt::from_mode(0o640)).unwrap();
    symlink("real.st", folder.path("link.st")).unwrap();
    folder.succeed("train job.toml output.weights=link.st");
    assert!(Weights::load(folder.path("real.st")).unwrap().get("layers.0.bias").is_some());
    assert_eq!(folder.path("real.st").metadata().unwrap().permissions().mode() & 0o777, 0o640);
}

#[test]
fn every_command_is_completed_and_has_an_example_that_names_it() {
    let folder = Folder::new();
    let script = folder.succeed("completions bash").stdout;
    for command in
        ["train", "eval", "inspect", "plan", "preview", "init", "export", "generate", "completions"]
    {
        let help = folder.succeed(&format!("{command} --help")).stdout;
        assert!(help.contains(&format!("\n  sternwheel {command} ")), "{help}");
        assert!(script.contains(&format!("sternwheel,{command})")), "{command}");
    }
    let version = format!("sternwheel {}\n", env!("CARGO_PKG_VERSION"));
    assert_eq!(folder.succeed("--version").stdout, version);
}
