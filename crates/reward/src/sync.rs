//! Locks that outlive a panic.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// What this crate keeps behind locks is valid at every moment, so a panic elsewhere does not spoil it.
pub(crate) fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
