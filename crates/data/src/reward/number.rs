//! Finds the numbers in prose, and compares them without rounding.

/// A decimal number in its one canonical form, `digits` x 10^`exponent`, so that `==` compares values.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Number {
    is_negative: bool,
    /// With no zero at either end; empty for zero itself.
    digits: String,
    exponent: i64,
}

/// The numbers in `text`, from left to right.
pub(super) fn numbers_in(text: &str) -> impl Iterator<Item = Number> {
    let mut rest = text;
    std::iter::from_fn(move || {
        let mut start = text.len() - rest.len() + rest.find(|character: char| character.is_ascii_digit())?;
        // The point belongs to `.5`, but not to `Done.5` or `so...5`.
        if text[..start].strip_suffix('.').is_some_and(|before| !ends_operand(before) && !before.ends_with('.')) {
            start -= 1;
        }
        rest = &text[start..];
        Some(read(&mut rest, ends_with_minus_sign(&text[..start])))
    })
}

/// A dash after an operand, as in `3-5` or `(a)-5`, is a range or a subtraction rather than a sign.
fn ends_with_minus_sign(text: &str) -> bool {
    let before_dash = text.trim_end_matches(['$', '€', '£', '\\']).strip_suffix(['-', '−']);
    before_dash.is_some_and(|before| !ends_operand(before) && !before.ends_with('-'))
}

fn ends_operand(text: &str) -> bool {
    text.ends_with(|last: char| last.is_ascii_alphanumeric() || ")]%".contains(last))
}

/// Consumes the number at the start of `rest`.
fn read(rest: &mut &str, is_negative: bool) -> Number {
    let mut digits = take_digits_after(rest, "", |_| true).unwrap_or_default().to_owned();
    // Only groups of three are thousands, so `1,2,3` stays a list.
    if (1..=3).contains(&digits.len()) {
        while let Some(group) = take_digits_after(rest, ",", |length| length == 3) {
            digits += group;
        }
    }
    let fraction = take_digits_after(rest, ".", |_| true).unwrap_or_default();
    digits += fraction;
    let exponent = take_exponent(rest).unwrap_or(0) - fraction.len() as i64;

    let significant = digits.trim_end_matches('0');
    let exponent = exponent + (digits.len() - significant.len()) as i64;
    match significant.trim_start_matches('0') {
        "" => Number::default(),
        digits => Number { is_negative, digits: digits.into(), exponent },
    }
}

/// JSON writers give very small and very large answers an exponent, as in `1e-05`.
fn take_exponent(rest: &mut &str) -> Option<i64> {
    let markers = [("e", 1), ("e+", 1), ("e-", -1), ("E", 1), ("E+", 1), ("E-", -1)];
    markers.into_iter().find_map(|(marker, sign)| {
        Some(sign * take_digits_after(rest, marker, |length| length <= 3)?.parse::<i64>().ok()?)
    })
}

/// Consumes `prefix` and the digits after it, if there are some and their count `fits`.
fn take_digits_after<'a>(rest: &mut &'a str, prefix: &str, fits: impl Fn(usize) -> bool) -> Option<&'a str> {
    let text = rest.strip_prefix(prefix)?;
    let (digits, after) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    if digits.is_empty() || !fits(digits.len()) {
        return None;
    }
    *rest = after;
    Some(digits)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_numbers_that_a_reader_would() {
        let cases: [(&str, &[f64]); 14] = [
            ("no digits.", &[]),
            ("3-5", &[3.0, 5.0]),
            ("12-7=5.", &[12.0, 7.0, 5.0]),
            ("7-12=-5", &[7.0, 12.0, -5.0]),
            ("(1+2)-4 or x-6", &[1.0, 2.0, 4.0, 6.0]),
            ("- 5, wait--6", &[5.0, 6.0]),
            ("-$1,234,567.50 or −3", &[-1_234_567.5, -3.0]),
            ("答案是-5", &[-5.0]),
            ("1,2,30", &[1.0, 2.0, 30.0]),
            ("1,000km, 12,3456, 2024,100", &[1000.0, 12.0, 3456.0, 2024.0, 100.0]),
            ("is .5, -.25", &[0.5, -0.25]),
            ("Done.5 so...6", &[5.0, 6.0]),
            ("1.2.3", &[1.2, 3.0]),
            ("1e-05 2E3 4eggs", &[0.00001, 2000.0, 4.0]),
        ];
        let value = |Number { is_negative, digits, exponent }| {
            format!("{}0{digits}e{exponent}", if is_negative { "-" } else { "" }).parse::<f64>().unwrap()
        };
        for (text, expected) in cases {
            assert_eq!(numbers_in(text).map(value).collect::<Vec<_>>(), expected, "{text}");
        }
    }

    #[test]
    fn compares_values_exactly() {
        let same = |left, right| numbers_in(left).eq(numbers_in(right));
        assert!(same("7 1,000 0 0.50", "007.0 1e3 -0.0 .5"));
        assert!(!same("9007199254740993", "9007199254740992"));
        assert!(!same("70", "7"));
        assert!(!same("-7", "7"));
    }
}
