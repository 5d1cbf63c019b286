//! The ranks exchange their metrics before a step becomes trained, whole or evaluated, so that all see the same metrics
//! when it does.

use anyhow::Result;
use bevy_ecs::prelude::{Commands, Component, Entity, Has, Res, Single, With, Without};
use serde::{Deserialize, Serialize};
use tidepool_api::device::StageContext;
use tidepool_api::world::{Evaluated, Host, Job, Metrics, PartOf, Parts, Stage, Step, Trained, Whole, clock};

use super::peers::{AgreedClock, AgreedStop, PartialMetrics, Peers};
use crate::pipeline::update_results::log_explained_variance;

/// What the step is about to become.
#[derive(Component, Clone, Copy, PartialEq)]
pub(super) enum SyncPoint {
    Trained,
    Whole,
    Evaluated,
}

#[derive(Clone, Serialize, Deserialize)]
struct RankReport {
    /// Only rank 0 sends what every rank works out, or only it does.
    common: Metrics,
    measured: Metrics,
    partial: Metrics,
    clock: f64,
}

pub(super) struct StepSync(Peers, RankReport);

/// Every rank's report, and whether one has been asked to stop.
#[derive(Component)]
pub(super) struct AllReports(Vec<RankReport>, bool);

pub(super) fn start_sync(
    mut commands: Commands,
    step: Single<
        (Entity, &Step, &Metrics, Option<&PartialMetrics>, Option<&SyncPoint>, (Has<Trained>, Has<Whole>)),
        (Without<Parts>, Without<Evaluated>),
    >,
    peers: Res<Peers>,
    host: Single<Entity, With<Host>>,
) {
    let (entity, step, metrics, partial, last, state) = *step;
    let sync_point = match state {
        (_, true) => SyncPoint::Evaluated,
        (false, _) if !step.is_first || step.number == 0 => SyncPoint::Trained,
        _ => SyncPoint::Whole,
    };
    if last != Some(&sync_point) {
        let mut common = metrics.clone();
        let measured = common.take_measured();
        let partial = partial.map(|partial| partial.0.clone()).unwrap_or_default();
        let common = if peers.cluster.everyone.index() == 0 { common } else { Metrics::default() };
        let stage = Stage::new(StepSync(peers.clone(), RankReport { common, measured, partial, clock: clock() }));
        commands.spawn((Job::new("ranks", *host, [stage]).about(entity), PartOf(entity)));
        commands.entity(entity).insert(sync_point).remove::<PartialMetrics>();
    }
}

pub(super) fn exchange_reports(StepSync(peers, report): &StepSync, context: &mut StageContext<'_>) -> Result<()> {
    let (reports, is_stopping) = peers.exchange("finish a step", report.clone())?;
    context.output(AllReports(reports, is_stopping));
    Ok(())
}

pub(super) fn apply_reports(
    mut commands: Commands,
    step: Single<(Entity, &mut Metrics, &AllReports, &SyncPoint)>,
    peers: Res<Peers>,
) {
    let (entity, mut metrics, AllReports(reports, is_stopping), &sync_point) = step.into_inner();
    if peers.cluster.everyone.index() > 0 {
        *metrics = metrics.take_measured();
        metrics.merge(reports[0].common.clone());
    }
    for RankReport { measured, partial, .. } in reports {
        metrics.merge(partial.clone());
        // A step is as slow as its slowest rank, and as near its budget as the fullest.
        for (key, value) in measured.iter() {
            if metrics.get(key).is_none_or(|own| own < value) {
                metrics.set(key, value);
            }
        }
    }
    log_explained_variance(&mut metrics);
    if *is_stopping && sync_point == SyncPoint::Evaluated {
        commands.insert_resource(AgreedStop::AfterStep);
    }
    commands.insert_resource(AgreedClock(reports[0].clock));
    commands.entity(entity).remove::<AllReports>();
}
