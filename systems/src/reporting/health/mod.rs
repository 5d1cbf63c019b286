//! Watches a run's metrics, and says once, for each way in which it is failing to learn, what to try.

mod history;
pub(crate) mod settings;
pub(crate) mod signals;

use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::{Added, IntoScheduleConfigs, Query, Res, ResMut, Resource, Single};
use serde::{Deserialize, Serialize};
use tidepool_api::world::{AdvanceSystems, Finished, Metrics, Step};

use self::history::History;
use self::settings::HealthPlugin;
use self::signals::Signal;
use crate::checkpoint::state::SaveResource;
use crate::pipeline::experience::{Experience, Rewarded, ScoredCompletion, Usage};

/// What is wrong with the run so far. It is saved in checkpoints, so that a resumed run does not repeat itself.
#[derive(Resource, Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Health {
    findings: Vec<Finding>,
    history: History,
}

/// One way in which a run is failing to learn.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Finding {
    /// What was noticed.
    pub signal: Signal,
    /// The step at which it was noticed.
    pub step: u64,
    /// The figure, and the setting to try.
    pub message: String,
}

impl Health {
    /// The findings, in the order in which they were noticed.
    pub fn findings(&self) -> &[Finding] {
        &self.findings
    }

    /// Whether any step has given the policy a gradient.
    pub fn has_trained(&self) -> bool {
        self.history.has_gradient
    }

    /// The mean of a training metric over the run's first steps and over its last, which do not overlap.
    pub fn before_and_after(&self, key: &str) -> Option<[f64; 2]> {
        self.history.before_and_after(key)
    }
}

impl std::fmt::Display for Finding {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "step {}: {}", self.step, self.message)
    }
}

impl Plugin for HealthPlugin {
    fn build(&self, app: &mut App) {
        app.insert_resource(self.clone())
            .init_resource::<Health>()
            .save_resource::<Health>("health")
            .add_systems(Update, (note_rewards, examine_step).chain().in_set(AdvanceSystems::Record));
    }
}

/// Notes the spread of rewards, which the metrics do not show because they have only means.
fn note_rewards(rounds: Query<(&Experience, &Rewarded), Added<Rewarded>>, mut health: ResMut<Health>) {
    for (experience, Rewarded(groups)) in &rounds {
        let totals =
            |group: &Vec<ScoredCompletion>| Vec::from_iter(group.iter().filter_map(|scored| scored.score.total));
        let rewards = Vec::from_iter(groups.iter().map(totals));
        match experience.usage {
            Usage::Training => health.history.add_training_rewards(&rewards.concat()),
            Usage::Evaluation => health.history.add_held_out_rewards(&rewards),
            _ => {}
        }
    }
}

fn examine_step(
    finished: Single<(&Step, &Metrics), Added<Finished>>,
    settings: Res<HealthPlugin>,
    mut health: ResMut<Health>,
) {
    let (step, metrics) = *finished;
    if step.is_first && settings.is_new_branch {
        *health = Health { findings: Vec::new(), history: History::starting_after(step.number) };
    }
    health.history.add_step(step.number, metrics);

    for signal in Signal::ALL {
        let is_said = |signal| health.findings.iter().any(|finding| finding.signal == signal);
        // Rewards that never vary leave every group without signal, which needs no second message.
        if is_said(signal) || (signal == Signal::GroupsWithoutSignal && is_said(Signal::ConstantReward)) {
            continue;
        }
        if let Some(message) = signal.check(&health.history, &settings) {
            let finding = Finding { signal, step: step.number, message };
            tracing::warn!("{finding}");
            health.findings.push(finding);
        }
    }
}
