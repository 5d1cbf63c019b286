//! Scores completions with a weighted sum of reward functions.

use std::fmt;

use anyhow::{Context, Result, ensure};
use tidepool_config::{Registry, Reward, input_error, setting_error, unknown_name};
use tidepool_dataset::{Dataset, Example};
use tidepool_quote::{quote, shorten};

use crate::function::{Attempt, Mark, RewardFunction};
use crate::labels;
use crate::score::Score;

/// The rewards of a run.
pub struct Rewards {
    names: Vec<String>,
    terms: Vec<(Reward, Box<dyn RewardFunction>)>,
}

impl Rewards {
    /// Builds the config's `rewards`, and fills in their default arguments and labels. None of their code runs yet.
    pub fn build(registry: &Registry<Box<dyn RewardFunction>>, rewards: &mut [Reward]) -> Result<Self> {
        let mut functions: Vec<Box<dyn RewardFunction>> = Vec::new();
        for (index, reward) in rewards.iter_mut().enumerate() {
            let (mut function, part) = registry.build(&reward.part(), &format!("rewards[{index}]"))?;
            reward.args = part.args;
            functions.iter().for_each(|earlier| function.share_with(&**earlier));
            functions.push(function);
        }
        let names = labels::settle(rewards, functions.iter().map(|function| function.default_label()).collect());
        Ok(Self { names, terms: rewards.iter().cloned().zip(functions).collect() })
    }

    /// Starts each reward, and fails if a row of `datasets` lacks what one needs.
    pub fn start(&self, datasets: &[&Dataset]) -> Result<()> {
        let sources = Vec::from_iter(datasets.iter().flat_map(|dataset| dataset.sources()));
        for (index, (reward, function)) in self.terms.iter().enumerate() {
            if let Some(unknown) = reward.sources.iter().find(|source| !sources.contains(&source.as_str())) {
                let known = Vec::from_iter(sources.iter().take(30).map(|source| shorten(source)));
                let problem = unknown_name("source", unknown, &Vec::from_iter(known.iter().map(String::as_str)));
                return Err(setting_error!(format!("rewards[{index}].sources"), "{problem}"));
            }
            for dataset in datasets {
                let rows = (0..dataset.len()).filter(|&row| self.scores_source(index, dataset.source_of(row)));
                function
                    .start_on_rows(&mut rows.map(|row| dataset.get(row)))
                    .map_err(|error| setting_error!(format!("rewards[{index}]"), "{error:#}"))?;
            }
        }
        datasets.iter().try_for_each(|dataset| self.check_rows(dataset))
    }

    /// Reads each row once, for all the rewards that score it.
    fn check_rows(&self, dataset: &Dataset) -> Result<()> {
        for row in (0..dataset.len()).filter(|&row| self.any_scores_source(dataset.source_of(row))) {
            let example = dataset.get(row)?;
            for index in (0..self.terms.len()).filter(|&index| self.applies(index, &example)) {
                let (_, function) = &self.terms[index];
                if function.needs_answer() && example.answers.is_empty() {
                    return Err(dataset.lacks_answer(row, &self.names[index]));
                }
                function.check(&example).with_context(|| example.origin.clone())?;
            }
        }
        Ok(())
    }

    /// Fails if some row of `dataset` has no reward.
    pub fn require_coverage(&self, dataset: &Dataset) -> Result<()> {
        let is_left_out = |&row: &usize| !self.terms.is_empty() && !self.any_scores_source(dataset.source_of(row));
        let Some(row) = (0..dataset.len()).find(is_left_out) else { return Ok(()) };
        let Example { origin, source, .. } = dataset.get(row)?;
        Err(input_error!("{origin}: no reward scores the source {}; add it to the `sources` of one", quote(&source)))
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
        self.scores_source(index, &example.source)
    }

    fn scores_source(&self, index: usize, source: &str) -> bool {
        let sources = &self.settings(index).sources;
        sources.is_empty() || sources.iter().any(|listed| listed == source)
    }

    fn any_scores_source(&self, source: &str) -> bool {
        (0..self.terms.len()).any(|index| self.scores_source(index, source))
    }

    /// How many groups are worth scoring at once.
    pub fn concurrency(&self) -> usize {
        self.terms.iter().map(|(_, function)| function.concurrency()).fold(1, usize::max)
    }

    /// The index and the checksum of each reward that has code of the user's.
    pub fn checksums(&self) -> impl Iterator<Item = (usize, String)> {
        self.terms.iter().enumerate().filter_map(|(index, (_, function))| Some((index, function.checksum()?)))
    }

    /// One score for each attempt at one prompt. A failure scores no better than any other of them.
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
            for (score, Mark { value, failure, is_outage, extras }) in scores.iter_mut().zip(marks) {
                let not_finite = value.filter(|value| !value.is_finite()).map(|value| format!("it gave {value}"));
                match failure.or(not_finite) {
                    None => score.add_part(value, reward.weight),
                    Some(reason) if is_outage => {
                        score.add_unknown_part();
                        score.outages.push((index, reason));
                    }
                    Some(reason) => {
                        score.add_failed_part(None, reward.weight);
                        score.failures.push((index, reason));
                    }
                }
                score.extras.extend(extras.into_iter().map(|(key, value)| (format!("{name}/{key}"), value)));
            }
        }
        Score::rank_failures_last(&mut scores);
        Ok(scores)
    }
}

impl fmt::Debug for Rewards {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_list().entries(&self.names).finish()
    }
}

#[cfg(test)]
mod tests {
    use tidepool_config::{Args, Config, NoArgs, Source};
    use tidepool_testing::{assert_mentions, folder, refusal};
    use tidepool_tokenizer::Prompt;

    use super::*;
    use crate::builtin::{self, builtin_rewards};
    use crate::testing::{dataset, open};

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
        let right = score(&mut rewards, "12 ", " 12\n", 1).unwrap().remove(0);
        assert_eq!((right.parts, right.total), (parts, Some(2.25)));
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
    fn a_missing_part_leaves_the_others_and_an_infinite_one_is_a_failure() {
        let mut rewards = [Reward::named("fixed"), Reward::named("length")];
        let scores = score(&mut rewards, "", "", 4).unwrap();
        assert_eq!(scores.iter().map(|score| score.total).collect::<Vec<_>>(), [4.0, 3.0, 3.0, 3.0].map(Some));
        assert_eq!([scores[1].parts[0], scores[2].parts[0]], [None, Some(0.0)]);
        assert_eq!(Vec::from_iter(scores.iter().map(|score| score.failures.len())), [0, 0, 1, 1]);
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
            ("So 2 * 500.\n#### 1000", r"\dfrac{2000}{2}", 1.0),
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
                ("boxed", format!(r"\boxed{{7}} is wrong. It is \boxed{{{written}}} 9")),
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
        let parts =
            |row| rewards.score_group(&[Attempt::new(&rows.get(row).unwrap(), "4", &[1, 2])]).unwrap().remove(0).parts;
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
        let several = refusal(check("last_number", r#"{"prompt": "a", "answer": "3 or 4"}"#));
        assert_mentions(&several, &["several numbers", "####"]);
    }

    #[test]
    fn a_python_reward_gets_bytes_and_floats() {
        let code = r#"
from math import inf, isnan
def compute_score(solution_str, ground_truth, extra_info):
    assert extra_info["image"] == b"\x89PNG" and extra_info["bounds"] == [0.5, inf]
    assert extra_info["stated"] == {"NaN": [inf, 'a " NaN']}
    return 2 if isnan(ground_truth) else ground_truth == -inf
"#;
        let folder = folder(&[("reward.py", code)]);
        let config =
            r#"(policy: (model: "a/b"), data: (train: ["a"]), rewards: [(name: "python", args: (file: "FILE"))])"#;
        let config = config.replace("FILE", folder.path().join("reward.py").to_str().unwrap());
        let mut run = Config::from_text("run.ron", &config, folder.path(), &[]).unwrap().run;
        let rewards = Rewards::build(&builtin_rewards(), &mut run.rewards).unwrap();
        let mut source =
            Source::from(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/data/beyond_json.parquet"));
        source.take = Some(2);
        let examples = open(source).unwrap();
        rewards.start(&[&examples]).unwrap();
        let score =
            |example: Result<_>| rewards.score_group(&[Attempt::new(&example.unwrap(), "", &[])]).unwrap()[0].total;
        assert_eq!(Vec::from_iter(examples.iter().map(score)), [Some(1.0), Some(2.0)]);
    }
}
