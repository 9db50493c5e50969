//! Runs the binary in a scratch folder.

#[path = "../support/target.rs"]
pub mod target;

use serde_json::Value as Json;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use sternwheel::{DType, Device, Tensor, Weights};

pub const MLP_JOB: &str = r#"[model]
kind = "mlp"
hidden = [16]
activation = "tanh"
classes = 2

[data]
format = "tensors"
path = "data.safetensors"
batch_size = 16

[optimizer]
kind = "adam"
lr = 0.05
"#;

/// One step of SGD at rate 1 on the five lines, so that a weight moves by its gradient.
const LANGUAGE_JOB: &str = r#"[model]
pretrained = "language/gpt2"
dropout = 0.0

[data]
path = "language/lines.jsonl"
batch_size = 5
shuffle = false

[optimizer]
kind = "sgd"
lr = 1.0
"#;

pub struct Folder(tempfile::TempDir);

pub struct Finished {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

/// It is killed if it is dropped.
pub struct Running {
    child: Child,
    streams: [tempfile::NamedTempFile; 2],
}

/// A page's first block of code of this kind.
pub fn fenced<'a>(page: &'a str, kind: &str) -> &'a str {
    page.split(&format!("```{kind}\n")).nth(1).unwrap().split("```").next().unwrap()
}

/// Every test's deadline: a hang becomes a failure.
#[track_caller]
pub fn wait_until(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(240);
    while !holds() {
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::sleep(Duration::from_millis(3));
    }
}

impl Running {
    pub fn signal(&self, name: &str) {
        let kill = format!("kill -s {name} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    #[cfg(target_os = "linux")]
    pub fn peak_kib(&self) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
    }

    /// What it has written so far.
    pub fn stderr(&self) -> String {
        std::fs::read_to_string(&self.streams[1]).unwrap()
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn finish(mut self) -> Finished {
        wait_until(|| self.has_ended());
        let [stdout, stderr] =
            self.streams.each_ref().map(|file| std::fs::read_to_string(file).unwrap());
        Finished { status: self.child.wait().unwrap().code().unwrap_or(-1), stdout, stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Folder {
    /// Holds `job.toml`, and 100 samples whose label is the sign of their first feature.
    pub fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.write("job.toml", MLP_JOB);
        let x: Vec<f32> = (0..300).map(|n| (n as f32).sin()).collect();
        let label: Vec<i64> = x.chunks(3).map(|sample| i64::from(sample[0] > 0.0)).collect();
        folder.write_tensors(
            "data.safetensors",
            [
                ("x", Tensor::new(&[100, 3], &x).unwrap()),
                ("label", Tensor::new(&[100], &label).unwrap()),
            ],
        );
        folder
    }

    /// Holds another `job.toml`, and a copy of the tiny language models with their data.
    pub fn with_language_models() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.write("job.toml", LANGUAGE_JOB);
        folder.copy(&target::root().join("tests/data/language"), "language");
        folder
    }

    pub fn copy(&self, source: &Path, name: &str) {
        for entry in source.read_dir().unwrap().map(Result::unwrap) {
            let name = format!("{name}/{}", entry.file_name().display());
            match entry.path() {
                path if path.is_dir() => self.copy(&path, &name),
                path => self.write(&name, std::fs::read(path).unwrap()),
            }
        }
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn bytes(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    /// What a folder holds, in order, if it exists.
    pub fn names(&self, folder: &str) -> Vec<String> {
        let entries = self.path(folder).read_dir().into_iter().flatten();
        let mut names =
            Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
        names.sort();
        names
    }

    pub fn weights(&self, name: &str) -> Weights {
        Weights::load(self.path(name)).unwrap()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), content).unwrap();
    }

    pub fn write_tensors<'a>(
        &self,
        name: &str,
        tensors: impl IntoIterator<Item = (&'a str, Tensor)>,
    ) {
        Weights::from_iter(tensors).save(self.path(name)).unwrap();
    }

    /// The words of `line` are the arguments, and those with `=` get a `--set` before them. `~` is a
    /// space within one.
    pub fn run(&self, line: &str) -> Finished {
        self.run_with(&[], line)
    }

    pub fn run_with(&self, variables: &[(&str, &str)], line: &str) -> Finished {
        self.start(variables, line).finish()
    }

    /// `$SELF` is the binary, and `$TILDE` a real `~`.
    pub fn start(&self, variables: &[(&str, &str)], line: &str) -> Running {
        self.start_as(target::program("sternwheel"), variables, line)
    }

    /// The same with another program, such as a launcher.
    pub fn start_as(
        &self,
        mut command: Command,
        variables: &[(&str, &str)],
        line: &str,
    ) -> Running {
        let (own, root) = (target::program("sternwheel"), target::root());
        for word in line.split_whitespace() {
            let argument = word
                .replace('~', " ")
                .replace("$TILDE", "~")
                .replace("$ROOT", root.to_str().unwrap());
            let argument = argument.replace("$SELF", own.get_program().to_str().unwrap());
            command.args(word.contains('=').then_some("--set")).arg(argument);
        }
        // On a GPU, the tests share the compiled kernels.
        if target::device() == Device::Cpu || line.contains("data.mirror") {
            command.env("STERNWHEEL_CACHE", self.path("cache"));
        }
        command
            .env("HF_HUB_OFFLINE", "1")
            .env("HF_HOME", self.path("hf"))
            .env_remove("HF_HUB_CACHE");
        command.current_dir(&self.0).envs(variables.iter().copied());
        let streams = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        command
            .stdin(Stdio::null())
            .stdout(streams[0].reopen().unwrap())
            .stderr(streams[1].reopen().unwrap());
        Running { child: command.spawn().unwrap(), streams }
    }

    #[track_caller]
    pub fn succeed(&self, line: &str) -> Finished {
        let finished = self.run(line);
        assert_eq!(finished.status, 0, "{line}: {}", finished.stderr);
        finished
    }

    /// Runs a script in which `$1` is the binary.
    pub fn shell(&self, script: &str) -> Running {
        self.write("outer.sh", script);
        self.start_as(Command::new("sh"), &[], "outer.sh $SELF")
    }

    pub fn json(&self, name: &str) -> Json {
        serde_json::from_str(&self.read(name)).unwrap()
    }

    /// Adds or replaces keys in a JSON file.
    pub fn change_json(&self, name: &str, changes: Json) {
        let mut own = self.json(name);
        own.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        self.write(name, own.to_string());
    }

    /// Trains, and returns the log's lines.
    #[track_caller]
    pub fn train(&self, line: &str) -> Vec<Json> {
        self.succeed(&format!("train {line} output.log=log.jsonl"));
        self.log()
    }

    pub fn log(&self) -> Vec<Json> {
        let log = std::fs::read_to_string(self.path("log.jsonl")).unwrap();
        log.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

/// One field of every line of one event.
pub fn column(log: &[Json], event: &str, field: &str) -> Vec<f64> {
    log.iter()
        .filter(|line| line["event"] == event)
        .map(|line| line[field].as_f64().unwrap())
        .collect()
}

pub fn zeros(shape: &[usize]) -> Tensor {
    Tensor::zeros(DType::F32, shape)
}

#[track_caller]
pub fn assert_refused(finished: &Finished, status: i32, words: &[&str]) {
    let last = finished.stderr.lines().last().unwrap_or_default();
    assert_eq!(finished.status, status, "{words:?}: {}", finished.stderr);
    assert!(
        last.starts_with("error: ") && words.iter().all(|word| last.contains(word)),
        "{words:?}: {last}"
    );
    assert!(!finished.stderr.contains("panicked"), "{}", finished.stderr);
}
