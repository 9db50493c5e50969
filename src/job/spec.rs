//! A job's settings, read into the library's types.

use super::base::Base;
use super::parse::key_called;
use super::settings::Settings;
use super::tables::checkpoint::CheckpointSpec;
use super::tables::classifier::Classifier;
use super::tables::data::{DataSpec, Samples};
use super::tables::kind::Kind;
use super::tables::model::Model;
use super::tables::optimizer::OptimizerSpec;
use super::tables::output::OutputSpec;
use super::tables::train::TrainSpec;
use super::tables::{language, parallel};
use super::{Job, layout};
use crate::files::export::Export;
use crate::language::spec::{Adapters, Tokens};
use crate::language::{Held, LanguageModel, LanguageSpec};
use crate::{
    Checkpoint, DType, Dataset, Error, Listing, Op, Optimizer, Plan, Program, Result, Role,
    Strategy, Tensor, Trainer, Weights,
};
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// The fact of a job that goes on from an adapter.
pub const CONTINUES: &str = "an adapter is trained further";

/// What is not finite at the end of a run or an evaluation.
#[derive(Clone, Copy)]
pub enum NonFinite<'a> {
    Weight(&'a str),
    HeldOutLoss,
    LastLoss,
}

/// What a command reads of a job's samples.
#[derive(Clone, Copy, PartialEq)]
pub enum Reads {
    Samples,
    /// A language model then needs no tokenizer and no text.
    Sizes,
}

pub struct Spec {
    pub settings: Settings,
    /// The preset's, or the file's without its folder and ending.
    pub name: String,
    /// The job file, its schedule and its tokenizer, if they are files.
    pub files: Vec<PathBuf>,
    pub model: Model,
    pub initial_weights: Option<PathBuf>,
    pub data: DataSpec,
    pub optimizer: OptimizerSpec,
    pub strategy: Strategy,
    pub train: TrainSpec,
    pub checkpoint: CheckpointSpec,
    pub output: OutputSpec,
}

/// Gives an error about a setting the place where the job has it.
fn explain(settings: &Settings, error: Error) -> Error {
    match &error {
        Error::Setting { name, cause } => {
            key_called(name).map_or(error.clone(), |key| settings.blame(key, cause))
        }
        Error::Model { cause, .. } => {
            settings.blame("model", format!("it cannot be built: {cause}"))
        }
        _ => error,
    }
}

/// A job goes on as it began: with an adapter merged, if its checkpoints hold the merged weights.
fn open_language(mut spec: LanguageSpec, checkpoints: Option<&Path>) -> Result<LanguageModel> {
    let model = spec.clone().open()?;
    let has_begun = checkpoints.filter(|dir| model.continues_adapter && Checkpoint::is_at(dir));
    if has_begun
        .and_then(|dir| Checkpoint::open(dir).ok())
        .is_none_or(|newest| newest.fact(CONTINUES).is_some())
    {
        return Ok(model);
    }
    spec.adapters = Adapters::Merge;
    spec.open()
}

impl Spec {
    pub fn read(job: &Job, reads: Reads) -> Result<Self> {
        let mut settings = job.settings.clone();
        settings.check_alternatives()?;
        let mut files = Vec::from_iter(job.file.clone());
        let initial_weights = settings.path("model.weights")?;
        let kind = Kind::read(&mut settings)?;
        let language =
            kind.is_language().then(|| language::read(&mut settings, kind)).transpose()?;
        let data = DataSpec::read(&mut settings, kind)?;
        let classifier = || Classifier::read(&mut settings, kind, data.usual_classes());
        let classifier = language.is_none().then(classifier).transpose()?;
        let output = OutputSpec::read(&mut settings)?;
        if let Some((export, _)) = output.exports.first().filter(|_| language.is_none()) {
            let cause = "it is for language models; set `output.weights`";
            return Err(settings.blame(export.key(), cause));
        }
        files.extend(settings.path(parallel::SCHEDULE_FILE)?);
        if let Some(LanguageSpec { tokens: Tokens::File(path), .. }) = &language {
            files.push(path.clone());
        }
        files.extend(language.iter().flat_map(|spec| Some(spec.chat_template.clone()?.1)));
        let checkpoint = CheckpointSpec::read(&mut settings, output.autosaves)?;
        let mut spec = Self {
            name: job.name.clone(),
            files,
            initial_weights,
            data,
            optimizer: OptimizerSpec::read(&mut settings)?,
            strategy: parallel::read(&mut settings)?.trace(output.is_traced()),
            train: TrainSpec::read(&mut settings)?,
            output,
            // Last, so that a mistake in the job costs no download.
            model: match language {
                Some(mut spec) => {
                    spec.reads_text = reads == Reads::Samples;
                    let model = open_language(spec, checkpoint.dir.as_deref());
                    Model::Language(model.map_err(|error| explain(&settings, error))?.into())
                }
                None => Model::Classifier(classifier.expect("it is one or the other")),
            },
            checkpoint,
            settings,
        };
        if parallel::chooses_stages(&spec.settings) {
            let held = spec.held_bytes(&spec.program(spec.shaping_data()?.as_ref())?);
            spec.strategy = layout::choose(spec.strategy, &spec.settings, held);
        }
        if spec.settings.has("output.adapter_dir") && !spec.has_adapter() {
            let cause = match spec.model.has_lora() {
                true => {
                    "an adapter names its base, so the job needs `model.pretrained`, and `model.weights` may only be an adapter"
                }
                false => "it needs `model.lora_rank`",
            };
            return Err(spec.settings.blame("output.adapter_dir", cause));
        }
        Ok(spec)
    }

    pub fn explain(&self, error: Error) -> Error {
        explain(&self.settings, error)
    }

    pub fn training(&self) -> Result<Samples> {
        self.data.training(self.model.language())
    }

    pub fn held_out(&self) -> Result<Option<Samples>> {
        self.data.held_out(self.model.language())
    }

    /// The samples that a model cannot be built without.
    pub fn shaping_data(&self) -> Result<Option<Dataset>> {
        self.model.language().is_none().then(|| Ok(self.training()?.dataset)).transpose()
    }

    /// A classifier takes its input's shape from the samples.
    pub fn program(&self, data: Option<&Dataset>) -> Result<Program> {
        let built = match (&self.model, data) {
            (Model::Language(language), _) => language.program(self.train.seed),
            (Model::Classifier(classifier), data) => {
                let data = data.expect("`shaping_data` has a classifier's samples");
                classifier
                    .check_fits(data)
                    .map_err(|cause| self.settings.blame("model.kind", cause))?;
                classifier.build(data, self.train.seed)
            }
        };
        built.map_err(|error| self.explain(error))
    }

    /// The program as it runs. Unless it is told how frozen matrices are held, it goes by the config.
    fn held<'a>(&self, program: &'a Program, held: Option<Held>) -> Result<Cow<'a, Program>> {
        let Some(model) = self.model.language().filter(|model| model.has_lora()) else {
            return Ok(Cow::Borrowed(program));
        };
        let held = model
            .held_program(self.train.seed, held.unwrap_or(model.held_as(model.declared_dtype())));
        held.map(Cow::Owned).map_err(|error| self.explain(error))
    }

    fn optimizer(&self, program: &Program, steps: u64) -> Optimizer {
        let base = self.model.language().into_iter().flat_map(|model| model.frozen(program));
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

    pub fn plan(&self) -> Result<Plan> {
        let data = self.shaping_data()?;
        let program = self.program(data.as_ref())?;
        self.held(&program, None)?
            .plan(&self.optimizer(&program, 1), &self.strategy(data.as_ref()))
            .map_err(|error| self.explain(error))
    }

    /// How many steps the job takes on these samples.
    pub fn steps(&self, data: &Dataset) -> u64 {
        self.train.steps(data.batches(self.data.batch_size))
    }

    pub fn listing(&self, data: Option<&Dataset>) -> Result<Listing> {
        // The length of the job changes no op.
        let program = self.program(data)?;
        self.held(&program, None)?
            .inspect(&self.optimizer(&program, 1), &self.strategy(data))
            .map_err(|error| self.explain(error))
    }

    /// The error for something that is not finite. It names the stage of the forward op that reads the
    /// weight, or else of the loss.
    pub fn not_finite(&self, data: &Dataset, step: Option<u64>, what: NonFinite) -> Error {
        let stage_in = |listing: Listing| {
            let is_it = |op: &&Op| match what {
                NonFinite::Weight(name) => {
                    op.role == Role::Forward && op.inputs.iter().any(|input| input == name)
                }
                _ => op.outputs.first() == listing.loss.as_ref(),
            };
            listing.ops().iter().find(is_it).map(|op| op.stage)
        };
        let stage = self.listing(Some(data)).ok().and_then(stage_in).unwrap_or(0);
        let what = match what {
            NonFinite::Weight(weight) => format!("the updated `{weight}`"),
            NonFinite::HeldOutLoss => "the held-out loss".into(),
            NonFinite::LastLoss => "the last loss".into(),
        };
        let when = step.map_or(String::new(), |step| format!("step {step}, "));
        let message = format!("{when}stage {stage}: {what} is not finite");
        Error::NonFinite { step: step.unwrap_or(0), stage, message }
    }

    /// Whether what it saves rests on the files that it started from: an adapter names them, and frozen
    /// weights that training rounds are taken from them.
    pub fn saves_from_base(&self) -> bool {
        self.output.exports.iter().any(|(export, _)| *export == Export::Adapter)
            || self.model.language().is_some_and(|model| model.dtype != crate::DType::F32)
    }

    /// Whether its result can be an adapter, which has to name its base.
    pub fn has_adapter(&self) -> bool {
        self.model.language().is_some_and(|model| {
            model.has_adapter() && (self.initial_weights.is_none() || model.continues_adapter)
        })
    }

    /// Refuses a job whose layout is wrong or whose steps on these samples cannot fit the machine, before
    /// any weight is fetched. Returns the bytes that are left for each rank.
    pub fn check(&self, program: &Program, data: &Samples, trains: bool) -> Result<u64> {
        let samples = if trains { self.data.batch_size.min(data.dataset.samples()) } else { 1 };
        let (optimizer, strategy) =
            (self.optimizer(program, 1), self.strategy(Some(&data.dataset)));
        self.held(program, None)?
            .check(&optimizer, &strategy, samples, data.usual_len)
            .map_err(|error| self.explain(error))
    }

    /// Roughly the bytes of the weights, each trained one counted so many times more, and each frozen element as `frozen`.
    fn bytes(&self, program: &Program, frozen: f64, more: u64) -> u64 {
        let each = |name| match self.model.language().is_some_and(|model| model.is_frozen(name)) {
            true => frozen,
            false => 4.0 * (1 + if self.optimizer.frozen.is_empty() { more } else { 0 }) as f64,
        };
        program
            .parameters()
            .map(|(name, shape)| (shape.iter().product::<usize>() as f64 * each(name)) as u64)
            .sum()
    }

    /// Roughly those of the weights, the gradients and the optimizer's state.
    fn held_bytes(&self, program: &Program) -> u64 {
        let frozen = self.model.language().map_or(4.0, |model| match model.quantize {
            Some(_) => 1.0,
            None => model.dtype.size().min(model.declared_dtype().size()) as f64,
        });
        self.bytes(program, frozen, 1 + self.optimizer.states() as u64)
    }

    /// Roughly.
    pub fn checkpoint_bytes(&self, program: &Program) -> u64 {
        self.bytes(
            program,
            if self.has_adapter() { 0.0 } else { 4.0 },
            self.optimizer.states() as u64,
        )
    }

    /// Starts a trainer for samples like these. Unless it `reads` a base it has zeros, for a checkpoint to replace.
    pub fn start(
        &self,
        program: &Program,
        data: &Dataset,
        base: Option<&Base>,
        reads: bool,
    ) -> Result<Trainer> {
        let (frozen, base) = (base.and_then(Base::frozen), base.filter(|_| reads));
        let shapes = BTreeMap::from_iter(program.parameters());
        let read = |name: &str| match base {
            None => Ok(Some(Tensor::try_zeros(DType::F32, &shapes[name])?)),
            Some(Base::Seed | Base::File(..)) => Ok(None),
            Some(Base::Checkpoint(_, Some(stored)))
                if self.model.language().is_some_and(|model| model.is_frozen(name)) =>
            {
                stored.read(name)
            }
            Some(Base::Checkpoint(checkpoint, _)) => Ok(Some(checkpoint.weight(name)?)),
            Some(Base::Language(stored)) => stored.read(name),
        };
        if let Some(Base::Checkpoint(checkpoint, _)) = base {
            tracing::info!("Reading the weights of {:?}", checkpoint.path());
        }
        let (optimizer, strategy) =
            (self.optimizer(program, self.steps(data)), self.strategy(Some(data)));
        let language = self.model.language().map(|model| (model, model.held(frozen)));
        let program = self.held(program, language.map(|pair| pair.1))?;
        let hold = |name: &str| {
            language
                .into_iter()
                .try_fold(read(name)?, |tensor, (model, held)| model.hold(held, name, tensor))
        };
        let trainer = Trainer::from_weights(&program, &optimizer, &strategy, hold);
        let mut trainer = trainer.map_err(|error| self.explain(error))?;
        if let Some(Base::File(path, _)) = base {
            trainer.set_weights(Weights::load(path)?).map_err(|cause| Error::read(path, cause))?;
        }
        Ok(trainer)
    }
}
