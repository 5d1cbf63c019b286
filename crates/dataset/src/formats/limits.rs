//! How large a row may be, and how far compressed data may expand. Readers apply these before they hold the excess.

use anyhow::{Result, ensure};
use tidepool_config::input_error;

pub(super) const MAX_ROW_BYTES: usize = 16 << 20;
const MAX_DEPTH: usize = 64;
/// A compressed block may always expand to this size.
const ALLOWED_UNPACKED_BYTES: u64 = 256 << 20;
/// A larger one may expand by this factor. Text compresses by a factor of 3 to 10.
const MAX_EXPANSION: u64 = 100;

pub(super) fn row_too_long(origin: &str) -> anyhow::Error {
    input_error!("{origin}: the row is over the limit of {} MiB; remove it", MAX_ROW_BYTES >> 20)
}

/// Refuses a `row` of JSON that is too long or too deeply nested.
pub(super) fn check_row(origin: &str, row: &str) -> Result<()> {
    if row.len() > MAX_ROW_BYTES {
        return Err(row_too_long(origin));
    }
    // Counting is much quicker than following the strings, and few rows have this many brackets at all.
    if memchr::memchr2_iter(b'[', b'{', row.as_bytes()).nth(MAX_DEPTH).is_none() {
        return Ok(());
    }
    let mut nesting = Nesting::default();
    for byte in row.bytes() {
        nesting.follow(byte);
        if nesting.depth > MAX_DEPTH {
            return Err(input_error!("{origin}: the row is nested over the limit of {MAX_DEPTH} levels; flatten it"));
        }
    }
    Ok(())
}

/// How far a compressed block of `packed_bytes` may expand.
pub(super) fn most_unpacked_bytes(packed_bytes: u64) -> u64 {
    packed_bytes.saturating_mul(MAX_EXPANSION).max(ALLOWED_UNPACKED_BYTES)
}

/// Refuses a `block`, such as a Parquet page, that has to be unpacked whole and would expand too far.
pub(super) fn check_expansion(block: &str, packed_bytes: u64, unpacked_bytes: u64) -> Result<()> {
    ensure!(
        unpacked_bytes <= most_unpacked_bytes(packed_bytes),
        "{block} expands beyond the limit of {} MiB and {MAX_EXPANSION} times its size, so it may hold a row over the \
         limit of {} MiB",
        ALLOWED_UNPACKED_BYTES >> 20,
        MAX_ROW_BYTES >> 20
    );
    Ok(())
}

/// Where a reader of JSON text stands.
#[derive(Default)]
pub(super) struct Nesting {
    /// The number of open lists and objects.
    depth: usize,
    is_in_string: bool,
    follows_backslash: bool,
}

impl Nesting {
    /// Moves past `byte`.
    pub fn follow(&mut self, byte: u8) {
        match byte {
            _ if self.follows_backslash => self.follows_backslash = false,
            b'\\' => self.follows_backslash = true,
            b'"' => self.is_in_string = !self.is_in_string,
            b'[' | b'{' if !self.is_in_string => self.depth += 1,
            b']' | b'}' if !self.is_in_string => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }

    /// Whether no string, list or object is open.
    pub fn is_outside(&self) -> bool {
        self.depth == 0 && !self.is_in_string
    }
}
