//! Ends a run whose evaluations have stopped improving: `plugins: {"early_stopping": (patience: 3)}`.

use serde::{Deserialize, Serialize};
use tidepool::prelude::*;

#[derive(Resource, Clone, Serialize, Deserialize)]
#[serde(default)]
struct EarlyStopping {
    /// Higher is better.
    metric: String,
    /// How many evaluations in a row may fail to beat the best.
    patience: u32,
}

impl Default for EarlyStopping {
    fn default() -> Self {
        Self { metric: "eval/reward".into(), patience: 3 }
    }
}

#[derive(Resource, Clone, Default, Serialize, Deserialize)]
struct Standing {
    best: Option<f64>,
    misses: u32,
}

impl Plugin for EarlyStopping {
    fn build(&self, app: &mut App) {
        app.insert_resource(self.clone())
            .init_resource::<Standing>()
            .save_resource::<Standing>("early_stopping")
            .add_systems(Update, judge_step.in_set(AdvanceSystems::Train));
    }
}

fn judge_step(
    evaluated: Single<(&mut Step, &mut Metrics), Added<Evaluated>>,
    settings: Res<EarlyStopping>,
    mut standing: ResMut<Standing>,
) {
    let (mut step, mut metrics) = evaluated.into_inner();
    let Some(score) = metrics.get(&settings.metric) else { return };
    if Some(score) > standing.best {
        *standing = Standing { best: Some(score), misses: 0 };
    } else {
        standing.misses += 1;
    }
    metrics.set("early_stopping/misses", standing.misses.into());
    // The step is then saved and exported, as any last step is.
    step.is_last |= standing.misses > settings.patience;
}

/// Lets configs name it.
pub fn register(library: &mut Library) {
    library.register_plugin("early_stopping", |settings: EarlyStopping| Ok(settings));
}

fn main() -> std::process::ExitCode {
    let mut library = Library::default();
    register(&mut library);
    tidepool::main(&library)
}
