//! Scores a model on held-out data. It is a run's evaluation, with no training and no folder.

use anyhow::Result;
use bevy_app::{App, Update};
use bevy_ecs::prelude::{Added, IntoScheduleConfigs, Query, Res, ResMut, Resource, Single};
use indexmap::IndexMap;
use serde_json::{Map, Value};
use tidepool_algorithm::{Need, Objective};
use tidepool_config::{Algorithm, Checkpoints, Optimizer, Part, Reward, Run, Schema, setting_error};
use tidepool_systems::experience::Rewarded;
use tidepool_systems::{RewardPlugin, Rollouts, ScoredRound};
use tidepool_world::{AdvanceSystems, Finished, Metrics, TickSystems};

use crate::app::{self, EvaluationResources, Mode, evaluate_plugin, open_weight_sources, reward_plugin};
use crate::hardware::Target;
use crate::inputs::Task;
use crate::library::Library;
use crate::resolve::resolve;

/// How the name of one reward's mean starts, among a source's figures.
pub const REWARD_PREFIX: &str = "rewards/";
/// The reward for prompts, where no config has one.
pub const USUAL_REWARD: &str = "last_number";
/// Stands for several sources whose loss is measured together.
const ALL_SOURCES: &str = "all";

/// What an evaluation found.
#[derive(Default)]
pub struct Evaluation {
    /// The figures of each source: its rows, and its rewards and accuracy or else its loss. With `eval.samples` above
    /// 1, also avg@k and pass@k.
    pub sources: IndexMap<String, Map<String, Value>>,
    /// The completions, each round with the temperature at which it was sampled.
    pub completions: Vec<(f64, Rollouts)>,
}

/// What one pass over the data gave.
#[derive(Resource, Default)]
struct Measured {
    /// The number of rows of each source.
    rows: IndexMap<String, u64>,
    metrics: Metrics,
    rounds: Vec<Rollouts>,
}

/// Scores the policy of `run` by its rewards. A supervised run that has none is scored by its loss.
pub fn evaluate(mut run: Run, library: &Library) -> Result<Evaluation> {
    if !run.data.has_eval() {
        return Err(setting_error!("data.eval", "names no file to score; add one, or give `--data`"));
    }
    drop_training_settings(&mut run);
    if !run.has_rewards() {
        choose_measure(&mut run, library)?;
    }
    if run.has_rewards() {
        run.algorithm = Algorithm::default();
        run.algorithm.kl_loss = Some(Part::named("none"));
    }
    // Sampled completions give avg@k and pass@k. A greedy pass before them gives the other figures.
    let mut passes = vec![run.clone()];
    if run.eval.samples > 1 {
        run.eval.samples = 1;
        run.eval.temperature = 0.0;
        passes.insert(0, run);
    }
    let mut evaluation = Evaluation::default();
    for run in passes {
        evaluation.add_pass(run, library)?;
    }
    Ok(evaluation)
}

/// Removes the settings that only training uses, so that they are neither checked nor acted on.
fn drop_training_settings(run: &mut Run) {
    run.epochs = None;
    run.checkpoint = Checkpoints::default();
    run.critic = None;
    run.teacher = None;
    run.policy.reference = None;
    run.policy.lora.take_if(|lora| lora.adapter.is_none());
    run.policy.optimizer = Optimizer::default();
    run.data.expert.clear();
    run.plugins.clear();
    run.devices.pin.clear();
    run.devices.offload.clear();
    use_one_process(run);
}

/// Has `run` take one process, whatever it was trained on.
fn use_one_process(run: &mut Run) {
    if run.devices.ranks.take().is_some_and(|ranks| ranks > 1) {
        run.devices.threads = None;
    }
    run.train.reduce_once = None;
    run.train.balance_loss_coef = 0.0;
    let devices = &mut run.devices;
    devices.tensor_parallel = 1;
    devices.generation_tensor_parallel = None;
    devices.context_parallel = 1;
    devices.expert_parallel = 1;
    devices.shard_weights = false;
    run.devices.generation_ranks = 0;
    run.vllm = None;
    run.rollout.engine = None;
    run.sync = Default::default();
}

/// Has `run`, which has no reward, measure its loss. If its held-out rows are only prompts, it gets the usual reward.
fn choose_measure(run: &mut Run, library: &Library) -> Result<()> {
    run.algorithm.kl_loss = Some(Part::named("none"));
    let objective = Objective::resolve(&mut run.clone(), &library.algorithms).ok();
    // A loss against a reference, as DPO's is, says nothing of one model alone.
    let supervised = objective.filter(|one| one.schema != Schema::Rollouts && !one.needs(Need::ReferenceLogprobs));
    let Some(objective) = supervised else {
        return Err(setting_error!("rewards", "needs a reward to score by; add one, or give `--reward`"));
    };
    let can_be_read_as =
        |schema| library.open_dataset(schema, &mut run.data.eval.clone(), &run.data, "data.eval", None).is_ok();
    if run.data.eval_fraction == 0.0 && !can_be_read_as(objective.schema) && can_be_read_as(Schema::Rollouts) {
        run.rewards = vec![Reward::named(USUAL_REWARD)];
    } else if run.eval.samples > 1 {
        return Err(setting_error!("eval.samples", "with no reward only a loss is measured; give `--reward` too"));
    }
    Ok(())
}

impl Evaluation {
    /// Goes through the held-out data once. Figures that an earlier pass gave are kept.
    fn add_pass(&mut self, run: Run, library: &Library) -> Result<()> {
        let temperature = run.eval.temperature;
        let Measured { rows, metrics, rounds } = measure(run, library)?;
        self.completions.extend(rounds.into_iter().map(|round| (temperature, round)));
        if let Some(loss) = metrics.get("eval/loss") {
            let source = rows.keys().next().filter(|_| rows.len() == 1).map_or(ALL_SOURCES, String::as_str);
            let figures = [("rows".into(), rows.values().sum::<u64>().into()), ("loss".into(), loss.into())];
            self.sources.insert(source.into(), Map::from_iter(figures));
            return Ok(());
        }
        for (source, count) in rows {
            let prefix = format!("eval/source/{source}/");
            let figures = self.sources.entry(source).or_default();
            figures.insert("rows".into(), count.into());
            for (key, value) in metrics.iter() {
                // Another source's name may start with this one's and a slash.
                let is_own = |name: &&str| !name.strip_prefix(REWARD_PREFIX).unwrap_or(name).contains('/');
                if let Some(name) = key.strip_prefix(&prefix).filter(is_own) {
                    figures.entry(name).or_insert(value.into());
                }
            }
        }
        Ok(())
    }
}

/// Resolves `run` for evaluation, and goes through its held-out data.
fn measure(run: Run, library: &Library) -> Result<Measured> {
    let planned = resolve(run, Task::Evaluate, library, Target::Here(Default::default()))?;
    let inputs = planned.resolved.inputs();
    inputs.models.require_trained_bases()?;
    let reward = reward_plugin(&planned.resolved)?;
    let evaluate = evaluate_plugin(inputs)?.expect("there is held-out data");
    let mut measured = Measured::default();
    for prompt in evaluate.stream.all()?.iter() {
        *measured.rows.entry(prompt.example.source.to_string()).or_default() += 1;
    }
    let resources = EvaluationResources { weight_sources: open_weight_sources(inputs)?, reward, evaluate };

    let mut app = App::new();
    app.add_plugins(app::plugins(Mode::Evaluate(&planned.resolved, Box::new(resources))))
        .insert_resource(measured)
        .add_systems(Update, keep_completions.in_set(AdvanceSystems::Record))
        .add_systems(Update, keep_metrics.in_set(TickSystems::Report));
    tidepool_world::run(&mut app)?;
    Ok(app.world_mut().remove_resource().unwrap_or_default())
}

fn keep_completions(
    mut measured: ResMut<Measured>,
    rewards: Res<RewardPlugin>,
    rounds: Query<ScoredRound, Added<Rewarded>>,
) {
    measured.rounds.extend(rounds.iter().map(|round| Rollouts::of(&round, Some(&rewards), usize::MAX)));
}

fn keep_metrics(mut measured: ResMut<Measured>, metrics: Single<&Metrics, Added<Finished>>) {
    measured.metrics = metrics.clone();
}
