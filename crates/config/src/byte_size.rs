//! An amount of memory, written with its unit.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The binary units, from the largest.
const BINARY_UNITS: [(&str, u64); 5] =
    [("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10), ("B", 1)];
const DECIMAL_UNITS: [(&str, u64); 4] =
    [("TB", 1_000_000_000_000), ("GB", 1_000_000_000), ("MB", 1_000_000), ("KB", 1000)];
/// Far above any machine, and low enough for an f64 to hold every size exactly.
const MOST_BYTES: u64 = 1 << 52;

/// A number of bytes, such as `"1.5GiB"` or `"800MB"`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ByteSize(pub u64);

impl ByteSize {
    /// A spelling that is short, that a config accepts, and that is never less than the size.
    pub fn at_least(self) -> String {
        let (unit, scale) = self.unit();
        format!("{}{unit}", (self.0 as f64 / scale as f64 * 100.0).ceil() / 100.0)
    }

    fn unit(self) -> (&'static str, u64) {
        BINARY_UNITS.into_iter().find(|&(_, scale)| self.0 >= scale).unwrap_or(("B", 1))
    }
}

impl FromStr for ByteSize {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (number, unit) = text.trim().split_at(text.trim().find(char::is_alphabetic).unwrap_or(0));
        let scale = BINARY_UNITS.into_iter().chain(DECIMAL_UNITS).find(|(name, _)| name.eq_ignore_ascii_case(unit));
        let bytes =
            number.trim().parse::<f64>().ok().zip(scale).map(|(number, (_, scale))| (number * scale as f64).round());
        match bytes {
            Some(bytes) if (0.0..=MOST_BYTES as f64).contains(&bytes) => Ok(Self(bytes as u64)),
            _ => {
                Err(format!("{text:?} is not a size; write a number and a unit, as in \"1.5GiB\", \"800MB\" or \"0B\""))
            }
        }
    }
}

/// Rounded, for a person to read.
impl fmt::Display for ByteSize {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (unit, scale) = self.unit();
        let value = self.0 as f64 / scale as f64;
        let decimals = if scale == 1 || value >= 100.0 {
            0
        } else if value >= 10.0 {
            1
        } else {
            2
        };
        formatter.pad(&format!("{value:.decimals$} {unit}"))
    }
}

/// Writes the size exactly, with no rounding.
impl Serialize for ByteSize {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let whole = BINARY_UNITS.into_iter().find(|&(_, scale)| self.0 >= scale && self.0.is_multiple_of(scale));
        let (unit, scale) = whole.unwrap_or(("B", 1));
        serializer.serialize_str(&format!("{}{unit}", self.0 / scale))
    }
}

impl<'de> Deserialize<'de> for ByteSize {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_need_a_known_unit() {
        for (text, bytes) in [("1.5GiB", 3 << 29), (" 800 mb ", 800_000_000), ("0B", 0), ("2KiB", 2048)] {
            assert_eq!(text.parse(), Ok(ByteSize(bytes)));
        }
        for text in ["", "12", "GiB", "1G", "-1B", "1e3B", "NaN B", "1,5GiB", "9999999TiB", "1é"] {
            assert!(text.parse::<ByteSize>().is_err(), "{text}");
        }
    }

    #[test]
    fn spellings_read_back_exactly_or_as_a_little_more() {
        for bytes in [0, 1, 1023, 1025, 3 << 29, (1 << 30) + 1, 987_654_321_987] {
            let size = ByteSize(bytes);
            assert_eq!(ron::from_str(&ron::to_string(&size).unwrap()), Ok(size));
            assert!((bytes..=bytes + bytes / 100).contains(&size.at_least().parse::<ByteSize>().unwrap().0));
        }
        assert_eq!(ByteSize(3 << 29).to_string(), "1.50 GiB");
    }
}
