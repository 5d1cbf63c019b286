//! Generates each batch's completions with the policy's own weights.

mod episodes;
mod player;

use std::sync::Arc;

use anyhow::Result;
use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::{Added, Commands, Entity, IntoScheduleConfigs, Query, Res, Resource, Single, With};
use tidepool_config::{Purpose, RandomKey};
use tidepool_device::StageContext;
use tidepool_model::Model;
use tidepool_rollout::{
    Completions, Demand, Engine, EngineLimits, FinishReason, Generation, Progress, Request, Sampling,
};
use tidepool_world::{AdvanceSystems, Job, Metrics, PartOf, WeightVersion};

pub use self::episodes::Arena;
use crate::Policy;
use crate::experience::{Episodes, Experience, GroupListener, Prompts, Usage};

/// Turns [`Prompts`] into [`Completions`].
#[derive(Resource, Clone)]
pub struct RolloutPlugin {
    /// The run's seed.
    pub seed: u64,
    /// The size of a training group.
    pub completions_per_prompt: usize,
    /// The size of a held-out one.
    pub held_out_completions: usize,
    /// How training batches are sampled.
    pub training: Sampling,
    /// How evaluations are sampled.
    pub evaluation: Sampling,
    /// The shapes to work in.
    pub limits: EngineLimits,
    /// Where episodes are played, if completions are episodes.
    pub arena: Option<Arena>,
}

/// What one job generates.
struct Batch {
    prompts: Prompts,
    /// For each group, the key of its draws and the seed of its environment.
    keys: Vec<(RandomKey, u64)>,
    group_size: usize,
    sampling: Arc<Sampling>,
    listener: Option<GroupListener>,
}

impl Plugin for RolloutPlugin {
    fn build(&self, app: &mut App) {
        tidepool_rollout::register_kernels(app);
        app.insert_resource(self.clone())
            .add_systems(Update, (generate, measure_completions).chain().in_set(AdvanceSystems::Generate));
    }
}

fn generate(
    mut commands: Commands,
    settings: Res<RolloutPlugin>,
    batches: Query<(Entity, &Experience, &Prompts, Option<&GroupListener>, &PartOf), Added<Prompts>>,
    policy: Single<(&Model, &WeightVersion), With<Policy>>,
) {
    let (model, &version) = *policy;
    for (entity, experience, prompts, listener, &step) in batches.iter().filter(|batch| !batch.2.have_responses()) {
        let (purpose, sampling, group_size) = match experience.usage {
            Usage::Evaluation => (Purpose::Evaluation, settings.evaluation.clone(), settings.held_out_completions),
            Usage::Baseline => (Purpose::Rollout, Sampling { temperature: 0.0, ..settings.training.clone() }, 1),
            _ => (Purpose::Rollout, settings.training.clone(), settings.completions_per_prompt),
        };
        // Held-out episodes are the same at every step.
        let seeds = RandomKey::new(settings.seed, Purpose::Environment).with(if purpose == Purpose::Evaluation {
            0
        } else {
            experience.step
        });
        let draws = RandomKey::new(settings.seed, purpose).with(experience.step);
        let keys = (experience.first_group as u64..)
            .take(prompts.0.len())
            .map(|group| (draws.with(group), seeds.with(group).below(1 << 31) as u64));
        let batch = Batch {
            prompts: prompts.clone(),
            keys: keys.collect(),
            group_size,
            sampling: Arc::new(sampling.clone()),
            listener: listener.cloned(),
        };

        let mut demand = Demand::of_groups(
            &Vec::from_iter(prompts.0.iter().map(|prompt| prompt.ids.len())),
            group_size,
            sampling.max_new_tokens,
        );
        let arena = settings.arena.clone();
        if arena.is_some() {
            // An opening may change a prompt from its first token on.
            demand.tokens = demand.longest.saturating_mul(demand.completions);
            demand.given_tokens = demand.tokens;
        }
        let driver = Arc::new(move |engine: &mut Engine<'_>, context: &mut StageContext<'_>| match &arena {
            Some(arena) => arena.play(&batch, engine, context),
            None => batch.complete(engine, context),
        });
        let generation = Generation { model: model.clone(), driver, demand, sampling, limits: settings.limits };
        let stages = generation.stages(&mut commands, version);
        commands.spawn((Job::new(experience.phase("generate"), model.device, stages).about(entity), step));
        commands.entity(entity).insert(version);
    }
}

impl Batch {
    fn complete(&self, engine: &mut Engine<'_>, context: &mut StageContext<'_>) -> Result<()> {
        for (group, (prompt, (key, _))) in self.prompts.0.iter().zip(&self.keys).enumerate() {
            let keys = (0..self.group_size as u64).map(|member| key.with(member)).collect();
            engine.submit(group, &Request { prompt: prompt.ids.clone(), keys }, &self.sampling)?;
        }
        let mut groups = Groups::new(self);
        while !engine.is_idle() {
            context.keep_going()?;
            for Progress { request, member, ended, .. } in engine.advance()? {
                if let Some((group, listener)) =
                    ended.and_then(|ended| groups.add(request, member, ended)).zip(self.listener.as_ref())
                {
                    listener.0(request, group, &[]);
                }
            }
        }
        context.output(Completions(groups.whole));
        Ok(())
    }
}

/// Gathers the members of groups, which end in any order.
struct Groups<T> {
    size: usize,
    partial: Vec<Vec<(usize, T)>>,
    whole: Vec<Vec<T>>,
}

impl<T: Clone> Groups<T> {
    fn new(batch: &Batch) -> Self {
        Self {
            size: batch.group_size,
            partial: vec![Vec::new(); batch.keys.len()],
            whole: vec![Vec::new(); batch.keys.len()],
        }
    }

    /// Returns the group if it is now whole.
    fn add(&mut self, group: usize, member: usize, item: T) -> Option<&[T]> {
        let members = &mut self.partial[group];
        members.push((member, item));
        (members.len() == self.size).then(|| {
            members.sort_by_key(|&(member, _)| member);
            self.whole[group].extend(members.drain(..).map(|(_, item)| item));
            &self.whole[group][..]
        })
    }
}

fn measure_completions(
    batches: Query<(&Experience, &Completions, Option<&Episodes>, &PartOf), Added<Completions>>,
    mut steps: Query<&mut Metrics>,
) {
    for (experience, Completions(groups), episodes, &PartOf(step)) in &batches {
        let (Usage::Training, Ok(mut metrics)) = (experience.usage, steps.get_mut(step)) else { continue };
        let mut episodes = episodes.iter().flat_map(|episodes| episodes.0.iter().flatten());
        for completion in groups.iter().flatten() {
            let episode = episodes.next();
            let tokens =
                episode.map_or(completion.ids.len(), |episode| episode.sampled(&completion.ids).count()) as f64;
            metrics.add("sample/generated_tokens", tokens);
            metrics.average("train/mean_gen_tokens_per_sample", tokens, 1.0);
            metrics.average(
                "train/truncated_fraction",
                f64::from(completion.finish_reason == FinishReason::Length),
                1.0,
            );
            metrics.average("train/entropy", completion.total_entropy, tokens);
            if let Some(episode) = episode {
                metrics.average("episode/turns", episode.turns.len() as f64, 1.0);
                metrics.average("episode/tool_calls", episode.tool_calls as f64, 1.0);
                metrics.average("episode/failed_call_fraction", episode.failed_calls as f64, episode.tool_calls as f64);
            }
        }
    }
}
