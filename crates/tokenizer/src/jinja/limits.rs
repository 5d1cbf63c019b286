//! Bounds the time and the memory of one rendering, since a template is a program that comes with a model.
//!
//! minijinja's fuel pays for each instruction and each new string. It does not see how large a value is that shares its
//! parts, such as a list that holds another list twice. The checks here do, and `source` has a template call them.

use std::error::Error as _;
use std::io::{self, Write};

use minijinja::value::{DynObject, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};
use serde_json::Map;

/// The most bytes in a value, or in a rendering. A row has at most 16 MiB, which escaping may make six times as long.
const MAX_BYTES: usize = 128 << 20;
/// What an item of a list or a map counts for, besides its text.
const BYTES_PER_ITEM: usize = 32;
/// A row has at most 64 levels, and JSON in one of its strings adds up to 128.
const MAX_DEPTH: usize = 200;

/// One unit of fuel pays for an instruction, or for 64 bytes.
const BASE_FUEL: u64 = 1_000_000;
const MAX_FUEL: u64 = 500_000_000;
/// What one pass over a template's variables may cost: this much for each value, and one unit for this many bytes.
const FUEL_PER_VALUE: u64 = 32;
const BYTES_PER_FUEL: u64 = 16;
/// A template may make this many passes, and one more for each message, as those do that search for later messages.
/// It may make one for each line too, as those do that build a text line by line.
const BASE_PASSES: u64 = 64;

/// The fuel for rendering with `variables`.
/// It grows with them, so a long conversation is not taken for an endless loop.
pub(super) fn fuel_for(variables: &Map<String, serde_json::Value>) -> u64 {
    let num_messages = variables.get("messages").and_then(serde_json::Value::as_array).map_or(0, Vec::len);
    let fuel_per_pass: u64 = variables.values().map(fuel_to_read).sum();
    let num_lines: usize = variables.values().map(count_lines).sum();
    let num_passes = BASE_PASSES + (num_messages + num_lines) as u64;
    BASE_FUEL.saturating_add(num_passes.saturating_mul(fuel_per_pass)).min(MAX_FUEL)
}

fn count_lines(value: &serde_json::Value) -> usize {
    match value {
        serde_json::Value::String(text) => text.matches('\n').count(),
        serde_json::Value::Array(items) => items.iter().map(count_lines).sum(),
        serde_json::Value::Object(fields) => fields.values().map(count_lines).sum(),
        _ => 0,
    }
}

fn fuel_to_read(value: &serde_json::Value) -> u64 {
    let of_contents = match value {
        serde_json::Value::String(text) => text.len() as u64 / BYTES_PER_FUEL,
        serde_json::Value::Array(items) => items.iter().map(fuel_to_read).sum(),
        serde_json::Value::Object(fields) => fields.values().map(fuel_to_read).sum(),
        _ => 0,
    };
    FUEL_PER_VALUE + of_contents
}

/// Whether `error` says that a template went over a limit.
pub(crate) fn is_over_limit(error: &Error) -> bool {
    let cause = root_cause(error);
    // minijinja has no kind of error for this limit.
    cause.kind() == ErrorKind::OutOfFuel || cause.detail() == Some("recursion limit exceeded")
}

/// The error within any that an `include` has wrapped it in.
pub(super) fn root_cause(error: &Error) -> &Error {
    error.source().and_then(|source| source.downcast_ref()).map_or(error, root_cause)
}

fn over_limit(problem: String) -> Error {
    Error::new(ErrorKind::OutOfFuel, problem)
}

/// Refuses a `value` that is too large or too deep to print, compare or free.
pub(crate) fn check_value(state: &State<'_, '_>, value: &Value) -> Result<(), Error> {
    Measurement { state, bytes: 0, allows_namespaces: true }.add(value, 0)
}

/// Checks a `value` that a template gives to a variable, and returns it.
pub(super) fn checked(state: &State<'_, '_>, value: Value) -> Result<Value, Error> {
    check_value(state, &value)?;
    evaluated(value)
}

/// As [`checked`], for an attribute of a namespace. Only those can be changed, so only those could make a cycle.
pub(super) fn checked_attribute(state: &State<'_, '_>, value: Value) -> Result<Value, Error> {
    Measurement { state, bytes: 0, allows_namespaces: false }.add(&value, 0)?;
    evaluated(value)
}

/// A slice or a reversal of a list keeps that list hidden within it, so a loop could nest them unseen.
fn evaluated(value: Value) -> Result<Value, Error> {
    if value.kind() == ValueKind::Iterable { Ok(Vec::from_iter(value.try_iter()?).into()) } else { Ok(value) }
}

/// Adds up the size of a value as it would be printed, with each shared part as often as it is held.
struct Measurement<'a, 'template, 'env> {
    state: &'a State<'template, 'env>,
    bytes: usize,
    allows_namespaces: bool,
}

impl Measurement<'_, '_, '_> {
    fn add(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        self.state.consume_fuel(1)?;
        self.bytes += BYTES_PER_ITEM + value.as_str().map_or(0, str::len);
        if self.bytes > MAX_BYTES {
            return Err(over_limit(format!("it makes a value over the limit of {} MiB", MAX_BYTES >> 20)));
        }
        let Some(object) = value.as_object() else { return Ok(()) };
        if depth == MAX_DEPTH {
            return Err(over_limit(format!("it nests a value over the limit of {MAX_DEPTH} levels")));
        }
        if !self.allows_namespaces && is_namespace(object) {
            return Err(over_limit("it stores a namespace in a namespace, which could then hold itself".into()));
        }
        for item in object.try_iter().into_iter().flatten() {
            self.add(&item, depth + 1)?;
            if value.kind() == ValueKind::Map
                && let Some(field) = object.get_value(&item)
            {
                self.add(&field, depth + 1)?;
            }
        }
        Ok(())
    }
}

/// minijinja does not export the type.
fn is_namespace(object: &DynObject) -> bool {
    object.type_name().ends_with("::Namespace")
}

/// Collects a rendering, and fails once that is too long.
#[derive(Default)]
pub(super) struct LimitedOutput {
    bytes: Vec<u8>,
    is_too_long: bool,
}

impl LimitedOutput {
    /// The text of a rendering that ended with `outcome`.
    pub fn finish(self, outcome: Result<(), Error>) -> Result<String, Error> {
        if self.is_too_long {
            return Err(over_limit(format!("it writes text over the limit of {} MiB", MAX_BYTES >> 20)));
        }
        outcome.map(|()| String::from_utf8(self.bytes).expect("a template writes whole strings"))
    }
}

impl Write for LimitedOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.is_too_long |= self.bytes.len() + bytes.len() > MAX_BYTES;
        if self.is_too_long { Err(io::ErrorKind::FileTooLarge.into()) } else { self.bytes.write(bytes) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
