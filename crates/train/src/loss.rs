//! Where the tree meets the loss: targets are laid out as per-sequence columns, and their gradients read back.
//!
//! Shapes: B sequences, T positions of the longest completion.

use std::sync::Arc;

use anyhow::Result;
use bevy_app::App;
use bevy_ecs::prelude::Entity;
use tch::{Kind, Tensor};
use tidepool_algorithm::{Columns, Loss, Totals};
use tidepool_device::{RegisterKernel, StageContext};
use tidepool_torch::{indices, to_vec};

use crate::forward::read_scores;
use crate::{MicroBatch, Pass};

/// The metric that compares sampler and trainer: the mean over tokens of `exp(|gen - old|)`.
pub const MISMATCH_KEY: &str = "train/token_mult_prob_error";

/// What the loss of one micro-batch needs, beside its own forward pass.
#[derive(Clone)]
pub struct LossInputs {
    /// The loss.
    pub loss: Arc<Loss>,
    /// The size of the whole update.
    pub totals: Totals,
    /// The scores under the weights that the step began with. None if those are still the weights.
    pub old_scores: Option<Entity>,
    /// The scores under the reference model, if the loss wants them.
    pub reference_scores: Option<Entity>,
    /// The update's share of the step's metrics.
    pub metric_share: f64,
}

pub(crate) struct EvaluateLoss {
    pub pass: Arc<Pass>,
    pub inputs: LossInputs,
    pub d_scores: Entity,
}

pub(crate) struct CompareWithSampler {
    pub batch: Arc<MicroBatch>,
    pub scores: Entity,
}

/// The loss keeps a few dozen f64 columns for its own backward pass.
pub(crate) fn loss_scratch_bytes(batch: &MicroBatch) -> u64 {
    48 * size_of::<f64>() as u64 * batch.size.column_elements
}

pub(crate) fn register_kernels(app: &mut App) {
    app.register_kernel(evaluate_loss).register_kernel(|CompareWithSampler { batch, scores }, context| {
        compare_with_sampler(batch, &read_scores(*scores, context)?.logprobs, context);
        Ok(())
    });
}

fn evaluate_loss(EvaluateLoss { pass, inputs, d_scores }: &EvaluateLoss, context: &mut StageContext<'_>) -> Result<()> {
    let (batch, device) = (&pass.batch, context.device());
    let scores = read_scores(pass.scores, context)?;
    let old = read_scores(inputs.old_scores.unwrap_or(pass.scores), context)?;
    let reference = inputs.reference_scores.map(|resource| read_scores(resource, context)).transpose()?;
    compare_with_sampler(batch, &old.logprobs, context);

    let lengths = batch.sequences.iter().map(|sequence| sequence.completion().len());
    let mask = indices(0..lengths.clone().max().unwrap_or(0), device).lt_tensor(&indices(lengths, device).unsqueeze(1));
    let column = |targets: &Tensor| {
        Tensor::zeros(mask.size(), (Kind::Double, device)).masked_scatter(&mask, &targets.to_kind(Kind::Double))
    };
    let advantages: Vec<f64> = batch.sequences.iter().map(|sequence| sequence.advantage).collect();
    let columns = Columns {
        logprobs: column(&scores.logprobs),
        old_logprobs: column(&old.logprobs),
        reference_logprobs: reference.map(|scores| column(&scores.logprobs)),
        entropies: scores.entropies.map(|rows| column(&rows.index_select(0, &pass.targets(device).rows))),
        advantages: Tensor::from_slice(&advantages).to_device(device).unsqueeze(1) * &mask,
        mask: mask.shallow_clone(),
    };
    let evaluation = inputs.loss.evaluate(columns, inputs.totals);
    for &(key, share) in &evaluation.metrics {
        context.metrics().add(key, share * inputs.metric_share);
    }
    let gradients = [evaluation.d_logprobs].into_iter().chain(evaluation.d_entropies);
    context
        .create(*d_scores, gradients.map(|column| column.masked_select(&mask).to_kind(Kind::Float)).collect::<Vec<_>>())
}

fn compare_with_sampler(batch: &MicroBatch, old_logprobs: &Tensor, context: &mut StageContext<'_>) {
    let sampled = batch.sequences.iter().flat_map(|sequence| &sequence.sampled_logprobs);
    let factors =
        to_vec::<f32>(old_logprobs).into_iter().zip(sampled).map(|(old, sampled)| f64::from(old - sampled).abs().exp());
    context.metrics().average(MISMATCH_KEY, factors.sum(), batch.target_rows.len() as f64);
}
