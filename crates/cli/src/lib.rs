//! The `tidepool` command. Each subcommand reads its arguments, calls another crate, and prints the result.

mod caller;
mod config_args;
mod doctor;
mod eval;
mod export;
mod generate;
mod init;
mod inspection;
mod logging;
mod model_args;
mod output;
mod plan;
mod preview;
mod push;
mod run;
mod serve;
mod signals;
mod supervisor;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use indicatif::ProgressBar;
use tidepool_collective::Launch;
use tidepool_config::{InputError, redact};
use tidepool_launch::{AlreadyFinished, Library, ReportedByRankZero};
use tidepool_world::Stopped;

use self::caller::Caller;
use self::config_args::ConfigArgs;
use self::logging::start_logging;
use self::output::{as_plain_text, print_result};
use self::signals::RESUMABLE;

/// Reinforcement-learning post-training for language models
#[derive(Parser)]
#[command(name = "tidepool", bin_name = "tidepool", version)]
enum Command {
    /// Train a model, or resume the run that `--out` holds
    Run(run::RunArgs),
    /// Write a commented config and its sample files, to start from
    Init {
        /// Which one, such as grpo, ppo, sft, tools or agent
        #[arg(default_value = "custom")]
        recipe: String,
        /// Where they go
        #[arg(long, default_value = ".")]
        dir: PathBuf,
    },
    /// Show rows as the model will see them, and count their lengths and skips, without loading weights
    Preview {
        #[command(flatten)]
        config: ConfigArgs,
        /// How many rows of each data set to show
        #[arg(long, value_name = "N", default_value_t = 3)]
        rows: usize,
    },
    /// Score or compare models on a data set: rewards, accuracy, avg@k and pass@k for each source
    Eval(eval::EvalArgs),
    /// Complete one prompt
    Generate(generate::GenerateArgs),
    /// Serve a model through OpenAI's chat and completions routes
    Serve(serve::ServeArgs),
    /// Replace the weights of a running vLLM or `tidepool serve`
    Push(push::PushArgs),
    /// Write a checkpoint as a Hugging Face model or a PEFT adapter
    Export(export::ExportArgs),
    /// Simulate a run without loading weights: its memory, what moves, and whether it fits
    Plan(plan::PlanArgs),
    /// Show what is on each device, what the run is waiting for, and what has moved
    Inspect(inspection::InspectArgs),
    /// Show the settings in which runs differ, and how each has done
    Compare(inspection::CompareArgs),
    /// Watch a run in the terminal; q quits
    Top {
        /// A run folder
        dir: PathBuf,
    },
    /// Watch and compare runs in a browser
    Dashboard {
        /// Run folders, or folders of them
        #[arg(default_value = "runs")]
        dirs: Vec<PathBuf>,
        /// The port on 127.0.0.1; 0 takes a free one
        #[arg(long, default_value_t = 7400)]
        port: u16,
    },
    /// Write a run's jobs, transfers and memory as a trace for Perfetto
    Trace {
        /// A run folder
        dir: PathBuf,
        /// A step, or a range such as 5-8
        #[arg(long, default_value = "0-", value_parser = inspection::parse_steps)]
        steps: std::ops::RangeInclusive<u64>,
        /// The new file
        #[arg(long, value_name = "FILE", default_value = "trace.json")]
        to: PathBuf,
    },
    /// List the algorithms and their parts, with their defaults
    Algorithms,
    /// Show the libraries and devices found, and test the device with a tiny random model
    Doctor {
        /// Measure the device, and how much of it generation, training and offloading use, in place of the tests
        #[arg(long)]
        benchmark: bool,
    },
    /// Print a script that completes commands in a shell
    Completions { shell: clap_complete::Shell },
}

/// Does what the process's command line asks, as `tidepool` does, with all that is in `library`.
pub fn main(library: &Library) -> ExitCode {
    let (command, caller) = match read_command_line() {
        Ok(read) => read,
        Err(error) => return report_error(&error, None, None),
    };
    let bar = ProgressBar::hidden();
    let launch = Launch::from_environment().ok().flatten().filter(|_| matches!(command, Command::Run { .. }));
    let rank = launch.as_ref().map(|launch| launch.own_rank.rank);
    // The ranks would all say much the same.
    let is_quiet = rank > Some(0);
    let usual_filter = if is_quiet { format!("{}=warn", tidepool_world::OWN_RANK_LOG) } else { "tidepool=info".into() };
    start_logging(&bar, &usual_filter);
    execute(command, rank.is_some(), library, &bar, caller.as_ref()).unwrap_or_else(|error| {
        bar.finish_and_clear();
        report_error(&error, rank, caller.as_ref())
    })
}

/// The command, and the Python program that has given most of it, if one has.
fn read_command_line() -> Result<(Command, Option<Caller>)> {
    let caller = Caller::find()?;
    let mut arguments = Vec::from_iter(std::env::args_os());
    if let Some(caller) = &caller {
        supervisor::end_with_supervisor()?;
        arguments.extend(caller.arguments()?.into_iter().map(Into::into));
    }
    let command = Command::try_parse_from(arguments).unwrap_or_else(|error| {
        // The first paragraph names the fault, and the rest is about a command line that the caller's user has not typed.
        let fault = error.to_string();
        if let Some(caller) = &caller {
            caller.report_error(fault.split("\n\n").next().unwrap_or_default());
        }
        error.exit()
    });
    Ok((command, caller))
}

/// `is_launched_rank` says whether a launcher has started this process as one of several ranks.
fn execute(
    command: Command,
    is_launched_rank: bool,
    library: &Library,
    bar: &ProgressBar,
    caller: Option<&Caller>,
) -> Result<ExitCode> {
    match command {
        Command::Run(arguments) => return run::run(arguments, is_launched_rank, library, bar, caller),
        Command::Init { recipe, dir } => print_result(&init::init(&recipe, &dir)?),
        Command::Preview { config, rows } => preview::preview(&config.load()?, rows, library)?,
        Command::Eval(arguments) => eval::eval(arguments, library)?,
        Command::Generate(arguments) => generate::generate(arguments, library)?,
        Command::Serve(arguments) => serve::serve(arguments, library)?,
        Command::Push(arguments) => push::push(arguments, library)?,
        Command::Export(arguments) => export::export(arguments, library)?,
        Command::Plan(arguments) => plan::plan(arguments, library)?,
        Command::Inspect(arguments) => inspection::inspect(arguments)?,
        Command::Compare(arguments) => inspection::compare(arguments)?,
        Command::Top { dir } => tidepool_inspect::top(&tidepool_inspect::RunFiles::open(&dir)?)?,
        Command::Dashboard { dirs, port } => inspection::dashboard(dirs, port)?,
        Command::Trace { dir, steps, to } => {
            inspection::write_trace(&dir, &steps, &to)?;
            print_result(&format!("wrote {}, which ui.perfetto.dev opens", to.display()));
        }
        Command::Algorithms => print_result(library.algorithms.to_string().trim_end()),
        Command::Doctor { benchmark } => doctor::doctor(benchmark, library)?,
        Command::Completions { shell } => {
            // The script is gathered first, because `generate` would panic on a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "tidepool", &mut script);
            let _ = io::stdout().write_all(&script);
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Prints `error` or hands it to the `caller`, unless rank 0 does so for all, and gives the exit status that it stands for.
fn report_error(error: &anyhow::Error, rank: Option<usize>, caller: Option<&Caller>) -> ExitCode {
    let other_rank = rank.filter(|&rank| rank > 0);
    let (message, status) = if error.is::<AlreadyFinished>() {
        (error.to_string(), 0)
    } else if error.is::<Stopped>() {
        (format!("stopped: {error}"), RESUMABLE)
    } else {
        let place = other_rank.map(|rank| format!(" on rank {rank}")).unwrap_or_default();
        (format!("error{place}: {error:#}"), if InputError::caused(error) { 2 } else { 1 })
    };
    let is_left_to_rank_zero = error.is::<ReportedByRankZero>() || (other_rank.is_some() && status == RESUMABLE);
    let plain = as_plain_text(&redact(&message));
    match status {
        _ if is_left_to_rank_zero => {}
        0 => print_result(&message),
        _ if caller.is_some_and(|caller| caller.report_error(&plain)) => {}
        // One write keeps the lines of several ranks apart.
        _ => drop(io::stderr().write_all(format!("{plain}\n").as_bytes())),
    }
    ExitCode::from(status)
}
