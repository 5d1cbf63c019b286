//! The plugin of each model: what it is, what it scores, and how it is trained.

use std::marker::PhantomData;
use std::sync::Arc;

use bevy_app::PluginGroupBuilder;
use tidepool_algorithm::Need;
use tidepool_collective::Mesh;
use tidepool_config::Schema;
use tidepool_model::Blueprint;
use tidepool_systems::{Critic, ModelPlugin, Policy, Reference, RewardModel, Role, Scorer, Teacher, TrainingSettings};
use tidepool_train::{Criterion, MicroBatchLimits, PassSettings, Reduction};

use super::mode_settings::ModeSettings;
use crate::inputs::Inputs;
use crate::models::{RunModel, weight_format};
use crate::resolved::ResolvedRun;

/// Adds a plugin for each model that this rank holds.
pub(super) fn add_models(
    mut plugins: PluginGroupBuilder,
    resolved: &ResolvedRun,
    mode: &ModeSettings,
) -> PluginGroupBuilder {
    let builder = ModelPlugins::new(resolved, mode);
    plugins = plugins.add(builder.policy());
    if mode.mesh.trains() {
        if let Some(reference) = builder.reference() {
            plugins = plugins.add(reference);
        }
        if let Some(critic) = builder.critic() {
            plugins = plugins.add(critic);
        }
        if let Some(teacher) = builder.teacher() {
            plugins = plugins.add(teacher);
        }
    }
    if let Some(reward_model) = builder.reward_model() {
        plugins = plugins.add(reward_model);
    }
    plugins
}

/// The settings that the plugins of all the models start from.
struct ModelPlugins<'a> {
    inputs: &'a Inputs,
    mode: &'a ModeSettings,
    pass: PassSettings,
    reduction: Reduction,
    training_limits: MicroBatchLimits,
    scoring_limits: MicroBatchLimits,
}

impl<'a> ModelPlugins<'a> {
    fn new(resolved: &'a ResolvedRun, mode: &'a ModeSettings) -> Self {
        let inputs = resolved.inputs();
        let shapes = resolved.shapes();
        let train = &inputs.run.train;
        let training_limits = MicroBatchLimits {
            tokens: shapes.micro_batch_tokens,
            rows: train.micro_batch_rows.unwrap_or(usize::MAX),
            // The chosen and the rejected response of a pair stay together.
            unit: if inputs.objective.schema == Schema::Preferences { 2 } else { 1 },
            // Prompts that start alike may have been routed differently, and then share no node.
            simulated_shared_tokens: mode
                .simulated_shared_tokens
                .map(|shared| if inputs.replayed_routes().is_some() { 0 } else { shared }),
        };
        Self {
            inputs,
            mode,
            pass: shapes.pass_settings(inputs),
            reduction: if shapes.reduce_once { Reduction::OncePerUpdate } else { Reduction::EachMicroBatch },
            training_limits,
            scoring_limits: resized(training_limits, train.score_micro_batch_tokens, train.score_micro_batch_rows),
        }
    }

    fn policy(&self) -> ModelPlugin<Policy> {
        let Inputs { run, objective, models, optimizers, held_out, .. } = self.inputs;
        let train = &run.train;
        let pass = PassSettings { replays_routes: train.replay_routes, ..self.pass };
        let settings = TrainingSettings {
            criterion: Criterion::Policy(objective.loss.clone()),
            steps: self.critic_warmup_steps().saturating_add(1)..=self.inputs.last_step(),
            waits_until: self.critic_start_step().saturating_add(self.critic_warmup_steps()),
            epochs: train.epochs,
            updates_per_epoch: train.updates_per_step,
            shuffle_seed: train.shuffle.then(|| train.shuffle_seed.unwrap_or(run.seed)),
            limits: self.training_limits,
            pass,
            balance_loss_coef: train.balance_loss_coef,
            reduction: self.reduction,
            is_evaluated: held_out.as_ref().is_some_and(|split| !split.generates()),
        };
        let optimizer = optimizers.policy.clone().filter(|_| self.mode.mesh.trains());
        let gives = &[Need::OldLogprobs, Need::Entropies, Need::SumPiSquared, Need::Necs];
        let scorer = Scorer { pass, ..self.scorer(gives, "score", self.scoring_limits) };
        ModelPlugin {
            training: optimizer.map(|optimizer| (optimizer, settings)),
            ..frozen(self.blueprint(&models.policy), scorer)
        }
    }

    fn reference(&self) -> Option<ModelPlugin<Reference>> {
        if !self.inputs.objective.needs(Need::ReferenceLogprobs) {
            return None;
        }
        let policy = &self.inputs.models.policy;
        // New adapters change nothing, so only those that the run starts from are part of the reference.
        let has_adapters = policy.adapter.is_some() || policy.reference.is_some();
        let lora = policy.network.lora.clone().filter(|_| has_adapters);
        let mut blueprint = self.blueprint(policy);
        let format = weight_format(self.inputs.run.policy.reference_quantization).or(policy.network.weight_format);
        blueprint.network = Arc::new(policy.network.as_ref().clone().with_lora(lora).with_weight_format(format));
        if let Some(weights) = self.mode.weight_sources.get(Reference::NAME) {
            blueprint.weight_source = weights.clone();
        }
        let scorer = self.scorer(&[Need::ReferenceLogprobs], "reference", self.scoring_limits);
        Some(ModelPlugin {
            shares_weights: self.policy_base_is_frozen(),
            shares_encoder: true,
            ..frozen(blueprint, scorer)
        })
    }

    fn critic(&self) -> Option<ModelPlugin<Critic>> {
        let Inputs { run, objective, models, optimizers, .. } = self.inputs;
        let model = models.critic.as_ref()?;
        let critic = run.critic.as_ref()?;
        let train = &run.train;
        let training_limits = resized(self.training_limits, critic.micro_batch_tokens, critic.micro_batch_rows);
        let shuffles = critic.shuffle.unwrap_or(train.shuffle);
        let settings = TrainingSettings {
            criterion: Criterion::Value(objective.value_loss?),
            steps: self.critic_start_step().saturating_add(1)..=self.inputs.last_step(),
            waits_until: 0,
            epochs: critic.epochs.unwrap_or(train.epochs),
            updates_per_epoch: critic.updates_per_step.unwrap_or(train.updates_per_step),
            shuffle_seed: shuffles.then(|| critic.shuffle_seed.or(train.shuffle_seed).unwrap_or(run.seed)),
            limits: training_limits,
            pass: PassSettings { recompute: critic.recompute.unwrap_or(self.pass.recompute), ..self.pass },
            balance_loss_coef: 0.0,
            reduction: self.reduction,
            is_evaluated: critic.evaluate,
        };
        let scoring_limits = resized(
            training_limits,
            critic.score_micro_batch_tokens.or(train.score_micro_batch_tokens),
            critic.score_micro_batch_rows.or(train.score_micro_batch_rows),
        );
        let has_policy_files = critic.model == run.policy.model
            && critic.revision == run.policy.revision
            && critic.load_weights == run.policy.load_weights;
        let has_policy_base = has_policy_files
            && critic.config_overrides == run.policy.config_overrides
            && critic.quantization == run.policy.quantization;
        Some(ModelPlugin {
            shares_weights: self.policy_base_is_frozen() && critic.lora.is_some() && has_policy_base,
            shares_encoder: has_policy_files,
            training: Some((optimizers.critic.clone()?, settings)),
            ..frozen(self.blueprint(model), self.scorer(&[Need::Values], "values", scoring_limits))
        })
    }

    fn teacher(&self) -> Option<ModelPlugin<Teacher>> {
        let model = self.inputs.models.teacher.as_ref()?;
        Some(frozen(self.blueprint(model), self.scorer(&[Need::TeacherLogprobs], "teacher", self.scoring_limits)))
    }

    fn reward_model(&self) -> Option<ModelPlugin<RewardModel>> {
        let model = self.inputs.models.reward_model.as_ref()?;
        let settings = self.inputs.run.reward_model.as_ref()?;
        let own_mesh = &self.mode.mesh;
        // A reward model scores the completions of its own rank. Those of a server all come to rank 0.
        let mesh = if self.inputs.run.has_server() {
            (own_mesh.rank == 0).then(Mesh::default)?
        } else {
            own_mesh.generator().map(|_| own_mesh.unreplicated())?
        };
        let limits = MicroBatchLimits {
            unit: 1,
            simulated_shared_tokens: self.mode.simulated_shared_tokens.map(|_| 0),
            ..resized(self.scoring_limits, settings.micro_batch_tokens, settings.micro_batch_rows)
        };
        let blueprint = Blueprint { mesh: Arc::new(mesh), ..self.blueprint(model) };
        Some(frozen(blueprint, self.scorer(&[Need::Rewards], "reward_model", limits)))
    }

    fn blueprint(&self, model: &RunModel) -> Blueprint {
        Blueprint {
            network: model.network.clone(),
            weight_source: self.mode.weight_sources.get(model.section).cloned().unwrap_or_default(),
            mesh: self.mode.mesh.clone(),
        }
    }

    fn scorer(&self, gives: &'static [Need], phase: &'static str, limits: MicroBatchLimits) -> Scorer {
        Scorer { gives, phase, limits, pass: self.pass }
    }

    /// Under LoRA the policy's base weights never change, so other models can share them.
    fn policy_base_is_frozen(&self) -> bool {
        self.inputs.network().lora.is_some()
    }

    /// The step after which the critic is trained.
    fn critic_start_step(&self) -> u64 {
        self.scheduled_critic().map_or(0, |critic| critic.start_step)
    }

    /// For how many steps only the critic is trained.
    fn critic_warmup_steps(&self) -> u64 {
        self.scheduled_critic().map_or(0, |critic| critic.warmup_steps)
    }

    /// The critic's settings, if its schedule applies. A simulation has to see both models train in its few steps.
    fn scheduled_critic(&self) -> Option<&tidepool_config::Critic> {
        let is_simulated = self.mode.simulated_shared_tokens.is_some();
        self.inputs.run.critic.as_ref().filter(|_| self.inputs.models.critic.is_some() && !is_simulated)
    }
}

fn resized(limits: MicroBatchLimits, tokens: Option<usize>, rows: Option<usize>) -> MicroBatchLimits {
    MicroBatchLimits { tokens: tokens.unwrap_or(limits.tokens), rows: rows.unwrap_or(limits.rows), ..limits }
}

/// The plugin of a model that has weights of its own, and is not trained.
fn frozen<R: Role>(blueprint: Blueprint, scorer: Scorer) -> ModelPlugin<R> {
    ModelPlugin { blueprint, shares_weights: false, shares_encoder: false, scorer, training: None, role: PhantomData }
}
