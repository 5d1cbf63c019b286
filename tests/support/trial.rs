//! A run of a tiny model in a temporary folder.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use serde_json::Value;
use tempfile::TempDir;
use tidepool::bevy_app::PluginGroupBuilder;
use tidepool::prelude::{
    Added, App, Config, Finished, IntoScheduleConfigs, Res, Setup, Single, Step, Stop, TickSystems, Update,
};

use super::{Tensors, copy_folder, model_folder, read_weights, relative_error};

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
        copy_folder(&model_folder(model), &trial.path("model"));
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

    pub fn set_up(&self) -> Result<Setup> {
        Setup::new(&self.config(), Some(&self.path("out")))
    }

    /// The message with which set-up refuses the trial as bad input.
    #[track_caller]
    pub fn refusal(&self) -> String {
        let error = self.set_up().err().expect("it was accepted");
        assert!(tidepool::InputError::caused(&error), "{error:#}");
        format!("{error:#}")
    }

    /// Runs or resumes, and stops once `step` has finished.
    pub fn run_until(&self, step: u64) {
        let stop = move |finished: Single<&Step, Added<Finished>>, stop: Res<Stop>| {
            if finished.number == step {
                stop.request("the test says so");
            }
        };
        let error = self
            .try_run_with(|app| {
                app.add_systems(Update, stop.in_set(TickSystems::Report));
            })
            .unwrap_err();
        assert!(error.is::<tidepool::Stopped>(), "{error:#}");
    }

    /// The names in `out/checkpoints`.
    pub fn checkpoints(&self) -> Vec<String> {
        let entries = fs::read_dir(self.path("out/checkpoints")).into_iter().flatten();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    pub fn app(&self, choose: impl FnOnce(PluginGroupBuilder) -> PluginGroupBuilder) -> App {
        let mut app = App::new();
        app.add_plugins(choose(self.set_up().unwrap().plugins()));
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

    /// The same weights, rollouts and metrics to the bit, but for what is measured.
    #[track_caller]
    pub fn assert_same_run(&self, unbroken: &Self) {
        let computed = |outcome: &Self| {
            let mut lines = outcome.metrics.clone();
            for line in &mut lines {
                line.as_object_mut()
                    .unwrap()
                    .retain(|key, _| !["timing/", "memory/"].iter().any(|start| key.starts_with(start)));
            }
            lines
        };
        assert_eq!(computed(self), computed(unbroken));
        assert!(self.rollouts == unbroken.rollouts && !self.rollouts.is_empty());
        assert_eq!(relative_error(&self.weights(), &unbroken.weights()), 0.0);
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
