//! The reward functions that every config can name.

use anyhow::Result;
use regex::Regex;
use serde::{Deserialize, Serialize};
use tidepool_config::{NoArgs, Registry, setting_error};
use tidepool_quote::{quote, shorten_message};

use crate::last_number::LastNumber;
use crate::{Attempt, Mark, RewardFunction, final_answer, http, judge, math_verify, python};

/// A registry that holds them all.
pub fn builtin_rewards() -> Registry<Box<dyn RewardFunction>> {
    let mut registry = Registry::<Box<dyn RewardFunction>>::new("reward");
    registry.register("last_number", |_: NoArgs| Ok(Box::new(LastNumber)));
    registry.register("exact_match", |_: NoArgs| Ok(Box::new(ExactMatch)));
    registry.register("regex", |args: RegexArgs| Ok(Box::new(Matches::new(&args.pattern)?)));
    registry.register("math", math_verify::build);
    registry.register("length", |_: NoArgs| Ok(Box::new(Length)));
    registry.register("boxed", |_: NoArgs| Ok(Box::new(final_answer::BOXED)));
    registry.register("hash_answer", |_: NoArgs| Ok(Box::new(final_answer::AFTER_HASHES)));
    registry.register("python", python::build);
    registry.register("http", http::build);
    registry.register("judge", judge::build);
    registry
}

/// 1 if the completion is the answer, apart from whitespace at the ends.
struct ExactMatch;

impl RewardFunction for ExactMatch {
    fn score(&self, attempts: &[Attempt]) -> Result<Vec<Mark>> {
        let is_right =
            |attempt: &Attempt| attempt.example.answers.iter().any(|answer| answer.trim() == attempt.text.trim());
        Ok(attempts.iter().map(|attempt| f64::from(is_right(attempt)).into()).collect())
    }

    fn needs_answer(&self) -> bool {
        true
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct RegexArgs {
    pub pattern: String,
}

/// 1 if a pattern is found anywhere in the completion.
struct Matches(Regex);

impl Matches {
    fn new(pattern: &str) -> Result<Self> {
        Regex::new(pattern).map(Self).map_err(|error| {
            // The lines before the last draw the pattern with a caret under it.
            let error = error.to_string();
            let cause = shorten_message(error.lines().last().unwrap_or_default().trim_start_matches("error: "));
            setting_error!("pattern", "{} is not a valid regular expression: {cause}; correct it", quote(pattern))
        })
    }
}

impl RewardFunction for Matches {
    fn score(&self, attempts: &[Attempt]) -> Result<Vec<Mark>> {
        Ok(attempts.iter().map(|attempt| f64::from(self.0.is_match(attempt.text)).into()).collect())
    }
}

/// The number of tokens in the completion.
struct Length;

impl RewardFunction for Length {
    fn score(&self, attempts: &[Attempt]) -> Result<Vec<Mark>> {
        Ok(attempts.iter().map(|attempt| Mark::from(attempt.completion_ids.len() as f64)).collect())
    }
}
