//! Real projects: secrets at any depth, the host editing during a run, and what a run leaves.
#![cfg(target_os = "linux")]

#[path = "../common/mod.rs"]
mod common;

mod autorun;
mod checkout;
mod hard_links;
mod host_edits;
mod masks;
mod random;
mod repositories;
mod running;
