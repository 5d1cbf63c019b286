//! Rewrites a config that names a run, a checkpoint or an adapter as a model, so that it names the very files.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Map, Value};
use tidepool_checkpoint::Fingerprints;
use tidepool_config::{Lora, Run, setting_error};
use tidepool_model::MODEL_CONFIG;
use tidepool_systems::{Critic, Policy, Role, Teacher};

use super::adapter_eos::use_adapter_eos;
use super::saved::SavedModel;
use super::saved_folder::{current_place, holds_model};
use crate::run_folder::holds_run;

/// The settings that say which weights a trained model starts from.
struct WeightSettings<'a> {
    section: &'static str,
    model: &'a mut String,
    revision: &'a mut Option<String>,
    overrides: &'a mut Map<String, Value>,
    load_weights: &'a mut bool,
    lora: &'a mut Option<Lora>,
}

/// Replaces each run folder or checkpoint that `run` has as a model by the folder of its weights. An adapter as the
/// policy or the critic becomes `lora.adapter`, over its base model. Doing it again changes nothing.
pub fn locate_models(run: &mut Run) -> Result<()> {
    if let Some(saved) = find(Policy::NAME, &run.policy.model)? {
        use_as_policy(run, &saved)?;
    }
    if let Some(critic) = &mut run.critic
        && let Some(saved) = find(Critic::NAME, &critic.model)?
    {
        let weights = WeightSettings {
            section: Critic::NAME,
            model: &mut critic.model,
            revision: &mut critic.revision,
            overrides: &mut critic.config_overrides,
            load_weights: &mut critic.load_weights,
            lora: &mut critic.lora,
        };
        weights.start_from(&saved, run.seed)?;
    }
    if let Some(teacher) = &mut run.teacher
        && let Some(saved) = find(Teacher::NAME, &teacher.model)?
    {
        teacher.model = saved.folder.display().to_string();
        add_overrides(&mut teacher.config_overrides, &saved);
    }
    Ok(())
}

/// Makes `saved` the policy of `run`, with what an adapter's base model lacks of how it was trained.
pub fn use_as_policy(run: &mut Run, saved: &SavedModel) -> Result<()> {
    let policy = &mut run.policy;
    let weights = WeightSettings {
        section: Policy::NAME,
        model: &mut policy.model,
        revision: &mut policy.revision,
        overrides: &mut policy.config_overrides,
        load_weights: &mut policy.load_weights,
        lora: &mut policy.lora,
    };
    weights.start_from(saved, run.seed)?;
    if saved.base.is_none() {
        return Ok(());
    }
    let template = saved.folder.join("chat_template.jinja");
    let may_be_its_own = saved.training.as_ref().is_none_or(|training| training.data.chat_template.is_some());
    if may_be_its_own && template.exists() {
        run.data.chat_template.get_or_insert(template);
    }
    let Some(training) = &saved.training else { return use_adapter_eos(run, &saved.folder) };
    for (key, value) in &training.policy.processor_overrides {
        run.policy.processor_overrides.entry(key).or_insert_with(|| value.clone());
    }
    for id in &training.rollout.stop_token_ids {
        if !run.rollout.stop_token_ids.contains(id) {
            run.rollout.stop_token_ids.push(*id);
        }
    }
    Ok(())
}

/// Has `run` start from the same weights as `recorded`, whose `inputs` these are, where the run folder that it names
/// has gained a later model since.
pub fn keep_starting_weights(run: &mut Run, recorded: &Run, inputs: &Fingerprints) {
    let mut recorded = recorded.clone();
    for (section, model, _) in recorded.clone().models_mut() {
        let adapter = adapter_of(&mut recorded, section).cloned();
        for pinned in adapter.into_iter().chain([PathBuf::from(&model)]).filter(|pinned| pinned.is_absolute()) {
            keep(run, section, &pinned, &current_place(&pinned, section, inputs));
        }
    }
}

/// Points to `place` the settings of `section` that stood for the folder `pinned`.
fn keep(run: &mut Run, section: &str, pinned: &Path, place: &Path) {
    for (_, model, _) in run.models_mut().into_iter().filter(|(name, ..)| *name == section) {
        let named = Path::new(&model);
        let is_its_run = named.is_absolute() && pinned.starts_with(named) && holds_run(named) && !holds_model(named);
        if is_its_run || (named == pinned && place != pinned) {
            *model = place.display().to_string();
        }
    }
    if place == pinned {
        return;
    }
    if let Some(adapter) = adapter_of(run, section).filter(|adapter| *adapter == pinned) {
        *adapter = place.into();
    }
    if let Some(template) = &mut run.data.chat_template
        && let Ok(name) = template.strip_prefix(pinned)
    {
        *template = place.join(name);
    }
}

fn adapter_of<'a>(run: &'a mut Run, section: &str) -> Option<&'a mut PathBuf> {
    let lora = match section {
        Policy::NAME => &mut run.policy.lora,
        Critic::NAME => &mut run.critic.as_mut()?.lora,
        _ => return None,
    };
    lora.as_mut()?.adapter.as_mut()
}

/// What the model `name` of `section` stands for. `None` if it names a whole model already.
pub(super) fn find(section: &str, name: &str) -> Result<Option<SavedModel>> {
    if Path::new(name).join(MODEL_CONFIG).exists() {
        return Ok(None);
    }
    SavedModel::find(name).map_err(|error| setting_error!(format!("{section}.model"), "{error:#}"))
}

/// A whole model has its run's overrides in its `config.json`, but an adapter cannot carry them.
fn add_overrides(overrides: &mut Map<String, Value>, saved: &SavedModel) {
    let training = saved.training.iter().filter(|_| saved.base.is_some());
    for (key, value) in training.flat_map(|training| &training.policy.config_overrides) {
        overrides.entry(key).or_insert_with(|| value.clone());
    }
}

impl WeightSettings<'_> {
    fn start_from(self, saved: &SavedModel, seed: u64) -> Result<()> {
        let section = self.section;
        let Some(base) = &saved.base else {
            *self.model = saved.folder.display().to_string();
            return Ok(());
        };
        let adapter = self.lora.get_or_insert_default().adapter.get_or_insert_with(|| saved.folder.clone());
        if *adapter != saved.folder {
            return Err(setting_error!(
                format!("{section}.lora.adapter"),
                "`{section}.model` is an adapter too; name one adapter, or merge one with `tidepool export --merge`"
            ));
        }
        if let Some(training) = saved.training.as_ref().filter(|training| !training.policy.load_weights) {
            if training.seed != seed {
                let drawn_from = training.seed;
                return Err(setting_error!("seed", "the adapter's base weights are random; set this to {drawn_from}"));
            }
            *self.load_weights = false;
        }
        self.model.clone_from(&base.name);
        *self.revision = self.revision.take().or_else(|| base.revision.clone());
        add_overrides(self.overrides, saved);
        Ok(())
    }
}
