//! The `sternwheel` command. It parses, calls and prints, and may import only the library's public API.
//!
//! The Python package includes this file as a module, so nothing here names `crate`.

mod arguments;
mod commands;
mod generate;
#[cfg(unix)]
mod launch;
mod preview;
mod progress;
mod signals;
#[cfg(unix)]
mod system;
mod terminal;

use arguments::{Cli, Command, PlanArgs, PreviewArgs, with_key_tip};
use clap::{CommandFactory, Parser};
use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;
use terminal::{IS_FIRST_RANK, say, unless_closed};

/// Why a command failed, and its exit status.
struct Failure {
    status: u8,
    message: String,
}

impl Failure {
    /// The usage, the job or its files are at fault, and nothing was trained.
    const USAGE: u8 = 2;

    fn usage(message: String) -> Self {
        Self { status: Self::USAGE, message }
    }

    fn system(message: String) -> Self {
        Self { status: 1, message }
    }
}

impl From<sternwheel::Error> for Failure {
    fn from(error: sternwheel::Error) -> Self {
        if error.is_bad_input() {
            Self::usage(error.to_string())
        } else {
            Self::system(error.to_string())
        }
    }
}

fn run(command: Command) -> Result<(), Failure> {
    let is_shared = matches!(command, Command::Train(_) | Command::Eval(_) | Command::Plan(_));
    let result = match command {
        Command::Train(job) => {
            let deaf = |cause| format!("cannot start to listen for signals: {cause}");
            signals::catch(|line| say(line)).map_err(deaf).map_err(Failure::system)?;
            commands::train(&job.open()?)?
        }
        Command::Eval(args) => commands::eval(&args.job.open()?, args.json)?,
        Command::Inspect(args) => commands::inspect(&args.job.open()?, args.json)?,
        Command::Plan(PlanArgs { report, svg }) => {
            let svg = svg.filter(|_| *IS_FIRST_RANK);
            commands::plan(&report.job.open()?, report.json, svg.as_deref())?
        }
        Command::Preview(PreviewArgs { report, samples }) => {
            return preview::show(&report.job.open()?.preview()?, samples, report.json);
        }
        Command::Init { preset } => sternwheel::job::preset(&preset)?.into(),
        Command::Export { checkpoint_dir, out_dir, adapter, dtype, base } => {
            let mut exporter = sternwheel::job::Exporter::default();
            (exporter.adapter, exporter.dtype, exporter.base) = (adapter, dtype, base);
            commands::export(&exporter, &checkpoint_dir, &out_dir)?
        }
        Command::Generate(request) => generate::generate(request).map(|()| String::new())?,
        #[cfg(unix)]
        Command::Launch(request) => return launch::launch(&request),
        Command::Doctor => sternwheel::doctor()
            .iter()
            .map(|(subject, finding)| format!("{subject:14}{finding}\n"))
            .collect(),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "sternwheel", &mut script);
            String::from_utf8_lossy(&script).into()
        }
    };
    if is_shared && !*IS_FIRST_RANK {
        return Ok(());
    }
    unless_closed(writeln!(std::io::stdout(), "{}", result.trim_end()))
}

#[allow(dead_code, reason = "the Python package starts at `run_with`")]
fn main() -> ExitCode {
    run_with(std::env::args_os()).into()
}

/// Runs a command line, whose first word is the program, and returns its exit status.
pub(crate) fn run_with(words: impl IntoIterator<Item = OsString>) -> u8 {
    #[cfg(unix)]
    system::report_shortages();
    let cli = Cli::try_parse_from(words).unwrap_or_else(|error| with_key_tip(error).exit());
    tracing::subscriber::set_global_default(terminal::Notes).expect("nothing else sets one");
    let result = run(cli.command);
    terminal::clear_bar();
    let Err(Failure { status, message }) = result else { return 0 };
    say(format_args!("error: {message}"));
    status
}
