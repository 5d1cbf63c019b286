//! Puts a checkpoint's state back. Plugins create their resources as in a new run, and each is filled right afterwards.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::{
    Added, Entity, IntoScheduleConfigs, IntoSystem, Name, Query, QueryState, Res, Resource, With, World,
};
use tch::{Kind, Tensor};
use tidepool_api::checkpoint::Checkpoint;
use tidepool_api::config::input_error;
use tidepool_api::device::{EightBits, RegisterKernel, StageContext};
use tidepool_api::model::{Model, WeightFiles};
use tidepool_api::train::{OPTIMIZER_FILE, Optimizer};
use tidepool_api::world::{
    Access, AdvanceSystems, Job, Metrics, Retry, Saved, Stage, Step, TickSystems, WeightVersion, Whole, record_failure,
};

use super::state::Codecs;

/// How many blocks of state in 8 bits are encoded at once.
const BLOCKS_AT_ONCE: i64 = 1 << 10;

/// The checkpoint that a run starts from.
#[derive(Debug)]
pub struct Restored {
    /// The checkpoint, already verified.
    pub checkpoint: Checkpoint,
    /// Whether it is in another folder than the run's.
    pub is_foreign: bool,
    /// Whether this is a new run, in which whatever the checkpoint lacks starts afresh.
    pub is_branch: bool,
    /// The files that are not to be restored.
    pub left_out: Vec<String>,
    /// The step's metrics, with its evaluation if that was logged.
    pub metrics: Vec<(String, f64)>,
}

impl Restored {
    /// The data position's file.
    pub const DATA_POSITION: &str = "state/data_position.ron";
    /// The experience buffer's file.
    pub const BUFFER: &str = "state/buffer.ron";
    /// The file of the groups that partial rounds have left for later.
    pub const WAITING_GROUPS: &str = "state/waiting_groups.ron";
    /// The file of the positions of the rows that partial rounds have read and not delivered.
    pub const WAITING_ROWS: &str = "state/waiting_rows.ron";
    /// The file of the metrics of the buffered groups that were generated ahead.
    pub const NEXT_STEP_METRICS: &str = "state/next_step_metrics.ron";
    /// The file of the rollout log's lines for the buffered groups that were generated ahead.
    pub const NEXT_STEP_ROLLOUTS: &str = "state/next_step_rollouts.ron";
    /// The file of the position in the demonstrations.
    pub const EXPERT_POSITION: &str = "state/expert_position.ron";
    /// The adaptive KL coefficient's file.
    pub const KL_COEFFICIENT: &str = "state/kl_coefficient.ron";
    /// The file of the count of skipped updates.
    pub const SKIPPED_UPDATES: &str = "state/skipped_updates.ron";

    /// The file of the optimizer of the model called `name`.
    pub fn optimizer_of(name: &str) -> String {
        format!("{name}/{OPTIMIZER_FILE}")
    }

    /// Whether `file` is restored. It is an error if the run cannot go on without it.
    fn takes(&self, file: &str) -> Result<bool> {
        let is_there = self.checkpoint.file(file).is_some();
        if !is_there && !self.is_branch {
            return Err(input_error!(
                "{} has no {file}, so the run cannot resume; `--from` with a new `--out` starts that part afresh",
                self.checkpoint.folder().display()
            ));
        }
        Ok(is_there && !self.left_out.iter().any(|other| other == file))
    }
}

/// Starts the run from a checkpoint.
#[derive(Resource, Debug, Clone)]
pub struct RestorePlugin(pub Arc<Restored>);

impl Plugin for RestorePlugin {
    fn build(&self, app: &mut App) {
        let plain = restore_plain_state.pipe(record_failure);
        let tensors = add_restoring_stages
            .pipe(record_failure)
            .run_if(|steps: Query<&Step>| steps.iter().any(|step| step.is_first));
        app.insert_resource(self.clone())
            .init_resource::<Codecs>()
            .register_kernel(restore_resource)
            .add_systems(
                Update,
                plain.in_set(TickSystems::Advance).after(AdvanceSystems::Step).before(AdvanceSystems::Snapshot),
            )
            .add_systems(Update, tensors.after(TickSystems::Advance).before(TickSystems::Save));
    }
}

struct RestoreResource {
    resource: Entity,
    saved: Saved,
    files: Arc<WeightFiles>,
    scalars: Vec<f64>,
}

fn add_restoring_stages(
    plugin: Res<RestorePlugin>,
    mut jobs: Query<&mut Job, Added<Job>>,
    resources: Query<&Saved>,
) -> Result<()> {
    let restored = &plugin.0;
    let mut opened = HashMap::new();
    let folder = restored.checkpoint.folder();
    let mut restoring_stage = |resource, saved: &Saved| -> Result<Stage> {
        if !opened.contains_key(&saved.file) {
            opened.insert(saved.file.clone(), Arc::new(WeightFiles::open(&[folder.join(&saved.file)])?));
        }
        let files = opened[&saved.file].clone();
        saved
            .tensors
            .iter()
            .try_for_each(|(name, shape)| files.require(name, shape, "the run differs from the one that was saved"))?;
        let stored = restored.checkpoint.record.scalars.get(&saved.file);
        let scalar = |name| {
            stored.and_then(|stored| stored.get(name).copied()).ok_or_else(|| input_error!("it has no `{name}`"))
        };
        let scalars = saved.scalars.iter().map(scalar).collect::<Result<_>>()?;
        Ok(Stage::new(RestoreResource { resource, saved: saved.clone(), files, scalars })
            .needs(Access::Write, [resource])
            .costs(0, WeightFiles::scratch_bytes(saved.elements()) + encoding_bytes(saved))
            .retry(Retry::Always))
    };
    for mut job in &mut jobs {
        for stage in std::mem::take(&mut job.stages) {
            let created: Vec<_> =
                stage.needs.iter().filter(|need| need.access == Access::Create).map(|need| need.resource).collect();
            job.stages.push(stage);
            for (resource, saved) in created.into_iter().filter_map(|one| Some((one, resources.get(one).ok()?))) {
                if restored.takes(&saved.file)? {
                    let stage = restoring_stage(resource, saved);
                    job.stages
                        .push(stage.with_context(|| format!("cannot restore {}", folder.join(&saved.file).display()))?);
                }
            }
        }
    }
    Ok(())
}

fn restore_resource(
    RestoreResource { resource, saved, files, scalars }: &RestoreResource,
    context: &mut StageContext<'_>,
) -> Result<()> {
    let contents = context.write(*resource)?;
    contents.scalars.clone_from(scalars);
    let held = saved.tensors.iter().zip(saved.held()).filter(|(_, portion)| portion.elements() > 0);
    let mut parts = held.map(|((name, _), portion)| (name, portion));
    // Fills a flat buffer with as many of the stored tensors as it has room for.
    let mut fill = |buffer: Tensor| -> Result<()> {
        let mut rest = buffer;
        while rest.numel() > 0 {
            let (name, portion) =
                parts.next().with_context(|| format!("the resource is larger than what {} holds of it", saved.file))?;
            let elements = portion.elements() as i64;
            ensure!(elements <= rest.numel() as i64, "the resource has no room for `{name}`");
            files.read_portion(name, &portion, &rest.narrow(0, 0, elements))?;
            rest = rest.slice(0, elements, None, 1);
        }
        Ok(())
    };
    for (index, tensor) in contents.tensors.iter().enumerate() {
        match saved.lengths.as_ref().zip(EightBits::of(tensor.kind())) {
            Some((lengths, way)) => {
                let values = Tensor::zeros(tensor.size()[0] * EightBits::BLOCK, (Kind::Float, tensor.device()));
                fill(values.narrow(0, 0, lengths[index] as i64))?;
                let pieces = values.split(BLOCKS_AT_ONCE * EightBits::BLOCK, 0);
                for (blocks, values) in tensor.split(BLOCKS_AT_ONCE, 0).iter().zip(&pieces) {
                    way.encode(blocks, values, EightBits::NEAREST);
                }
            }
            None => fill(tensor.view(-1))?,
        }
    }
    parts.next().map_or(Ok(()), |(name, _)| Err(anyhow!("the resource has no room for `{name}`")))
}

/// What it takes to put the largest tensor of `saved` back into 8 bits, if it has any such.
fn encoding_bytes(saved: &Saved) -> u64 {
    let longest =
        saved.lengths.iter().flatten().max().map_or(0, |&length| length.next_multiple_of(EightBits::BLOCK as u64));
    let at_once = longest.min((BLOCKS_AT_ONCE * EightBits::BLOCK) as u64);
    longest * size_of::<f32>() as u64 + at_once * EightBits::SCRATCH_BYTES
}

fn restore_plain_state(
    world: &mut World,
    steps: &mut QueryState<(&Step, &mut Metrics), Added<Whole>>,
    models: &mut QueryState<(Entity, &Name, &Model), With<Optimizer>>,
) -> Result<()> {
    let restored = world.resource::<RestorePlugin>().0.clone();
    let Ok((Step { is_first: true, .. }, mut metrics)) = steps.single_mut(world) else { return Ok(()) };
    restored.metrics.iter().for_each(|(key, value)| metrics.set(key, *value));

    let mut versions = Vec::new();
    for (entity, name, model) in models.iter(world) {
        let version =
            WeightVersion(restored.checkpoint.record.weight_versions.get(name.as_str()).copied().unwrap_or(0));
        versions.extend(model.trained().entities().chain([entity]).map(|one| (one, version)));
    }
    world.insert_batch(versions);
    for (file, codec) in world.resource::<Codecs>().0.clone() {
        // A resource that does not exist yet was not saved either.
        if restored.checkpoint.file(&file).is_some() && restored.takes(&file)? {
            (codec.restore)(world, &restored.checkpoint.read(&file)?).map_err(|error| {
                input_error!("cannot restore {}: {error}", restored.checkpoint.folder().join(&file).display())
            })?;
        }
    }
    Ok(())
}
