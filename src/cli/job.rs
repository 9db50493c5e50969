//! A job: its settings, read into the library's types.

use crate::base::Base;
use crate::checkpoint::CheckpointSpec;
use crate::classifier::Classifier;
use crate::data::{DataSpec, Samples};
use crate::failure::Failure;
use crate::language::export::Export;
use crate::language::{LanguageSpec, lora};
use crate::model::{Kind, Model};
use crate::monitors::Monitors;
use crate::optimizer::OptimizerSpec;
use crate::settings::{Settings, key_called};
use crate::strategy;
use crate::{note, presets};
use std::collections::BTreeMap;
use std::io::Read;
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use sternwheel::{
    DType, Dataset, Error, Listing, Optimizer, Plan, Program, Role, Strategy, Tensor, Trainer,
    Weights,
};

const MAX_JOB_BYTES: u64 = 1 << 20;

enum Length {
    Steps(u64),
    Epochs(u64),
}

/// What is not finite at the end of a run or an evaluation.
#[derive(Clone, Copy)]
pub enum Spoilt<'a> {
    Weight(&'a str),
    HeldOutLoss,
    LastLoss,
}

pub struct Job {
    pub settings: Settings,
    /// The preset's, or the file's without its folder and ending.
    pub name: String,
    /// The job file, its schedule and its tokenizer, if they are files.
    pub files: Vec<PathBuf>,
    pub model: Model,
    pub initial_weights: Option<PathBuf>,
    pub data: DataSpec,
    pub optimizer: OptimizerSpec,
    strategy: Strategy,
    length: Length,
    pub seed: u64,
    pub eval_every: Option<NonZeroU64>,
    pub checkpoint: CheckpointSpec,
    pub autosaves: bool,
    pub log: Option<PathBuf>,
    pub monitors: Monitors,
    pub final_weights: Option<PathBuf>,
    pub exports: Vec<(Export, PathBuf)>,
}

/// What a command reads of a job's samples.
#[derive(Clone, Copy, PartialEq)]
pub enum Reads {
    Samples,
    /// A language model then needs no tokenizer and no text.
    Sizes,
}

/// Reads a file that a person wrote.
pub fn read_text(path: &Path, most_bytes: u64) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path)
        .and_then(|file| file.take(most_bytes + 1).read_to_end(&mut bytes));
    if read.map_err(|cause| cause.to_string())? as u64 > most_bytes {
        return Err(format!("it is larger than such a file may be ({most_bytes} bytes)"));
    }
    String::from_utf8(bytes).map_err(|_| "it is not UTF-8 text; save it as UTF-8".into())
}

fn read_job(path: &Path) -> Result<String, String> {
    let what = format!("a job is a TOML file or a preset ({})", presets::names());
    if path.is_dir() || path.extension().is_some_and(|end| end == "safetensors") {
        return Err(format!("{what}; give weights after it, with `--set model.weights=PATH`"));
    }
    let text = read_text(path, MAX_JOB_BYTES);
    text.map_err(|cause| if path.is_file() { cause } else { format!("{cause}; {what}") })
}

impl Job {
    pub fn load(job: &Path, overrides: &[String], reads: Reads) -> Result<Self, Failure> {
        let name = job.display().to_string();
        let preset = presets::find(&name);
        let mut settings = match preset {
            Some(text) => Settings::parse(format!("preset {name}"), PathBuf::new(), text)?,
            None => {
                let text = read_job(job).map_err(|cause| Failure::in_file(job, cause))?;
                Settings::parse(name, job.parent().unwrap_or(Path::new("")).into(), &text)?
            }
        };
        overrides.iter().try_for_each(|assignment| settings.set(assignment))?;
        settings.check_alternatives()?;
        let initial_weights = settings.path("model.weights")?;
        let kind = Kind::read(&mut settings)?;
        let language = match kind {
            Kind::Language(kind) => Some(LanguageSpec::read(&mut settings, kind)?),
            Kind::Classifier(_) => None,
        };
        let data = DataSpec::read(&mut settings, kind)?;
        let classifier = match kind {
            Kind::Classifier(kind) => {
                Some(Classifier::read(&mut settings, kind, data.usual_classes())?)
            }
            Kind::Language(_) => None,
        };
        let mut exports = Vec::new();
        for export in [Export::Model, Export::Adapter] {
            exports.extend(settings.path(export.key())?.map(|folder| (export, folder)));
        }
        if let Some((export, _)) = exports.first().filter(|_| language.is_none()) {
            return Err(
                settings.blame(export.key(), "it is for language models; set `output.weights`")
            );
        }
        let table = settings.path(strategy::SCHEDULE_FILE)?;
        let files = [
            table.as_deref(),
            preset.is_none().then_some(job),
            language.as_ref().and_then(LanguageSpec::tokenizer_path),
        ];
        let (epochs, precision) = (
            settings.get("train.epochs")?.unwrap_or(1),
            settings.get("train.precision")?.unwrap_or_default(),
        );
        let monitors = Monitors::read(&mut settings)?;
        let autosaves = settings.get("output.autosave")?.unwrap_or(true);
        Ok(Self {
            name: job.file_stem().unwrap_or_default().to_string_lossy().into(),
            autosaves,
            files: files.into_iter().flatten().map(Into::into).collect(),
            initial_weights,
            data,
            optimizer: OptimizerSpec::read(&mut settings)?,
            strategy: strategy::read(&mut settings)?.trace(monitors.is_traced()),
            monitors,
            length: settings.get("train.steps")?.map_or(Length::Epochs(epochs), Length::Steps),
            seed: settings.get("train.seed")?.unwrap_or(0),
            eval_every: settings.get("train.eval_every")?,
            checkpoint: CheckpointSpec::read(&mut settings, autosaves)?,
            log: settings.path("output.log")?,
            final_weights: settings.path("output.weights")?,
            exports,
            // Last, so that a mistake in the job costs no download.
            model: match language {
                Some(spec) => Model::Language(spec.open(&settings, precision, reads)?.into()),
                None => Model::Classifier(classifier.expect("it is one or the other")),
            },
            settings,
        })
    }

    pub fn training(&self) -> Result<Samples, Failure> {
        self.data.training(self.model.language())
    }

    pub fn held_out(&self) -> Result<Option<Samples>, Failure> {
        self.data.held_out(self.model.language())
    }

    /// Gives an error about a setting the place where the job has it.
    pub fn explain(&self, error: Error) -> Failure {
        match &error {
            Error::Setting { name, cause, .. } => key_called(name)
                .map_or_else(|| error.clone().into(), |key| self.settings.blame(key, cause)),
            Error::Model { cause, .. } => {
                self.settings.blame("model", format!("it cannot be built: {cause}"))
            }
            _ => error.into(),
        }
    }

    /// The samples that a model cannot be built without.
    pub fn shaping_data(&self) -> Result<Option<Dataset>, Failure> {
        self.model.language().is_none().then(|| Ok(self.training()?.dataset)).transpose()
    }

    /// A classifier takes its input's shape from the samples.
    pub fn program(&self, data: Option<&Dataset>) -> Result<Program, Failure> {
        let built = match (&self.model, data) {
            (Model::Language(language), _) => language.program(self.seed),
            (Model::Classifier(classifier), data) => {
                let data = data.expect("`shaping_data` has a classifier's samples");
                classifier
                    .check_fits(data)
                    .map_err(|cause| self.settings.blame("model.kind", cause))?;
                classifier.build(data, self.seed)
            }
        };
        built.map_err(|error| self.explain(error))
    }

    fn optimizer(&self, program: &Program, steps: u64) -> Optimizer {
        let has_lora = self.model.language().is_some_and(|language| language.has_lora());
        let base = program
            .parameters()
            .map(|(name, _)| name)
            .filter(|name| has_lora && !lora::is_lora(name));
        self.optimizer
            .build(steps)
            .freeze(self.optimizer.frozen.iter().map(String::as_str).chain(base))
    }

    /// For batches of these samples, if they have been read.
    fn strategy(&self, data: Option<&Dataset>) -> Strategy {
        let sequence = self.model.language().map_or(1, |language| language.seq_len);
        let samples = self.data.batch_size.min(data.map_or(usize::MAX, Dataset::samples));
        self.strategy.clone().plan_for(samples, sequence)
    }

    pub fn plan(&self) -> Result<Plan, Failure> {
        let data = self.shaping_data()?;
        let program = self.program(data.as_ref())?;
        program
            .plan(&self.optimizer(&program, 1), &self.strategy(data.as_ref()))
            .map_err(|error| self.explain(error))
    }

    /// How many steps the job takes on these samples.
    pub fn steps(&self, data: &Dataset) -> u64 {
        match self.length {
            Length::Steps(steps) => steps,
            Length::Epochs(epochs) => data.batches(self.data.batch_size).epochs(epochs).count(),
        }
    }

    pub fn listing(&self, data: Option<&Dataset>) -> Result<Listing, Failure> {
        // The length of the job changes no op.
        let program = self.program(data)?;
        program
            .inspect(&self.optimizer(&program, 1), &self.strategy(data))
            .map_err(|error| self.explain(error))
    }

    /// The failure for something that is not finite. It names the stage of the forward op that
    /// reads the weight, or else of the loss.
    pub fn not_finite(&self, data: &Dataset, step: Option<u64>, what: Spoilt) -> Failure {
        let is_it = |op: &&sternwheel::Op| match what {
            Spoilt::Weight(weight) => {
                op.role == Role::Forward && op.inputs.iter().any(|input| input == weight)
            }
            _ => op.kind.ends_with("_cross_entropy"),
        };
        let stage = self
            .listing(Some(data))
            .ok()
            .and_then(|listing| Some(listing.ops().iter().find(is_it)?.stage));
        let place: Vec<_> = step
            .map(|step| format!("step {step}"))
            .into_iter()
            .chain(stage.map(|stage| format!("stage {stage}")))
            .collect();
        let what = match what {
            Spoilt::Weight(weight) => format!("the updated `{weight}`"),
            Spoilt::HeldOutLoss => "the held-out loss".into(),
            Spoilt::LastLoss => "the last loss".into(),
        };
        Failure::Run(format!("{}: {what} is not finite", place.join(", ")))
    }

    /// Whether what it saves rests on the files that it started from: an adapter names them, and frozen
    /// weights that training rounds are taken from them.
    pub fn saves_from_base(&self) -> bool {
        self.exports.iter().any(|(export, _)| *export == Export::Adapter)
            || self.model.language().is_some_and(|own| own.rounds_frozen_weights())
    }

    /// Whether its result can be an adapter, which has to name its base.
    pub fn has_adapter(&self) -> bool {
        self.initial_weights.is_none() && self.model.language().is_some_and(|own| own.has_adapter())
    }

    /// Refuses a job whose layout is wrong or whose steps on these samples cannot fit the machine, before
    /// any weight is fetched. Returns the bytes that are left for each rank.
    pub fn check(&self, program: &Program, data: &Samples, trains: bool) -> Result<u64, Failure> {
        let samples = if trains { self.data.batch_size.min(data.dataset.samples()) } else { 1 };
        let (optimizer, strategy) =
            (self.optimizer(program, 1), self.strategy(Some(&data.dataset)));
        program
            .check(&optimizer, &strategy, samples, data.usual_len)
            .map_err(|error| self.explain(error))
    }

    /// The bytes of the whole model in `f32`, and roughly those of a checkpoint.
    pub fn copied_bytes(&self, program: &Program) -> [u64; 2] {
        let has_lora = self.model.language().is_some_and(|own| own.has_lora());
        let mut totals = [0, 0];
        for (name, shape) in program.parameters() {
            let is_trained = self.optimizer.frozen.is_empty() && (!has_lora || lora::is_lora(name));
            let bytes = 4 * shape.iter().product::<usize>() as u64;
            totals[0] += bytes;
            totals[1] += bytes * (1 + u64::from(is_trained) * self.optimizer.states as u64);
        }
        totals
    }

    /// Starts a trainer for samples like these. With no base it has zeros, for a checkpoint to replace.
    pub fn start(
        &self,
        program: &Program,
        data: &Dataset,
        base: Option<&Base>,
    ) -> Result<Trainer, Failure> {
        let shapes = BTreeMap::from_iter(program.parameters());
        let read = |name: &str| match base {
            None => {
                let mut zeros = Tensor::default();
                Ok(zeros.resize(DType::F32, &shapes[name]).map(|()| Some(zeros))?)
            }
            Some(Base::Seed | Base::File(..)) => Ok(None),
            Some(Base::Checkpoint(checkpoint)) => Ok(Some(checkpoint.weight(name)?)),
            Some(Base::Language(stored)) => stored.read(name),
        };
        if let Some(Base::Checkpoint(checkpoint)) = base {
            note(format_args!("Reading the weights of {:?}", checkpoint.path()));
        }
        let (optimizer, strategy) =
            (self.optimizer(program, self.steps(data)), self.strategy(Some(data)));
        let trainer = Trainer::from_weights(program, &optimizer, &strategy, read);
        let mut trainer = trainer.map_err(|error| self.explain(error))?;
        if let Some(Base::File(path, _)) = base {
            trainer
                .set_weights(Weights::load(path)?)
                .map_err(|cause| Failure::in_file(path, cause))?;
        }
        Ok(trainer)
    }
}
