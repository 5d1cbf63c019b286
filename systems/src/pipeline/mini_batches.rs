//! Cuts a batch into each trained model's updates, and those into micro-batches.

use std::ops::RangeInclusive;

use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use tidepool_api::algorithm::{Sample, Totals};
use tidepool_api::config::{Purpose, RandomKey};
use tidepool_api::model::Model;
use tidepool_api::train::{Criterion, MicroBatchLimits, PassSettings, Reduction, SimulationScale};
use tidepool_api::world::AdvanceSystems;

use super::experience::{Advantaged, Experience, UpdateBatch, Updates, Usage};

/// On a model with an optimizer: what it minimises, and how it goes through a batch.
#[derive(Component, Clone)]
pub struct TrainingSettings {
    /// The model's loss.
    pub criterion: Criterion,
    /// The steps in which it trains.
    pub steps: RangeInclusive<u64>,
    /// The model does not train until after this step, while a critic that a branch has added warms up.
    pub waits_until: u64,
    /// How many times it goes through a batch.
    pub epochs: usize,
    /// How many updates one pass over a batch has.
    pub updates_per_epoch: usize,
    /// The seed by which each pass reorders the groups, if it does.
    pub shuffle_seed: Option<u64>,
    /// The size of its micro-batches.
    pub limits: MicroBatchLimits,
    /// How its micro-batches are run.
    pub pass: PassSettings,
    /// The weight of the loss that spreads tokens evenly over its experts.
    pub balance_loss_coef: f64,
    /// When ranks sum their gradients.
    pub reduction: Reduction,
    /// Whether it is measured on held-out samples.
    pub is_evaluated: bool,
}

/// Turns [`Advantaged`] into [`Updates`].
#[derive(Debug, Default)]
pub struct SplitPlugin;

impl Plugin for SplitPlugin {
    fn build(&self, app: &mut App) {
        app.add_systems(Update, split_batches.in_set(AdvanceSystems::Split));
    }
}

/// The samples of one update, before they are cut.
struct MiniBatch {
    epoch: usize,
    rows: Vec<usize>,
    repeats: u64,
    scale: SimulationScale,
}

fn split_batches(
    mut commands: Commands,
    batches: Query<(Entity, &Experience, &Advantaged, &SimulationScale), Added<Advantaged>>,
    models: Query<(Entity, &TrainingSettings, &Model)>,
) {
    for (batch, experience, Advantaged(samples), &scale) in &batches {
        let mut all = Vec::new();
        // The critic goes first.
        for (model, training, Model { mesh, .. }) in
            models.iter().sort_by_key::<&TrainingSettings, _>(|training| !training.is_critic())
        {
            let mini_batches = training.mini_batches(samples, experience, scale);
            for MiniBatch { epoch, mut rows, repeats, scale } in mini_batches {
                let totals = Totals::of(rows.iter().map(|&row| &samples[row]));
                rows.retain(|&row| training.has_gradient(&samples[row]));
                let share = training.limits.share(samples, &rows, &mesh.replicas, scale);
                all.push(UpdateBatch { model, epoch, totals, rows, share, repeats, scale });
            }
        }
        commands.entity(batch).insert(Updates { all });
    }
}

impl TrainingSettings {
    pub(crate) fn is_critic(&self) -> bool {
        matches!(self.criterion, Criterion::Value(_))
    }

    /// The rows of each update. A group stays in one, so that it shares its prompt's computation.
    fn mini_batches(&self, samples: &[Sample], experience: &Experience, scale: SimulationScale) -> Vec<MiniBatch> {
        // A demonstration has no return to learn.
        let rows = Vec::from_iter((0..samples.len()).filter(|&row| !(samples[row].is_expert && self.is_critic())));
        if experience.usage == Usage::Evaluation {
            return Vec::from_iter(self.is_evaluated.then_some(MiniBatch { epoch: 0, rows, repeats: 1, scale }));
        } else if !self.steps.contains(&experience.step) || experience.step <= self.waits_until || rows.is_empty() {
            return Vec::new();
        }
        let (experts, usual): (Vec<_>, Vec<_>) =
            rows.chunk_by(|&a, &b| samples[a].group == samples[b].group).partition(|group| samples[group[0]].is_expert);
        let count = self.updates_per_epoch.min(scale.real_groups(usual.len())).max(1);
        if self.limits.simulated_shared_tokens.is_some() {
            return self.simulated_mini_batches(&rows, count, scale);
        }
        let share = |groups: &[&[usize]], epoch: usize, update: usize| {
            let key = self
                .shuffle_seed
                .map(|seed| RandomKey::new(seed, Purpose::MiniBatches).with(experience.step).with(epoch as u64));
            let order = key.map_or_else(|| (0..groups.len()).collect(), |key| key.permutation(groups.len()));
            let own = &order[update * groups.len() / count..(update + 1) * groups.len() / count];
            Vec::from_iter(own.iter().flat_map(|&group| groups[group]).copied())
        };
        let updates = (0..self.epochs).flat_map(|epoch| (0..count).map(move |update| (epoch, update)));
        let mini_batch = |(epoch, update)| {
            let rows = [share(&usual, epoch, update), share(&experts, epoch, update)].concat();
            MiniBatch { epoch, rows, repeats: 1, scale }
        };
        updates.map(mini_batch).collect()
    }

    /// Of an epoch's `count` updates, the first and one that stands for the rest. Each draws on all the `rows`.
    fn simulated_mini_batches(&self, rows: &[usize], count: usize, scale: SimulationScale) -> Vec<MiniBatch> {
        let scale = scale.divided(count);
        let of_epoch = |epoch| {
            let repeats = [1, count as u64 - 1].into_iter().filter(|&repeats| repeats > 0);
            repeats.map(move |repeats| MiniBatch { epoch, rows: rows.into(), repeats, scale })
        };
        (0..self.epochs).flat_map(of_epoch).collect()
    }

    fn has_gradient(&self, sample: &Sample) -> bool {
        match &self.criterion {
            _ if self.balance_loss_coef > 0.0 => true,
            Criterion::Policy(loss) if !sample.is_expert && self.limits.unit == 1 && loss.ignores_zero_advantages() => {
                sample.trained(&sample.advantages).any(|advantage| advantage != 0.0)
            }
            _ => true,
        }
    }
}
