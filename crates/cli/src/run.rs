//! `tidepool run`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use bevy_app::App;
use clap::Args;
use indicatif::ProgressBar;
use tidepool_config::{Config, Resume};
use tidepool_launch::{Library, Setup, plugins_with_console};
use tidepool_systems::{ConsolePlugin, Health};
use tidepool_world::{Stop, Stopped};

use crate::caller::{CallbacksPlugin, Caller};
use crate::config_args::ConfigArgs;
use crate::output::{as_plain_text, print_result};
use crate::{signals, supervisor};

#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    config: ConfigArgs,
    /// The run folder [default: a new one under runs/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Branch from this checkpoint, with any settings changed. With no CONFIG, its own is used
    #[arg(long, value_name = "CHECKPOINT")]
    from: Option<PathBuf>,
}

/// Trains in this process, or starts a process for each rank if the config has several and no launcher has.
pub fn run(
    arguments: RunArgs,
    is_launched_rank: bool,
    library: &Library,
    bar: &ProgressBar,
    caller: Option<&Caller>,
) -> Result<ExitCode> {
    let out = arguments.out.as_deref();
    let config = arguments.config.for_run(out, arguments.from.as_deref())?;
    match config.run.devices.ranks {
        Some(count @ 2..) if !is_launched_rank => supervisor::supervise(count).map(ExitCode::from),
        _ => train(&config, out, library, bar, caller).map(|()| ExitCode::SUCCESS),
    }
}

fn train(
    config: &Config,
    out: Option<&Path>,
    library: &Library,
    bar: &ProgressBar,
    caller: Option<&Caller>,
) -> Result<()> {
    let stop = signals::listen()?;
    supervisor::end_with_supervisor()?;
    let setup = Setup::with_library(config, out, library)?;
    if setup.rank() == 0 {
        let _ = write!(io::stderr(), "{}", as_plain_text(&setup.summary()));
    }
    let mut app = App::new();
    app.add_plugins(plugins_with_console(&setup, ConsolePlugin { bar: bar.clone(), last_step: setup.steps() }));
    if let Some(caller) = caller {
        caller.report_start(setup.folder(), setup.steps())?;
        app.add_plugins(CallbacksPlugin(caller.clone()));
    }
    let _ = stop.set(app.world().resource::<Stop>().clone());
    let outcome = tidepool_world::run(&mut app);
    let health = app.world().get_resource::<Health>().cloned();
    // This waits for the sinks, so that the console has had its say.
    drop(app);
    match outcome {
        // A caller goes on in its own way.
        Err(error) if error.is::<Stopped>() && caller.is_none() => {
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
