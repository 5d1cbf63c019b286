//! Where the tree meets the loss: targets are laid out as per-sequence columns, and their gradients read back.
//!
//! The loss is hundreds of small operations, many of which read a number back. So it runs on the CPU, and a GPU is
//! waited for once.
//!
//! Shapes: B sequences, T positions of the longest response.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use bevy_app::App;
use bevy_ecs::prelude::Entity;
use tch::{Device, Kind, Tensor};
use tidepool_algorithm::{Columns, Evaluation, Loss, Need, Sample, Totals, ValueLoss};
use tidepool_device::{Interrupted, RegisterKernel, StageContext};
use tidepool_model::{Detail, Scores};
use tidepool_torch::{indices, upload};
use tidepool_world::{Access, CodeFailure, Stage, Stop};

use crate::balance_loss::BalanceLoss;
use crate::columns::ScoreColumns;
use crate::loss_scale::LossScale;
use crate::micro_batch::MicroBatch;

/// The metric that compares sampler and trainer: the mean over tokens of `exp(|gen - old|)`.
pub const MISMATCH_KEY: &str = "train/token_mult_prob_error";

/// The loss that a pass evaluates.
#[derive(Clone)]
pub enum Criterion {
    /// The policy's loss.
    Policy(Arc<Loss>),
    /// No loss, but only the policy loss's metrics that compare the trainer with the sampler.
    Mismatch(Arc<Loss>),
    /// The critic's loss.
    Value(ValueLoss),
}

/// What the loss of one micro-batch needs, beside its own forward pass.
#[derive(Clone)]
pub struct LossInputs {
    /// The loss.
    pub criterion: Criterion,
    /// Any loss on the routers of a mixture of experts. It adds to the gradient, and not to the loss that is logged.
    pub balance: Option<Arc<BalanceLoss>>,
    /// The factor on the gradient, if the model computes in f16.
    pub loss_scale: Option<LossScale>,
    /// The size of the whole update.
    pub totals: Totals,
    /// The step's number.
    pub step: u64,
    /// The batch's scores.
    pub columns: ScoreColumns,
    /// Whether the weights are still those that the step began with. The pass's own log-probabilities are then the old
    /// ones, and go into that column if there is one.
    pub is_first_update: bool,
    /// Whether importance ratios take the sampler's log-probabilities as the old ones, instead of the trainer's.
    pub starts_from_sampler: bool,
    /// The update's share of the step's metrics.
    pub metric_share: f64,
    /// Whether the samples are held out, so that the metrics are logged under `eval/`.
    pub is_held_out: bool,
}

impl LossInputs {
    pub(crate) fn detail(&self) -> Detail {
        let has_entropies =
            matches!(&self.criterion, Criterion::Policy(loss) if loss.needs().contains(&Need::Entropies));
        if has_entropies { Detail::Entropies } else { Detail::Plain }
    }

    /// The stage that reads `scores`, and creates any `d_scores`.
    pub(crate) fn into_stage(self, batch: &Arc<MicroBatch>, scores: Entity, d_scores: Option<Entity>) -> Stage {
        let columns = self.columns.clone();
        let recorded = self.recorded_column();
        let loss_scale = self.loss_scale.map(LossScale::resource);
        // The loss keeps some dozens of f64 columns for its own backward pass.
        let scratch_bytes = 72 * size_of::<f64>() as u64 * batch.size.column_elements;
        Stage::new(EvaluateLoss { batch: batch.clone(), inputs: self, scores, d_scores })
            .needs(if d_scores.is_some() { Access::Read } else { Access::Consume }, [scores])
            .needs(Access::Read, columns.resources().chain(loss_scale))
            .needs(Access::Write, recorded)
            .needs(Access::Create, d_scores)
            .costs(0, scratch_bytes)
    }

    /// The column into which this pass writes its own log-probabilities as the old ones, if it does.
    fn recorded_column(&self) -> Option<Entity> {
        let records = self.is_first_update && matches!(self.criterion, Criterion::Policy(_));
        self.columns.0.get(&Need::OldLogprobs).copied().filter(|_| records)
    }

    /// The key under which the loss's metric `name` is logged.
    fn key(&self, name: &str) -> String {
        match (&self.criterion, self.is_held_out, name) {
            (Criterion::Value(_), false, _) => format!("critic/{name}"),
            (Criterion::Value(_), true, _) => format!("eval/critic/{name}"),
            (_, true, "total") => "eval/loss".into(),
            (_, true, "accuracy_mean") => "eval/accuracy".into(),
            (_, true, _) => format!("eval/actor/{name}"),
            (_, _, "total") => "train/loss".into(),
            (_, _, "kl_loss") => "train/kl".into(),
            (_, _, "pg_clipfrac" | "usual/pg_clipfrac") => "train/clip_fraction".into(),
            (_, _, "token_mult_prob_error") => MISMATCH_KEY.into(),
            _ => format!("actor/{name}"),
        }
    }
}

struct EvaluateLoss {
    batch: Arc<MicroBatch>,
    inputs: LossInputs,
    scores: Entity,
    d_scores: Option<Entity>,
}

pub(crate) fn register_kernels(app: &mut App) {
    let stop = app.world().resource::<Stop>().clone();
    app.register_kernel(move |stage: &EvaluateLoss, context| evaluate_loss(stage, &stop, context));
}

/// The error of a stage whose loss has failed. Before the step's first update, the run can still save and stop.
fn abandon_step(error: &anyhow::Error, stop: &Stop, context: &StageContext<'_>) -> anyhow::Error {
    let reason = format!("the loss: {error:#}");
    if !context.is_interruptible() {
        return CodeFailure::error(reason);
    }
    stop.fail_with(reason, CodeFailure::error);
    Interrupted.into()
}

/// Lays out the numbers of a micro-batch's targets as f64 [B, T], with zeros after the end of each response.
struct PaddedLayout<'a> {
    batch: &'a MicroBatch,
    /// [B, T] True where there is a target, whether or not it carries loss.
    is_target: Tensor,
}

/// The f32 numbers that the device has for each target, on the CPU.
struct TargetScores {
    /// Log-probabilities, or a critic's values.
    outputs: Tensor,
    entropies: Option<Tensor>,
    /// What earlier passes left in the batch's columns.
    stored: BTreeMap<Need, Tensor>,
}

impl TargetScores {
    /// Copies the scores from the device in one transfer. `places` are the targets' indices in `columns`.
    fn download(
        batch: &MicroBatch,
        scores: &Scores,
        columns: &ScoreColumns,
        places: &Tensor,
        context: &StageContext<'_>,
    ) -> Result<Self> {
        let mut rows = vec![scores.logprobs.shallow_clone()];
        if let Some(by_row) = &scores.entropies {
            rows.push(by_row.index_select(0, &indices(batch.target_rows.iter().copied(), context.device())));
        }
        for resource in columns.resources() {
            rows.push(context.tensor(resource)?.index_select(0, places));
        }
        let mut rows = Tensor::stack(&rows, 0).to_device(Device::Cpu).unbind(0);
        let stored = rows.split_off(rows.len() - columns.0.len());
        Ok(Self {
            outputs: rows.remove(0),
            entropies: rows.pop(),
            stored: columns.0.keys().copied().zip(stored).collect(),
        })
    }
}

impl<'a> PaddedLayout<'a> {
    fn new(batch: &'a MicroBatch) -> Self {
        let lengths = batch.samples().map(|sample| sample.response.len());
        let positions = indices(0..lengths.clone().max().unwrap_or(0), Device::Cpu);
        let is_target = positions.lt_tensor(&indices(lengths, Device::Cpu).unsqueeze(1));
        Self { batch, is_target }
    }

    /// Lays out `targets`, which has one number for each target.
    fn of_targets(&self, targets: &Tensor) -> Tensor {
        self.is_target
            .zeros_like()
            .to_kind(Kind::Double)
            .masked_scatter(&self.is_target, &targets.to_kind(Kind::Double))
    }

    /// Lays out what `column` gives for each sample and position. Where it gives None, the result is zero.
    fn of_samples(&self, column: impl Fn(&Sample, usize) -> Option<f64>) -> Tensor {
        let targets = self.batch.samples().flat_map(|sample| (0..sample.response.len()).map(move |at| (sample, at)));
        let values = Vec::from_iter(targets.map(|(sample, at)| column(sample, at).unwrap_or(0.0)));
        self.of_targets(&Tensor::from_slice(&values))
    }

    fn mask(&self) -> Tensor {
        self.of_samples(|sample, at| Some(sample.mask[at].into())).to_kind(Kind::Bool)
    }

    fn of_stored(&self, scores: &TargetScores, need: Need) -> Option<Tensor> {
        scores.stored.get(&need).map(|column| self.of_targets(column))
    }
}

fn evaluate_loss(
    EvaluateLoss { batch, inputs, scores, d_scores }: &EvaluateLoss,
    stop: &Stop,
    context: &mut StageContext<'_>,
) -> Result<()> {
    let scores = Scores::view(&context.read(*scores)?.tensors);
    let device = context.device();
    let places = indices(batch.places(), device);
    if let Some(column) = inputs.recorded_column() {
        let _ = context.tensor_mut(column)?.index_copy_(0, &places, &scores.logprobs);
    }
    let scores = TargetScores::download(batch, &scores, &inputs.columns, &places, context)?;

    let layout = PaddedLayout::new(batch);
    let (evaluation, loss_name) = match &inputs.criterion {
        Criterion::Policy(loss) => {
            let columns = policy_columns(&layout, &scores, inputs);
            let evaluation = loss.evaluate(columns, inputs.totals);
            (evaluation.map_err(|error| abandon_step(&error, stop, context))?, "total")
        }
        Criterion::Value(loss) => {
            let values = layout.of_targets(&scores.outputs);
            let old = layout.of_stored(&scores, Need::Values).unwrap_or_else(|| values.shallow_clone());
            let returns = layout.of_samples(|sample, at| sample.returns.get(at).copied());
            (loss.evaluate(&values, [&old, &returns, &layout.mask()], inputs.totals), "loss")
        }
        Criterion::Mismatch(loss) => {
            let metrics = loss.mismatch(&policy_columns(&layout, &scores, inputs), inputs.totals);
            context.metrics().merge(metrics.restated(1.0, |name| inputs.key(name)));
            return Ok(());
        }
    };
    let Evaluation { loss, mut metrics, d_outputs, d_entropies, .. } = evaluation;
    metrics.add(loss_name, loss);
    context.metrics().merge(metrics.restated(inputs.metric_share, |name| inputs.key(name)));
    let gradients = [d_outputs].into_iter().chain(scores.entropies.map(|_| d_entropies));
    let scale = LossScale::value(inputs.loss_scale, context)?;
    let gradients =
        gradients.map(|column| upload(&(column.masked_select(&layout.is_target) * scale).to_kind(Kind::Float), device));
    d_scores.map_or(Ok(()), |resource| context.create(resource, gradients.collect::<Vec<_>>()))
}

fn policy_columns(layout: &PaddedLayout<'_>, scores: &TargetScores, inputs: &LossInputs) -> Columns {
    let mut columns = Columns::new(layout.mask(), inputs.step);
    let stored = |need| layout.of_stored(scores, need);
    columns.logprobs = layout.of_targets(&scores.outputs);
    columns.advantages = layout.of_samples(|sample, at| sample.advantages.get(at).copied());
    columns.sampled_logprobs = layout.of_samples(|sample, at| sample.sampled_logprobs.get(at).copied());
    let is_expert = Vec::from_iter(layout.batch.samples().map(|sample| sample.is_expert));
    columns.is_expert = Tensor::from_slice(&is_expert).unsqueeze(1);
    if let Some(entropies) = &scores.entropies {
        columns.entropies = layout.of_targets(entropies);
    }
    columns.reference_logprobs = stored(Need::ReferenceLogprobs).unwrap_or(columns.reference_logprobs);
    columns.teacher_logprobs = stored(Need::TeacherLogprobs).unwrap_or(columns.teacher_logprobs);
    let trainer_logprobs =
        if inputs.is_first_update { Some(columns.logprobs.shallow_clone()) } else { stored(Need::OldLogprobs) };
    if inputs.starts_from_sampler {
        columns.old_logprobs = columns.sampled_logprobs.shallow_clone();
    } else if let Some(logprobs) = &trainer_logprobs {
        columns.old_logprobs = logprobs.shallow_clone();
    }
    let has_sampled_logprobs = layout.batch.samples().any(|sample| !sample.sampled_logprobs.is_empty());
    columns.trainer_logprobs = trainer_logprobs.filter(|_| has_sampled_logprobs);
    columns
}
