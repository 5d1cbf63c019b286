//! Held-out evaluation: a round that goes the same way as any other, and is never trained on.

use std::sync::Arc;

use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use tidepool_api::data::PromptStream;
use tidepool_api::device::RegisterKernel;
use tidepool_api::world::{AdvanceSystems, Host, Job, Metrics, PartOf, Stage, Step, Whole};

use super::experience::{Experience, Prompts, Usage};

/// Evaluates after the last step, and before the first and in between if asked.
#[derive(Resource, Clone)]
pub struct EvaluatePlugin {
    /// The held-out rows, as prompts.
    pub stream: Arc<PromptStream>,
    /// Whether step 0 is evaluated.
    pub before_training: bool,
    /// The interval between evaluations, or 0 for none in between.
    pub every_steps: u64,
}

impl EvaluatePlugin {
    pub(crate) fn is_due(&self, step: &Step) -> bool {
        step.is_last
            || if step.number == 0 { self.before_training } else { step.number.is_multiple_of(self.every_steps) }
    }
}

struct TakeHeldOutPrompts;

impl Plugin for EvaluatePlugin {
    fn build(&self, app: &mut App) {
        let stream = self.stream.clone();
        app.register_kernel(move |TakeHeldOutPrompts, context| {
            context.output(Prompts(stream.all()?.into()));
            Ok(())
        });
        app.insert_resource(self.clone()).add_systems(Update, start_evaluation.in_set(AdvanceSystems::Prompt));
    }
}

fn start_evaluation(
    mut commands: Commands,
    settings: Res<EvaluatePlugin>,
    whole: Single<(Entity, &Step, &Metrics), Added<Whole>>,
    host: Single<Entity, With<Host>>,
) {
    let (step, current @ &Step { number, .. }, metrics) = *whole;
    // A resumed step has its evaluation already, unless the run was stopped during it.
    let is_evaluated = metrics.iter().any(|(key, _)| key.starts_with("eval/"));
    if !is_evaluated && settings.is_due(current) {
        let experience = Experience::new(number, Usage::Evaluation);
        let round = commands.spawn((experience, PartOf(step))).id();
        let job = Job::new("prompts", *host, [Stage::new(TakeHeldOutPrompts)]).about(round);
        commands.spawn((experience.label(job), PartOf(step)));
    }
}
