//! Scores that one pass leaves for others. Each column is a resource with a number for every response token of a batch,
//! so the passes that fill it and those that read it can use different micro-batches.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use bevy_app::App;
use bevy_ecs::prelude::{ChildOf, Commands, Component, Entity, Name};
use tch::{Kind, Tensor};
use tidepool_algorithm::Need;
use tidepool_collective::ProcessGroup;
use tidepool_device::{RegisterKernel, StageContext};
use tidepool_model::{Detail, Scores};
use tidepool_torch::{indices, to_vec};
use tidepool_world::{Access, Footprint, ResourceKind, Retry, Stage};

use crate::micro_batch::MicroBatch;

/// The resource of each column.
#[derive(Component, Debug, Clone, Default)]
pub struct ScoreColumns(pub BTreeMap<Need, Entity>);

/// The columns, copied to the host.
#[derive(Component, Debug, Clone, Default)]
pub struct Scored(pub Arc<BTreeMap<Need, Vec<f32>>>);

/// The payload of the stage that outputs [`Scored`].
pub struct FetchColumns(ScoreColumns);

struct CreateColumns(ScoreColumns, usize);

struct ShareColumns(ScoreColumns, ProcessGroup);

pub(crate) struct RecordScores {
    pub batch: Arc<MicroBatch>,
    pub scores: Entity,
    pub columns: ScoreColumns,
}

impl ScoreColumns {
    /// Spawns columns of `length`, with the stage that creates them as zeros. They are despawned with `batch`.
    pub fn spawn(
        commands: &mut Commands,
        batch: Entity,
        needs: impl IntoIterator<Item = Need>,
        length: usize,
    ) -> (Self, Stage) {
        let footprint = Footprint::new(ResourceKind::EXPERIENCE, (length * size_of::<f32>()) as u64);
        let spawn = |need| (need, commands.spawn((Name::new(format!("{need:?}")), footprint, ChildOf(batch))).id());
        let columns = Self(needs.into_iter().map(spawn).collect());
        let stage = Stage::new(CreateColumns(columns.clone(), length)).needs(Access::Create, columns.resources());
        (columns, stage.retry(Retry::BeforeWriting))
    }

    /// The stage, if one is needed, that gives all `replicas` the parts that each has filled.
    pub fn share(&self, replicas: &ProcessGroup) -> Option<Stage> {
        (!replicas.is_alone())
            .then(|| Stage::new(ShareColumns(self.clone(), replicas.clone())).needs(Access::Write, self.resources()))
    }

    /// A stage that outputs the columns as [`Scored`].
    pub fn fetch(&self) -> Stage {
        Stage::new(FetchColumns(self.clone())).needs(Access::Read, self.resources())
    }

    pub(crate) fn resources(&self) -> impl Iterator<Item = Entity> {
        self.0.values().copied()
    }

    /// What the output head must compute to fill the columns.
    pub(crate) fn detail(&self) -> Detail {
        let of = |need: &Need| match need {
            Need::SumPiSquared | Need::Necs => Detail::Squares,
            Need::Entropies => Detail::Entropies,
            _ => Detail::Plain,
        };
        self.0.keys().map(of).max().unwrap_or(Detail::Plain)
    }
}

pub(crate) fn register_kernels(app: &mut App) {
    app.register_kernel(record_scores)
        .register_kernel(|ShareColumns(columns, replicas), context| {
            columns.resources().try_for_each(|column| replicas.all_reduce("share scores", &context.tensor_mut(column)?))
        })
        .register_kernel(|CreateColumns(columns, length), context| {
            columns
                .resources()
                .try_for_each(|one| context.create(one, Tensor::zeros(*length as i64, (Kind::Float, context.device()))))
        })
        .register_kernel(|FetchColumns(ScoreColumns(columns)), context| {
            let fetched = columns.iter().map(|(&need, &resource)| Ok((need, to_vec(&context.tensor(resource)?))));
            let scored = Scored(Arc::new(fetched.collect::<Result<_>>()?));
            context.output(scored);
            Ok(())
        });
}

fn record_scores(RecordScores { batch, scores, columns }: &RecordScores, context: &mut StageContext<'_>) -> Result<()> {
    let Scores { logprobs, entropies, squares, .. } = Scores::view(&context.read(*scores)?.tensors);
    let places = indices(batch.places(), context.device());
    let rows = indices(batch.target_rows.iter().copied(), context.device());
    let by_target = |by_row: Option<&Tensor>| Some(by_row?.index_select(0, &rows));
    for (need, &resource) in &columns.0 {
        let values = match need {
            Need::Entropies => by_target(entropies.as_ref()),
            Need::SumPiSquared => by_target(squares.as_ref().map(|[plain, _]| plain)),
            Need::Necs => by_target(squares.as_ref().map(|[_, centred]| centred)),
            _ => Some(logprobs.shallow_clone()),
        };
        let mut column = context.tensor_mut(resource)?;
        let values = values.context("the head did not work that out")?;
        let _ = column.index_copy_(0, &places, &values);
    }
    Ok(())
}
