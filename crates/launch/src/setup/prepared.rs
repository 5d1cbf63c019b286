//! The part of set-up that comes before a run has a folder. Whatever fails here leaves nothing behind.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use tch::Kind;
use tidepool_checkpoint::{CONFIG, Fingerprints, INPUTS};
use tidepool_model::{ModelFiles, WeightFiles};
use tidepool_servers::EngineConnection;
use tidepool_systems::{EvaluatePlugin, Policy, PromptsPlugin, Restored, RewardPlugin, Role, SetupTimingPlugin};

use super::fingerprints::fingerprints;
use super::header::{self, Lines};
use crate::app::{WeightSources, connect_servers, evaluate_plugin, open_weight_sources, prompts_plugin, reward_plugin};
use crate::export::NEEDS_BASE;
use crate::inputs::Inputs;
use crate::library::Library;
use crate::resolve::PlannedRun;
use crate::run_folder::RunFolder;

/// A resolved run whose prompts, weight files and servers are open and checked.
pub(super) struct PreparedRun {
    pub planned: PlannedRun,
    pub prompts: PromptsPlugin,
    pub reward: RewardPlugin,
    pub evaluate: Option<EvaluatePlugin>,
    pub servers: Option<Box<dyn EngineConnection>>,
    pub weight_sources: WeightSources,
    pub fingerprints: Fingerprints,
    /// The files that the exported model has beside its weights.
    pub model_files: ModelFiles,
    /// The files whose layout the exported model keeps, if that is not its own.
    pub export_base: Option<Arc<WeightFiles>>,
    /// The files that every checkpoint holds beside its tensors and state.
    pub checkpoint_files: ModelFiles,
    /// What the run's summary says of its data, optimizer and algorithm.
    pub training_lines: Lines,
    pub timing: SetupTimingPlugin,
}

/// Where a run goes, and what it starts from.
pub(super) struct StartingPoint {
    pub folder: RunFolder,
    pub restored: Option<Restored>,
    /// How the run differs from the one that it continues, for a person to read.
    pub changes: Vec<String>,
}

impl PreparedRun {
    /// Opens all that `planned` reads. `started` is when its set-up began.
    pub fn new(planned: PlannedRun, library: &Library, started: Instant) -> Result<Self> {
        let inputs = planned.resolved.inputs();
        let Inputs { run, models, .. } = inputs;
        let reward = reward_plugin(&planned.resolved)?;
        let prompts = prompts_plugin(inputs)?;
        let evaluate = evaluate_plugin(inputs)?;
        let servers = connect_servers(inputs)?;
        let training_lines = header::describe_training(inputs, library)?;

        let fetch_started = Instant::now();
        let weight_sources = open_weight_sources(inputs)?;
        let fingerprints = fingerprints(inputs)?;
        let timing = SetupTimingPlugin {
            started,
            generation_init: models.tokenizer_time,
            weight_fetch: fetch_started.elapsed(),
        };

        let mut model_files = models.policy.model_files(run.data.chat_template.as_deref(), &inputs.stop_ids())?;
        model_files.extend(models.adapter_base_files(run, &fingerprints));
        let mut checkpoint_files = checkpoint_files(inputs, &fingerprints, &model_files)?;
        let base = weight_sources.get(Policy::NAME).and_then(|weights| models.policy.export_base(weights));
        let export_base = base.filter(|_| models.policy.network.lora.is_none()).cloned().map(Arc::new);
        if export_base.is_some() {
            model_files = models.policy.with_base_files(model_files, Kind::Float)?;
            checkpoint_files
                .push((NEEDS_BASE.into(), "An export takes its layout from the base model's files.\n".into()));
        }
        Ok(Self {
            planned,
            prompts,
            reward,
            evaluate,
            servers,
            weight_sources,
            fingerprints,
            model_files,
            export_base,
            checkpoint_files,
            training_lines,
            timing,
        })
    }

    pub fn inputs(&self) -> &Inputs {
        self.planned.resolved.inputs()
    }
}

fn checkpoint_files(inputs: &Inputs, fingerprints: &Fingerprints, policy_files: &ModelFiles) -> Result<ModelFiles> {
    let mut files =
        vec![(INPUTS.into(), serde_json::to_vec_pretty(fingerprints)?), (CONFIG.into(), inputs.run.to_ron()?.into())];
    for (name, contents) in policy_files {
        files.push((format!("{}/{name}", Policy::NAME), contents.clone()));
    }
    if let Some(critic) = &inputs.models.critic {
        let (name, contents) = critic.config_file();
        files.push((format!("{}/{name}", critic.section), contents));
    }
    Ok(files)
}
