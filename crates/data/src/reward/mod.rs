//! Scores completions with a weighted sum of reward functions.

mod builtin;
mod number;

use std::fmt;

use anyhow::{Context, Result, ensure};
use tidepool_config::{Registry, Reward};

pub use self::builtin::builtin_rewards;
use crate::{Dataset, Example};

/// A completion to score.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Attempt<'a> {
    /// The row whose prompt was completed.
    pub example: &'a Example,
    /// The completion, without special tokens.
    pub text: &'a str,
    /// The completion as it was sampled.
    pub completion_ids: &'a [u32],
}

impl<'a> Attempt<'a> {
    /// An attempt at `example`.
    pub fn new(example: &'a Example, text: &'a str, completion_ids: &'a [u32]) -> Self {
        Self { example, text, completion_ids }
    }
}

/// One way to score completions. To offer it to configs, add it to the registry from [`builtin_rewards`].
pub trait RewardFunction: Send + Sync {
    /// One score for each attempt, in order. `None` leaves that attempt unscored, and an error stops the run.
    fn score(&self, attempts: &[Attempt]) -> Result<Vec<Option<f64>>>;

    /// Whether every row must have an answer.
    fn needs_answer(&self) -> bool {
        false
    }

    /// Refuses, before the run starts, a row that could never be scored. The caller adds the row's place to the error.
    fn check(&self, _example: &Example) -> Result<()> {
        Ok(())
    }
}

/// What one attempt earned.
#[derive(Debug, Clone, PartialEq)]
pub struct Score {
    /// The weighted sum, or `None` if any part is.
    pub total: Option<f64>,
    /// Each reward's unweighted score, in the order of [`Rewards::names`]; `None` if it was missing or not finite.
    pub parts: Vec<Option<f64>>,
}

/// The rewards of a run.
pub struct Rewards {
    names: Vec<String>,
    weights: Vec<f64>,
    functions: Vec<Box<dyn RewardFunction>>,
}

impl Rewards {
    /// Builds the config's `rewards`, and fills in the defaults of their arguments.
    pub fn build(registry: &Registry<Box<dyn RewardFunction>>, rewards: &mut [Reward]) -> Result<Self> {
        let mut built = Self { names: Vec::new(), weights: Vec::new(), functions: Vec::new() };
        for (index, reward) in rewards.iter_mut().enumerate() {
            let (function, part) = registry.build(&reward.part(), &format!("rewards[{index}]"))?;
            reward.args = part.args;
            built.names.push(unused_name(&reward.name, &built.names));
            built.weights.push(reward.weight);
            built.functions.push(function);
        }
        Ok(built)
    }

    /// Fails if a row of `dataset` lacks what a reward needs.
    pub fn check(&self, dataset: &Dataset) -> Result<()> {
        for (name, function) in self.names.iter().zip(&self.functions) {
            if function.needs_answer() {
                dataset.require_answers(name)?;
            }
            for example in dataset.iter() {
                function.check(example).with_context(|| example.origin.clone())?;
            }
        }
        Ok(())
    }

    /// Each reward's label in the metrics. A repeated name gets `_2`, `_3` and so on.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// One score for each attempt, in order.
    pub fn score(&self, attempts: &[Attempt]) -> Result<Vec<Score>> {
        let mut parts_by_attempt = vec![Vec::new(); attempts.len()];
        for (name, function) in self.names.iter().zip(&self.functions) {
            let scores = function.score(attempts).with_context(|| format!("the reward `{name}` failed"))?;
            ensure!(
                scores.len() == attempts.len(),
                "the reward `{name}` gave {} scores for {} completions; it must give one for each",
                scores.len(),
                attempts.len()
            );
            for (parts, score) in parts_by_attempt.iter_mut().zip(scores) {
                parts.push(score.filter(|score| score.is_finite()));
            }
        }
        Ok(parts_by_attempt.into_iter().map(|parts| Score { total: self.total(&parts), parts }).collect())
    }

    fn total(&self, parts: &[Option<f64>]) -> Option<f64> {
        let total = parts.iter().zip(&self.weights).try_fold(0.0, |sum, (&part, weight)| Some(sum + part? * weight))?;
        total.is_finite().then_some(total)
    }
}

impl fmt::Debug for Rewards {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_map().entries(self.names.iter().zip(&self.weights)).finish()
    }
}

fn unused_name(name: &str, used: &[String]) -> String {
    let mut candidates = std::iter::once(name.to_owned()).chain((2..).map(|number| format!("{name}_{number}")));
    candidates.find(|candidate| !used.contains(candidate)).expect("the candidates never run out")
}

#[cfg(test)]
mod tests {
    use tidepool_config::{Args, NoArgs};

    use super::*;
    use crate::Prompt;
    use crate::testing::{assert_mentions, dataset, refusal};

    struct Fixed;

    impl RewardFunction for Fixed {
        fn score(&self, _: &[Attempt]) -> Result<Vec<Option<f64>>> {
            Ok(vec![Some(1.0), None, Some(f64::INFINITY), Some(f64::NAN)])
        }
    }

    fn build(rewards: &mut [Reward]) -> Result<Rewards> {
        let mut registry = builtin_rewards();
        registry.register("fixed", |_: NoArgs| Ok(Box::new(Fixed)));
        Rewards::build(&registry, rewards)
    }

    fn regex(pattern: &str) -> Reward {
        let mut reward = Reward::named("regex");
        reward.args = Args::of(&builtin::RegexArgs { pattern: pattern.into() });
        reward
    }

    /// Scores `count` copies of a completion of three tokens.
    fn score(rewards: &mut [Reward], answer: &str, text: &str, count: usize) -> Result<Vec<Score>> {
        let example = Example::new(Prompt::Text("a".into()), Some(answer.into()), "test");
        build(rewards)?.score(&vec![Attempt::new(&example, text, &[5, 6, 7]); count])
    }

    #[test]
    fn sums_weighted_parts_under_distinct_names() {
        let mut length = Reward::named("length");
        length.weight = -0.25;
        let mut rewards = [Reward::named("exact_match"), length, regex(r"\d"), regex("^x"), regex("2")];
        assert_eq!(build(&mut rewards).unwrap().names(), ["exact_match", "length", "regex", "regex_2", "regex_3"]);
        let parts = [1.0, 3.0, 1.0, 0.0, 1.0].map(Some).to_vec();
        assert_eq!(score(&mut rewards, "12 ", " 12\n", 1).unwrap(), [Score { total: Some(2.25), parts }]);
        assert_eq!(score(&mut rewards, "12", "12.", 1).unwrap()[0].parts[0], Some(0.0));
    }

    #[test]
    fn last_number_compares_with_the_final_answer() {
        for (answer, text, expected) in [
            ("7", "3 + 4 = 7.0.", 1.0),
            ("7", "7, or maybe 8", 0.0),
            ("7", "seven", 0.0),
            ("2 * 500 = 1000\n#### 1,000", "It costs $1000", 1.0),
            ("2 * 500\n#### 1,000", "500", 0.0),
            ("$18", "18 dollars", 1.0),
        ] {
            let scores = score(&mut [Reward::named("last_number")], answer, text, 1).unwrap();
            assert_eq!(scores[0].total, Some(expected), "{answer:?} and {text:?}");
        }
    }

    #[test]
    fn a_missing_or_infinite_part_leaves_the_attempt_unscored() {
        let mut rewards = [Reward::named("fixed"), Reward::named("length")];
        let scores = score(&mut rewards, "", "", 4).unwrap();
        assert_eq!(scores.iter().map(|score| score.total).collect::<Vec<_>>(), [Some(4.0), None, None, None]);
        assert_eq!(scores[2].parts, [None, Some(3.0)]);
        let wrong_length = score(&mut rewards, "", "", 5).unwrap_err().to_string();
        assert_mentions(&wrong_length, &["`fixed`", "4 scores for 5"]);
    }

    #[test]
    fn mistakes_are_found_before_anything_is_scored() {
        assert_mentions(&refusal(build(&mut [regex("a"), regex("(")])), &["rewards[1].args.pattern", "unclosed group"]);
        let check = |name, row| build(&mut [Reward::named(name)]).unwrap().check(&dataset(row).unwrap());
        check("length", r#"{"prompt": "a"}"#).unwrap();
        assert_mentions(&refusal(check("exact_match", r#"{"prompt": "a"}"#)), &["needs an answer"]);
        let no_number = refusal(check("last_number", r#"{"prompt": "a", "answer": "five"}"#));
        assert_mentions(&no_number, &["rows.jsonl:1", "`five` has no number"]);
        let fraction = refusal(check("last_number", r#"{"prompt": "a", "answer": "3/4"}"#));
        assert_mentions(&fraction, &["several numbers", "####"]);
    }
}
