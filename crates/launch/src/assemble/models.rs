//! The plugin of each model: what it is, what it scores, and how it is trained.

use std::marker::PhantomData;
use std::sync::Arc;

use bevy_app::PluginGroupBuilder;
use tidepool_algorithm::Need;
use tidepool_collective::Mesh;
use tidepool_config::{self as config, Run, Schema};
use tidepool_model::Blueprint;
use tidepool_systems::{Critic, ModelPlugin, Policy, Reference, RewardModel, Role, Scorer, Teacher, TrainingSettings};
use tidepool_train::{Criterion, MicroBatchLimits, PassSettings, Reduction};

use super::Particulars;
use crate::models::Member;
use crate::shapes::Shapes;
use crate::workload::Workload;

pub(super) fn add_models(
    mut plugins: PluginGroupBuilder,
    workload: &Workload,
    shapes: &Shapes,
    particulars: &Particulars,
) -> PluginGroupBuilder {
    let (Workload { run, models, objective, .. }, Run { train, .. }) = (workload, &workload.run);
    let blueprint = |member: &Member| Blueprint {
        network: member.network.clone(),
        origin: particulars.origins.get(member.section).cloned().unwrap_or_default(),
        mesh: particulars.mesh.clone(),
    };
    let trains = particulars.mesh.trains();
    let unit = if objective.schema == Schema::Preferences { 2 } else { 1 };
    let training_cut = MicroBatchLimits {
        tokens: shapes.micro_batch_tokens,
        rows: train.micro_batch_rows.unwrap_or(usize::MAX),
        unit,
        worst_case: particulars.worst_case,
    };
    let scoring_cut = resized(training_cut, train.score_micro_batch_tokens, train.score_micro_batch_rows);
    let scorer = |gives, phase, cut| Scorer { gives, phase, cut, pass: shapes.pass };

    // A simulation has to see the policy train.
    let (start, warmup) = run
        .critic
        .as_ref()
        .filter(|_| models.critic.is_some() && particulars.worst_case.is_none())
        .map_or((0, 0), |critic| (critic.start_step, critic.warmup_steps));
    let reduction = if shapes.reduce_once { Reduction::OncePerUpdate } else { Reduction::EachMicroBatch };
    let trainee = TrainingSettings {
        criterion: Criterion::Policy(objective.loss.clone()),
        steps: warmup.saturating_add(1)..=run.steps,
        waits_until: start.saturating_add(warmup),
        epochs: train.epochs,
        updates_per_epoch: train.updates_per_step,
        shuffle_seed: train.shuffle.then(|| train.shuffle_seed.unwrap_or(run.seed)),
        cut: training_cut,
        pass: shapes.pass,
        reduction,
        is_evaluated: workload.held_out.as_ref().is_some_and(|split| !split.generates()),
    };
    let (policy, is_frozen) = (blueprint(&models.policy), models.policy.network.lora.is_some());
    let own_scores =
        scorer(&[Need::OldLogprobs, Need::Entropies, Need::SumPiSquared, Need::Necs], "score", scoring_cut);
    plugins = plugins.add(model::<Policy>(
        policy.clone(),
        false,
        own_scores,
        (trains && !workload.is_frozen).then(|| (run.policy.optimizer.clone(), trainee.clone())),
    ));

    if trains && objective.needs(Need::ReferenceLogprobs) {
        // New adapters change nothing, so only those that the run starts from are part of the reference.
        let has_adapters = models.policy.adapter.is_some() || models.policy.reference.is_some();
        let lora = policy.network.lora.clone().filter(|_| has_adapters);
        let blueprint = Blueprint {
            network: Arc::new(policy.network.as_ref().clone().with_lora(lora)),
            origin: particulars.origins.get(Reference::NAME).cloned().unwrap_or(policy.origin),
            ..policy
        };
        plugins = plugins.add(model::<Reference>(
            blueprint,
            is_frozen,
            scorer(&[Need::ReferenceLogprobs], "reference", scoring_cut),
            None,
        ));
    }
    if let (Some(member), Some(critic), Some(loss)) =
        (&models.critic, &run.critic, objective.value_loss.filter(|_| trains))
    {
        let cut = resized(training_cut, critic.micro_batch_tokens, critic.micro_batch_rows);
        let trainee = TrainingSettings {
            criterion: Criterion::Value(loss),
            steps: start.saturating_add(1)..=run.steps,
            waits_until: 0,
            epochs: critic.epochs.unwrap_or(train.epochs),
            updates_per_epoch: critic.updates_per_step.unwrap_or(train.updates_per_step),
            shuffle_seed: critic
                .shuffle
                .unwrap_or(train.shuffle)
                .then(|| critic.shuffle_seed.or(train.shuffle_seed).unwrap_or(run.seed)),
            cut,
            pass: PassSettings { recompute: critic.recompute.unwrap_or(shapes.pass.recompute), ..shapes.pass },
            reduction,
            is_evaluated: critic.evaluate,
        };
        let tokens = critic.score_micro_batch_tokens.or(train.score_micro_batch_tokens);
        let values = scorer(
            &[Need::Values],
            "values",
            resized(cut, tokens, critic.score_micro_batch_rows.or(train.score_micro_batch_rows)),
        );
        let config::Policy { model: base, revision, config_overrides, load_weights, .. } = &run.policy;
        let has_same_base = (&critic.model, &critic.revision, &critic.config_overrides, &critic.load_weights)
            == (base, revision, config_overrides, load_weights);
        let shares_weights = is_frozen && critic.lora.is_some() && has_same_base;
        plugins = plugins.add(model::<Critic>(
            blueprint(member),
            shares_weights,
            values,
            Some((critic.optimizer.clone(), trainee)),
        ));
    }
    if let Some(member) = models.teacher.as_ref().filter(|_| trains) {
        plugins = plugins.add(model::<Teacher>(
            blueprint(member),
            false,
            scorer(&[Need::TeacherLogprobs], "teacher", scoring_cut),
            None,
        ));
    }
    // It scores the completions of its own rank. Those of a server all come to rank 0.
    let judge_mesh = match run.vllm {
        Some(_) => (particulars.mesh.rank == 0).then(Mesh::default),
        None => particulars.mesh.generator().map(|_| particulars.mesh.unreplicated()),
    };
    if let (Some(member), Some(settings), Some(mesh)) = (&models.reward_model, &run.reward_model, judge_mesh) {
        let cut = MicroBatchLimits {
            unit: 1,
            worst_case: particulars.worst_case.map(|_| 0),
            ..resized(scoring_cut, settings.micro_batch_tokens, settings.micro_batch_rows)
        };
        plugins = plugins.add(model::<RewardModel>(
            Blueprint { mesh: Arc::new(mesh), ..blueprint(member) },
            false,
            scorer(&[Need::Rewards], "reward_model", cut),
            None,
        ));
    }
    plugins
}

fn resized(cut: MicroBatchLimits, tokens: Option<usize>, rows: Option<usize>) -> MicroBatchLimits {
    MicroBatchLimits { tokens: tokens.unwrap_or(cut.tokens), rows: rows.unwrap_or(cut.rows), ..cut }
}

fn model<R: Role>(
    blueprint: Blueprint,
    shares_weights: bool,
    scorer: Scorer,
    training: Option<(config::Optimizer, TrainingSettings)>,
) -> ModelPlugin<R> {
    ModelPlugin { blueprint, shares_weights, scorer, training, role: PhantomData }
}
