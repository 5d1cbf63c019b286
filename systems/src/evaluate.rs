//! Held-out evaluation: a batch that is generated and rewarded like any other, and never trained on.

use std::sync::Arc;

use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use tidepool_data::PromptStream;
use tidepool_device::RegisterKernel;
use tidepool_world::{AdvanceSystems, Host, Job, Metrics, PartOf, Stage, Step, Whole};

use crate::experience::{Consumed, Experience, Prompts, Rewarded, Usage};

/// Evaluates before the first step, after the last, and in between if asked.
#[derive(Resource, Clone)]
pub struct EvaluatePlugin {
    /// The held-out data.
    pub stream: Arc<PromptStream>,
    /// The interval between evaluations, or 0 for none in between.
    pub every_steps: u64,
}

struct TakeHeldOutPrompts;

impl Plugin for EvaluatePlugin {
    fn build(&self, app: &mut App) {
        let stream = self.stream.clone();
        app.register_kernel(move |TakeHeldOutPrompts, context| {
            context.output(Prompts(stream.all()?.into()));
            Ok(())
        });
        app.insert_resource(self.clone())
            .add_systems(Update, start_evaluation.in_set(AdvanceSystems::Prompt))
            .add_systems(Update, finish_evaluation.in_set(AdvanceSystems::Record));
    }
}

fn start_evaluation(
    mut commands: Commands,
    settings: Res<EvaluatePlugin>,
    whole: Single<(Entity, &Step, &Metrics), Added<Whole>>,
    host: Single<Entity, With<Host>>,
) {
    let (step, &Step { number, is_last, .. }, metrics) = *whole;
    // A resumed step has its evaluation already, unless the run was stopped during it.
    let is_evaluated = metrics.iter().any(|(key, _)| key.starts_with("eval/"));
    // 0 is a multiple of everything, 0 included.
    if !is_evaluated && (is_last || number.is_multiple_of(settings.every_steps)) {
        let batch = commands.spawn((Experience { step: number, usage: Usage::Evaluation }, PartOf(step))).id();
        commands.spawn((Job::new("eval", *host, [Stage::new(TakeHeldOutPrompts)]).about(batch), PartOf(step)));
    }
}

fn finish_evaluation(mut commands: Commands, batches: Query<(Entity, &Experience), Added<Rewarded>>) {
    for (batch, _) in batches.iter().filter(|(_, experience)| experience.usage == Usage::Evaluation) {
        commands.entity(batch).insert(Consumed);
    }
}
