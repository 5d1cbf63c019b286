//! The checksums of all that a run reads, by which a resumed run and the other ranks know that they read the same.

use anyhow::Result;
use tidepool_checkpoint::Fingerprints;

use crate::inputs::{CODE_SUFFIX, Inputs};
use crate::models;
use crate::resume::hub_rules;

/// The checksums of the models, the data and the user's code, under the settings that name them.
pub(super) fn fingerprints(
    Inputs { run, models, training, held_out, expert, rewards, environment, agent, objective, .. }: &Inputs,
) -> Result<Fingerprints> {
    let mut all = Fingerprints::new();
    for model in models.all() {
        all.extend(model.fingerprints()?);
    }
    for (setting, split) in
        [("data.train", Some(training)), ("data.eval", held_out.as_ref()), ("data.expert", expert.as_ref())]
    {
        all.extend(split.map(|split| (setting.into(), split.dataset.checksum().into())));
    }
    all.extend(hub_rules(run));
    all.extend(rewards.checksums().map(|(index, checksum)| (format!("rewards[{index}]{CODE_SUFFIX}"), checksum)));
    for (part, checksum) in [
        ("environment", environment.as_ref().and_then(|environment| environment.checksum())),
        ("agent", agent.as_ref().and_then(|agent| agent.checksum())),
        ("algorithm.advantage", objective.advantage.as_ref().and_then(|advantage| advantage.checksum())),
        ("algorithm.policy_loss", objective.loss.checksum()),
    ] {
        all.extend(checksum.map(|checksum| (format!("{part}{CODE_SUFFIX}"), checksum)));
    }
    if let Some(template) = &run.data.chat_template {
        all.insert("data.chat_template".into(), models::checksum([template.clone()])?);
    }
    Ok(all)
}
