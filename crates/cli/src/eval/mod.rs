//! `tidepool eval`.

mod completions;
mod table;

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use indexmap::IndexMap;
use serde_json::{Map, Value, json};
use tidepool_checkpoint::CONFIG;
use tidepool_config::{Reward, Run, input_error};

use self::completions::CompletionsFile;
use self::table::{Sources, table};
use crate::model_args::{choose_model, prompt_as_trained, shared_setting};
use crate::output::{print_json, print_result};
use tidepool_config::Config;
use tidepool_launch::{Library, locate_models};
use tidepool_launch::{USUAL_REWARD, evaluate};

#[derive(Args)]
pub struct EvalArgs {
    /// A config, whose model, held-out data and rewards are used; or a run folder, for its trained model. Several are
    /// compared
    #[arg(value_name = "CONFIG", required_unless_present_all = ["models", "data"])]
    configs: Vec<PathBuf>,
    /// A hub id, or the folder of a model, an adapter, a checkpoint or a run; repeat it to compare several
    #[arg(long = "model", value_name = "MODEL")]
    models: Vec<String>,
    /// Files, globs or `hf:` data sets to score on, or sources such as '(path: "hf:openai/gsm8k", subset: "main")'
    #[arg(long, value_name = "SOURCE", num_args = 1..)]
    data: Vec<String>,
    /// A built-in reward, or a Python file [default: the config's, or else last_number]
    #[arg(long, value_name = "NAME")]
    reward: Option<String>,
    /// The reward that says whether a completion is right; repeat it for several [default: `eval.accuracy_of`]
    #[arg(long, value_name = "REWARD")]
    accuracy_of: Vec<String>,
    /// Also sample K completions of each prompt, for avg@K and pass@K
    #[arg(short = 'k', long, value_name = "K")]
    samples: Option<usize>,
    /// Change a setting, as in `--set eval.max_new_tokens=512`
    #[arg(long = "set", value_name = "PATH=VALUE")]
    overrides: Vec<String>,
    /// Write every completion, with its answer and scores, to this new file as JSON lines
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn eval(arguments: EvalArgs, library: &Library) -> Result<()> {
    let configs = arguments.configs_by_name()?;
    let mut file = arguments.save.as_deref().map(CompletionsFile::create).transpose()?;
    let mut runs = IndexMap::<String, Sources>::new();
    for (name, config) in &configs {
        let evaluation = evaluate(config.run.clone(), library)
            .map_err(|error| if arguments.configs.is_empty() { error } else { config.locate(error) })
            .map_err(|error| if configs.len() > 1 { error.context(format!("cannot score {name}")) } else { error })?;
        if let Some(file) = &mut file {
            file.append(name, &evaluation.completions)?;
        }
        runs.insert(name.clone(), evaluation.sources);
    }
    let lacks_accuracy = |figures: &Map<_, _>| figures.contains_key("reward") && !figures.contains_key("accuracy");
    if runs.values().flat_map(IndexMap::values).any(lacks_accuracy) {
        tracing::info!("for an accuracy, name the reward that checks the answer with `--accuracy-of`");
    }
    if arguments.json {
        print_json(&as_json(&runs));
    } else {
        print_result(table(&runs).trim_end());
    }
    Ok(())
}

fn as_json(runs: &IndexMap<String, Sources>) -> Value {
    let of_run = |sources: &Sources| json!({"sources": sources});
    match runs.first() {
        Some((_, only)) if runs.len() == 1 => of_run(only),
        _ => json!({"runs": Map::from_iter(runs.iter().map(|(name, sources)| (name.clone(), of_run(sources))))}),
    }
}

impl EvalArgs {
    /// Each run to score, under the name that the command line gave it. All are read before any is scored.
    fn configs_by_name(&self) -> Result<IndexMap<String, Config>> {
        if self.models.is_empty() {
            let named = |path: &PathBuf| Ok((path.display().to_string(), self.config(Some(path), None)?));
            return self.configs.iter().map(named).collect();
        }
        if self.configs.len() > 1 {
            return Err(input_error!("`--model` would replace the model of every run; give it one config, or none"));
        }
        let path = self.configs.first().map(PathBuf::as_path);
        self.models.iter().map(|model| Ok((model.clone(), self.config(path, Some(model))?))).collect()
    }

    /// The config at `path`, a file or a run folder, with `model` and the other flags applied.
    fn config(&self, path: Option<&Path>, model: Option<&str>) -> Result<Config> {
        // `--data` comes first, so that `--set` can add options to its sources.
        let overrides = Vec::from_iter(data_override(&self.data).into_iter().chain(self.overrides.clone()));
        let mut config = match path {
            Some(folder) if folder.is_dir() => Config::from_file(&folder.join(CONFIG), &overrides)?,
            Some(file) => Config::from_file(file, &overrides)?,
            None => {
                // The flags replace the model and the data.
                let text =
                    format!(r#"(policy: (model: "-"), data: (train: ["-"]), rewards: [(name: "{USUAL_REWARD}")])"#);
                Config::from_text("<flags>", &text, Path::new(""), &overrides)?
            }
        };
        let run = &mut config.run;
        let quantization = run.policy.quantization;
        if let Some(model) = model {
            if let Some(training) = choose_model(run, model)? {
                prompt_as_trained(run, &training, |setting| self.sets(setting));
                if path.is_none() {
                    self.stand_in_for_config(run, &training);
                }
            }
        } else if let Some(folder) = path.filter(|path| path.is_dir()) {
            choose_model(run, &folder.to_string_lossy())?;
        } else {
            locate_models(run)?;
        }
        if self.sets("policy.quantization") {
            run.policy.quantization = quantization;
        } else if let Some((model, format)) = model.zip(quantization).filter(|_| run.policy.lora.is_none()) {
            // Rounding a merged model again would undo much of what its adapter had learned.
            let model = model.escape_debug();
            tracing::warn!(
                "{model} is scored as its files hold it; `--set policy.quantization={format:?}` follows the config"
            );
        }
        self.apply_flags(run)?;
        Ok(config)
    }

    /// With no config to say so, rows are put to the model and cut off as in its `training`.
    fn stand_in_for_config(&self, run: &mut Run, training: &Run) {
        if !self.sets("data.prompt_template") {
            let usual = &training.data.prompt_template;
            let shared = shared_setting(&training.data.train, usual, |source| &source.prompt_template);
            run.data.prompt_template = shared.unwrap_or(usual.as_ref()).cloned();
        }
        if !self.sets("rollout.max_new_tokens") {
            run.rollout.max_new_tokens = training.eval.max_new_tokens.unwrap_or(training.rollout.max_new_tokens);
        }
    }

    fn apply_flags(&self, run: &mut Run) -> Result<()> {
        if !self.data.is_empty() {
            run.data.eval_fraction = 0.0;
        }
        if let Some(name) = &self.reward {
            run.rewards = vec![reward_named(name)?];
            if !self.sets("eval.accuracy_of") {
                run.eval.accuracy_of.clear();
            }
        }
        if !self.accuracy_of.is_empty() {
            run.eval.accuracy_of.clone_from(&self.accuracy_of);
        }
        // The shapes of a finished run suit its own model and data.
        tidepool_launch::reopen_sizes(run);
        if let Some(samples) = self.samples {
            if samples == 0 {
                return Err(input_error!("--samples must be at least 1"));
            }
            run.eval.samples = samples;
            if samples > 1 && run.eval.temperature == 0.0 {
                run.eval.temperature = run.rollout.temperature;
            }
        }
        Ok(())
    }

    /// Whether a `--set` gives `setting`, or the section that holds it.
    fn sets(&self, setting: &str) -> bool {
        let paths = self.overrides.iter().filter_map(|assignment| assignment.split_once('='));
        paths.map(|(path, _)| path.trim()).any(|path| path == setting || setting.starts_with(&format!("{path}.")))
    }
}

/// The built-in reward `name`, or the Python file of that name.
fn reward_named(name: &str) -> Result<Reward> {
    if !name.ends_with(".py") {
        return Ok(Reward::named(name));
    }
    let mut reward = Reward::named("python");
    reward.args = tidepool_config::Args::of(&json!({"file": std::path::absolute(name)?.display().to_string()}));
    Ok(reward)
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
