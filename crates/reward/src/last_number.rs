//! The reward for a completion whose last number is the answer.

use std::sync::LazyLock;

use anyhow::Result;
use regex::{Match, Regex};
use tidepool_config::input_error;
use tidepool_dataset::Example;
use tidepool_quote::quote;

use crate::hash_marker::after_last_marker;
use crate::number::Number;
use crate::pattern::pattern;
use crate::{Attempt, Mark, RewardFunction, latex, unit};

/// 1 if the completion's last number equals the answer, and is not just a part of some other value.
pub(crate) struct LastNumber;

impl RewardFunction for LastNumber {
    fn score(&self, attempts: &[Attempt]) -> Result<Vec<Mark>> {
        let score = |Attempt { example, text, .. }: &Attempt| {
            let answers = example.answers.iter().map(|answer| expected(answer)).collect::<Result<Vec<_>>>()?;
            let given = numerals_in(text).last().and_then(|numeral| read_in_context(text, numeral));
            Ok(f64::from(given.is_some_and(|given| answers.iter().any(|answer| given.matches(answer)))).into())
        };
        attempts.iter().map(score).collect()
    }

    fn needs_answer(&self) -> bool {
        true
    }

    fn check(&self, example: &Example) -> Result<()> {
        example.answers.iter().try_for_each(|answer| expected(answer).map(drop))
    }
}

/// The one number of a row's answer.
fn expected(answer: &str) -> Result<Number> {
    let answer = after_last_marker(answer).trim();
    let problem = match Vec::from_iter(numerals_in(answer))[..] {
        [] => "has no number; correct it",
        [numeral] => match read_in_context(answer, numeral) {
            Some(number) => return Ok(number),
            None => "is more than a number; correct it",
        },
        _ => "has several numbers; end it with `#### n` to say which counts",
    };
    Err(input_error!(
        "the answer {} {problem}, or use `boxed` or `exact_match` in place of `last_number`",
        quote(answer)
    ))
}

/// The unsigned decimals and fractions in `text`, from left to right. The power of a unit, as in `cm^2`, is none.
fn numerals_in(text: &str) -> impl Iterator<Item = Match<'_>> {
    static NUMERAL: LazyLock<Regex> = LazyLock::new(|| {
        let unit_power = r"(?:(?-u:\b)(?:[cmk]?m|ft|in|units?)|\\(?:text|mathrm)\{[a-z ]+\})\^(?:[23]|\{[23]\})";
        let fraction = r"(?:[0-9]+ ?)?\\[dt]?frac(?:\{-?[0-9]+\}|[0-9]){2}";
        // Only groups of three are thousands, so `1,2,3` stays a list.
        let thousands = r"[1-9][0-9]{0,2}(?:(?:,|\{,\}|,\\!| )[0-9]{3})+";
        let rest = r"(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{1,3})?(?:/[0-9]+)?";
        pattern(&format!(r"{unit_power}|{fraction}|(?:{thousands}|[0-9]+){rest}[0-9]*"))
    });
    NUMERAL.find_iter(text).filter(|found| !found.as_str().contains('^'))
}

/// The value of `numeral` with its sign and any percent sign, unless it is only a part of an expression or a list.
fn read_in_context(text: &str, numeral: Match) -> Option<Number> {
    static PERCENT: LazyLock<Regex> = LazyLock::new(|| pattern(r"^ ?(?:\\?%|percent(?-u:\b))"));
    let mut before = &text[..numeral.start()];
    let after = &text[numeral.end()..];
    if is_pair(before, numeral.as_str(), after) {
        return None;
    }
    let mut spelling = latex::standardise(numeral.as_str()).replace([',', ' '], "").replace('e', "E");

    // The point belongs to `.5`, but not to `Done.5` or `so...5`.
    let ends_sentence = |text: &str| text.ends_with(|last: char| last.is_ascii_alphanumeric() || ".)]%".contains(last));
    if let Some(before_point) = before.strip_suffix('.').filter(|text| !ends_sentence(text)) {
        spelling.insert(0, '.');
        before = before_point;
    }
    before = before.trim_end_matches(['$', '€', '£', '¥', '₹', '\\']);
    if is_operand(before, after) || is_list_item(before, after) {
        return None;
    }
    if is_negative(before, after)? {
        spelling.insert(0, '-');
    }
    if PERCENT.is_match(after) {
        spelling.push('%');
    }
    Number::parse(&spelling)
}

/// Whether the comma in `numeral` divides a pair or an interval, as in `(12,100]`, and does not mark thousands.
fn is_pair(before: &str, numeral: &str, after: &str) -> bool {
    static OPENS: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?:[(\[]|\\\{) ?-?$"));
    static CLOSES: LazyLock<Regex> = LazyLock::new(|| pattern(r"^ ?(?:\\right)?(?:[)\]]|\\\})"));
    static BARE_COMMA: LazyLock<Regex> = LazyLock::new(|| pattern("[0-9],[0-9]"));
    BARE_COMMA.is_match(numeral) && OPENS.is_match(before) && CLOSES.is_match(after)
}

/// Whether the number between `before` and `after` has a minus sign. `None` if a dash before it may be something else.
fn is_negative(before: &str, after: &str) -> Option<bool> {
    static OPENING_MARKUP: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"(?:\*\*|\\[,;!]|\\(?:boxed|mathbf|textbf|text)\{|\\?[$€£¥₹])+$"));
    // A dash is a sign if it touches the number, if it opens a formula, or if it is the minus character.
    static SIGN: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?:^|[^-])([-−–])$|[={$(\[] ?([-–]) $|(−) $|^(–) $"));
    // At the start of a line such a dash is a bullet. After other text it could be a sign or punctuation.
    static LOOSE_DASH: LazyLock<Regex> = LazyLock::new(|| pattern(r"\S +[-–] $"));

    let before = &before[..OPENING_MARKUP.find(before).map_or(before.len(), |markup| markup.start())];
    let Some(sign) = SIGN.captures(before).and_then(|found| found.iter().skip(1).flatten().next()) else {
        return (!LOOSE_DASH.is_match(before)).then_some(false);
    };
    let is_part = |before| is_operand(before, after) || is_list_item(before, after);
    (!is_part(before) && !is_part(&before[..sign.start()])).then_some(true)
}

/// Whether the number between `before` and `after` is part of a larger value, as 2 is of `1+2`, `\sqrt{2}` and `2x`.
fn is_operand(before: &str, after: &str) -> bool {
    static LEADS_IN: LazyLock<Regex> = LazyLock::new(|| {
        let operand = r"(?:[0-9)}%π]|(?:^|[^a-zA-Z</])[a-zA-Z]|\\[a-z]+)";
        let command = r"\\(?:sqrt|[dt]?frac|log|ln|sin|cos|tan|times|cdot|div|pm|[lgn]eq?|pi|overline|bar)";
        let contexts = [
            // An operator: `x + 2`.
            &format!(r"{operand} ?[-−–+*/<>] ?\(?"),
            // A function or a power: `\sqrt{2}`, `x^2`.
            &format!(r"(?:{command}|[\^√×÷±≤≥≠]) ?[({{]?"),
            // A name: `B2`, `GPT-2`, `f(2)`.
            r"[a-zA-Z][-−–(]?",
            // Another number: `3:45`, `1.2.3`, `2**3`, `70\,000`, `4 x 2`.
            r"[0-9](?:[:.]|\*\*| ?\\[,; ] ?| x )",
            // A subscript, or a command's second argument: `x_2`, `\binom{n}{2}`.
            r"[a-zA-Z0-9]_\{?|[}\]]\{",
            // A dash that may be a sign: `-(2)`, `—2`.
            r"(?:^| )(?:[—-]\(|—)",
            // A bound or a denial: `at least 2`, `isn't 2`.
            r"(?-u:\b)(?:(?:more|less|fewer|greater) than|at (?:least|most)|is (?:over|under|above|below)) ",
            r"(?:(?-u:\b)(?:not|negative|minus)|n['’]t) ",
        ];
        pattern(&format!("(?:{})$", contexts.join("|")))
    });
    static GOES_ON: LazyLock<Regex> = LazyLock::new(|| {
        let contexts = [
            // A command or a symbol: `2\pi`, `2.\overline{3}`, `2½`.
            r"\.? ?\\(?:pi|sqrt|[dt]?frac|times|cdot|div|pm|overline|infty|[lg]eq?(?-u:\b))| ?[π√²³½¼¾]",
            // An operator and a variable: `2^n`, `2 + x`.
            r"\^\{?[a-z]| ?[-+*/<>] ?(?:[b-z](?-u:\b)|\\[a-z]{2})",
            // An interval: `[2, \infty)`.
            r", ?[-+]?\\infty",
            // A fraction in words: `2 and a half`.
            r" and (?:a|one|two|three)[ -](?:half|third|quarter)",
        ];
        pattern(&format!("^(?:{})", contexts.join("|")))
    });
    static NEXT_WORD: LazyLock<Regex> = LazyLock::new(|| pattern(r"^( ?(?:\\text\{ ?)?)([a-zA-Z]+)"));
    let is_changed_by_word = NEXT_WORD.captures(after).is_some_and(|found| {
        let (_, [gap, word]) = found.extract();
        let is_variable = match gap {
            "" => word.len() == 1 || !unit::is_word(word),
            _ => !unit::is_word(word) && !["I", "so", "as", "if", "we", "it", "up", "no", "do"].contains(&word),
        };
        is_variable || unit::changes_value(word)
    });
    LEADS_IN.is_match(before) || GOES_ON.is_match(after) || is_changed_by_word
}

/// Whether the number ends a list of numbers, as 6 does in `(5, 6)` or `5 to 6`, but not in `of the 5, 6 are left`.
fn is_list_item(before: &str, after: &str) -> bool {
    static ALTERNATIVE: LazyLock<Regex> = LazyLock::new(|| {
        pattern(r"(?:[0-9]\}?\$?,?(?: or | to |\s*\\text\{ ?or ?\} ?)(?:[a-z] ?= ?)?|[0-9],|[0-9] )$")
    });
    static COMMA: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"(?:[0-9}]|\\infty|\\pi)(?:, ?| and |\s*\\text\{ ?and ?\} ?)$"));
    let starts_clause = after.strip_prefix(' ').is_some_and(|rest| rest.starts_with(char::is_alphabetic));
    ALTERNATIVE.is_match(before) || (COMMA.is_match(before) && !starts_clause)
}
