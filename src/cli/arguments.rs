//! The commands and their flags.

use clap::builder::PossibleValuesParser;
use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::error::{ContextKind, ContextValue};
use clap::{Args, Parser, Subcommand};
use std::path::PathBuf;
use sternwheel::DType;
use sternwheel::job::{Job, expand_path, key_called};

/// Pipeline-parallel training whose results do not depend on the layout
#[derive(Parser)]
#[command(
    version,
    after_help = "Examples:
  sternwheel train mnist
  sternwheel train mnist --set parallel.stages=3 --set output.log=run.jsonl
  sternwheel init mnist > job.toml
  sternwheel plan gpt-small --set parallel.schedule=auto
  sternwheel train distilgpt2 --set data.path=notes.txt --set output.model_dir=tuned
  sternwheel generate tuned --prompt 'Once upon a time'"
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Train a job
    #[command(after_help = "Examples:
  sternwheel train mnist
  sternwheel train job.toml --set parallel.stages=4 --set checkpoint.dir=saves")]
    Train(JobArgs),
    /// Report the loss, and accuracy or perplexity, on a job's held-out data
    #[command(after_help = "Example:
  sternwheel eval job.toml --set model.weights=final.safetensors --json")]
    Eval(ReportArgs),
    /// List a job's program as it will run
    #[command(after_help = "Example:
  sternwheel inspect mnist --set parallel.stages=3")]
    Inspect(ReportArgs),
    /// Predict a job's step time and memory, and compare schedules; train nothing
    #[command(after_help = "Example:
  sternwheel plan gpt-small --set parallel.schedule=auto --svg plan.svg")]
    Plan(PlanArgs),
    /// Show a language model's samples as it will see them, with the scored tokens marked
    #[command(after_help = "Example:
  sternwheel preview distilgpt2 --set data.path=chats.jsonl --samples 2")]
    Preview(PreviewArgs),
    /// Print a preset as a commented job file
    #[command(
        arg_required_else_help = true,
        after_help = "Example:
  sternwheel init distilgpt2 > job.toml"
    )]
    Init {
        /// The preset's name: mnist, gpt-small or distilgpt2
        preset: String,
    },
    /// Write a checkpoint as one plain model, or as an adapter
    #[command(after_help = "Example:
  sternwheel export saves tuned")]
    Export {
        /// A job's `checkpoint.dir`, for its newest sound checkpoint, or one step's folder in it
        #[arg(value_parser = path())]
        checkpoint_dir: PathBuf,
        /// Where model.safetensors goes, with a language model's config and tokenizer
        #[arg(value_parser = path())]
        out_dir: PathBuf,
        /// Write LoRA's adapter, and not the model with that merged in
        #[arg(long)]
        adapter: bool,
        /// The type of the weights
        #[arg(long, value_parser = dtype(), default_value = "f32")]
        dtype: DType,
        /// The folder of the model that LoRA started from, if that has moved
        #[arg(long, value_parser = path())]
        base: Option<PathBuf>,
    },
    /// Continue a prompt with a language model
    #[command(after_help = "Example:
  sternwheel generate tuned --prompt 'The river' --max-tokens 20")]
    Generate(super::generate::Request),
    /// Run a command as several ranks on this machine
    #[command(after_help = "Example:
  sternwheel launch --procs 2 -- sternwheel train mnist")]
    #[cfg(unix)]
    Launch(super::launch::Request),
    /// Show the processor, the GPUs, their libraries and any cluster variables
    Doctor,
    /// Print a script that completes sternwheel's commands in a shell
    #[command(after_help = "Examples:
  sternwheel completions bash > ~/.local/share/bash-completion/completions/sternwheel
  sternwheel completions fish > ~/.config/fish/completions/sternwheel.fish")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

fn dtype() -> impl TypedValueParser<Value = DType> {
    PossibleValuesParser::new(["f32", "bf16", "fp16"]).map(|name| match name.as_str() {
        "bf16" => DType::BF16,
        "fp16" => DType::F16,
        _ => DType::F32,
    })
}

#[derive(Args)]
pub struct JobArgs {
    /// A TOML job file, or a preset's name: mnist, gpt-small, distilgpt2 or chat
    #[arg(value_parser = path())]
    pub job: PathBuf,
    /// Change one key, to a TOML value or a bare word
    #[arg(long = "set", value_name = "KEY=VALUE")]
    pub overrides: Vec<String>,
}

#[derive(Args)]
pub struct ReportArgs {
    #[command(flatten)]
    pub job: JobArgs,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct PlanArgs {
    #[command(flatten)]
    pub report: ReportArgs,
    /// Also draw the timeline in this file
    #[arg(long, value_name = "FILE", value_parser = path())]
    pub svg: Option<PathBuf>,
}

#[derive(Args)]
pub struct PreviewArgs {
    #[command(flatten)]
    pub report: ReportArgs,
    /// How many to show, from the file's start [default: 3, or all as JSON]
    #[arg(long, value_name = "N")]
    pub samples: Option<usize>,
}

fn path() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(expand_path)
}

/// Other trainers take their settings as flags, so one that names a job's key gets a tip.
pub fn with_key_tip(mut error: clap::Error) -> clap::Error {
    let text = |kind| error.get(kind).map_or(String::new(), ContextValue::to_string);
    if let Some(flag) = text(ContextKind::InvalidArg).strip_prefix("--")
        && let Some(key) = key_called(&flag.replace('-', "_"))
        && text(ContextKind::Usage).contains("<JOB>")
    {
        let tip = format!("to change a job's key, use '--set {key}=VALUE'");
        error.remove(ContextKind::SuggestedArg);
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    error
}

impl JobArgs {
    pub fn open(&self) -> sternwheel::Result<Job> {
        self.overrides.iter().try_fold(Job::open(&self.job)?, |job, change| job.set(change))
    }
}
