//! `tidepool eval`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use serde_json::{Value, json};
use tidepool_checkpoint::CONFIG;
use tidepool_config::{Reward, input_error};

use super::model_args::choose_model;
use super::{print_json, print_result};
use crate::{Config, Library, evaluation};

#[derive(Args)]
pub struct EvalArgs {
    /// A config, whose model, held-out data and rewards are used; or a run folder, for its trained model
    #[arg(required_unless_present_all = ["model", "data"])]
    config: Option<PathBuf>,
    /// A hub id, or the folder of a model, an adapter, a checkpoint or a run
    #[arg(long)]
    model: Option<String>,
    /// Files, globs or `hf:` data sets to score on, or sources such as '(path: "hf:openai/gsm8k", subset: "main")'
    #[arg(long, value_name = "SOURCE", num_args = 1..)]
    data: Vec<String>,
    /// A built-in reward, or a Python file [default: the config's, or else last_number]
    #[arg(long, value_name = "NAME")]
    reward: Option<String>,
    /// Also sample K completions of each prompt, for avg@K and pass@K
    #[arg(short = 'k', long, value_name = "K")]
    samples: Option<usize>,
    /// Change a setting, as in `--set eval.max_new_tokens=512`
    #[arg(long = "set", value_name = "PATH=VALUE")]
    overrides: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn eval(arguments: EvalArgs, library: &Library) -> Result<()> {
    let run_folder = arguments.config.as_ref().filter(|path| path.is_dir());
    // `--data` comes first, so that `--set` can add options to its sources.
    let overrides = Vec::from_iter(data_override(&arguments.data).into_iter().chain(arguments.overrides));
    let mut config = match &arguments.config {
        Some(path) => Config::from_file(&run_folder.map_or(path.clone(), |folder| folder.join(CONFIG)), &overrides)?,
        // The flags replace the model and the data.
        None => Config::from_text(
            "<flags>",
            r#"(policy: (model: "-"), data: (train: ["-"]), rewards: [(name: "last_number")])"#,
            Path::new(""),
            &overrides,
        )?,
    };
    let run = &mut config.run;
    if let Some(model) = arguments.model.or(run_folder.map(|folder| folder.display().to_string())) {
        choose_model(run, &model)?;
    }
    if !arguments.data.is_empty() {
        run.data.eval_fraction = 0.0;
    }
    if let Some(name) = arguments.reward {
        let mut reward = Reward::named(&name);
        if name.ends_with(".py") {
            (reward.name, reward.args) = (
                "python".into(),
                tidepool_config::Args::of(&json!({"file": std::path::absolute(name)?.display().to_string()})),
            );
        }
        run.rewards = vec![reward];
    }
    // The shapes of a finished run suit its own model and data.
    crate::shapes::reopen(run);
    if let Some(samples) = arguments.samples {
        run.eval.samples =
            Some(samples).filter(|&samples| samples > 0).ok_or_else(|| input_error!("--samples must be at least 1"))?;
        if samples > 1 && run.eval.temperature == 0.0 {
            run.eval.temperature = run.rollout.temperature;
        }
    }
    let results = evaluation::evaluate(config.run.clone(), library)
        .map_err(|error| if arguments.config.is_some() { config.locate(error) } else { error })?;
    if arguments.json {
        print_json(&json!({"sources": results}));
        return Ok(());
    }
    let names =
        indexmap::IndexSet::<_>::from_iter(results.values().flat_map(|figures| figures.keys().map(String::as_str)));
    let cell = |value: Option<&Value>| {
        value.map_or("-".into(), |value| {
            value
                .as_u64()
                .map_or_else(|| format!("{:.3}", value.as_f64().unwrap_or(f64::NAN)), |count| count.to_string())
        })
    };
    let rows = results.iter().map(|(source, figures)| {
        [source.clone()].into_iter().chain(names.iter().map(|&name| cell(figures.get(name)))).collect()
    });
    let header = ["source"].iter().chain(&names).map(ToString::to_string).collect();
    print_result(tidepool_inspect::table(&Vec::from_iter([header].into_iter().chain(rows))).trim_end());
    Ok(())
}

/// The `--set` that `--data` stands for. Each of its `sources` is a path, or is written as in a config.
fn data_override(sources: &[String]) -> Option<String> {
    let as_in_config = |source: &String| {
        let has_options = source.trim_start().starts_with('(') && source.contains("path:");
        if has_options { source.clone() } else { format!("{source:?}") }
    };
    let items = Vec::from_iter(sources.iter().map(as_in_config));
    (!items.is_empty()).then(|| format!("data.eval=[{}]", items.join(", ")))
}
