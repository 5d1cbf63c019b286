//! Scores completions with a weighted sum of reward functions.

mod builtin;
mod final_answer;
mod function;
mod http;
mod number;
mod python;

use std::fmt;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tidepool_config::{Registry, Reward, input_error, setting_error, unknown_name};

pub use self::builtin::builtin_rewards;
pub use self::function::{Attempt, EpisodeRecord, Mark, RewardFunction};
use crate::quote::{quote, shorten};
use crate::{Dataset, Example};

/// Names that the metrics have other uses for.
const RESERVED_NAMES: [&str; 5] = ["reward", "reward_model", "environment", "source", "loss"];

/// What one attempt earned.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Score {
    /// The weighted sum, or `None` if the attempt is unscored.
    pub total: Option<f64>,
    /// Each reward's unweighted score, in the order of the config.
    pub parts: Vec<Option<f64>>,
    /// What the rewards said beside their scores, as `<reward>/<key>`.
    pub extras: Map<String, Value>,
    /// The index of each reward that failed on it, and why.
    pub failures: Vec<(usize, String)>,
    /// Whether a part is missing that the rest of its group has, so that no sum would be fair.
    is_incomplete: bool,
}

impl Score {
    /// A score with no parts.
    pub fn of(total: Option<f64>) -> Self {
        Self { total, ..Self::default() }
    }

    /// Adds a part. `is_expected` says whether the attempt is unscored without it.
    pub fn add_part(&mut self, part: Option<f64>, weight: f64, is_expected: bool) {
        let part = part.filter(|part| part.is_finite());
        let total = part.map(|part| self.total.unwrap_or(0.0) + weight * part).or(self.total);
        self.is_incomplete |= (is_expected && part.is_none()) || total.is_some_and(|total| !total.is_finite());
        self.total = total.filter(|_| !self.is_incomplete);
        self.parts.push(part);
    }
}

/// The rewards of a run.
pub struct Rewards {
    names: Vec<String>,
    terms: Vec<(Reward, Box<dyn RewardFunction>)>,
}

impl Rewards {
    /// Builds the config's `rewards`, and fills in the defaults of their arguments. None of their code runs yet.
    pub fn build(registry: &Registry<Box<dyn RewardFunction>>, rewards: &mut [Reward]) -> Result<Self> {
        let mut built = Self { names: Vec::new(), terms: Vec::new() };
        for (index, reward) in rewards.iter_mut().enumerate() {
            let (function, part) = registry.build(&reward.part(), &format!("rewards[{index}]"))?;
            reward.args = part.args;
            built.names.push(unused_name(reward.label.as_ref().unwrap_or(&reward.name), &built.names));
            built.terms.push((reward.clone(), function));
        }
        Ok(built)
    }

    /// Starts each reward, and fails if a row of `datasets` lacks what one needs.
    pub fn start(&self, datasets: &[&Dataset]) -> Result<()> {
        let sources = Vec::from_iter(datasets.iter().flat_map(|dataset| dataset.sources()));
        for (index, (name, (reward, function))) in self.names.iter().zip(&self.terms).enumerate() {
            if let Some(unknown) = reward.sources.iter().find(|source| !sources.contains(&source.as_str())) {
                let known = Vec::from_iter(sources.iter().take(30).map(|source| shorten(source)));
                let problem = unknown_name("source", unknown, &Vec::from_iter(known.iter().map(String::as_str)));
                return Err(setting_error!(format!("rewards[{index}].sources"), "{problem}"));
            }
            for dataset in datasets {
                let mut rows =
                    dataset.iter().enumerate().filter(|(_, example)| self.applies(index, example)).peekable();
                if let Some((_, first)) = rows.peek() {
                    function.start(first).map_err(|error| setting_error!(format!("rewards[{index}]"), "{error:#}"))?;
                }
                for (row, example) in rows {
                    if function.needs_answer() && example.answers.is_empty() {
                        return Err(dataset.lacks_answer(row, name));
                    }
                    function.check(example).with_context(|| example.origin.clone())?;
                }
            }
        }
        Ok(())
    }

    /// Fails if some row of `dataset` has no reward.
    pub fn require_coverage(&self, dataset: &Dataset) -> Result<()> {
        let is_left_out = |example: &&Example| {
            !self.terms.is_empty() && !(0..self.terms.len()).any(|index| self.applies(index, example))
        };
        dataset.iter().find(is_left_out).map_or(Ok(()), |Example { origin, source, .. }| {
            Err(input_error!("{origin}: no reward scores the source {}; add it to the `sources` of one", quote(source)))
        })
    }

    /// Each reward's label in the metrics. A repeated name gets `_2`, `_3` and so on.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// The settings of reward `index`.
    pub fn settings(&self, index: usize) -> &Reward {
        &self.terms[index].0
    }

    /// Whether reward `index` scores the completions of `example`.
    pub fn applies(&self, index: usize, example: &Example) -> bool {
        let sources = &self.settings(index).sources;
        sources.is_empty() || sources.iter().any(|source| **source == *example.source)
    }

    /// How many groups are worth scoring at once.
    pub fn concurrency(&self) -> usize {
        self.terms.iter().map(|(_, function)| function.concurrency()).fold(1, usize::max)
    }

    /// The index and the checksum of each reward that has code of the user's.
    pub fn checksums(&self) -> impl Iterator<Item = (usize, String)> {
        self.terms.iter().enumerate().filter_map(|(index, (_, function))| Some((index, function.checksum()?)))
    }

    /// One score for each attempt at one prompt. A reward that gives none of them a score is left out of their sums.
    pub fn score_group(&self, attempts: &[Attempt]) -> Result<Vec<Score>> {
        let mut scores = vec![Score::default(); attempts.len()];
        for (index, (name, (reward, function))) in self.names.iter().zip(&self.terms).enumerate() {
            let marks = match attempts.first() {
                Some(first) if self.applies(index, first.example) => {
                    function.score(attempts).with_context(|| format!("the reward `{name}` failed"))?
                }
                _ => vec![Mark::default(); attempts.len()],
            };
            ensure!(
                marks.len() == attempts.len(),
                "the reward `{name}` gave {} scores for {} completions; it must give one for each",
                marks.len(),
                attempts.len()
            );
            let is_expected = marks.iter().any(|mark| mark.value.is_some() || mark.failure.is_some());
            for (score, Mark { value, failure, extras }) in scores.iter_mut().zip(marks) {
                let failure =
                    failure.or(value.filter(|value| !value.is_finite()).map(|value| format!("it gave {value}")));
                score.add_part(value.filter(|_| failure.is_none()), reward.weight, is_expected);
                score.failures.extend(failure.map(|reason| (index, reason)));
                score.extras.extend(extras.into_iter().map(|(key, value)| (format!("{name}/{key}"), value)));
            }
        }
        Ok(scores)
    }
}

impl fmt::Debug for Rewards {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_list().entries(&self.names).finish()
    }
}

fn unused_name(name: &str, used: &[String]) -> String {
    let mut candidates = std::iter::once(name.to_owned()).chain((2..).map(|number| format!("{name}_{number}")));
    candidates
        .find(|one| !used.contains(one) && !RESERVED_NAMES.contains(&&**one))
        .expect("the candidates never run out")
}

#[cfg(test)]
mod tests {
    use tidepool_config::{Args, NoArgs};

    use super::*;
    use crate::Prompt;
    use crate::testing::{assert_mentions, dataset, refusal};

    struct Fixed(Vec<Option<f64>>);

    impl RewardFunction for Fixed {
        fn score(&self, _: &[Attempt]) -> Result<Vec<Mark>> {
            Ok(self.0.iter().copied().map(Mark::from).collect())
        }
    }

    fn build(rewards: &mut [Reward]) -> Result<Rewards> {
        let mut registry = builtin_rewards();
        registry.register("fixed", |_: NoArgs| {
            Ok(Box::new(Fixed(vec![Some(1.0), None, Some(f64::INFINITY), Some(f64::NAN)])))
        });
        registry.register("silent", |_: NoArgs| Ok(Box::new(Fixed(vec![None; 4]))));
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
        build(rewards)?.score_group(&vec![Attempt::new(&example, text, &[5, 6, 7]); count])
    }

    #[test]
    fn sums_weighted_parts_under_distinct_names() {
        let mut length = Reward::named("length");
        length.weight = -0.25;
        let mut rewards = [Reward::named("exact_match"), length, regex(r"\d"), regex("^x"), regex("2")];
        assert_eq!(build(&mut rewards).unwrap().names(), ["exact_match", "length", "regex", "regex_2", "regex_3"]);
        let parts = [1.0, 3.0, 1.0, 0.0, 1.0].map(Some).to_vec();
        assert_eq!(score(&mut rewards, "12 ", " 12\n", 1).unwrap(), [Score { parts, ..Score::of(Some(2.25)) }]);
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
    fn a_reward_that_scores_none_of_a_group_is_left_out() {
        assert_eq!(
            score(&mut [Reward::named("silent"), Reward::named("length")], "", "", 4).unwrap()[0].total,
            Some(3.0)
        );
        assert_eq!(score(&mut [Reward::named("silent")], "", "", 4).unwrap()[0].total, None);
    }

    #[test]
    fn final_answers_are_compared_by_value() {
        for (answer, written, expected) in [
            ("1,000", "1000.0", 1.0),
            ("1000.0", "2000/2", 1.0),
            ("So 2 * 500.\n#### 1000", r"\dfrac{2,000}{2}", 1.0),
            (r"It is \boxed{\frac12}.", "$0.5$.", 1.0),
            ("-0.25", r"-\frac{1}{4}", 1.0),
            ("18", r"\$18 \text{ dollars}", 1.0),
            (r"\left( x, 2 \right)", "(x,2)", 1.0),
            ("0.3333", "1/3", 0.0),
            ("9007199254740993", "9007199254740992", 0.0),
            ("12", "1,2", 0.0),
            ("10.5", "2 1/2", 0.0),
            ("#### Step 2\nSo \\boxed{7}", "7.0", 1.0),
            ("5", "5 or 6", 0.0),
            ("0", "0/0", 0.0),
            ("0", "", 0.0),
        ] {
            for (name, text) in [
                ("boxed", format!(r"\boxed{{7}}, no: \boxed{{{written}}} 9")),
                ("hash_answer", format!("#### 7\n#### {written}\n9")),
            ] {
                assert_eq!(
                    score(&mut [Reward::named(name)], answer, &text, 1).unwrap()[0].total,
                    Some(expected),
                    "{answer} and {text}"
                );
                assert_eq!(score(&mut [Reward::named(name)], answer, written, 1).unwrap()[0].total, Some(0.0));
            }
        }
    }

    #[test]
    fn each_source_has_its_own_rewards() {
        let rows = dataset("{\"prompt\": \"a\", \"data_source\": \"x\", \"answer\": [3, 4]}\n{\"prompt\": \"a\", \"data_source\": \"y\"}").unwrap();
        let only = |name, source: &str| {
            let mut reward = Reward::named(name);
            reward.sources = vec![source.into()];
            reward
        };
        let rewards = build(&mut [only("last_number", "x"), only("length", "y")]).unwrap();
        rewards.start(&[&rows]).and(rewards.require_coverage(&rows)).unwrap();
        let parts = |row| rewards.score_group(&[Attempt::new(rows.get(row), "4", &[1, 2])]).unwrap().remove(0).parts;
        assert_eq!([parts(0), parts(1)], [[Some(1.0), None], [None, Some(2.0)]]);
        assert_mentions(
            &refusal(build(&mut [only("length", "x")]).unwrap().require_coverage(&rows)),
            &["rows.jsonl:2", "`y`"],
        );
        assert_mentions(
            &refusal(build(&mut [only("length", "z")]).unwrap().start(&[&rows])),
            &["rewards[0].sources", "`z`"],
        );
    }

    #[test]
    fn mistakes_are_found_before_anything_is_scored() {
        assert_mentions(&refusal(build(&mut [regex("a"), regex("(")])), &["rewards[1].args.pattern", "unclosed group"]);
        let check = |name, row| build(&mut [Reward::named(name)]).unwrap().start(&[&dataset(row).unwrap()]);
        check("length", r#"{"prompt": "a"}"#).unwrap();
        assert_mentions(&refusal(check("exact_match", r#"{"prompt": "a"}"#)), &["needs an answer"]);
        let no_number = refusal(check("last_number", r#"{"prompt": "a", "answer": "five"}"#));
        assert_mentions(&no_number, &["rows.jsonl:1", "`five` has no number"]);
        let fraction = refusal(check("last_number", r#"{"prompt": "a", "answer": "3/4"}"#));
        assert_mentions(&fraction, &["several numbers", "####"]);
    }
}
