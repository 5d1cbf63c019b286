//! Logs to Weights & Biases, through its own Python package.
//!
//! A run there only takes later steps. So once it holds a step that has been undone, a new run takes its place.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tidepool_api::checkpoint::{Checksum, replace_file};
use tidepool_api::config::{self, setting_error};
use tidepool_api::inspect::METRICS;
use tidepool_api::user_code::{Handler, Worker};

use super::json_lines::logged_steps;
use super::sink::{MetricSink, ShownCompletion, StepRecord};

const PATIENCE: Duration = Duration::from_secs(600);
const ID_FILE: &str = "wandb_id";
const PROGRESS_FILE: &str = "wandb_progress.json";
/// Where the package keeps a folder for each launch.
const LAUNCHES: &str = "wandb";
/// Where a replaced run's launch folders go, out of the way of `wandb sync`.
const UNDONE_LAUNCHES: &str = "wandb_undone";

/// What a sink says of the run as a whole.
#[derive(Debug, Clone)]
pub struct RunCard {
    /// The run folder.
    pub folder: PathBuf,
    /// The run's name.
    pub name: String,
    /// The run's tags.
    pub labels: Vec<String>,
    /// The run's settings.
    pub config: Value,
}

/// The Weights & Biases sink.
/// Each launch adds to the run of the one before, unless that holds steps which are now run again.
pub struct Wandb {
    card: RunCard,
    settings: config::Wandb,
    /// `metrics.jsonl`, for the steps that the run lacks.
    history: PathBuf,
    connection: Option<Connection>,
}

struct Connection {
    worker: Worker,
    /// The first step that the run lacks.
    next_step: u64,
}

/// What the run with the stored id has been sent.
#[derive(Serialize, Deserialize)]
struct SentSteps {
    /// The run holds no step from this one on.
    next_step: u64,
    /// Whether it was closed. After a crash, its last steps may never have been written.
    is_closed: bool,
}

impl Wandb {
    /// Fails unless the package is installed.
    pub fn check() -> Result<()> {
        Worker::start(Handler::Wandb, &json!({})).map(drop).map_err(|fault| setting_error!("log.wandb", "{fault}"))
    }

    /// Nothing happens until the first step.
    pub fn new(card: RunCard, settings: config::Wandb) -> Self {
        let history = card.folder.join(METRICS);
        Self { card, settings, history, connection: None }
    }

    /// Opens the run that is to take `step` and all later ones.
    fn connect(&self, step: u64) -> Result<Connection> {
        let RunCard { folder, name, labels, config } = &self.card;
        let config::Wandb { project, entity, group, offline, .. } = &self.settings;
        let mut worker = Worker::start(Handler::Wandb, &json!({}))?;
        let is_offline: bool = worker.call("is_offline", &json!({"offline": offline}), PATIENCE)?;

        let stored_id = fs::read_to_string(folder.join(ID_FILE)).ok().map(|id| id.trim().to_owned());
        let is_continued = |progress: &SentSteps| {
            // A run that starts from step 0 again may have another config.
            let standing_steps = if step == 0 { 0 } else { step + 1 };
            // A server says which steps it has, but offline only a clean close does.
            progress.next_step <= standing_steps && (progress.is_closed || !is_offline)
        };
        let (id, sent_steps) = match (stored_id, self.read_progress(step).filter(is_continued)) {
            (Some(id), Some(progress)) => (id, progress.next_step),
            (replaced, _) => (self.begin_run(replaced.as_deref())?, 0),
        };
        self.write_progress(&SentSteps { next_step: sent_steps, is_closed: false })?;

        let arguments = json!({
            "id": id, "dir": folder.to_str().context("the run folder's path is not UTF-8")?,
            "name": name, "tags": labels, "config": config, "project": project, "entity": entity, "group": group, "offline": offline,
        });
        let steps_on_server = worker.call("open", &arguments, PATIENCE)?;
        Ok(Connection { worker, next_step: if is_offline { sent_steps } else { steps_on_server } })
    }

    /// Stores a new id, in place of any `replaced` one, and returns it.
    fn begin_run(&self, replaced: Option<&str>) -> Result<String> {
        let folder = &self.card.folder;
        let unique = format!("{:?} {folder:?} {}", SystemTime::now(), std::process::id());
        let checksum = Checksum::of(unique.as_bytes());
        let id = &checksum[checksum.len() - 12..];
        if let Some(replaced) = replaced {
            set_launches_aside(folder, replaced)?;
            tracing::info!("Weights & Biases cannot take back steps, so the run {id} takes the place of {replaced}");
        }
        replace_file(&folder.join(ID_FILE), id.as_bytes())?;
        Ok(id.into())
    }

    /// The progress of the stored run, if that is known to a launch that starts with `step`.
    fn read_progress(&self, step: u64) -> Option<SentSteps> {
        match fs::read(self.card.folder.join(PROGRESS_FILE)) {
            Ok(text) => serde_json::from_slice(&text).ok(),
            // In a folder with no such record, only the logs tell whether a step was ever undone.
            Err(_) if self.history.with_extension("undone.jsonl").exists() => None,
            Err(_) => Some(SentSteps { next_step: step + 1, is_closed: true }),
        }
    }

    fn write_progress(&self, progress: &SentSteps) -> Result<()> {
        Ok(replace_file(&self.card.folder.join(PROGRESS_FILE), &serde_json::to_vec(progress)?)?)
    }
}

fn set_launches_aside(run_folder: &Path, id: &str) -> Result<()> {
    let undone = run_folder.join(UNDONE_LAUNCHES);
    for launch in fs::read_dir(run_folder.join(LAUNCHES)).into_iter().flatten() {
        let launch = launch?;
        if launch.file_name().to_string_lossy().ends_with(&format!("-{id}")) {
            fs::create_dir_all(&undone)?;
            fs::rename(launch.path(), undone.join(launch.file_name()))?;
        }
    }
    Ok(())
}

impl Connection {
    /// A metric that is not finite is null in `metrics`, and is left out.
    fn send(&mut self, step: u64, mut metrics: Map<String, Value>, samples: &[ShownCompletion]) -> Result<()> {
        metrics.retain(|_, value| !value.is_null());
        self.worker.call::<()>("record", &json!({"step": step, "metrics": metrics, "samples": samples}), PATIENCE)?;
        self.next_step = step + 1;
        Ok(())
    }
}

impl MetricSink for Wandb {
    fn record(&mut self, record: &StepRecord) -> Result<()> {
        let connection = self.connection.take().filter(|connection| connection.worker.is_alive());
        let connection = connection.map_or_else(|| self.connect(record.step), Ok)?;
        // Noted before it is sent, so that no crash can leave the run with a step that is not on record.
        let noted = self.write_progress(&SentSteps { next_step: record.step + 1, is_closed: false });
        let connection = self.connection.insert(connection);
        noted?;
        for (step, metrics) in logged_steps(&self.history, connection.next_step..record.step) {
            connection.send(step, metrics, &[])?;
        }
        // A resumed run starts with its checkpoint's step, which may have been sent before.
        if record.step >= connection.next_step {
            let metrics = record.metrics.iter().map(|(key, value)| (key.into(), value.into())).collect();
            connection.send(record.step, metrics, &record.samples)?;
        }
        Ok(())
    }

    fn close(&mut self) -> Result<()> {
        let Some(Connection { mut worker, next_step }) = self.connection.take() else { return Ok(()) };
        worker.call::<()>("close", &json!({}), PATIENCE)?;
        self.write_progress(&SentSteps { next_step, is_closed: true })
    }
}
