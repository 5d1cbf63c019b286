//! Generates each round's completions. Among several ranks each takes some groups, unless rank 0 asks a server for all.

pub(crate) mod agent;
mod driver;
pub(crate) mod episode_thread;
mod episodes;
mod images;
mod metrics;
pub(crate) mod open_episodes;
pub(crate) mod round;
mod served;

use std::sync::Arc;

use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::{Added, Commands, Entity, IntoScheduleConfigs, Query, Res, Resource, Single, With};
use tidepool_api::algorithm::RouteShape;
use tidepool_api::config::{Purpose, RandomKey};
use tidepool_api::device::{RegisterKernel, StageContext};
use tidepool_api::generation::{Completions, Demand, Engine, EngineLimits, Generation, Sampling};
use tidepool_api::model::{Model, insert_collectives};
use tidepool_api::train::{SimulationScale, balance};
use tidepool_api::world::{Access, AdvanceSystems, Cadence, Host, Job, PartOf, Simulated, Stage, Stop, WeightVersion};

use self::agent::AgentRunner;
use self::episode_thread::EpisodeRunner;
use self::images::{image_flops, simulate_features};
use self::metrics::{measure_completions, measure_slots};
use self::open_episodes::{EpisodeSpawner, mirror_open_episodes};
use self::round::GenerationRound;
use self::served::AskServer;
use super::experience::{Experience, GroupListener, GroupScores, Prompts, Usage};
use super::partial::PartialRound;
use super::roles::Policy;
use crate::distributed::push::server::ServerPlugin;
use crate::distributed::push::settings::RemoteEngine;
use crate::distributed::ranks::peers::Peers;

/// Turns [`Prompts`] into [`Completions`].
#[derive(Resource, Clone)]
pub struct RolloutPlugin {
    /// The run's seed.
    pub seed: u64,
    /// The size of a training group.
    pub completions_per_prompt: usize,
    /// The size of a held-out group.
    pub held_out_completions: usize,
    /// The groups that a partial training round starts beyond those that it needs. None if rounds are whole.
    pub extra_groups: Option<usize>,
    /// How training rounds are sampled.
    pub training: Sampling,
    /// How evaluations are sampled.
    pub evaluation: Sampling,
    /// The engine's limits on sequences, cache and tokens in a pass.
    pub limits: EngineLimits,
    /// What training rounds record of each token's route through the experts. None if nothing.
    pub recorded_routes: Option<RouteShape>,
    /// The environment, if completions are episodes in one.
    pub episode_runner: Option<EpisodeRunner>,
    /// The agent, if completions are its episodes.
    pub agent_runner: Option<Arc<AgentRunner>>,
}

impl RolloutPlugin {
    /// What an engine has to be ready for in a round of `sampling`. An agent's calls may ask for anything.
    pub(crate) fn costliest(&self, sampling: &Sampling) -> Sampling {
        self.agent_runner.as_ref().map_or_else(|| sampling.clone(), |runner| Sampling::costliest(runner.context - 1))
    }
}

/// How often the KV cache has been halved after generation ran out of memory. It always holds the longest sequence.
#[derive(Resource, Default)]
pub(crate) struct CacheHalvings(pub u32);

/// A round of this many groups, of which this rank generates none.
struct LeaveToOthers(usize);

impl Plugin for RolloutPlugin {
    fn build(&self, app: &mut App) {
        tidepool_api::generation::register_kernels(app);
        mirror_open_episodes(app);
        app.insert_resource(self.clone())
            .register_kernel(served::ask_server)
            .register_kernel(|&LeaveToOthers(groups), context| {
                context.output(Completions(vec![Vec::new(); groups]));
                Ok(())
            })
            .add_systems(Update, (generate, measure_completions).chain().in_set(AdvanceSystems::Generate));
    }
}

fn generate(
    mut commands: Commands,
    settings: Res<RolloutPlugin>,
    rounds: Query<(Entity, &Experience, &Prompts, Option<&GroupListener>, &SimulationScale, &PartOf), Added<Prompts>>,
    partial_rounds: Query<(&PartialRound, Option<&GroupScores>)>,
    policy: Single<(&Model, &WeightVersion), With<Policy>>,
    engine: Option<Single<&WeightVersion, With<RemoteEngine>>>,
    peers: Option<Res<Peers>>,
    server: Option<Res<ServerPlugin>>,
    host: Single<Entity, With<Host>>,
    stop: Res<Stop>,
    halvings: Option<Res<CacheHalvings>>,
    episode_spawner: Res<EpisodeSpawner>,
    simulated: Option<Res<Simulated>>,
) {
    let model = policy.0;
    let version = engine.map_or(*policy.1, |version| **version);
    for (entity, &experience, prompts, listener, scale, &step) in
        rounds.iter().filter(|round| !round.2.have_responses())
    {
        let (purpose, sampling, group_size) = match experience.usage {
            Usage::Evaluation => (Purpose::Evaluation, settings.evaluation.clone(), settings.held_out_completions),
            Usage::Baseline => (Purpose::Rollout, Sampling { temperature: 0.0, ..settings.training.clone() }, 1),
            _ => (Purpose::Rollout, settings.training.clone(), settings.completions_per_prompt),
        };
        let generator =
            if server.is_some() { (model.mesh.rank == 0).then_some((0, 1)) } else { model.mesh.generator() };
        let num_generators = generator.map_or(1, |(_, count)| count);
        let partial = partial_rounds.get(entity).ok();
        let partial_share =
            partial.zip(generator).map(|((round, scores), (index, count))| round.share(index, count, scores.cloned()));
        let (keys, own) = match partial.zip(partial_share.as_ref()) {
            // A partial round has no environment to seed.
            Some(((round, _), share)) => (round.keys(settings.seed).map(|key| (key, 0)).collect(), share.own.clone()),
            None => (
                group_keys(settings.seed, purpose, &experience, prompts),
                own_groups(prompts, group_size * sampling.max_new_tokens, generator),
            ),
        };
        let own_lengths = own_prompt_lengths(prompts, &own, scale, generator);
        let costliest = settings.costliest(&sampling);
        let longest = own_lengths.iter().max().unwrap_or(&0) + costliest.max_new_tokens;
        let awaited_lengths = &own_lengths[..partial_share.as_ref().map_or(own_lengths.len(), |share| share.wanted)];
        let mut awaited = Demand::of_groups(awaited_lengths, group_size, costliest.max_new_tokens);
        if settings.episode_runner.is_some() || settings.agent_runner.is_some() {
            // An opening or an agent may change a prompt from its first token on.
            awaited = Demand::of_sequences(awaited.completions, longest);
        }
        let demand = match settings.extra_groups.filter(|_| experience.usage == Usage::Training) {
            Some(extra) => {
                Demand::of_sequences((awaited_lengths.len() + extra.div_ceil(num_generators)) * group_size, longest)
            }
            None => awaited,
        };
        let may_be_cut_short = server.is_some() || (peers.is_some() && model.mesh.tensor.is_alone());
        let round = GenerationRound {
            entity,
            usage: experience.usage,
            prompts: prompts.clone(),
            keys,
            group_size,
            sampling: Arc::new(sampling),
            listener: listener.filter(|_| model.mesh.tensor.index() == 0).cloned(),
            own,
            episode_runner: settings.episode_runner.clone(),
            agent_runner: settings.agent_runner.clone(),
            episode_spawner: episode_spawner.clone(),
            stop: (may_be_cut_short && !experience.is_ahead).then(|| stop.clone()),
        };
        commands.entity(entity).insert(version);
        if let Some(ServerPlugin { server, .. }) = server.as_deref() {
            let must_end = experience.is_ahead || peers.is_some();
            let stage = match generator {
                Some(_) => Stage::new(AskServer { round, server: server.clone(), stop: stop.clone(), must_end }),
                None => Stage::new(LeaveToOthers(prompts.0.len())),
            };
            commands.spawn((generation_job(&experience, *host, vec![stage]).about(entity), step));
            continue;
        }
        let driver = Arc::new(move |engine: &mut Engine<'_>, context: &mut StageContext<'_>| {
            match &partial_share {
                Some(share) => share.generate(&round, engine, context)?,
                None => round.generate(engine, context)?.output(context),
            }
            measure_slots(&experience, engine.slot_use(), context.metrics());
            Ok(())
        });
        let (model, whole_buffers) =
            if model.mesh.generator().is_some() { model.gathered(&mut commands) } else { (model.clone(), Vec::new()) };
        let stages = if awaited_lengths.is_empty() {
            let gathered = model.weights.entities().filter(|_| !whole_buffers.is_empty());
            vec![Stage::new(LeaveToOthers(prompts.0.len())).needs(Access::Read, gathered)]
        } else {
            let mut limits = settings.limits;
            if let Some(halvings) = &halvings {
                // A round allocates only what it can use, so halving the limit alone might change nothing.
                let halved_tokens = limits.kv_cache_tokens.min(demand.tokens).unbounded_shr(halvings.0);
                limits.kv_cache_tokens = limits.kv_cache_tokens.min(halved_tokens.max(demand.longest));
                // Otherwise weights that were streamed would take up the room that the cache has left.
                let leave_room = |bytes: u64| bytes.saturating_sub(u64::from(halvings.0) * (bytes / 16));
                limits.memory_bytes = limits.memory_bytes.map(leave_room);
            }
            let recorded_routes = settings.recorded_routes.filter(|_| experience.usage == Usage::Training);
            let keeps_image_features = experience.usage != Usage::Evaluation && model.mesh.trains();
            // A partial round may deliver a group that an earlier step generated, whose features are gone.
            if simulated.is_some() && keeps_image_features && settings.extra_groups.is_none() {
                simulate_features(&model, prompts);
            }
            let generation = Generation {
                model: model.clone(),
                driver,
                demand,
                awaited,
                sampling: costliest,
                limits,
                recorded_routes,
                keeps_image_features,
                image_flops: image_flops(&model, prompts, awaited_lengths.len()),
            };
            commands.entity(entity).insert(generation.estimate());
            generation.stages(&mut commands, version).into()
        };
        // With nothing to do on the device, it need not wait behind the training there.
        let place = if awaited_lengths.is_empty() && whole_buffers.is_empty() { *host } else { model.device };
        let stages = insert_collectives(&mut commands, stages, whole_buffers);
        commands.spawn((generation_job(&experience, place, stages).about(entity), step));
    }
}

/// For each group of a whole round, the key of its draws and the seed of its environment.
fn group_keys(seed: u64, purpose: Purpose, experience: &Experience, prompts: &Prompts) -> Vec<(RandomKey, u64)> {
    // Held-out episodes are the same at every step.
    let episode_step = if purpose == Purpose::Evaluation { 0 } else { experience.step };
    let seeds = RandomKey::new(seed, Purpose::Environment).with(episode_step);
    let draws = RandomKey::new(seed, purpose).with(experience.step);
    let groups = (experience.first_group as u64..).take(prompts.0.len());
    groups.map(|group| (draws.with(group), seeds.with(group).below(1 << 31) as u64)).collect()
}

/// The groups of a whole round that fall to a `generator`, which is given by its index and the number of generators.
fn own_groups(prompts: &Prompts, new_tokens_per_group: usize, generator: Option<(usize, usize)>) -> Vec<usize> {
    let Some((index, count)) = generator else { return Vec::new() };
    let sizes = Vec::from_iter(prompts.0.iter().map(|prompt| prompt.ids.len() + new_tokens_per_group));
    let owners = balance(&sizes, count).into_iter().enumerate();
    owners.filter(|&(_, owner)| owner == index).map(|(group, _)| group).collect()
}

/// The lengths of the prompts of a `generator`'s `own` groups.
///
/// A simulation holds a few of the prompts, but its cache is for all that the generator would get.
fn own_prompt_lengths(
    Prompts(prompts): &Prompts,
    own: &[usize],
    scale: &SimulationScale,
    generator: Option<(usize, usize)>,
) -> Vec<usize> {
    let Some((_, num_generators)) = generator.filter(|_| scale.groups > 1.0) else {
        return own.iter().map(|&group| prompts[group].ids.len()).collect();
    };
    // The first is as long as any may be, so only the others are repeated.
    let repeated = prompts[..1].iter().chain(prompts[1..].iter().cycle());
    let num_own = scale.real_groups(prompts.len()).div_ceil(num_generators);
    repeated.map(|prompt| prompt.ids.len()).take(num_own).collect()
}

fn generation_job(experience: &Experience, device: Entity, stages: Vec<Stage>) -> Job {
    experience.label(Job::new("generate", device, stages).cadence(Cadence::EveryRound))
}
