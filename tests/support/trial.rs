//! A run of a tiny model in a temporary folder.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use serde_json::Value;
use tempfile::TempDir;
use tidepool::bevy_app::PluginGroupBuilder;
use tidepool::prelude::{App, Config, Setup};

use super::{Tensors, model_folder, read_weights};

/// A random model matches this pattern in some completions and not in others.
const CONFIG: &str = r#"Run(
    steps: 2,
    policy: (precision: F32, optimizer: (lr: 1e-3)),
    algorithm: (kl_loss: (name: "none")),
    data: (train: ["builtin:sums/train.jsonl"]),
    rewards: [(name: "regex", args: (pattern: "[0-9]"))],
    rollout: (prompts_per_step: 4, completions_per_prompt: 4, max_new_tokens: 12),
    devices: (kind: Cpu, threads: 1),
    log: (rollouts: All),
)"#;

pub struct Trial {
    pub folder: TempDir,
    pub overrides: Vec<String>,
}

pub struct Outcome {
    /// By step.
    pub metrics: Vec<Value>,
    pub rollouts: Vec<Value>,
    pub folder: PathBuf,
    _root: TempDir,
}

impl Trial {
    pub fn new(model: &str) -> Self {
        // Every test must do this before its first tensor, as the command does.
        tidepool_torch::install_cpu_allocator();
        let trial = Self { folder: TempDir::new().unwrap(), overrides: Vec::new() };
        fs::write(trial.path("config.ron"), CONFIG).unwrap();
        trial.set(format!("policy.model={}", model_folder(model).display()))
    }

    /// A trial of a copy of `model`, in `self.path("model")`, that the test may damage.
    pub fn of_copy(model: &str) -> Self {
        let trial = Self::new(model);
        fs::create_dir(trial.path("model")).unwrap();
        for entry in fs::read_dir(model_folder(model)).unwrap().map(Result::unwrap) {
            fs::copy(entry.path(), trial.path("model").join(entry.file_name())).unwrap();
        }
        let setting = format!("policy.model={}", trial.path("model").display());
        trial.set(setting)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn set(mut self, setting: impl Into<String>) -> Self {
        self.overrides.push(setting.into());
        self
    }

    pub fn set_all(self, settings: &[&str]) -> Self {
        settings.iter().fold(self, |trial, &setting| trial.set(setting))
    }

    /// Points the setting at `path` to a new file.
    pub fn set_file(self, path: &str, contents: &str) -> Self {
        let file = self.path(path);
        fs::write(&file, contents).unwrap();
        self.set(format!("{path}={}", file.display()))
    }

    pub fn config(&self) -> Config {
        Config::from_file(&self.path("config.ron"), &self.overrides).unwrap()
    }

    pub fn app(&self, choose: impl FnOnce(PluginGroupBuilder) -> PluginGroupBuilder) -> App {
        let mut app = App::new();
        app.add_plugins(choose(Setup::new(&self.config(), Some(&self.path("out"))).unwrap().plugins()));
        app
    }

    pub fn run(self) -> Outcome {
        self.run_with(|_| {})
    }

    pub fn run_with(self, extend: impl FnOnce(&mut App)) -> Outcome {
        drop(self.try_run_with(extend).unwrap());
        self.outcome()
    }

    pub fn try_run_with(&self, extend: impl FnOnce(&mut App)) -> Result<App> {
        let mut app = self.app(|plugins| plugins);
        extend(&mut app);
        tidepool::run(&mut app).map(|()| app)
    }

    pub fn outcome(self) -> Outcome {
        let folder = self.path("out");
        let lines = |name| {
            let text = fs::read_to_string(folder.join(name)).unwrap_or_default();
            text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
        };
        Outcome { metrics: lines("metrics.jsonl"), rollouts: lines("rollouts.jsonl"), folder, _root: self.folder }
    }
}

impl Outcome {
    pub fn metric(&self, step: usize, key: &str) -> f64 {
        self.metrics[step][key].as_f64().unwrap_or_else(|| panic!("step {step} has no {key}: {}", self.metrics[step]))
    }

    /// The metric of each training step.
    pub fn series(&self, key: &str) -> Vec<f64> {
        (1..self.metrics.len()).map(|step| self.metric(step, key)).collect()
    }

    pub fn weights(&self) -> Tensors {
        read_weights(&self.folder.join("model"))
    }

    /// The logged rollouts of one step.
    pub fn rollouts_of(&self, step: usize) -> Vec<super::Rollout> {
        let of_step = self.rollouts.iter().filter(|rollout| rollout["step"] == step);
        of_step.map(|rollout| serde_json::from_value(rollout.clone()).unwrap()).collect()
    }
}
