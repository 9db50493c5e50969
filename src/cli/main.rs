//! The `sternwheel` command. It trains through the library's public API alone.

mod autosave;
mod base;
mod checkpoint;
mod classifier;
mod commands;
mod course;
mod data;
mod doctor;
mod download;
mod export;
mod facts;
mod failure;
mod http;
mod job;
mod keeper;
mod language;
#[cfg(unix)]
mod launch;
mod log;
mod model;
mod monitors;
mod optimizer;
mod outputs;
mod place;
mod presets;
mod progress;
mod ranks;
#[cfg(unix)]
mod relay;
mod restart;
mod save;
mod settings;
mod signals;
mod strategy;
#[cfg(unix)]
mod system;
mod tensorboard;
mod train;

use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::error::{ContextKind, ContextValue};
use clap::{Args, CommandFactory, Parser, Subcommand};
use failure::Failure;
use job::{Job, Reads};
use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;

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
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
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
    /// Write a checkpoint as one plain model
    #[command(after_help = "Example:
  sternwheel export saves tuned")]
    Export(export::Request),
    /// Continue a prompt with a language model
    #[command(after_help = "Example:
  sternwheel generate tuned --prompt 'The river' --max-tokens 20")]
    Generate(language::generate::Request),
    /// Run a command as several ranks on this machine
    #[command(after_help = "Example:
  sternwheel launch --procs 2 -- sternwheel train mnist")]
    #[cfg(unix)]
    Launch(launch::Request),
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

#[derive(Args)]
struct JobArgs {
    /// A TOML job file, or a preset's name: mnist, gpt-small or distilgpt2
    #[arg(value_parser = path())]
    job: PathBuf,
    /// Change one key, to a TOML value or a bare word
    #[arg(long = "set", value_name = "KEY=VALUE")]
    overrides: Vec<String>,
}

#[derive(Args)]
struct ReportArgs {
    #[command(flatten)]
    job: JobArgs,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
struct PlanArgs {
    #[command(flatten)]
    report: ReportArgs,
    /// Also draw the timeline in this file
    #[arg(long, value_name = "FILE", value_parser = path())]
    svg: Option<PathBuf>,
}

#[derive(Args)]
struct PreviewArgs {
    #[command(flatten)]
    report: ReportArgs,
    /// How many to show, from the file's start [default: 3, or all as JSON]
    #[arg(long, value_name = "N")]
    samples: Option<usize>,
}

fn path() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(settings::expand)
}

/// Writes a line of progress. A closed standard error is no reason to stop a job.
fn note(line: impl std::fmt::Display) {
    if is_first_rank() {
        say(line);
    }
}

/// In one write, so that the lines of ranks that share a terminal stay whole.
fn say(line: impl std::fmt::Display) {
    if signals::wait_for_room(&std::io::stderr()) {
        let _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
    }
}

/// Only one process of a job reports and writes files. If the variables are wrong, each says so.
fn is_first_rank() -> bool {
    static IS_FIRST: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
        !sternwheel::fleet::RoleMaker::from_env().is_ok_and(|role| role.worker_index() > 0)
    });
    *IS_FIRST
}

fn run(command: Command) -> Result<(), Failure> {
    let load = |args: JobArgs| Job::load(&args.job, &args.overrides, Reads::Samples);
    if matches!(command, Command::Train(_)) {
        signals::catch()?;
    }
    let result = match command {
        Command::Train(args) if !is_first_rank() => return train::train(&load(args)?).map(drop),
        Command::Eval(args) if !is_first_rank() => {
            return commands::eval(&load(args.job)?, args.json).map(drop);
        }
        Command::Train(args) => train::train(&load(args)?)?,
        Command::Eval(args) => commands::eval(&load(args.job)?, args.json)?,
        #[cfg(unix)]
        Command::Launch(request) => return launch::launch(&request),
        Command::Inspect(args) => commands::inspect(&load(args.job)?, args.json)?,
        Command::Plan(PlanArgs { report: ReportArgs { job, json }, svg }) => {
            let job = Job::load(&job.job, &job.overrides, Reads::Sizes)?;
            if !is_first_rank() {
                return job.plan().map(drop);
            }
            commands::plan(&job, json, svg.as_deref())?
        }
        Command::Preview(PreviewArgs { report: ReportArgs { job, json }, samples }) => {
            return commands::preview(&load(job)?, samples, json);
        }
        Command::Init { preset } => commands::init(&preset)?,
        Command::Export(request) => export::export(&request)?,
        Command::Generate(request) => {
            language::generate::generate(&request).map(|()| String::new())?
        }
        Command::Doctor => doctor::report(),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "sternwheel", &mut script);
            String::from_utf8_lossy(&script).into()
        }
    };
    match writeln!(std::io::stdout(), "{}", result.trim_end()) {
        Err(cause) if cause.kind() != ErrorKind::BrokenPipe => {
            Err(Failure::Run(format!("cannot write to standard output: {cause}")))
        }
        _ => Ok(()),
    }
}

/// Other trainers take their settings as flags, so one that names a job's key gets a tip.
fn with_key_tip(mut error: clap::Error) -> clap::Error {
    let text = |kind| error.get(kind).map_or(String::new(), ContextValue::to_string);
    if let Some(flag) = text(ContextKind::InvalidArg).strip_prefix("--")
        && let Some(key) = settings::key_called(&flag.replace('-', "_"))
        && text(ContextKind::Usage).contains("<JOB>")
    {
        let tip = format!("to change a job's key, use '--set {key}=VALUE'");
        error.remove(ContextKind::SuggestedArg);
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    error
}

fn main() -> ExitCode {
    #[cfg(unix)]
    system::report_shortages();
    let cli = Cli::try_parse().unwrap_or_else(|error| with_key_tip(error).exit());
    let Err(failure) = run(cli.command) else { return ExitCode::SUCCESS };
    say(format_args!("error: {failure}"));
    failure.exit_code()
}
