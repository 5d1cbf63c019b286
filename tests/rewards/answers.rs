//! The built-in rewards for maths answers, beside math-verify.

use std::collections::BTreeMap;
use std::fs;

use serde::Deserialize;
use tidepool::Library;
use tidepool::task::{Attempt, Example, Prompt};
use tidepool_config::Part;

use crate::support::*;

const SPELLINGS: &str = "data/spellings.tsv";

/// Whether the built-in `reward` gives `completion` 1. `None` if it refuses the row's `answer`.
fn verdict(library: &Library, reward: &str, answer: &str, completion: &str) -> Option<bool> {
    let (function, _) = library.rewards.build(&Part::named(reward), "rewards[0]").unwrap();
    let example = Example::new(Prompt::Text("a".into()), Some(answer.into()), "test");
    function.check(&example).ok()?;
    let marks = function.score(&[Attempt::new(&example, completion, &[])]).unwrap();
    Some(marks[0].value == Some(1.0))
}

#[test]
fn each_spelling_gets_its_recorded_score() {
    let library = Library::default();
    let table = fs::read_to_string(fixture(SPELLINGS)).unwrap();
    let is_misjudged = |line: &&str| {
        let [reward, answer, completion, score, _] = Vec::from_iter(line.split('\t'))[..] else { panic!("{line}") };
        verdict(&library, reward, answer, &completion.replace('⏎', "\n")) != Some(score == "1")
    };
    let misjudged = Vec::from_iter(table.lines().skip(1).filter(is_misjudged));
    assert!(misjudged.is_empty(), "{misjudged:#?}");
}

#[test]
fn no_completion_makes_a_reward_panic() {
    const PIECES: &str = r"\\boxed\{|\\frac|\\text\{|\\sqrt|####|[{}()\[\],.$%^/=eE −–é😀\n-]|[0-9]{1,4}| or |\\times";
    let library = Library::default();
    let text = || proptest::string::string_regex(&format!("({PIECES}){{0,14}}")).unwrap();
    proptest::proptest!(seeded(300), |(answer in text(), completion in text())| {
        for reward in ["boxed", "hash_answer", "last_number"] {
            verdict(&library, reward, &answer, &completion);
            // No piece spells this answer, so a 1 is a wrong verdict.
            assert_eq!(verdict(&library, reward, "123456789.987654321", &completion), Some(false));
        }
    });
}

/// A completion, and what math-verify says of it.
#[derive(Debug, Deserialize)]
struct Pair {
    data: String,
    reward: String,
    answer: String,
    completion: String,
    /// Whether the completion was made as a spelling of the answer, rather than as a near miss.
    is_right: bool,
    is_accepted: bool,
    /// The verdict once an en dash is written as a minus, and `1e3` as `1E3`.
    is_accepted_respelled: bool,
}

#[derive(Debug, Default)]
struct Agreement {
    pairs: usize,
    same: usize,
    right_accepted_only_by_built_in: usize,
    right_accepted_only_by_math_verify: usize,
    wrong_accepted_only_by_math_verify: usize,
}

#[test]
#[ignore = "needs math-verify; TIDEPOOL_GSM8K_TEST may name GSM8K's test.jsonl"]
fn the_built_in_rewards_accept_only_what_math_verify_does_and_the_listed_spellings() {
    let files = Trial::new("llama");
    let recorded = fixture(SPELLINGS);
    let gsm8k = std::env::var("TIDEPOOL_GSM8K_TEST").ok();
    let mut arguments = vec!["pairs.json", recorded.to_str().unwrap()];
    arguments.extend(gsm8k.as_deref());
    files.python("maths_verdicts.py", &arguments);

    let library = Library::default();
    let pairs: Vec<Pair> = read_json(files.path("pairs.json"));
    let mut agreements = BTreeMap::<_, Agreement>::new();
    let mut wrongly_accepted = Vec::new();
    for pair in &pairs {
        let Some(is_accepted) = verdict(&library, &pair.reward, &pair.answer, &pair.completion) else { continue };
        let agreement = agreements.entry((&pair.data, &pair.reward)).or_default();
        agreement.pairs += 1;
        match (is_accepted, pair.is_accepted) {
            (true, true) | (false, false) => agreement.same += 1,
            (true, false) if pair.is_right && pair.is_accepted_respelled => {
                agreement.right_accepted_only_by_built_in += 1
            }
            (true, false) => wrongly_accepted.push(pair),
            (false, true) if pair.is_right => agreement.right_accepted_only_by_math_verify += 1,
            (false, true) => agreement.wrong_accepted_only_by_math_verify += 1,
        }
    }
    for ((data, reward), agreement) in &agreements {
        let share = 100.0 * agreement.same as f64 / agreement.pairs as f64;
        eprintln!("{data}, {reward}: {share:.1}% agree. {agreement:?}");
    }
    assert!(wrongly_accepted.is_empty(), "{wrongly_accepted:#?}");
}
