//! Reads one number, in plain or LaTeX spelling, as an exact fraction, and says when two are the same answer.

use std::sync::LazyLock;

use num_rational::BigRational;
use regex::Regex;

use crate::pattern::pattern;

/// A longer answer is compared as it is written, so that no completion can make reading it slow or deep.
pub(crate) const MAX_ANSWER_BYTES: usize = 1000;

/// math-verify rounds decimals to this many places before it compares them.
const COMPARED_PLACES: i32 = 6;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Form {
    Integer,
    Decimal {
        places: i32,
    },
    /// A fraction or a power.
    Compound,
}

#[derive(Debug)]
pub(crate) struct Number {
    /// The value before any percent sign.
    face_value: BigRational,
    form: Form,
    is_percent: bool,
}

impl Number {
    /// Reads `-12`, `0.5`, `1E3`, `1/2`, `\frac{1}{2}`, `2\frac{1}{2}`, `2^{10}` or `3\times10^{8}`, with or without
    /// `%`.
    /// The text has no spacing and no thousands separators.
    pub fn parse(text: &str) -> Option<Self> {
        if text.len() > MAX_ANSWER_BYTES {
            return None;
        }
        let without_percent = text.strip_suffix('%');
        let signed = without_percent.unwrap_or(text);
        let unsigned = signed.strip_prefix(['-', '+']).unwrap_or(signed);
        let (size, form) = decimal(unsigned).or_else(|| Some((compound(unsigned)?, Form::Compound)))?;
        let face_value = if signed.starts_with('-') { -size } else { size };
        Some(Self { face_value, form, is_percent: without_percent.is_some() })
    }

    /// Whether the two are one answer. As in math-verify, `25%` is both `25` and `0.25`, and `0.333333` is `1/3`.
    pub fn matches(&self, other: &Self) -> bool {
        if self.form == Form::Integer && other.form == Form::Integer {
            return self.face_value == other.face_value;
        }
        self.value() == other.value() || self.is_rounding_of(other) || other.is_rounding_of(self)
    }

    fn value(&self) -> BigRational {
        &self.face_value * power_of_ten(if self.is_percent { -2 } else { 0 })
    }

    /// Whether this is the fraction `exact`, rightly rounded to six places or more.
    fn is_rounding_of(&self, exact: &Self) -> bool {
        let Form::Decimal { places } = self.form else { return false };
        let rounded = |number: &Self, places| (number.value() * power_of_ten(places)).round();
        // A value near zero has too few digits left to tell it from its neighbours.
        let has_enough_digits = rounded(self, 2) != BigRational::default();
        exact.form == Form::Compound
            && places >= COMPARED_PLACES
            && has_enough_digits
            && [places, COMPARED_PLACES].into_iter().all(|places| rounded(self, places) == rounded(exact, places))
    }
}

fn power_of_ten(exponent: i32) -> BigRational {
    BigRational::from_integer(10.into()).pow(exponent)
}

/// Reads an unsigned integer or decimal.
fn decimal(text: &str) -> Option<(BigRational, Form)> {
    static DECIMAL: LazyLock<Regex> = LazyLock::new(|| pattern(r"^([0-9]*)(?:\.([0-9]+))?(?:E([+-]?[0-9]{1,3}))?$"));
    let found = DECIMAL.captures(text)?;
    let decimals = found.get(2).map_or("", |part| part.as_str());
    let exponent = found.get(3).map_or(Ok(0), |part| part.as_str().parse::<i32>()).ok()?;
    let digits = BigRational::from_integer(format!("{}{decimals}", &found[1]).parse().ok()?);
    let places = decimals.len() as i32 - exponent;
    let form = if found[1].len() == text.len() { Form::Integer } else { Form::Decimal { places } };
    Some((digits * power_of_ten(-places), form))
}

/// Reads an unsigned fraction, mixed number or power.
fn compound(text: &str) -> Option<BigRational> {
    static FRACTION: LazyLock<Regex> = LazyLock::new(|| pattern(r"^\\frac\{([^{}]+)\}\{([^{}]+)\}$"));
    static MIXED: LazyLock<Regex> = LazyLock::new(|| pattern(r"^([0-9]+)\\frac\{([0-9]+)\}\{([0-9]+)\}$"));
    static SCIENTIFIC: LazyLock<Regex> = LazyLock::new(|| pattern(r"^([0-9.]+)\\cdot10\^\{(-?[0-9]{1,3})\}$"));
    static POWER: LazyLock<Regex> = LazyLock::new(|| pattern(r"^([1-9][0-9]{0,3})\^\{(-?[0-9]{1,3})\}$"));

    if let Some(found) = FRACTION.captures(text) {
        quotient(&found[1], &found[2])
    } else if let Some(found) = MIXED.captures(text) {
        Some(signed_decimal(&found[1])? + quotient(&found[2], &found[3])?)
    } else if let Some(found) = SCIENTIFIC.captures(text) {
        Some(signed_decimal(&found[1])? * power_of_ten(found[2].parse().ok()?))
    } else if let Some(found) = POWER.captures(text) {
        Some(signed_decimal(&found[1])?.pow(found[2].parse().ok()?))
    } else {
        let (numerator, denominator) = text.split_once('/')?;
        quotient(numerator, denominator)
    }
}

fn quotient(numerator: &str, denominator: &str) -> Option<BigRational> {
    let denominator = signed_decimal(denominator).filter(|value| *value != BigRational::default())?;
    Some(signed_decimal(numerator)? / denominator)
}

fn signed_decimal(text: &str) -> Option<BigRational> {
    match text.strip_prefix('-') {
        Some(unsigned) => Some(-decimal(unsigned)?.0),
        None => Some(decimal(text)?.0),
    }
}
