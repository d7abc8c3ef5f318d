//! Sharing between threads.

use std::sync::{Mutex, MutexGuard};

/// Locks `mutex`. Nothing that is guarded in this crate is left half-changed by a panic.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}
