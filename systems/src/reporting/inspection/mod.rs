//! Publishes what the world holds. A tick only notes what has changed; other threads keep the picture and write it.

mod mirror;
mod publisher;
pub(crate) mod settings;

use std::time::SystemTime;

use anyhow::Result;
use bevy_app::{App, Plugin, Startup, Update};
use bevy_ecs::prelude::*;
use tidepool_api::inspect::{self as view, Location};
use tidepool_api::model::{Model, ShardOf};
use tidepool_api::world::{
    Budget, CleanCopy, Device, Footprint, Host, Job, JobProgress, Parts, ReservedLimit, Residency, RunEnded, Simulated,
    StageEnded, Step, TickSystems, TransferEnded, WeightVersion, record_failure,
};

use self::mirror::{Activity, Note, location};
use self::publisher::Publisher;
use self::settings::InspectionPlugin;
use super::health::Health;
use crate::distributed::push::settings::RemoteEngine;
use crate::pipeline::experience::OpenEpisode;

/// Of thousands of episodes, a snapshot lists only this many.
const LISTED_EPISODES: usize = 16;

/// What has changed since the last tick's report.
#[derive(Resource, Default)]
struct Notes(Vec<Note>);

impl Plugin for InspectionPlugin {
    fn build(&self, app: &mut App) {
        app.insert_resource(self.clone())
            .init_resource::<Notes>()
            .add_systems(Startup, start.pipe(record_failure))
            .add_systems(
                Update,
                (note_owners, note_activity, note_episodes, note_findings, send_notes)
                    .chain()
                    .in_set(TickSystems::Report),
            )
            .add_observer(note_residency)
            .add_observer(|lost: On<Remove<CleanCopy>>, mut notes: ResMut<Notes>| {
                notes.0.push(Note::CopyLost(lost.entity))
            })
            .add_observer(|gone: On<Remove<Footprint>>, mut notes: ResMut<Notes>| notes.0.push(Note::Gone(gone.entity)))
            .add_observer(|opened: On<Add<Step>>, steps: Query<&Step>, mut notes: ResMut<Notes>| {
                notes.0.extend(steps.get(opened.entity).map(|step| Note::Step(step.number)))
            })
            .add_observer(|ended: On<StageEnded>, mut notes: ResMut<Notes>| notes.0.push(Note::Stage(ended.clone())))
            .add_observer(|ended: On<TransferEnded>, mut notes: ResMut<Notes>| {
                notes.0.push(Note::Transfer(ended.clone()))
            })
            .add_observer(publish_ending);
    }
}

fn start(mut commands: Commands, settings: Res<InspectionPlugin>, simulated: Option<Res<Simulated>>) -> Result<()> {
    commands.insert_resource(Publisher::start(settings.clone(), simulated.is_some())?);
    Ok(())
}

fn note_residency(
    placed: On<Insert<Residency>>,
    resources: Query<(
        NameOrEntity,
        &Footprint,
        &Residency,
        Option<&CleanCopy>,
        Option<&ShardOf>,
        Option<&WeightVersion>,
    )>,
    names: Query<&Name>,
    mut notes: ResMut<Notes>,
) {
    let Ok((name, footprint, &residency, copy, owner, version)) = resources.get(placed.entity) else { return };
    let (place, device) = match residency {
        Residency::Resident(device) => (Location::Device, Some(device)),
        Residency::Offloaded(tier) => (location(tier), None),
        _ => return notes.0.push(Note::Gone(placed.entity)),
    };
    let name = name.to_string();
    let kind = footprint.kind.0;
    let resource = view::Resource {
        kind: kind.into(),
        model: owner.and_then(|owner| names.get(owner.0).ok()).map(Into::into),
        name: name.strip_prefix(kind).and_then(|rest| rest.strip_prefix(", ")).unwrap_or(&name).into(),
        bytes: footprint.bytes,
        location: place,
        device: 0,
        copy: copy.filter(|_| device.is_some()).map(|copy| location(copy.0)),
        weight_version: version.map(|version| version.0),
    };
    notes.0.push(Note::Placed(placed.entity, device, resource));
}

fn note_owners(
    devices: Query<(Entity, &Name, &Budget, Option<&ReservedLimit>), (With<Device>, Without<Host>, Changed<Budget>)>,
    versions: Query<(Entity, &WeightVersion, Option<&Name>, Has<Model>, Has<RemoteEngine>), Changed<WeightVersion>>,
    mut notes: ResMut<Notes>,
) {
    notes.0.extend(
        devices.iter().map(|(device, name, &budget, limit)| Note::Device(device, name.into(), budget, limit.copied())),
    );
    notes.0.extend(versions.iter().map(|(entity, version, name, is_model, is_engine)| {
        Note::Version(entity, name.filter(|_| is_model || is_engine).map(Into::into), version.0)
    }));
}

fn note_activity(
    jobs: Query<(&Job, &JobProgress)>,
    parts: Query<&Parts>,
    names: Query<&Name>,
    mut notes: ResMut<Notes>,
) {
    let mut queue = Vec::from_iter(jobs.iter());
    queue.sort_by_key(|(job, _)| job.ticket());
    let describe = |&(job, progress): &(&Job, &JobProgress)| {
        let ahead = queue
            .iter()
            .find(|(other, _)| other.device == job.device)
            .filter(|(other, _)| other.ticket() != job.ticket());
        let lacking = progress
            .waiting_for
            .filter(|_| progress.finished == progress.placements.len())
            .and_then(|resource| names.get(resource).ok());
        let stage = job.stages.get(progress.finished);
        let waiting_for = ahead.map(|(other, _)| other.phase.into()).or(lacking.map(Into::into));
        let scratch_bytes = stage.filter(|_| waiting_for.is_none()).map_or(0, |stage| stage.cost.scratch_bytes);
        let stage = stage.map_or("", |stage| stage.payload.name()).into();
        (
            job.device,
            scratch_bytes,
            view::Job {
                phase: job.phase.into(),
                device: None,
                stage,
                finished_stages: progress.dropped + progress.finished,
                stages: progress.dropped + job.num_stages(progress),
                waiting_for,
            },
        )
    };
    let other_part =
        || parts.iter().flat_map(|parts| parts.iter()).find_map(|part| names.get(part).ok()).map(Into::into);
    let waiting_for = queue.first().map(|(job, _)| job.phase.into()).or_else(other_part);
    notes.0.push(Note::Activity(Activity { jobs: queue.iter().map(describe).collect(), waiting_for }));
}

fn note_episodes(
    episodes: Query<&OpenEpisode>,
    changed: Query<(), Changed<OpenEpisode>>,
    mut ended: RemovedComponents<OpenEpisode>,
    mut notes: ResMut<Notes>,
) {
    if ended.read().count() == 0 && changed.is_empty() {
        return;
    }
    let mut all = Vec::from_iter(episodes.iter());
    all.sort_by_key(|episode| episode.opened_at);
    let describe = |episode: &&OpenEpisode| view::Episode {
        group: episode.group,
        member: episode.member,
        opened_at: episode.opened_at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64(),
        calls: episode.calls,
        tokens: episode.tokens,
        is_generating: episode.is_generating,
    };
    notes.0.push(Note::Episodes(all.len(), all.iter().take(LISTED_EPISODES).map(describe).collect()));
}

fn note_findings(health: Option<Res<Health>>, mut notes: ResMut<Notes>) {
    if let Some(health) = health.filter(DetectChanges::is_changed) {
        notes.0.push(Note::Findings(health.findings().iter().map(ToString::to_string).collect()));
    }
}

fn send_notes(mut notes: ResMut<Notes>, publisher: Res<Publisher>) {
    publisher.send(std::mem::take(&mut notes.0));
}

fn publish_ending(ended: On<RunEnded>, mut notes: ResMut<Notes>, publisher: Option<ResMut<Publisher>>) {
    notes.0.push(Note::Ended(ended.clone()));
    if let Some(mut publisher) = publisher {
        publisher.finish(std::mem::take(&mut notes.0));
    }
}
