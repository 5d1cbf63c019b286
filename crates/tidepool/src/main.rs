//! The `tidepool` command.

mod doctor;

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use bevy_app::App;
use clap::{Args, Parser};
use indicatif::ProgressBar;
use tidepool::{Config, InputError, Plan, Setup};
use tidepool_systems::ConsolePlugin;
use tracing_subscriber::EnvFilter;

/// Reinforcement-learning post-training for language models
#[derive(Parser)]
#[command(name = "tidepool", version)]
enum Command {
    /// Train a model
    Run {
        #[command(flatten)]
        config: ConfigArgs,
        /// The run folder [default: a new one under runs/]
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
    },
    /// Simulate a run without loading weights: its memory, what moves, and whether it fits
    Plan {
        #[command(flatten)]
        config: ConfigArgs,
        /// Plan for this kind of GPU, such as H100 [default: this machine's device]
        #[arg(long, value_name = "CARD")]
        devices: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show the libraries and devices found, and test the device with a tiny random model
    Doctor,
}

#[derive(Args)]
struct ConfigArgs {
    /// A RON config [default: the quick start, which teaches SmolLM2 to add]
    config: Option<PathBuf>,
    /// Change a setting, as in `--set policy.optimizer.lr=3e-6`; VALUE is RON or a bare string
    #[arg(long = "set", value_name = "PATH=VALUE")]
    overrides: Vec<String>,
}

impl ConfigArgs {
    fn load(&self) -> Result<Config> {
        match &self.config {
            Some(path) => Config::from_file(path, &self.overrides),
            None => Config::quick_start(&self.overrides),
        }
    }
}

fn main() -> ExitCode {
    let command = Command::parse();
    let bar = ProgressBar::hidden();
    start_logging(&bar);
    let outcome = match command {
        Command::Run { config, out } => config.load().and_then(|config| train(&config, out.as_deref(), &bar)),
        Command::Plan { config, devices, json } => {
            config.load().and_then(|config| plan(&config, devices.as_deref(), json))
        }
        Command::Doctor => doctor::examine(&mut io::stdout()),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    bar.finish_and_clear();
    let _ = writeln!(io::stderr(), "error: {}", as_plain_text(&format!("{error:#}")));
    ExitCode::from(if InputError::caused(&error) { 2 } else { 1 })
}

/// A run that does not fit is still a plan that succeeded, so it is no error.
fn plan(config: &Config, card: Option<&str>, as_json: bool) -> Result<()> {
    let plan = Plan::new(config, card)?;
    let advice = plan.require_fit().err().map(|error| format!("\n{error}\n")).unwrap_or_default();
    let text = if as_json { format!("{:#}\n", plan.to_json()) } else { format!("{plan}{advice}") };
    let _ = write!(io::stdout(), "{}", as_plain_text(&text));
    Ok(())
}

fn train(config: &Config, out: Option<&Path>, bar: &ProgressBar) -> Result<()> {
    let setup = Setup::new(config, out)?;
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
