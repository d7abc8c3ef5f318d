//! Staged runs, and reviewing, applying and discarding what they wrote.
#![cfg(target_os = "linux")]

#[path = "../common/mod.rs"]
mod common;
mod staged;

mod applying;
mod bad_places;
mod conflicts;
mod discarding;
mod fidelity;
mod format;
mod host_changes;
mod library;
mod overlayfs;
mod random;
mod reviewing;
mod rules;
mod running;
mod tampering;
mod tools;
