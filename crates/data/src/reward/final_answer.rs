//! Rewards for an answer that the completion marks as final. Numbers are compared as exact fractions.

use std::sync::LazyLock;

use anyhow::Result;
use num_rational::BigRational;
use regex::Regex;

use super::{Attempt, Mark, RewardFunction};

/// Longer text is compared as text, so that no completion can make the arithmetic slow.
const MAX_NUMBER_BYTES: usize = 1000;

/// 1 if what the function finds in the completion equals the answer.
pub(super) struct FinalAnswer(fn(&str) -> Option<&str>);

pub(super) const BOXED: FinalAnswer = FinalAnswer(last_boxed);
pub(super) const AFTER_HASHES: FinalAnswer = FinalAnswer(after_hashes);

impl RewardFunction for FinalAnswer {
    fn score(&self, attempts: &[Attempt]) -> Result<Vec<Mark>> {
        let is_right = |Attempt { example, text, .. }: &Attempt| {
            let mut answers = example.answers.iter().map(|answer| {
                answer.trim_end().lines().last().and_then(after_hashes).or_else(|| last_boxed(answer)).unwrap_or(answer)
            });
            self.0(text).is_some_and(|given| answers.any(|answer| are_equal(given, answer)))
        };
        Ok(attempts.iter().map(|attempt| f64::from(is_right(attempt)).into()).collect())
    }

    fn needs_answer(&self) -> bool {
        true
    }
}

fn after_hashes(text: &str) -> Option<&str> {
    text.rsplit_once("####")?.1.lines().next()
}

fn last_boxed(text: &str) -> Option<&str> {
    let (inside, mut depth) = (text.rsplit_once(r"\boxed")?.1.trim_start().strip_prefix('{')?, 1);
    let end = inside.find(|character| {
        depth += i64::from(character == '{') - i64::from(character == '}');
        depth == 0
    })?;
    Some(&inside[..end])
}

fn are_equal(given: &str, answer: &str) -> bool {
    let (given, answer) = (normalised(given), normalised(answer));
    match (value_of(&given), value_of(&answer)) {
        (Some(given), Some(answer)) => given == answer,
        _ => !given.is_empty() && given == answer,
    }
}

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

/// Without units, spacing and other typesetting.
fn normalised(text: &str) -> String {
    static UNIT: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"(\d\}?)\s*(\\text\{[\pL ]*\}|\s\pL{2,}[\pL ]*)[\s.$*]*$"));
    static TEXT: LazyLock<Regex> = LazyLock::new(|| pattern(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}"));
    static NOISE: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"\\(left|right)\b|\\[!,; ]|\\?[$%]|[€£\s]|^\s*\*\*|\*\*\s*$"));
    // `2 1/2` must not become `21/2`.
    static MIXED: LazyLock<Regex> = LazyLock::new(|| pattern(r"(\d)\s+(\d+\s*/)"));
    let text = &MIXED.replace(text, "$1+$2");
    let text = NOISE.replace_all(&TEXT.replace_all(&UNIT.replace(text, "$1"), "$1"), "").into_owned();
    text.trim_end_matches('.')
        .replace("{,}", ",")
        .replace('−', "-")
        .replace(r"\dfrac", r"\frac")
        .replace(r"\tfrac", r"\frac")
}

fn value_of(text: &str) -> Option<BigRational> {
    static FRACTION: LazyLock<Regex> = LazyLock::new(|| pattern(r"^(-?)\\frac(\{[^{}]+\}|\d)(\{[^{}]+\}|\d)$"));
    let (sign, above, below) = match FRACTION.captures(text).map(|found| found.extract().1) {
        Some([sign, above, below]) => (sign, above.trim_matches(['{', '}']), below.trim_matches(['{', '}'])),
        None => text.split_once('/').map_or(("", text, "1"), |(above, below)| ("", above, below)),
    };
    let value = decimal(above)? / decimal(below).filter(|below| *below != BigRational::default())?;
    Some(if sign.is_empty() { value } else { -value })
}

fn decimal(text: &str) -> Option<BigRational> {
    static DECIMAL: LazyLock<Regex> = LazyLock::new(|| {
        pattern(r"^([+-]?(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]*))(?:\.([0-9]*))?(?:[eE]([+-]?[0-9]{1,3}))?$")
    });
    let found = DECIMAL.captures(text).filter(|_| text.len() <= MAX_NUMBER_BYTES)?;
    let part = |index| found.get(index).map(|part| part.as_str());
    let (fraction, exponent) = (part(2).unwrap_or_default(), part(3).map_or(Ok(0), str::parse::<i32>).ok()?);
    let digits = BigRational::from_integer(format!("{}{fraction}", found[1].replace(',', "")).parse().ok()?);
    Some(digits * BigRational::from_integer(10.into()).pow(exponent - fraction.len() as i32))
}
