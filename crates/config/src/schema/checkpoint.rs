//! Saving a run, and going on from what was saved.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// When checkpoints are written, which are kept, and where the run starts.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Checkpoints {
    /// Steps between checkpoints. 0 turns this off.
    pub every_steps: u64,
    /// The time since the last checkpoint after which the next is due. 0 turns this off.
    pub every_minutes: f64,
    /// Whether the last step is saved.
    pub at_end: bool,
    /// How many of the newest are kept. 0 keeps all.
    pub keep: usize,
    /// Also saves and keeps each step whose number is a multiple of this. 0 turns this off.
    pub keep_every_steps: u64,
    /// Also saves and keeps this many of the best evaluated steps.
    pub keep_best: usize,
    /// The metric that decides which are best.
    pub best_metric: String,
    /// Whether lower values of it are better.
    pub best_is_lowest: bool,
    /// Whether the next step starts while a checkpoint is being written.
    pub background: bool,
    /// Whether optimizer state is saved. Without it a checkpoint can be exported or branched from, but not resumed.
    pub save_optimizer: bool,
    /// Whether a branch takes over its checkpoint's optimizer state.
    pub load_optimizer: bool,
    /// Whether a resumed run keeps its checkpoint's rates and schedules, whatever the config now says.
    pub keep_schedule: bool,
    /// Where the run starts.
    pub resume: Resume,
}

impl Default for Checkpoints {
    fn default() -> Self {
        Self {
            every_steps: 0,
            every_minutes: 30.0,
            at_end: true,
            keep: 2,
            keep_every_steps: 0,
            keep_best: 0,
            best_metric: "eval/reward".into(),
            best_is_lowest: false,
            background: true,
            save_optimizer: true,
            load_optimizer: true,
            keep_schedule: false,
            resume: Resume::Auto,
        }
    }
}

/// Where a run starts. Once its own folder has a checkpoint, all but `Never` go on from the newest.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Resume {
    /// From the base model.
    #[default]
    Auto,
    /// From the base model, and a folder that holds a run is refused.
    Never,
    /// From this checkpoint, as the same run.
    From(PathBuf),
    /// From this checkpoint, as a new run whose settings may all differ.
    Branch(PathBuf),
}

impl Resume {
    /// The checkpoint that it names.
    pub fn named(&self) -> Option<&Path> {
        match self {
            Self::From(path) | Self::Branch(path) => Some(path),
            Self::Auto | Self::Never => None,
        }
    }
}
