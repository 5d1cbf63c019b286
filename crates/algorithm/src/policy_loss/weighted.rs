//! REINFORCE with a fixed weight on each token.

use tch::Tensor;

use super::function::{Losses, PolicyLossFn, advantages_and_ratios, built, follows_advantages};
use crate::arguments::{arguments, finite, not_negative, one_of, positive, require};
use crate::{AggregationMode, Aggregator, Columns, Need, Needs};

pub(super) fn register(registry: &mut Losses) {
    registry.register("cispo", |cispo: Cispo| {
        not_negative("clip_range_low", cispo.clip_range_low)?;
        not_negative("clip_range_high", cispo.clip_range_high)?;
        not_negative("mask_clip_range_low", cispo.mask_clip_range_low)?;
        not_negative("mask_clip_range_high", cispo.mask_clip_range_high).and(built(cispo))
    });
    registry.register("topr", |topr: Topr| finite("advantage_threshold", topr.advantage_threshold).and(built(topr)));
    registry.register("opmd", |opmd: Opmd| not_negative("tau", opmd.tau).and(built(opmd)));
    registry.register("sppo", |sppo: Sppo| positive("epsilon", sppo.epsilon).and(built(sppo)));
    registry.register("rec", |rec: Rec| {
        for (name, low) in [("epsilon_low", rec.epsilon_low), ("epsilon_low_prime", rec.epsilon_low_prime)] {
            require(name, low, low > 0.0 && low <= 1.0, "above 0 and at most 1")?;
        }
        positive("epsilon_high", rec.epsilon_high)?;
        positive("epsilon_high_prime", rec.epsilon_high_prime)?;
        positive("temp", rec.temp)?;
        not_negative("regularizer_coef", rec.regularizer_coef)?;
        let is_used = rec.regularizer != "none" || rec.regularizer_coef == 0.0;
        require("regularizer_coef", rec.regularizer_coef, is_used, "0 while there is no `regularizer`")?;
        one_of("clip_mode", &rec.clip_mode, &["none", "two-side", "one-side", "gspo-one-side", "ring"])?;
        one_of("weight", &rec.weight, &["none", "importance_sampling", "gspo_importance_sampling", "advantage"])?;
        one_of("regularizer", &rec.regularizer, &["none", "forward-kl", "k2"]).and(built(rec))
    });
}

fn fixed_ratio(columns: &Columns) -> Tensor {
    columns.log_ratio().detach().exp()
}

fn reinforce(columns: &Columns) -> Tensor {
    -&columns.advantages * &columns.logprobs
}

fn is_within(ratio: &Tensor, low: f64, high: f64) -> Tensor {
    ratio.ge(low).logical_and(&ratio.le(high))
}

arguments! {
    struct Cispo {
        clip_range_low: f64 = 1.0,
        clip_range_high: f64 = 0.28,
        enable_mask_clip: bool = false,
        mask_clip_range_low: f64 = 1.0,
        mask_clip_range_high: f64 = 0.28,
    }
}

impl PolicyLossFn for Cispo {
    follows_advantages!();

    fn loss(&self, columns: &Columns, batch: &mut Aggregator<'_>) -> Tensor {
        let ratio = fixed_ratio(columns);
        let advantages = &columns.advantages;
        let has_risen = advantages.gt(0).logical_and(&ratio.gt(1.0 + self.mask_clip_range_high));
        let has_fallen = advantages.lt(0).logical_and(&ratio.lt(1.0 - self.mask_clip_range_low));
        let is_kept =
            if self.enable_mask_clip { has_risen.logical_or(&has_fallen).logical_not() } else { has_risen.ones_like() };
        batch.log_mean("ppo_kl", &-columns.log_ratio());
        batch.log_mean("unmasked_frac", &is_kept);
        let weights = ratio.clamp(1.0 - self.clip_range_low, 1.0 + self.clip_range_high) * is_kept;
        batch.aggregate_as("cispo_loss", &(reinforce(columns) * weights))
    }
}

arguments! {
    struct Topr {
        advantage_threshold: f64 = 0.0,
    }
}

impl PolicyLossFn for Topr {
    follows_advantages!();

    fn loss(&self, columns: &Columns, batch: &mut Aggregator<'_>) -> Tensor {
        let ratio = fixed_ratio(columns);
        let weights = ratio.clamp_max(1).masked_fill(&columns.advantages.gt(self.advantage_threshold), 1);
        batch.log_mean("avg_alpha", &weights);
        batch.log_mean("avg_ratio", &ratio);
        batch.aggregate_as("topr_loss", &(reinforce(columns) * weights))
    }
}

arguments! {
    struct Opmd {
        tau: f64 = 1.0,
    }
}

impl PolicyLossFn for Opmd {
    fn needs(&self) -> Needs {
        [Need::Advantages].into()
    }

    fn ignores_zero_advantages(&self) -> bool {
        true
    }

    fn loss(&self, columns: &Columns, batch: &mut Aggregator<'_>) -> Tensor {
        batch.aggregate_as("opmd_loss", &(reinforce(columns) / (1.0 + self.tau)))
    }
}

arguments! {
    struct Sppo {
        epsilon: f64 = 0.3,
    }
}

impl PolicyLossFn for Sppo {
    follows_advantages!();

    fn loss(&self, columns: &Columns, batch: &mut Aggregator<'_>) -> Tensor {
        let is_kept = is_within(&fixed_ratio(columns), 1.0 / (1.0 + self.epsilon), 1.0 + self.epsilon);
        batch.log_mean("pg_clipfrac", &is_kept.logical_not());
        batch.aggregate_as("pg_loss", &(-&columns.advantages * columns.log_ratio() * is_kept))
    }
}

arguments! {
    struct Rec {
        epsilon_low: f64 = 0.2,
        epsilon_high: f64 = 0.2,
        epsilon_low_prime: f64 = 0.6,
        epsilon_high_prime: f64 = 2.0,
        clip_mode: String = "none".into(),
        weight: String = "none".into(),
        regularizer: String = "none".into(),
        regularizer_coef: f64 = 0.0,
        temp: f64 = 1.0,
    }
}

impl PolicyLossFn for Rec {
    fn needs(&self) -> Needs {
        advantages_and_ratios()
    }

    fn ignores_zero_advantages(&self) -> bool {
        self.regularizer == "none" || self.regularizer_coef == 0.0
    }

    fn default_mode(&self) -> AggregationMode {
        if self.clip_mode == "gspo-one-side" { AggregationMode::SeqMeanTokenMean } else { AggregationMode::TokenMean }
    }

    fn loss(&self, columns: &Columns, batch: &mut Aggregator<'_>) -> Tensor {
        let advantages = &columns.advantages;
        let ratio = fixed_ratio(columns);
        let of_sequence = batch.row_means(&columns.log_ratio().detach()).exp();
        let low = 1.0 - self.epsilon_low;
        let high = 1.0 + self.epsilon_high;
        let may_move = |ratio: &Tensor, up_to: f64, down_to: f64| {
            advantages.ge(0).logical_and(&ratio.le(up_to)).logical_or(&advantages.le(0).logical_and(&ratio.ge(down_to)))
        };
        let is_kept = match self.clip_mode.as_str() {
            "two-side" => is_within(&ratio, low, high),
            "one-side" => may_move(&ratio, high, low),
            "gspo-one-side" => may_move(&of_sequence, high, low),
            "ring" => is_within(&ratio, low, high).logical_or(&may_move(
                &ratio,
                1.0 - self.epsilon_low_prime,
                1.0 + self.epsilon_high_prime,
            )),
            _ => columns.mask.ones_like(),
        };
        batch.log_mean("pg_clipfrac", &is_kept.logical_not());
        let weights = match self.weight.as_str() {
            "importance_sampling" => ratio,
            "gspo_importance_sampling" => of_sequence,
            "advantage" => (advantages / self.temp).exp(),
            _ => ratio.ones_like(),
        };
        let regularizer = match self.regularizer.as_str() {
            "forward-kl" => -&columns.logprobs,
            "k2" => columns.log_ratio().square(),
            _ => advantages.zeros_like(),
        };
        batch.aggregate_as("pg_loss", &(reinforce(columns) * weights * is_kept + regularizer * self.regularizer_coef))
    }
}
