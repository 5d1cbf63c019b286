//! The reward functions that every config can name.

use anyhow::Result;
use regex::Regex;
use serde::{Deserialize, Serialize};
use tidepool_config::{NoArgs, Registry, input_error, setting_error};

use super::number::{Number, numbers_in};
use super::{Attempt, Mark, RewardFunction, final_answer, http, python};
use crate::Example;
use crate::quote::{quote, shorten_message};

/// A registry that holds them all.
pub fn builtin_rewards() -> Registry<Box<dyn RewardFunction>> {
    let mut registry = Registry::<Box<dyn RewardFunction>>::new("reward");
    registry.register("last_number", |_: NoArgs| Ok(Box::new(LastNumber)));
    registry.register("exact_match", |_: NoArgs| Ok(Box::new(ExactMatch)));
    registry.register("regex", |args: RegexArgs| Ok(Box::new(Matches::new(&args.pattern)?)));
    registry.register("math", super::math_verify::build);
    registry.register("length", |_: NoArgs| Ok(Box::new(Length)));
    registry.register("boxed", |_: NoArgs| Ok(Box::new(final_answer::BOXED)));
    registry.register("hash_answer", |_: NoArgs| Ok(Box::new(final_answer::AFTER_HASHES)));
    registry.register("python", python::build);
    registry.register("http", http::build);
    registry
}

/// 1 if the completion's last number equals the answer.
struct LastNumber;

impl LastNumber {
    /// The answer's one number. With several, taking the last would mark `1/4` right where the answer is `3/4`.
    fn expected(answer: &str) -> Result<Number> {
        let answer = answer.rsplit_once("####").map_or(answer, |(_, last_part)| last_part).trim();
        let mut numbers = numbers_in(answer);
        let problem = match (numbers.next(), numbers.next()) {
            (Some(number), None) => return Ok(number),
            (Some(_), Some(_)) => "has several numbers; end it with `#### n` to say which counts",
            (None, _) => "has no number; correct it",
        };
        Err(input_error!("the answer {} {problem}, or use `exact_match` in place of `last_number`", quote(answer)))
    }
}

impl RewardFunction for LastNumber {
    fn score(&self, attempts: &[Attempt]) -> Result<Vec<Mark>> {
        let score = |attempt: &Attempt| {
            let expected =
                attempt.example.answers.iter().map(|answer| Self::expected(answer)).collect::<Result<Vec<_>>>()?;
            Ok(f64::from(numbers_in(attempt.text).last().is_some_and(|last| expected.contains(&last))).into())
        };
        attempts.iter().map(score).collect()
    }

    fn needs_answer(&self) -> bool {
        true
    }

    fn check(&self, example: &Example) -> Result<()> {
        example.answers.iter().try_for_each(|answer| Self::expected(answer).map(drop))
    }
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
pub(super) struct RegexArgs {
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
