//! The `tidepool` command.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use bevy_app::App;
use clap::{Args, Parser};
use indicatif::ProgressBar;
use tidepool::{Config, InputError, Setup};
use tidepool_systems::ConsolePlugin;
use tracing_subscriber::EnvFilter;

/// Reinforcement-learning post-training for language models
#[derive(Parser)]
#[command(name = "tidepool", version)]
enum Command {
    /// Train a model
    Run(RunArgs),
}

#[derive(Args)]
struct RunArgs {
    /// A RON config [default: the quick start, which teaches SmolLM2 to add]
    config: Option<PathBuf>,
    /// The run folder [default: a new one under runs/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Change a setting, as in `--set policy.optimizer.lr=3e-6`; VALUE is RON or a bare string
    #[arg(long = "set", value_name = "PATH=VALUE")]
    overrides: Vec<String>,
}

fn main() -> ExitCode {
    let Command::Run(args) = Command::parse();
    let bar = ProgressBar::hidden();
    start_logging(&bar);
    let Err(error) = train(&args, &bar) else { return ExitCode::SUCCESS };
    bar.finish_and_clear();
    let _ = writeln!(io::stderr(), "error: {}", as_plain_text(&format!("{error:#}")));
    ExitCode::from(if InputError::caused(&error) { 2 } else { 1 })
}

fn train(args: &RunArgs, bar: &ProgressBar) -> Result<()> {
    let config = match &args.config {
        Some(path) => Config::from_file(path, &args.overrides)?,
        None => Config::quick_start(&args.overrides)?,
    };
    let setup = Setup::new(&config, args.out.as_deref())?;
    let _ = write!(io::stderr(), "{}", as_plain_text(&setup.summary()));
    let console = ConsolePlugin { bar: bar.clone(), last_step: config.run.steps };
    tidepool::run(App::new().add_plugins((setup.plugins(), console)))?;
    let _ = writeln!(
        io::stdout(),
        "the trained model and its logs are in {}",
        as_plain_text(&setup.folder().to_string_lossy())
    );
    Ok(())
}

/// Messages quote files and paths, which must not drive the terminal.
fn as_plain_text(text: &str) -> String {
    text.chars().map(|c| if c.is_control() && c != '\n' { c.escape_debug().to_string() } else { c.into() }).collect()
}

fn start_logging(bar: &ProgressBar) {
    let bar = bar.clone();
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_from_default_env().unwrap_or_else(|_| "tidepool=info".into()))
        .with_ansi(io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none())
        .with_writer(move || AboveBar(bar.clone()))
        .with_target(false)
        .without_time()
        .init();
}

/// Standard error, with the progress bar lifted out of the way.
struct AboveBar(ProgressBar);

impl Write for AboveBar {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // The subscriber would report a closed pipe by printing to it, which panics.
        let _ = self.0.suspend(|| io::stderr().write_all(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
