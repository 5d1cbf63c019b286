//! Turns tch's panics into errors.

use std::cell::{Cell, RefCell};
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

thread_local! {
    static CATCHING: Cell<bool> = const { Cell::new(false) };
    static MESSAGE: RefCell<String> = const { RefCell::new(String::new()) };
}

/// An allocation failed. It holds libtorch's message.
#[derive(Debug)]
pub struct OutOfMemory(String);

impl std::fmt::Display for OutOfMemory {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for OutOfMemory {}

/// Runs `body`, and returns a panic in it as an error, with nothing printed.
///
/// tch's plain methods panic on any libtorch error, running out of memory included. Catching that once, around a whole
/// stage, keeps tensor code free of a `?` on every operation. Whatever `body` was changing must not be used afterwards.
pub fn catch<T>(body: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
    static HOOKED: Once = Once::new();
    HOOKED.call_once(|| {
        let previous = panic::take_hook();
        panic::set_hook(Box::new(
            move |info| if CATCHING.get() { MESSAGE.set(describe(info)) } else { previous(info) },
        ));
    });
    let was_catching = CATCHING.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(body));
    CATCHING.set(was_catching);
    outcome.unwrap_or_else(|_| {
        let message = MESSAGE.take();
        let is_memory = message.starts_with("libtorch: ")
            && (message.contains("out of memory") || message.contains("ALLOC_FAILED"));
        Err(if is_memory { OutOfMemory(message).into() } else { anyhow::Error::msg(message) })
    })
}

fn describe(info: &panic::PanicHookInfo<'_>) -> String {
    let message = info.payload_as_str().unwrap_or("a panic");
    match (message.split_once("Torch(\""), info.location()) {
        // The first line is the cause, and the rest is a C++ stack trace.
        (Some((_, cause)), _) => {
            format!("libtorch: {}", cause.split("\\n").next().unwrap_or(cause).trim_end_matches("\")"))
        }
        (None, Some(location)) => format!("{message} (a bug, at {location})"),
        (None, None) => message.into(),
    }
}
