//! Catches the panics by which some libraries report errors, with nothing printed.

use std::cell::{Cell, RefCell};
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

thread_local! {
    static CATCHING: Cell<bool> = const { Cell::new(false) };
    static CAUGHT: RefCell<Panic> = RefCell::default();
}

/// What a panic said, and where.
#[derive(Debug, Default)]
pub struct Panic {
    /// Its text.
    pub message: String,
    /// Its file, line and column.
    pub location: String,
}

/// Runs `body`. If it panics, whatever it was changing must not be used afterwards.
pub fn quietly<T>(body: impl FnOnce() -> T) -> Result<T, Panic> {
    static HOOKED: Once = Once::new();
    HOOKED.call_once(|| {
        let previous = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !CATCHING.get() {
                return previous(info);
            }
            let location = info.location().map(ToString::to_string).unwrap_or_default();
            CAUGHT.set(Panic { message: info.payload_as_str().unwrap_or("a panic").into(), location });
        }));
    });
    let was_catching = CATCHING.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(body));
    CATCHING.set(was_catching);
    outcome.map_err(|_| CAUGHT.take())
}
