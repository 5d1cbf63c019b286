//! The `tidepool` command.

mod doctor;
mod eval;
mod generate;
mod init;
mod inspection;
mod model_args;
mod preview;
mod push;
mod serve;
mod signals;
mod supervisor;

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use bevy_app::App;
use clap::{Args, CommandFactory, Parser, ValueEnum};
use indicatif::ProgressBar;
use tidepool_collective::Launch;
use tidepool_config::{Config, InputError, Resume, input_error, redact};
use tidepool_systems::{ConsolePlugin, Health};
use tidepool_world::{Stop, Stopped};
use tracing_subscriber::EnvFilter;

use self::signals::RESUMABLE;
use tidepool_launch::{AlreadyFinished, Echo, ExportOptions, Library, Setup, plan_and_publish, plugins_with_console};

/// Reinforcement-learning post-training for language models
#[derive(Parser)]
#[command(name = "tidepool", bin_name = "tidepool", version)]
enum Command {
    /// Train a model, or resume the run that `--out` holds
    Run {
        #[command(flatten)]
        config: ConfigArgs,
        /// The run folder [default: a new one under runs/]
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
        /// Branch from this checkpoint, with any settings changed. With no CONFIG, its own is used
        #[arg(long, value_name = "CHECKPOINT")]
        from: Option<PathBuf>,
    },
    /// Write a commented config and its sample files, to start from
    Init {
        /// Which one, such as grpo, ppo, sft or tools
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
    Export {
        /// A checkpoint, or a run folder for its newest
        dir: PathBuf,
        /// The new folder
        #[arg(long, value_name = "OUT")]
        to: PathBuf,
        /// Add LoRA adapters to the base model's weights, and write a whole model
        #[arg(long)]
        merge: bool,
        /// The number format of the weights
        #[arg(long, value_enum, ignore_case = true, default_value = "f32")]
        dtype: Dtype,
        /// The base model's folder, if it has moved since the run
        #[arg(long, value_name = "DIR", requires = "merge")]
        base: Option<PathBuf>,
    },
    /// Simulate a run without loading weights: its memory, what moves, and whether it fits
    Plan {
        #[command(flatten)]
        config: ConfigArgs,
        /// Plan for this kind of GPU, such as H100, or for several, as in 8xH100 [default: this machine's device]
        #[arg(long, value_name = "CARD")]
        devices: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Write its snapshot, events and trace to this new folder, for `inspect` and `dashboard`
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
    },
    /// Show what is on each device, what the run is waiting for, and what has moved
    Inspect(inspection::InspectArgs),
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

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Dtype {
    F32,
    Bf16,
}

#[derive(Args)]
struct ConfigArgs {
    /// A RON config [default: that of the run being continued, or else the quick start, which teaches SmolLM2 to add]
    config: Option<PathBuf>,
    /// Change a setting, as in `--set policy.optimizer.lr=3e-6`; VALUE is RON or a bare string
    #[arg(long = "set", value_name = "PATH=VALUE")]
    overrides: Vec<String>,
}

impl ConfigArgs {
    fn for_run(mut self, out: Option<&Path>, from: Option<&Path>) -> Result<Config> {
        if self.config.is_none() {
            self.config = tidepool_launch::stored_config(out, from)?;
        }
        let mut config = self.load()?;
        if let Some(checkpoint) = from {
            config.run.checkpoint.resume = Resume::Branch(std::path::absolute(checkpoint)?);
        }
        Ok(config)
    }

    fn load(&self) -> Result<Config> {
        match &self.config {
            Some(path) => Config::from_file(path, &self.overrides),
            None => Config::quick_start(&self.overrides),
        }
    }
}

/// Does what the process's command line asks, as `tidepool` does, with all that is in `library`.
pub fn main(library: &Library) -> ExitCode {
    let command = Command::parse();
    let bar = ProgressBar::hidden();
    let launch = Launch::from_environment().ok().flatten().filter(|_| matches!(command, Command::Run { .. }));
    let rank = launch.as_ref().map(|launch| launch.own_rank.rank);
    // The ranks would all say much the same.
    let is_quiet = rank > Some(0);
    let usual_filter = if is_quiet { format!("{}=warn", tidepool_world::OWN_RANK_LOG) } else { "tidepool=info".into() };
    start_logging(&bar, &usual_filter);
    let outcome = match command {
        Command::Run { config, out, from } => match config.for_run(out.as_deref(), from.as_deref()) {
            Ok(Config { run, .. })
                if launch.is_none()
                    && let Some(count @ 2..) = run.devices.ranks =>
            {
                match supervisor::supervise(count) {
                    Ok(status) => return status.into(),
                    Err(error) => Err(error),
                }
            }
            config => config.and_then(|config| train(&config, out.as_deref(), library, &bar)),
        },
        Command::Export { dir, to, merge, dtype, base } => {
            let mut options = ExportOptions::default();
            (options.merge, options.bf16, options.base_model) = (merge, dtype == Dtype::Bf16, base);
            tidepool_launch::export(&dir, &to, &options).map(|line| print_result(&line))
        }
        Command::Plan { config, devices, json, out } => {
            config.load().and_then(|config| plan(&config, devices.as_deref(), library, json, out.as_deref()))
        }
        Command::Preview { config, rows } => config.load().and_then(|config| preview::preview(&config, rows, library)),
        Command::Algorithms => {
            print_result(library.algorithms.to_string().trim_end());
            Ok(())
        }
        Command::Init { recipe, dir } => init::init(&recipe, &dir).map(|text| print_result(&text)),
        Command::Eval(arguments) => eval::eval(arguments, library),
        Command::Generate(arguments) => generate::generate(arguments),
        Command::Serve(arguments) => serve::serve(arguments),
        Command::Push(arguments) => push::push(arguments),
        Command::Inspect(arguments) => inspection::inspect(arguments),
        Command::Top { dir } => tidepool_inspect::RunFiles::open(&dir).and_then(|run| tidepool_inspect::top(&run)),
        Command::Dashboard { dirs, port } => inspection::dashboard(dirs, port),
        Command::Trace { dir, steps, to } => inspection::write_trace(&dir, &steps, &to)
            .map(|()| print_result(&format!("wrote {}, which ui.perfetto.dev opens", to.display()))),
        Command::Completions { shell } => {
            // It would panic on a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "tidepool", &mut script);
            let _ = io::stdout().write_all(&script);
            Ok(())
        }
        Command::Doctor { benchmark: false } => doctor::isolate().and_then(|()| doctor::examine(&mut io::stdout())),
        Command::Doctor { benchmark: true } => doctor::isolate().and_then(|()| doctor::benchmark(&mut io::stdout())),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    bar.finish_and_clear();
    let (message, status) = match error {
        _ if error.is::<AlreadyFinished>() => (error.to_string(), 0),
        _ if error.is::<Stopped>() => (format!("stopped: {error}"), RESUMABLE),
        _ => {
            let place = rank.filter(|&rank| rank > 0).map(|rank| format!(" on rank {rank}")).unwrap_or_default();
            (format!("error{place}: {error:#}"), if InputError::caused(&error) { 2 } else { 1 })
        }
    };
    match status {
        _ if error.is::<Echo>() || (is_quiet && status == RESUMABLE) => {}
        0 => print_result(&message),
        // In one write, so that the lines of several ranks stay apart.
        _ => drop(io::stderr().write_all(format!("{}\n", as_plain_text(&redact(&message))).as_bytes())),
    }
    ExitCode::from(status)
}

/// A run that does not fit is still a plan that succeeded, so it is no error.
fn plan(config: &Config, card: Option<&str>, library: &Library, as_json: bool, out: Option<&Path>) -> Result<()> {
    if let Some(out) =
        out.filter(|out| out.exists() && !out.read_dir().is_ok_and(|mut entries| entries.next().is_none()))
    {
        return Err(input_error!("{} exists, and nothing is overwritten; give `--out` a new folder", out.display()));
    }
    if let Some((out, Err(error))) = out.map(|out| (out, std::fs::create_dir_all(out))) {
        return Err(input_error!("cannot create {}: {error}; give `--out` another folder", out.display()));
    }
    let plan = plan_and_publish(config, card, library, out)?;
    out.map_or(Ok(()), |out| inspection::write_trace(out, &(0..=u64::MAX), &out.join("trace.json")))?;
    let advice = plan.require_fit().err().map(|error| format!("\n{error}\n")).unwrap_or_default();
    let text = if as_json { format!("{:#}\n", plan.to_json()) } else { format!("{plan}{advice}") };
    let _ = write!(io::stdout(), "{}", as_plain_text(&text));
    Ok(())
}

fn train(config: &Config, out: Option<&Path>, library: &Library, bar: &ProgressBar) -> Result<()> {
    let stop = signals::listen()?;
    supervisor::end_with_supervisor()?;
    let setup = Setup::with_library(config, out, library)?;
    if setup.rank() == 0 {
        let _ = write!(io::stderr(), "{}", as_plain_text(&setup.summary()));
    }
    let mut app = App::new();
    app.add_plugins(plugins_with_console(&setup, ConsolePlugin { bar: bar.clone(), last_step: setup.steps() }));
    let _ = stop.set(app.world().resource::<Stop>().clone());
    let outcome = tidepool_world::run(&mut app);
    let health = app.world().get_resource::<Health>().cloned();
    // This waits for the sinks, so that the console has had its say.
    drop(app);
    match outcome {
        Err(error) if error.is::<Stopped>() => {
            let message = format!("{error}; {}", how_to_go_on(config, setup.folder()));
            Err(error.context(message))
        }
        outcome if setup.rank() > 0 => outcome,
        outcome => outcome.map(|()| print_result(&closing_summary(health.as_ref(), setup.folder()))),
    }
}

/// The command that continues the run of `config`, which has stopped in `folder`.
fn how_to_go_on(config: &Config, folder: &Path) -> String {
    let run = &config.run;
    let folder = folder.display();
    // The folder's own config lacks the secrets.
    let command = match config.file().filter(|_| run.has_secrets()) {
        Some(file) => format!("tidepool run {}", file.display()),
        None => "tidepool run".into(),
    };
    let advice = if !run.checkpoint.save_optimizer {
        format!("`{command} --from {folder}` goes on with a fresh optimizer")
    } else if run.checkpoint.resume == Resume::Never {
        format!("`{command} --out {folder} --set checkpoint.resume=Auto` resumes the run")
    } else {
        format!("`{command} --out {folder}` resumes the run")
    };
    if run.has_secrets() {
        return format!("{advice}; repeat any `--set` too, since passwords and keys are not saved");
    }
    advice
}

/// How training went, what was wrong with it, and where its results are. A program may have removed the health plugin.
fn closing_summary(health: Option<&Health>, folder: &Path) -> String {
    let mut lines = Vec::new();
    if let Some(health) = health {
        let change_in = |name| Some((name, health.before_and_after(&format!("train/{name}"))?));
        if let Some((name, [before, after])) = change_in("reward").or(change_in("loss")) {
            lines.push(format!("training {name}: {before:.3} in the first steps, {after:.3} in the last"));
        }
        lines.extend(health.findings().iter().map(|finding| format!("health: {finding}")));
    }
    let result = match health.is_none_or(Health::has_trained) {
        true => "the trained model and its logs are",
        false => "no step had a gradient, so the model has learned nothing; it and its logs are",
    };
    lines.push(format!("{result} in {}", folder.display()));
    lines.join("\n")
}

fn print_result(line: &str) {
    let _ = writeln!(io::stdout(), "{}", as_plain_text(line));
}

/// JSON escapes most control characters itself. The rest get the same form, so that it stays JSON.
fn print_json(value: &serde_json::Value) {
    let escaped = |c: char| if c.is_control() && c != '\n' { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    print_result(&String::from_iter(format!("{value:#}").chars().map(escaped)));
}

/// Messages quote files and paths, which must not drive the terminal.
fn as_plain_text(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() && !['\n', '\t'].contains(&c) { c.escape_debug().to_string() } else { c.into() })
        .collect()
}

fn start_logging(bar: &ProgressBar, usual_filter: &str) {
    let bar = bar.clone();
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_from_default_env().unwrap_or_else(|_| usual_filter.into()))
        .with_ansi(io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none())
        .with_writer(move || AboveBar(bar.clone()))
        .with_target(false)
        .without_time()
        .init();
}

/// Standard error, with the progress bar lifted out of the way, and with secrets masked.
struct AboveBar(ProgressBar);

impl Write for AboveBar {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let line = redact(&String::from_utf8_lossy(bytes));
        // The subscriber would report a closed pipe by printing to it, which panics.
        let _ = self.0.suspend(|| io::stderr().write_all(line.as_bytes()));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
