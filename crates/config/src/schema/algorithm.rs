//! What a run optimises. The `algorithm` crate knows the names and their arguments.

use serde::{Deserialize, Serialize};

use crate::Part;

/// A preset and the parts that replace its own. `None` keeps the preset's choice.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Algorithm {
    /// The name of the preset, such as `grpo`.
    pub name: String,
    /// Maps rewards onto another range.
    pub reward_scaling: Option<Part>,
    /// Lowers the rewards of long completions.
    pub reward_shaping: Option<Part>,
    /// Chooses what enters the experience buffer.
    pub group_filter: Option<Part>,
    /// Chooses what a step takes from it.
    pub sample_strategy: Option<Part>,
    /// Subtracts the divergence from the reference from each token's reward.
    pub kl_penalty: Option<Part>,
    /// Turns rewards into advantages.
    pub advantage: Option<Part>,
    /// The policy-gradient term.
    pub policy_loss: Option<Part>,
    /// Weights that term by how far the trainer is from the sampler.
    pub importance_sampling: Option<Part>,
    /// The term that keeps the policy near the reference.
    pub kl_loss: Option<Part>,
    /// The entropy term.
    pub entropy_loss: Option<Part>,
    /// How the losses of tokens become one number.
    pub loss_agg_mode: Option<String>,
    /// Whose denominators that uses.
    pub loss_agg_convention: Option<Convention>,
    /// The constant of the mode `seq-mean-token-sum-norm`. `None` is `rollout.max_new_tokens`.
    pub loss_scale_factor: Option<f64>,
    /// Where the log-probabilities that a ratio starts from come from. `None` is settled at start-up.
    pub old_logprobs: Option<OldLogprobs>,
    /// Whether completions that were cut off are left out of the loss.
    pub overlong_filtering: Option<bool>,
    /// Leaves out completions on which sampler and trainer differ by more than this factor.
    pub seq_logprob_error_threshold: Option<f64>,
}

impl Default for Algorithm {
    fn default() -> Self {
        Self {
            name: "grpo".into(),
            reward_scaling: None,
            reward_shaping: None,
            group_filter: None,
            sample_strategy: None,
            kl_penalty: None,
            advantage: None,
            policy_loss: None,
            importance_sampling: None,
            kl_loss: None,
            entropy_loss: None,
            loss_agg_mode: None,
            loss_agg_convention: None,
            loss_scale_factor: None,
            old_logprobs: None,
            overlong_filtering: None,
            seq_logprob_error_threshold: None,
        }
    }
}

impl Algorithm {
    /// Each part's setting and choice, in the order in which a batch meets them.
    pub fn parts(&self) -> [(&'static str, Option<&Part>); 10] {
        [
            ("reward_scaling", self.reward_scaling.as_ref()),
            ("reward_shaping", self.reward_shaping.as_ref()),
            ("group_filter", self.group_filter.as_ref()),
            ("sample_strategy", self.sample_strategy.as_ref()),
            ("kl_penalty", self.kl_penalty.as_ref()),
            ("advantage", self.advantage.as_ref()),
            ("policy_loss", self.policy_loss.as_ref()),
            ("importance_sampling", self.importance_sampling.as_ref()),
            ("kl_loss", self.kl_loss.as_ref()),
            ("entropy_loss", self.entropy_loss.as_ref()),
        ]
    }

    /// The parts that are set and may be the user's own code, each with the path of its setting.
    pub(crate) fn programmable_parts_mut(&mut self) -> impl Iterator<Item = (&'static str, &mut Part)> {
        let parts = [("algorithm.advantage", &mut self.advantage), ("algorithm.policy_loss", &mut self.policy_loss)];
        parts.into_iter().filter_map(|(setting, part)| Some((setting, part.as_mut()?)))
    }

    /// The choices that [`parts`](Self::parts) lists, for changing them.
    pub fn parts_mut(&mut self) -> [&mut Option<Part>; 10] {
        [
            &mut self.reward_scaling,
            &mut self.reward_shaping,
            &mut self.group_filter,
            &mut self.sample_strategy,
            &mut self.kl_penalty,
            &mut self.advantage,
            &mut self.policy_loss,
            &mut self.importance_sampling,
            &mut self.kl_loss,
            &mut self.entropy_loss,
        ]
    }
}

/// Whose denominators the aggregation modes use.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Convention {
    /// Every sequence counts, and the last mode does not divide by their number.
    #[default]
    Trinity,
    /// Only sequences with a trained token count, and the last mode divides by their number too.
    Verl,
}

/// Whose log-probabilities a ratio starts from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum OldLogprobs {
    /// The trainer's, under the weights that the step began with.
    Trainer,
    /// The sampler's, which costs no pass and accounts for stale completions.
    Sampler,
}

/// What an algorithm's training data is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Schema {
    /// Prompts, which the policy completes.
    Rollouts,
    /// Prompts with responses to imitate.
    Demonstrations,
    /// Plain text.
    Text,
    /// Prompts with a chosen and a rejected response.
    Preferences,
    /// Rows for an agent, which writes its own prompts.
    Tasks,
}

impl Schema {
    /// Whether the policy generates the responses, as opposed to the rows giving them.
    pub fn is_generated(self) -> bool {
        matches!(self, Self::Rollouts | Self::Tasks)
    }
}
