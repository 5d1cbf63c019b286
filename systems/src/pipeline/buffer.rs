//! The experience buffer. Rounds of generation fill it, and each step takes its batch from it.

use std::collections::VecDeque;
use std::sync::Arc;

use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use serde::{Deserialize, Serialize};
use tidepool_api::algorithm::{Group, GroupFilter, Need, Objective, Sample, is_uniform};
use tidepool_api::world::{AdvanceSystems, Metrics, PartOf, Step, Waker};

use super::ahead::carry_metrics_over;
use super::experience::{Consumed, Experience, PromptRequest, Prompts, RoundResults, Samples, Updates, Usage};
use super::mini_batches::TrainingSettings;
use crate::checkpoint::state::SaveResource;
use crate::distributed::push::settings::RemoteEngine;
use crate::reporting::metric_keys::{DRIFT, WITHOUT_SIGNAL};

/// Asks for rounds until a step has its groups, and then makes its [`Samples`].
#[derive(Resource, Clone)]
pub struct BufferPlugin {
    /// Shapes rewards, and chooses what enters and leaves the buffer.
    pub objective: Objective,
    /// The groups in a round.
    pub prompts_per_round: usize,
    /// The groups that a step takes.
    pub groups_per_step: usize,
    /// Whether the next step's groups are generated while this one trains.
    pub generates_ahead: bool,
    /// How many steps old a group's weights may be.
    pub max_staleness: Option<u64>,
    /// Whether rounds are partial. Such a round is asked for just the groups that its step lacks.
    pub has_partial_rounds: bool,
}

#[derive(Resource, Clone, Default, Serialize, Deserialize)]
struct Buffer(VecDeque<Arc<Group>>);

/// On a step that has no batch yet: how far it has come in getting one.
#[derive(Component, Default)]
#[require(GroupsSoFar)]
struct Gathering {
    rounds: usize,
    demonstrations: Option<Vec<Vec<Sample>>>,
}

/// On a step that has its batch, while it fills the buffer for the next.
#[derive(Component)]
struct Refilling {
    /// Its [`GroupsSoFar`] when it got its batch.
    earlier_groups: usize,
}

/// On a step: how many groups its training rounds have had, before any filter.
#[derive(Component, Default)]
struct GroupsSoFar(usize);

/// On a training round: the round that generates greedy completions of the same prompts.
#[derive(Component)]
struct Baseline(Entity);

impl Plugin for BufferPlugin {
    fn build(&self, app: &mut App) {
        let systems = (
            start_gathering,
            request_baselines,
            keep_given_responses,
            keep_rollouts,
            pass_on_held_out,
            fill_or_take,
            refill,
        );
        app.insert_resource(self.clone())
            .init_resource::<Buffer>()
            .save_resource::<Buffer>("buffer")
            .add_systems(Update, systems.chain().in_set(AdvanceSystems::Gather));
        carry_metrics_over(app);
    }
}

impl BufferPlugin {
    /// The groups in a full round, and how many such rounds a step may have.
    pub fn rounds(&self) -> (usize, usize) {
        match self.objective.filter {
            GroupFilter::DynamicSampling { batch_multiplier, max_gen_batches } => {
                ((self.prompts_per_round as f64 * batch_multiplier).ceil() as usize, max_gen_batches)
            }
            _ => (self.prompts_per_round, self.groups_per_step.div_ceil(self.prompts_per_round)),
        }
    }

    /// A step asks for no more rounds once its rounds have had this many groups.
    fn most_groups(&self) -> usize {
        let (round_size, most_rounds) = self.rounds();
        round_size.saturating_mul(most_rounds)
    }

    /// How many groups a round is asked for, when its step has `held` of them.
    fn groups_to_request(&self, held: usize) -> usize {
        if self.has_partial_rounds { self.groups_per_step - held } else { self.rounds().0 }
    }

    fn is_fresh(&self, group: &Group, step: u64) -> bool {
        self.max_staleness.is_none_or(|most| (step - 1).saturating_sub(group.model_version) <= most)
    }
}

fn start_gathering(mut commands: Commands, opened: Single<(Entity, &Step), Added<Step>>) {
    if let (step, Step { is_first: false, .. }) = *opened {
        commands.entity(step).insert(Gathering::default());
    }
}

fn request_baselines(
    mut commands: Commands,
    settings: Res<BufferPlugin>,
    rounds: Query<(Entity, &Experience, &Prompts, &PartOf), Added<Prompts>>,
) {
    for (round, experience, prompts, &step) in &rounds {
        if experience.usage == Usage::Training && settings.objective.needs(Need::GreedyBaselines) {
            let twin =
                commands.spawn((Experience { usage: Usage::Baseline, ..*experience }, prompts.clone(), step)).id();
            commands.entity(round).insert(Baseline(twin));
        }
    }
}

fn keep_given_responses(
    mut commands: Commands,
    rounds: Query<(Entity, &Experience, &Prompts), Added<Prompts>>,
    mut buffer: ResMut<Buffer>,
    step: Single<(&mut Gathering, &mut GroupsSoFar)>,
) {
    let (mut gathering, mut so_far) = step.into_inner();
    for (round, experience, prompts) in rounds.iter().filter(|(.., prompts)| prompts.have_responses()) {
        match experience.usage {
            Usage::Training => {
                let groups = prompts.given_samples().map(|samples| Group::new(samples, experience.step - 1));
                buffer.0.extend(groups.map(Arc::new));
                so_far.0 += prompts.0.len();
            }
            Usage::Expert => {
                let mut groups = Vec::from_iter(prompts.given_samples());
                groups.iter_mut().flatten().for_each(|sample| sample.is_expert = true);
                gathering.demonstrations = Some(groups);
            }
            _ => continue,
        }
        commands.entity(round).insert(Consumed);
    }
}

fn keep_rollouts(
    mut commands: Commands,
    settings: Res<BufferPlugin>,
    rounds: Query<(Entity, &Experience, &Prompts, RoundResults, Option<&Baseline>)>,
    mut buffer: ResMut<Buffer>,
    step: Single<(&mut Metrics, &mut GroupsSoFar)>,
    engine: Option<Single<&RemoteEngine>>,
) {
    let (mut metrics, mut so_far) = step.into_inner();
    let objective = &settings.objective;
    for (round, experience, prompts, outcome, baseline) in
        rounds.iter().filter(|round| round.1.usage == Usage::Training)
    {
        let mut groups = prompts.rewarded_samples(outcome, objective.needs(Need::Turns));
        if let Some(&Baseline(twin)) = baseline {
            let Ok((_, _, prompts, outcome, _)) = rounds.get(twin) else { continue };
            for (group, mut greedy) in groups.iter_mut().zip(prompts.rewarded_samples(outcome, false)) {
                let Some(greedy) = greedy.first_mut() else {
                    group.clear();
                    continue;
                };
                objective.shape(greedy);
                group.iter_mut().for_each(|sample| sample.greedy_reward = greedy.reward);
            }
            commands.entity(twin).insert(Consumed);
        }
        so_far.0 += groups.len();
        // A round that failed has no completions.
        for (mut samples, _) in groups.into_iter().zip(&outcome.0.0).filter(|(_, members)| !members.is_empty()) {
            let unshaped = Vec::from_iter(samples.iter_mut().map(|sample| objective.shape(sample)));
            if objective.needs(Need::Groups) {
                metrics.average(experience.metric_key(WITHOUT_SIGNAL), is_uniform(&unshaped).into(), 1.0);
            }
            objective.filter.apply(&mut samples, &unshaped);
            let oldest = samples.iter().flat_map(|sample| &sample.versions).map(|span| span.trained_steps).min();
            let sampled_after = oldest.unwrap_or(experience.sampled_after(engine.as_deref().copied()));
            buffer.0.extend((!samples.is_empty()).then(|| Arc::new(Group::new(samples, sampled_after))));
        }
        commands.entity(round).insert(Consumed);
    }
}

/// Held-out rounds pass the buffer by. Their sequences go on only if some model's loss is measured on them.
fn pass_on_held_out(
    mut commands: Commands,
    settings: Res<BufferPlugin>,
    rounds: Query<(Entity, &Experience, &PartOf, &Prompts, Option<RoundResults>)>,
    trained_models: Query<&TrainingSettings>,
) {
    for (round, &experience, &step, prompts, outcome) in
        rounds.iter().filter(|round| round.1.usage == Usage::Evaluation)
    {
        let mut groups = match outcome {
            Some(outcome) => prompts.rewarded_samples(outcome, false),
            None if prompts.have_responses() => prompts.given_samples().collect(),
            None => continue,
        };
        for sample in groups.iter_mut().flatten() {
            settings.objective.shape(sample);
        }
        if trained_models.iter().any(|training| training.is_evaluated) && groups.iter().any(|group| !group.is_empty()) {
            commands.spawn((experience, Samples::new(groups), step));
        }
        commands.entity(round).insert(Consumed);
    }
}

fn fill_or_take(
    mut commands: Commands,
    settings: Res<BufferPlugin>,
    step: Single<(Entity, &Step, &mut Gathering, &GroupsSoFar, &mut Metrics)>,
    in_progress: Query<(), (With<PromptRequest>, Without<Consumed>)>,
    mut buffer: ResMut<Buffer>,
    waker: Res<Waker>,
    trained_models: Query<(), With<TrainingSettings>>,
) {
    if !in_progress.is_empty() {
        return;
    }
    let (entity, &Step { number, .. }, mut gathering, &GroupsSoFar(so_far), mut metrics) = step.into_inner();
    let wanted = settings.groups_per_step;
    let Buffer(buffer) = &mut *buffer;
    let mut request = |usage, count, first_group| {
        commands.spawn((
            Experience { first_group, ..Experience::new(number, usage) },
            PromptRequest(count),
            PartOf(entity),
        ));
        waker.wake();
    };
    if gathering.demonstrations.is_none() {
        let held = buffer.len();
        buffer.retain(|group| settings.is_fresh(group, number));
        settings.objective.strategy.arrange(buffer, number);
        metrics.add("sample/dropped_groups", held.saturating_sub(buffer.len()) as f64);
        if buffer.len() < wanted && so_far < settings.most_groups() {
            gathering.rounds += 1;
            return request(Usage::Training, settings.groups_to_request(buffer.len()), so_far);
        }
        let rollouts = buffer.iter().take(wanted).map(|group| group.samples.len()).sum();
        if let Some(count @ 1..) = settings.objective.strategy.expert_rows(rollouts) {
            return request(Usage::Expert, count, 0);
        }
    }

    let groups = Vec::from_iter(buffer.drain(..wanted.min(buffer.len())));
    if let GroupFilter::DynamicSampling { .. } = settings.objective.filter {
        let surplus: usize = buffer.drain(..).map(|group| group.samples.len()).sum();
        metrics.add("sample/dynamic_sampling_num_discarded_valid_samples", surplus as f64);
        if groups.len() < wanted {
            tracing::warn!(
                "step {number}: after {} round(s) only {} of {wanted} groups have rewards that differ; training on those",
                gathering.rounds,
                groups.len()
            );
        }
    } else if groups.is_empty() {
        tracing::warn!("step {number}: no group is left to train on");
    }
    for (key, value) in [("rounds", gathering.rounds), ("groups", groups.len()), ("buffered_groups", buffer.len())] {
        metrics.add(format!("sample/{key}"), value as f64);
    }
    for group in groups.iter().flat_map(|group| std::iter::repeat_n(group, group.samples.len())) {
        metrics.summarise("sample/model_version", group.model_version as f64);
        metrics.summarise(DRIFT, (number - 1).saturating_sub(group.model_version) as f64);
    }
    // A rank that only generates takes the groups too, so that its buffer stays like the others'.
    if !groups.is_empty() && !trained_models.is_empty() {
        let all = groups
            .into_iter()
            .map(|group| Arc::unwrap_or_clone(group).samples)
            .chain(gathering.demonstrations.take().into_iter().flatten());
        commands.spawn((Experience::new(number, Usage::Training), Samples::new(all), PartOf(entity)));
    }
    let refilling = Refilling { earlier_groups: so_far };
    commands.entity(entity).remove::<Gathering>().insert_if(refilling, || settings.generates_ahead);
}

/// Generates the next step's groups.
/// It starts once the batch's jobs exist, so that none of them is queued behind the wait for a round.
fn refill(
    mut commands: Commands,
    settings: Res<BufferPlugin>,
    step: Single<(Entity, &Step, &Refilling, &GroupsSoFar)>,
    in_the_way: Query<(), (Or<(With<PromptRequest>, With<Samples>)>, Without<Updates>, Without<Consumed>)>,
    buffer: Res<Buffer>,
    waker: Res<Waker>,
) {
    let (entity, step, refilling, &GroupsSoFar(so_far)) = *step;
    let usable = || buffer.0.iter().filter(|group| settings.is_fresh(group, step.number + 1)).count();
    if !in_the_way.is_empty() {
        return;
    } else if usable() >= settings.groups_per_step || so_far - refilling.earlier_groups >= settings.most_groups() {
        commands.entity(entity).remove::<Refilling>();
        return;
    }
    let count = settings.groups_to_request(usable());
    let experience =
        Experience { first_group: so_far, is_ahead: true, ..Experience::new(step.number, Usage::Training) };
    commands.spawn((experience, PromptRequest(count), PartOf(entity)));
    waker.wake();
}
