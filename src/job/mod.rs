//! Job files: all that the `sternwheel` command does, as calls.
//!
//! ```no_run
//! let job = sternwheel::job::Job::open("mnist")?.set("parallel.stages=2")?;
//! println!("{:?}", job.train(&())?.evaluation);
//! # Ok::<(), sternwheel::Error>(())
//! ```
//!
//! Nothing here prints. Notes and warnings are `tracing` events, and an [`Observer`] hears of each step.

// It may import anything else in the library.

mod base;
mod evaluate;
mod export;
mod layout;
mod log;
mod outputs;
mod parse;
mod presets;
mod preview;
mod ranks;
mod run;
mod settings;
mod spec;
mod tables;

pub use export::{Exporter, export};
pub use parse::key_called;
pub use presets::preset;
pub use preview::Preview;
pub use settings::expand_path;

use crate::files::{read_text, write_whole};
use crate::{Error, Evaluation, Listing, Plan, Result, Step};
use settings::Settings;
use spec::{Reads, Spec};
use std::fs::File;
use std::path::{Path, PathBuf};

const MAX_JOB_BYTES: u64 = 1 << 20;

fn read_job(path: &Path) -> Result<String, String> {
    let what = format!("a job is a TOML file or a preset ({})", presets::names());
    if path.is_dir() || path.extension().is_some_and(|end| end == "safetensors") {
        return Err(format!("{what}; give weights after it, with `--set model.weights=PATH`"));
    }
    let text = read_text(path, MAX_JOB_BYTES);
    text.map_err(|cause| if path.is_file() { cause } else { format!("{cause}; {what}") })
}

/// A job's keys, as a file and any changes give them. Under a launcher, every rank makes the same calls.
#[derive(Clone, Debug)]
pub struct Job {
    settings: Settings,
    name: String,
    file: Option<PathBuf>,
}

impl Job {
    /// Reads a TOML file, or a [`preset`] by its name. Keys that do not exist are refused now, and values
    /// when the job is used.
    pub fn open(job: impl AsRef<Path>) -> Result<Self> {
        let (path, source) = (job.as_ref(), job.as_ref().display().to_string());
        let name = path.file_stem().unwrap_or_default().to_string_lossy().into();
        if let Ok(text) = preset(&source) {
            let settings = Settings::parse(format!("preset {source}"), PathBuf::new(), text)?;
            return Ok(Self { settings, name, file: None });
        }
        let text = read_job(path).map_err(|cause| Error::read(path, cause))?;
        let settings = Settings::parse(source, path.parent().unwrap_or(path).into(), &text)?;
        Ok(Self { settings, name, file: Some(path.into()) })
    }

    /// Changes one key, as `--set KEY=VALUE` does.
    pub fn set(mut self, assignment: &str) -> Result<Self> {
        self.settings.set(assignment).map(|()| self)
    }

    /// Trains, evaluates and saves, going on from any checkpoint. If it ends early, it first saves what it can.
    pub fn train(&self, observer: &dyn Observer) -> Result<Outcome> {
        run::train(&Spec::read(self, Reads::Samples)?, observer)
    }

    /// Evaluates the weights that the job names, or has saved, on its held-out data.
    pub fn evaluate(&self) -> Result<Evaluation> {
        evaluate::evaluate(&Spec::read(self, Reads::Samples)?)
    }

    /// The program as it will run.
    pub fn inspect(&self) -> Result<Listing> {
        let job = Spec::read(self, Reads::Sizes)?;
        job.listing(job.shaping_data()?.as_ref())
    }

    /// Predicts the job's time and memory. It draws the timeline in `svg`, unless the job needs that file.
    pub fn plan(&self, svg: Option<&Path>) -> Result<Plan> {
        let job = Spec::read(self, Reads::Sizes)?;
        let Some(path) = svg else { return job.plan() };
        outputs::check_alone(&job, path)
            .map_err(|cause| Error::invalid(format!("--svg: {}", Error::write(path, cause))))?;
        let plan = job.plan()?;
        outputs::keep_if_foreign(path, tables::output::SVG)
            .map_err(|cause| Error::write(path, cause))?;
        write_whole(path, plan.svg().as_bytes()).map(|()| plan)
    }

    /// A language model's training samples, as it will see them.
    pub fn preview(&self) -> Result<Preview> {
        Preview::new(Spec::read(self, Reads::Samples)?)
    }
}

/// An evaluation as a line of a job's log.
pub fn log_line(evaluation: &Evaluation) -> String {
    log::Event::eval(None, evaluation).line()
}

/// Follows a job as it trains, and can stop it. `()` does neither.
pub trait Observer: Sync {
    /// The job is about to train, and from now on has work to lose. `done` of its steps are behind it. Another
    /// rank's refusal may still end it before any step, and `end` is then not called.
    fn start(&self, _done: u64, _total: u64) {}

    /// After each step.
    fn step(&self, _step: &Step) {}

    /// After each evaluation but the last, which is in the [`Outcome`].
    fn evaluation(&self, _step: u64, _evaluation: &Evaluation) {}

    /// The steps are over, and the job only saves and evaluates.
    fn end(&self) {}

    /// Asked between batches. What this names, such as "a signal", makes every rank save and stop.
    fn stopped_by(&self) -> Option<&str> {
        None
    }

    /// Asked before each line of the log, which may be a pipe that nobody reads. `false` skips the line.
    fn wait_for_log(&self, _log: &File) -> bool {
        true
    }
}

impl Observer for () {}

/// What came of a job. Only rank 0 has the paths.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Outcome {
    /// The steps that have been taken.
    pub steps: u64,
    /// On the held-out data after the last step, if there is any.
    pub evaluation: Option<Evaluation>,
    /// A pretrained model's held-out loss before the first step.
    pub first_loss: Option<f32>,
    /// With `checkpoint.keep_best`: the step whose model was saved, and its held-out loss.
    pub best: Option<(u64, f32)>,
    /// Whether `train.patience` ran out before the steps did.
    pub stopped_early: bool,
    /// The file of weights that was saved.
    pub weights: Option<PathBuf>,
    /// The folder of the whole model that was saved.
    pub model_dir: Option<PathBuf>,
    /// The folder of the adapter that was saved.
    pub adapter_dir: Option<PathBuf>,
    /// Each place that held something else, and where that is now.
    pub set_aside: Vec<(PathBuf, PathBuf)>,
    /// `model.weights`, if a restarted job found its own result there and so trained nothing.
    pub already_trained: Option<PathBuf>,
}
