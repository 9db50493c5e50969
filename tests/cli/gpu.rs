//! The choice of device, and what a step asks of a GPU. `scripts/check-cuda` runs the ignored tests.

use crate::support::*;
use std::collections::BTreeMap;
use std::path::PathBuf;
use sternwheel::Weights;

const MNIST: &str = "mnist model.weights=$ROOT/tests/data/mnist_cnn.safetensors data.shuffle=false \
                     data.batch_size=16 parallel.microbatches=3 train.steps=4";

const NO_GPU: &[(&str, &str)] = &[("CUDA_VISIBLE_DEVICES", "")];

#[test]
fn with_no_gpu_auto_takes_the_cpu_and_cuda_is_refused() {
    let folder = Folder::new();
    let finished = folder.run_with(NO_GPU, "train job.toml train.allow_tf32=true");
    assert!(finished.status == 0 && finished.stderr.contains("on CPU"), "{}", finished.stderr);
    let finished = folder.run_with(NO_GPU, "train job.toml parallel.device=cuda");
    assert_refused(&finished, 2, &["parallel.device", "NVIDIA driver"]);
}

#[test]
fn doctor_needs_no_gpu_and_shows_a_variable_as_text() {
    let under_srun = Folder::new().run_with(&[("SLURM_STEP_NUM_TASKS", "1")], "doctor").stdout;
    assert!(under_srun.contains("SLURM_STEP_NUM_TASKS=\"1\""), "{under_srun}");
    let finished = Folder::new().run_with(&[NO_GPU[0], ("RANK", "3\x1b[2J")], "doctor");
    assert_eq!(finished.status, 0);
    for words in ["Processor", "NVIDIA driver", "NVRTC", "cuBLASLt", r#"RANK="3\u{1b}[2J""#] {
        assert!(finished.stdout.contains(words), "{}", finished.stdout);
    }
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn on_gpus_mnist_matches_the_cpu_and_repeats_its_bits() {
    let folder = Folder::new();
    let run = |settings: &str| {
        let log = folder.train(&format!("{MNIST} {settings} output.weights=out.safetensors"));
        let losses = [column(&log, "step", "loss"), column(&log, "eval", "loss")].concat();
        (losses, Weights::load(folder.path("out.safetensors")).unwrap())
    };
    assert!(folder.succeed("train job.toml").stderr.contains("on GPU 0"));
    for (layout, tolerance) in [
        ("", 1e-5),
        ("parallel.replicas=2 parallel.allreduce=fp16 optimizer.clip_norm=0.5", 1e-4),
        ("parallel.replicas=2 parallel.shard_optimizer=true train.precision=fp16", 5e-3),
    ] {
        let (cpu, gpu) = (run(&format!("{layout} parallel.device=cpu")), run(layout));
        assert!(gpu == run(layout), "{layout}");
        let weights = |run: &(_, Weights)| run.1.get("conv1.weight").unwrap().to_f32();
        let weights =
            weights(&gpu).into_iter().zip(weights(&cpu)).map(|(a, b)| (a.into(), b.into()));
        for (found, expected) in gpu.0.iter().copied().zip(cpu.0.iter().copied()).chain(weights) {
            assert!((found - expected).abs() < tolerance, "{layout}: {found}, not {expected}");
        }
    }
}

/// How often each thing happens in one steady step.
fn steady_step(folder: &Folder, job: &str) -> BTreeMap<String, i64> {
    let [short, long] = [4, 6].map(|steps| {
        let line = format!("train {job} train.steps={steps}");
        let finished = folder.run_with(&[("EMULATOR_COUNTS", "counts")], &line);
        assert!(finished.status == 0 && finished.stderr.contains("GPU 1"), "{}", finished.stderr);
        let counts = std::fs::read_to_string(folder.path("counts")).unwrap();
        let lines = counts.lines().map(|line| line.split_once(' ').unwrap());
        BTreeMap::from_iter(
            lines.map(|(times, what)| (what.to_owned(), times.parse::<i64>().unwrap())),
        )
    });
    long.into_iter().map(|(what, times)| (what.clone(), (times - short[&what] + 1) / 2)).collect()
}

#[test]
#[ignore = "needs the emulator"]
fn emulated_a_steady_step_allocates_and_plans_nothing_and_waits_once() {
    let (folder, job) = (Folder::new(), "job.toml optimizer.clip_norm=1 train.precision=fp16");

    let step = steady_step(&folder, &format!("{job} parallel.stages=2 parallel.microbatches=4"));
    assert_eq!(
        ["allocations", "plans", "pageable copies"].map(|what| step[what]),
        [0; 3],
        "{step:?}"
    );
    // Four activations and their gradients, and the norms to stage 0 and back.
    assert_eq!((step["peer copies"], step["update_bucket"]), (10, 2), "{step:?}");
    assert_eq!((step["stream waits"], step["other waits"]), (2, 0), "{step:?}");
}

fn emulated(library: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("EMULATOR_LIBRARIES").expect("the emulator is not on"))
        .join(library)
}

/// Runs with only the driver on the loader's path, and only `venv` to search.
fn with_bare_driver(folder: &Folder, line: &str) -> Finished {
    folder.write("driver/libcuda.so.1", std::fs::read(emulated("libcuda.so.1")).unwrap());
    // A toolkit of another version must not be in the way.
    for name in ["libnvrtc.so", "libnvrtc.so.11.2", "libcublasLt.so"] {
        folder.write(&format!("driver/{name}"), std::fs::read(emulated("libcuda.so.1")).unwrap());
    }
    let [driver, venv] = ["driver", "venv"].map(|name| folder.path(name).display().to_string());
    let unset = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX", "PYTHONPATH"].map(|name| (name, ""));
    let set = [
        ("LD_LIBRARY_PATH", &*driver),
        ("VIRTUAL_ENV", &venv),
        ("HOME", &venv),
        ("PATH", "/usr/bin"),
    ];
    folder.run_with(&[&set[..], &unset].concat(), line)
}

#[test]
#[ignore = "needs the emulator, and no CUDA toolkit"]
fn emulated_a_missing_library_is_named_and_one_from_pip_is_found() {
    let (folder, job) = (Folder::new(), "train job.toml parallel.device=cuda");
    for (library, package) in
        [("libnvrtc.so.13", "nvidia-cuda-nvrtc"), ("libcublasLt.so.13", "nvidia-cublas")]
    {
        assert_refused(&with_bare_driver(&folder, job), 2, &[library, "pip install", package]);
        let Finished { status, stderr, .. } = with_bare_driver(&folder, "train job.toml");
        assert!(status == 0 && stderr.contains("on CPU") && stderr.contains(library), "{stderr}");
        let wheel = format!("venv/lib/python3.12/site-packages/nvidia/cu13/lib/{library}");
        folder.write(&wheel, std::fs::read(emulated(library)).unwrap());
    }
    assert_eq!(with_bare_driver(&folder, job).status, 0);
    let report = with_bare_driver(&folder, "doctor").stdout;
    assert!(
        report.contains("cu13/lib/libnvrtc.so.13") && report.matches("works").count() == 2,
        "{report}"
    );
}

#[test]
#[ignore = "needs the emulator"]
fn emulated_an_unfit_machine_gets_one_clear_error() {
    let folder = Folder::new();
    let run =
        |variable, job| folder.run_with(&[variable], &format!("train {job} parallel.device=cuda"));
    assert_refused(&run(("EMULATED_CUDA", "11080"), "job.toml"), 2, &["CUDA 11.8", "driver 525"]);
    assert_refused(&run(("EMULATED_CUDA", "12040"), "job.toml"), 2, &["libnvrtc.so.12", "-cu12"]);
    assert_refused(
        &run(("FLAGS_selected_gpus", "2"), "job.toml"),
        2,
        &["FLAGS_selected_gpus", "0 to 1"],
    );
    // Too little for the weights, for the library's workspace, and for the activations.
    for (mebibytes, job) in
        [("0", "job.toml"), ("8", "job.toml"), ("40", "mnist data.batch_size=2000")]
    {
        assert_refused(
            &run(("EMULATED_MIB", mebibytes), job),
            1,
            &["has no room", "smaller microbatches"],
        );
    }
    let chosen = run(("FLAGS_selected_gpus", "1"), "job.toml parallel.stages=2").stderr;
    assert!(chosen.contains("on GPU 1 (Emulated GPU)\n"), "{chosen}");
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn on_gpus_kernels_are_compiled_once_and_a_damaged_cache_is_replaced() {
    let folder = Folder::new();
    let train = || {
        assert_eq!(folder.run_with(&[("STERNWHEEL_CACHE", "own")], "train job.toml").status, 0);
        let mut files = folder.path("own/kernels").read_dir().unwrap();
        let (path, other) = (files.next().unwrap().unwrap().path(), files.next());
        assert!(other.is_none());
        (path.metadata().unwrap().modified().unwrap(), std::fs::read(&path).unwrap(), path)
    };
    let first @ (_, bytes, path) = &train();
    assert!(train() == *first);
    std::fs::write(path, &bytes[..bytes.len() / 2]).unwrap();
    assert_eq!(train().1.len(), bytes.len());
}

#[test]
fn a_diverged_loss_is_blamed_and_not_the_gradients_that_it_spoils() {
    let line = "train job.toml model.activation=relu optimizer.kind=sgd optimizer.lr=1e30 \
                optimizer.clip_norm=1e30 parallel.replicas=2 train.allow_tf32=true";
    for precision in ["f32", "bf16-mixed"] {
        let finished = Folder::new().run(&format!("{line} train.precision={precision}"));
        assert_refused(&finished, 1, &["step 2", "the loss of microbatch", "is not finite"]);
    }
}

#[test]
#[ignore = "needs the emulator"]
fn emulated_an_odd_vocabulary_leaves_every_product_fit_for_the_tensor_cores() {
    let folder = Folder::with_language_models();
    let model = "model.kind=gpt2 model.layers=1 model.heads=1 model.width=64 train.precision=bf16";
    let data =
        "data.tokenizer=language/llama/tokenizer.json data.path=language/text.txt data.seq_len=5";
    let step = steady_step(
        &folder,
        &format!("gpt-small {model} {data} data.batch_size=2 parallel.stages=2"),
    );
    assert!(step["head_losses"] > 0 && !step.contains_key("unaligned products"), "{step:?}");
}
