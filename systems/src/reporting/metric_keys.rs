//! The keys of the metrics that one plugin logs and another reads.

pub(crate) const REWARD: &str = "train/reward";
pub(crate) const HELD_OUT_REWARD: &str = "eval/reward";
pub(crate) const LOSS: &str = "train/loss";
pub(crate) const GRAD_NORM: &str = "train/grad_norm";
pub(crate) const SKIPPED_UPDATES: &str = "train/skipped_updates";
/// The share of completions that reach the limit on length.
pub(crate) const CUT_OFF: &str = "train/truncated_fraction";
/// The share of groups whose rewards are all equal.
pub(crate) const WITHOUT_SIGNAL: &str = "train/zero_variance_fraction";
pub(crate) const ENTROPY: &str = "train/entropy";
/// The mean number of sampled tokens in a completion.
pub(crate) const LENGTH: &str = "train/mean_gen_tokens_per_sample";
pub(crate) const KL_LOSS: &str = "train/kl";
pub(crate) const KL_PENALTY: &str = "advantage/kl";
/// How many steps old the weights are that generated a step's samples.
pub(crate) const DRIFT: &str = "sample/model_version_drift";
pub(crate) const GENERATED_TOKENS: &str = "sample/generated_tokens";
pub(crate) const STEP_SECONDS: &str = "timing/step_s";
/// The time of the jobs that push weights to an engine.
pub(crate) const PUSH_SECONDS: &str = "timing/push_s";
