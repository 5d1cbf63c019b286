//! The checks on a run that need nothing but its settings.

mod agent;
mod data;
mod devices;
mod models;
mod optimizer;
mod partial;
mod vllm;

use crate::{Checkpoints, Eval, Rollout, Run, setting_error};

// Far above any real run, and low enough that products of them fit in 64 bits.
const MAX_STEPS: u64 = 1_000_000_000;
const MAX_SEQUENCES: u64 = 1 << 20;
const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_BYTES: usize = 256;
const MAX_NEW_TOKENS: u64 = 1 << 20;
const MAX_VOCABULARY: u64 = 1 << 24;
const MAX_BATCH_TOKENS: u64 = 1 << 30;
const MAX_EVAL_SAMPLES: u64 = 4096;
const MAX_EPOCHS: u64 = 1000;
const MAX_MINUTES: f64 = 1e9;

/// Outside this range, dividing f32 logits by a temperature loses them.
const TEMPERATURES: std::ops::RangeInclusive<f64> = 1e-6..=1e6;

impl Run {
    /// Checks that the required settings are there and that all are in range. Returns the first mistake, as a
    /// [`SettingError`](crate::SettingError).
    pub fn validate(&self) -> anyhow::Result<()> {
        require(self.steps <= MAX_STEPS, "steps", &format!("must be at most {MAX_STEPS}, not {}", self.steps))?;
        if let Some(epochs) = self.epochs {
            number("epochs", epochs, "above 0", |epochs| epochs > 0.0)?;
        }
        self.validate_models()?;
        if let Some(minutes) = self.time_limit_minutes {
            number("time_limit_minutes", minutes, "above 0 and at most 1e9", |limit| {
                limit > 0.0 && limit <= MAX_MINUTES
            })?;
        }
        self.checkpoint.validate()?;
        self.data.validate()?;
        count("data.max_prompt_tokens", self.data.max_prompt_tokens, MAX_BATCH_TOKENS)?;
        count("eval.max_prompt_tokens", self.eval.max_prompt_tokens, MAX_BATCH_TOKENS)?;
        count("train.max_skipped_updates", Some(self.train.max_skipped_updates), MAX_STEPS)?;
        self.validate_rewards()?;
        self.validate_agent()?;
        self.rollout.validate()?;
        let train = &self.train;
        count("train.prompts_per_step", train.prompts_per_step, MAX_SEQUENCES)?;
        self.validate_updates("train", Some(train.updates_per_step), Some(train.epochs))?;
        number("train.balance_loss_coef", train.balance_loss_coef, "0 or more", |weight| weight >= 0.0)?;
        micro_batch("train.", train.micro_batch_tokens, train.micro_batch_rows)?;
        micro_batch("train.score_", train.score_micro_batch_tokens, train.score_micro_batch_rows)?;
        if let Some(factor) = self.algorithm.loss_scale_factor {
            number("algorithm.loss_scale_factor", factor, "above 0", |factor| factor > 0.0)?;
        }
        if let Some(factor) = self.algorithm.seq_logprob_error_threshold {
            number("algorithm.seq_logprob_error_threshold", factor, "above 1, which is full agreement", |factor| {
                factor > 1.0
            })?;
        }
        count("train.vocabulary_slice", self.train.vocabulary_slice, MAX_VOCABULARY)?;
        self.validate_devices()?;
        require(
            self.log.event_log.0 >= 1 << 16,
            "log.event_log",
            "must be at least 64KiB; `log.inspect: false` turns it off",
        )?;
        self.eval.validate()?;
        self.validate_partial_rollouts()?;
        self.validate_vllm()
    }

    fn validate_updates(&self, section: &str, updates: Option<usize>, epochs: Option<usize>) -> anyhow::Result<()> {
        let updates = updates.unwrap_or(1);
        let prompts = self.groups_per_step();
        let source = if self.train.prompts_per_step.is_some() { "train" } else { "rollout" };
        require(
            (1..=prompts).contains(&updates),
            &format!("{section}.updates_per_step"),
            &format!(
                "must be from 1 to {source}.prompts_per_step ({prompts}), not {updates}: each update needs a group"
            ),
        )?;
        count(&format!("{section}.epochs"), epochs, MAX_EPOCHS)
    }
}

impl Checkpoints {
    fn validate(&self) -> anyhow::Result<()> {
        let is_interval = |minutes| (0.0..=MAX_MINUTES).contains(&minutes);
        number("checkpoint.every_minutes", self.every_minutes, "from 0 (never) to 1e9", is_interval)?;
        let is_named = self.resume.named().is_none_or(|path| !path.as_os_str().is_empty());
        require(is_named, "checkpoint.resume", "names no checkpoint; give one, such as `runs/1/checkpoints/step_10`")
    }
}

impl Rollout {
    fn validate(&self) -> anyhow::Result<()> {
        let prompts = self.prompts_per_step;
        let completions = self.completions_per_prompt.unwrap_or(1);
        count("rollout.prompts_per_step", Some(prompts), MAX_SEQUENCES)?;
        count("rollout.completions_per_prompt", Some(completions), MAX_SEQUENCES)?;
        require(
            prompts as u64 * completions as u64 <= MAX_SEQUENCES,
            "rollout.completions_per_prompt",
            &format!("{completions} for each of {prompts} prompts is over {MAX_SEQUENCES} in a step; lower either"),
        )?;
        count("rollout.max_new_tokens", Some(self.max_new_tokens), MAX_NEW_TOKENS)?;
        let rule = "above 0 (from 1e-6 to 1e6), so that a group's completions can differ";
        number("rollout.temperature", self.temperature, rule, |temperature| TEMPERATURES.contains(&temperature))?;
        number("rollout.top_p", self.top_p, "above 0 and at most 1", |top_p| top_p > 0.0 && top_p <= 1.0)?;
        number("rollout.min_p", self.min_p, "from 0 to 1", |min_p| (0.0..=1.0).contains(&min_p))?;
        require(self.top_k != Some(0), "rollout.top_k", "must be at least 1, not 0; for no limit write `None`")?;
        count("rollout.top_k", self.top_k, MAX_VOCABULARY)?;
        let rule = format!("must be at most {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_BYTES} bytes each");
        let is_usable = |string: &String| (1..=MAX_STOP_BYTES).contains(&string.len());
        require(self.stop.len() <= MAX_STOP_STRINGS && self.stop.iter().all(is_usable), "rollout.stop", &rule)?;
        count("rollout.decode_slots", self.decode_slots, MAX_SEQUENCES)?;
        count("rollout.kv_cache_tokens", self.kv_cache_tokens, MAX_BATCH_TOKENS)
    }
}

impl Eval {
    fn validate(&self) -> anyhow::Result<()> {
        number("eval.temperature", self.temperature, "0 (greedy) or from 1e-6 to 1e6", |temperature| {
            temperature == 0.0 || TEMPERATURES.contains(&temperature)
        })?;
        count("eval.samples", Some(self.samples), MAX_EVAL_SAMPLES)?;
        let message = "greedy completions are all the same; set `eval.temperature` above 0 too";
        require(self.samples == 1 || self.temperature > 0.0, "eval.samples", message)?;
        number("eval.pass_threshold", self.pass_threshold, "a finite number", |_| true)?;
        count("eval.max_new_tokens", self.max_new_tokens, MAX_NEW_TOKENS)
    }
}

fn micro_batch(prefix: &str, tokens: Option<usize>, rows: Option<usize>) -> anyhow::Result<()> {
    count(&format!("{prefix}micro_batch_tokens"), tokens, MAX_BATCH_TOKENS)?;
    count(&format!("{prefix}micro_batch_rows"), rows, MAX_SEQUENCES)
}

fn failure_rate(part: &str, rate: f64) -> anyhow::Result<()> {
    number(&format!("{part}.max_failure_rate"), rate, "at least 0 and below 1", |rate| (0.0..1.0).contains(&rate))
}

fn require(holds: bool, path: &str, message: &str) -> anyhow::Result<()> {
    if holds { Ok(()) } else { Err(setting_error!(path, "{message}")) }
}

fn count(path: &str, value: Option<usize>, limit: u64) -> anyhow::Result<()> {
    let Some(value) = value else { return Ok(()) };
    require((1..=limit).contains(&(value as u64)), path, &format!("must be from 1 to {limit}, not {value}"))
}

fn number(path: &str, value: f64, rule: &str, follows_rule: impl Fn(f64) -> bool) -> anyhow::Result<()> {
    // The value ends up in f32 arithmetic.
    require((value as f32).is_finite(), path, &format!("must be finite in 32 bits, not {value:?}"))?;
    require(follows_rule(value), path, &format!("must be {rule}, not {value:?}"))
}
