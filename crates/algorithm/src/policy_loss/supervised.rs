//! Losses on given responses.

use tch::{Kind, Tensor};
use tidepool_config::NoArgs;

use super::function::{Losses, PolicyLossFn, built};
use crate::arguments::{arguments, positive, require};
use crate::{Aggregator, Columns, Need, Needs};

pub(super) fn register(registry: &mut Losses) {
    registry.register("sft", |NoArgs| built(Sft::Plain));
    registry.register("sft_is", |NoArgs| built(Sft::ByProbability));
    registry.register("sft_phi", |Phi { cutoff_prob }| {
        require("cutoff_prob", cutoff_prob, cutoff_prob > 0.0 && cutoff_prob <= 1.0, "above 0 and at most 1")?;
        built(Sft::ByUncertainty { cutoff_prob })
    });
    registry.register("dpo", |dpo: Dpo| {
        positive("beta", dpo.beta)?;
        require("label_smoothing", dpo.label_smoothing, (0.0..=0.5).contains(&dpo.label_smoothing), "from 0 to 0.5")
            .and(built(dpo))
    });
}

arguments! {
    struct Phi {
        cutoff_prob: f64 = 1.0,
    }
}

/// The negative log-likelihood, with a choice of fixed weights.
pub(super) enum Sft {
    Plain,
    ByProbability,
    ByUncertainty { cutoff_prob: f64 },
}

impl PolicyLossFn for Sft {
    fn needs(&self) -> Needs {
        Needs::new()
    }

    fn loss(&self, Columns { logprobs, .. }: &Columns, batch: &mut Aggregator<'_>) -> Tensor {
        let probabilities = logprobs.detach().exp();
        match *self {
            Self::Plain => batch.aggregate_as("sft_loss", &-logprobs),
            Self::ByProbability => batch.aggregate_as("sft_is_loss", &(-probabilities * logprobs)),
            Self::ByUncertainty { cutoff_prob } => {
                let capped = if cutoff_prob < 1.0 { &logprobs.clamp_max(cutoff_prob.ln()) } else { logprobs };
                batch.aggregate_as("sft_phi_loss", &((&probabilities - 1) * probabilities * capped))
            }
        }
    }
}

arguments! {
    /// Even rows are chosen, and the row after each is rejected.
    struct Dpo {
        beta: f64 = 0.1,
        label_smoothing: f64 = 0.0,
    }
}

impl PolicyLossFn for Dpo {
    fn needs(&self) -> Needs {
        [Need::ReferenceLogprobs, Need::Pairs].into()
    }

    fn loss(&self, columns: &Columns, batch: &mut Aggregator<'_>) -> Tensor {
        let rewards = (batch.row_sums(&(&columns.logprobs - &columns.reference_logprobs)) * self.beta).view([-1, 2]);
        let chosen = rewards.select(1, 0);
        let rejected = rewards.select(1, 1);
        batch.log_row_mean("chosen_reward", &chosen);
        batch.log_row_mean("rejected_reward", &rejected);
        batch.log_row_mean("accuracy_mean", &chosen.gt_tensor(&rejected));
        let margins = chosen - rejected;
        let losses =
            margins.log_sigmoid() * (self.label_smoothing - 1.0) - (-margins).log_sigmoid() * self.label_smoothing;
        batch.log_share("dpo_loss", losses.sum(Kind::Double) / (batch.num_sequences() / 2) as f64)
    }
}
