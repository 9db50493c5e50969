//! Bad input gets status 2 and one message that names the place and the cause, before step 1.

use crate::support::*;
use std::io::{BufRead, BufReader, Write};
use sternwheel::{DType, Tensor, Weights};

#[track_caller]
fn assert_refused(folder: &Folder, line: &str, expected: &str) {
    folder.write("log.jsonl", "an earlier run");
    let (command, rest) = line.split_once(' ').unwrap();
    let Finished { status, stdout, stderr } =
        folder.run(&format!("{command} output.log=log.jsonl {rest}"));
    assert_eq!((status, stdout.as_str(), stderr.lines().count()), (2, "", 1), "{stderr}");
    assert!(stderr.contains(expected), "{stderr}");
    assert_eq!(std::fs::read(folder.path("log.jsonl")).unwrap(), b"an earlier run");
}

#[test]
fn faults_in_a_job_file_are_named_by_line() {
    let folder = Folder::new();
    let cases = [
        (
            "batch_size",
            "bach_size",
            "bad.toml, line 10: unknown key `data.bach_size`; the nearest is `data.batch_size`",
        ),
        (
            "lr = 0.05",
            "stages = 2",
            "line 14: unknown key `optimizer.stages`; the nearest is `parallel.stages`",
        ),
        (
            "[optimizer]",
            "[optimiser]",
            "line 12: unknown table `optimiser`; the nearest is `optimizer`",
        ),
        (
            "0.05",
            "\"fast\"",
            "line 14: `optimizer.lr`: invalid type: string \"fast\", expected a number",
        ),
        ("0.05", "-1", "line 14: `optimizer.lr`: it must be finite and at least 0, not -1"),
        ("0.05", "0,05", "line 14: "),
        (
            "lr = 0.05",
            "momentum = 0.5",
            "line 14: `optimizer.momentum`: it has no effect unless `kind` is \"momentum\"",
        ),
        (
            "\"tanh\"",
            "\"gelu\"",
            "line 4: `model.activation`: unknown value `gelu`, expected `relu` or `tanh`",
        ),
        (
            "[16]",
            "[16, 0]",
            "line 3: `model.hidden`: invalid value: integer `0`, expected a whole number above 0",
        ),
        (
            "[16]",
            "[1000000, 1000000]",
            "bad.toml: `model`: it cannot be built: `layers.1.weight` would be",
        ),
        ("classes = 2", "", "bad.toml: `model.classes`: it is missing"),
    ];
    for (good, bad, expected) in cases {
        folder.write("bad.toml", MLP_JOB.replace(good, bad));
        assert_refused(&folder, "train bad.toml", expected);
    }
    folder.write("bad.toml", b"\xff\xfe[\0");
    assert_refused(&folder, "train bad.toml", "bad.toml: it is not UTF-8 text");
    assert_refused(&folder, "train mnsit", "a job is a TOML file or a preset (mnist, ");
    assert_refused(&folder, "eval data.safetensors", "with `--set model.weights=PATH`");
}

#[test]
fn settings_that_cannot_be_honoured_are_refused() {
    let folder = Folder::new();
    let cases = [
        (
            "parallel.stage=2",
            "--set: unknown key `parallel.stage`; the nearest is `parallel.stages`",
        ),
        (
            "parallel.stages=40",
            "--set: `parallel.stages`: this model can be cut into at most 9 stages, not 40",
        ),
        (
            "parallel.cut=[\"conv3\"]",
            "`parallel.cut`: the model has no layer `conv3`; it has conv1,",
        ),
        ("parallel.replicas=1000", "`parallel.replicas`: it must be from 1 to 128, not 1000"),
        (
            "parallel.microbatch_size=1 data.batch_size=5000",
            "`parallel.microbatch_size`: it makes 5000 microbatches",
        ),
        (
            "train.steps=5 train.epochs=1",
            "`train.steps`: it cannot be set together with `train.epochs`",
        ),
        ("optimizer.learning_rate=1", "the nearest is `optimizer.lr`"),
        ("optimizer.rates=[1]", "it has no effect unless `lr_schedule` is \"piecewise\""),
        ("model.hidden=[3]", "`model.hidden`: it has no effect with this `kind`"),
        ("optimizer.no_decay=[\"bias\"]", "`optimizer.no_decay`: it has no effect without"),
        (
            "optimizer.decay_steps=3 optimizer.warmup_steps=6",
            "`optimizer.decay_steps`: it must be more than the 6 steps of warm-up",
        ),
        (
            "optimizer.no_decay=[\"norm\"] optimizer.weight_decay=0.1",
            "`optimizer.no_decay`: `norm` picks no parameter",
        ),
        ("optimizer.loss_scale=0", "`optimizer.loss_scale`: it must be finite and above 0"),
        ("parallel.allreduce=f16", "unknown value `f16`, expected one of `f32`, `fp16`, `bf16`"),
        ("output.weights=.", "`output.weights`: cannot write .: it is a folder"),
        ("output.weights=job.toml/w", "`output.weights`: cannot write job.toml/w: "),
    ];
    for (settings, expected) in cases {
        assert_refused(&folder, &format!("train mnist {settings}"), expected);
    }
    assert_refused(
        &folder,
        "train job.toml output.log=./data.safetensors",
        "the job uses that file for something else",
    );
    std::fs::hard_link(folder.path("data.safetensors"), folder.path("linked")).unwrap();
    assert_refused(
        &folder,
        "train job.toml output.log=linked",
        "the job uses that file for something else",
    );
    assert_refused(&folder, "eval job.toml", "`data.eval_path`: it is missing");
}

#[test]
fn weights_that_do_not_fit_are_refused() {
    let folder = Folder::new();
    let path = target::root().join("tests/data/mnist_cnn.safetensors");
    let good = Weights::load(&path).unwrap();
    let cases = [
        (
            "fc.weight",
            zeros(&[800, 10]),
            "w.st: `fc.weight` has shape [800, 10], but the model needs [10, 800]",
        ),
        ("fc2.bias", zeros(&[1]), "w.st: the model has no parameter `fc2.bias`"),
        ("fc.bias", Tensor::zeros(DType::I64, &[10]), "w.st: `fc.bias` holds integers, not floats"),
        (
            "fc.bias",
            Tensor::new(&[10], &[f32::NAN; 10]).unwrap(),
            "w.st: `fc.bias` holds NaN in row 0",
        ),
    ];
    for (name, tensor, expected) in cases {
        let others = good
            .iter()
            .filter(|(other, _)| *other != name)
            .map(|(other, tensor)| (other, tensor.clone()));
        folder.write_tensors("w.st", others.chain([(name, tensor)]));
        assert_refused(&folder, "train mnist model.weights=w.st", expected);
    }
    folder.write_tensors("w.st", []);
    assert_refused(&folder, "train mnist model.weights=w.st", "w.st: `conv1.bias` is missing");
    folder.write("w.st", &std::fs::read(path).unwrap()[..5000]);
    assert_refused(
        &folder,
        "train mnist model.weights=w.st",
        "w.st: it is not a whole safetensors file",
    );
}

fn idx(shape: &[u32], data: &[u8]) -> Vec<u8> {
    let lengths = shape.iter().flat_map(|len| len.to_be_bytes());
    [0, 0, 8, shape.len() as u8].into_iter().chain(lengths).chain(data.iter().copied()).collect()
}

#[test]
fn damaged_idx_files_are_refused() {
    let (images, labels) = (idx(&[2, 28, 28], &[0; 1568]), idx(&[2], &[3, 4]));
    let gzipped =
        std::fs::read(target::root().join("data/mnist-sample/train-images-idx3-ubyte.gz")).unwrap();
    let cases = [
        (
            "train-images-idx3",
            images[..1000].to_vec(),
            "it is cut off: its header claims [2, 28, 28], which is 1568 bytes, but it holds 984",
        ),
        ("train-images-idx3", images[..9].to_vec(), "it is cut off inside its header"),
        ("train-images-idx3", gzipped[..9000].to_vec(), "the gzip data is cut off"),
        (
            "train-images-idx3",
            idx(&[20_000_000, 28, 28], &[0; 5]),
            "it is cut off: its header claims [20000000, 28, 28]",
        ),
        (
            "train-images-idx3",
            idx(&[u32::MAX; 3], &[]),
            "its header claims [4294967295, 4294967295, 4294967295]",
        ),
        (
            "train-images-idx3",
            idx(&[1, 28, 28], &[0; 1568]),
            "its header claims [1, 28, 28], which is 784 bytes, but it holds more",
        ),
        ("train-images-idx3", b"<html>".to_vec(), "it does not start as an IDX file"),
        ("train-labels-idx1", idx(&[1], &[3]), "`label` has 1 samples, but `x` has 2"),
        ("train-labels-idx1", idx(&[2], &[3, 10]), "`label` of sample 1 is 10, outside 0 to 9"),
        ("t10k-labels-idx1", idx(&[2], &[255, 0]), "`label` of sample 0 is 255, outside 0 to 9"),
        (
            "t10k-images-idx3",
            idx(&[2, 1, 1], &[0; 2]),
            "`x` is f32[2, 1, 1, 1], but the model takes f32[batch, 1, 28, 28]",
        ),
    ];
    for (name, content, expected) in cases {
        let folder = Folder::new();
        for prefix in ["train", "t10k"] {
            folder.write(&format!("d/{prefix}-images-idx3-ubyte"), &images);
            folder.write(&format!("d/{prefix}-labels-idx1-ubyte"), &labels);
        }
        folder.write(&format!("d/{name}-ubyte"), content);
        assert_refused(&folder, "train mnist data.path=d", &format!("d/{name}-ubyte: {expected}"));
    }
}

#[test]
fn tensors_that_are_no_data_set_are_refused() {
    let folder = Folder::new();
    let label = |values: &[i64]| ("label", Tensor::new(&[values.len()], values).unwrap());
    let cases = [
        ([("x", zeros(&[2, 3])), label(&[0, -1])], "`label` of sample 1 is -1, outside 0 to 1"),
        ([("x", zeros(&[0, 3])), label(&[])], "`x` has shape [0, 3], which holds no samples"),
        (
            [("x", zeros(&[2, 3])), ("label", zeros(&[2]))],
            "`label` is f32[2], not one integer per sample",
        ),
        (
            [("X", zeros(&[1, 3])), label(&[0])],
            "it must hold `label`, and `x` or `ids`, but holds [\"X\", \"label\"]",
        ),
        (
            [("x", Tensor::new(&[2, 1], &[0.0, f32::INFINITY]).unwrap()), label(&[0, 0])],
            "`x` holds inf in row 1",
        ),
    ];
    for (tensors, expected) in cases {
        folder.write_tensors("data.safetensors", tensors);
        assert_refused(&folder, "train job.toml", &format!("data.safetensors: {expected}"));
    }
}

#[test]
fn divergence_ends_the_job_with_the_step_and_the_stage_and_saves_nothing() {
    let folder = Folder::new();
    let finished =
        folder.run("train mnist optimizer.lr=1e30 output.weights=w.st output.log=log.jsonl");
    assert_eq!(finished.status, 1);
    assert!(
        finished
            .stderr
            .ends_with("error: step 2, stage 1: the loss of microbatch 0 is not finite\n")
    );
    assert!(!folder.path("w.st").exists() && folder.log().len() == 1);

    let finished = folder.run("train mnist optimizer.lr=1e30 train.steps=1 output.log=log.jsonl");
    assert!(finished.stderr.ends_with("error: step 1, stage 1: the held-out loss is not finite\n"));
    assert!(finished.status == 1 && folder.log()[1]["loss"].is_null());
}

#[test]
fn a_download_that_is_not_mnist_is_refused_by_its_checksum() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mirror = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        BufReader::new(&stream).lines().map(Result::unwrap).find(String::is_empty);
        let body =
            std::fs::read(target::root().join("data/mnist-sample/train-images-idx3-ubyte.gz"))
                .unwrap();
        write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", body.len()).unwrap();
        stream.write_all(&body).unwrap();
    });
    let folder = Folder::new();
    let finished = folder.run(&format!("train mnist data.dataset=mnist data.mirror={mirror}"));
    assert_eq!(finished.status, 1);
    assert!(
        finished.stderr.contains("train-images-idx3-ubyte.gz: its checksum is"),
        "{}",
        finished.stderr
    );
    assert!(!folder.path("cache/mnist/train-images-idx3-ubyte.gz").exists());
}

#[test]
fn a_scaled_run_that_ends_diverged_fails() {
    let finished = Folder::new().run("train job.toml optimizer.lr=1e6 train.precision=fp16");
    assert_eq!(finished.status, 1);
    assert!(
        finished.stderr.ends_with("step 7, stage 0: the last loss is not finite\n"),
        "{}",
        finished.stderr
    );
}

#[test]
fn a_wrong_use_of_a_command_points_to_the_right_one() {
    let folder = Folder::new();
    folder.succeed("train job.toml checkpoint.dir=saves");
    folder.write("hf/hub/models--someone--tiny/refs/main", "abc");
    std::fs::create_dir(folder.path("empty")).unwrap();
    for (line, expected) in [
        ("train job.toml --checkpoint-dir a", "use '--set checkpoint.dir=VALUE'"),
        ("train job.toml --epochs 2", "use '--set train.epochs=VALUE'"),
        ("train job.toml --learning-rate 2", "use '--set optimizer.lr=VALUE'"),
        ("init", "mnist, gpt-small or distilgpt2"),
        ("generate saves --prompt a", "a checkpoint, which `sternwheel export` makes into a model"),
        ("generate empty --prompt a", "until the job has finished"),
        ("generate tiny --prompt a", "the cache has `someone/tiny`"),
        ("export data.safetensors out", "it is a file, and checkpoints are folders"),
        ("launch --procs 3 -- $SELF train mnist", "set it to 3, or to a number that divides 3"),
    ] {
        let Finished { status, stderr, .. } = folder.run(line);
        assert_eq!((status, stderr.matches(expected).count()), (2, 1), "{line}: {stderr}");
    }
    assert!(!folder.run("generate saves --prompt a --epochs 2").stderr.contains("--set"));
}
