//! Ordinary programs work under the default profile, with no flags.
#![cfg(target_os = "linux")]

#[path = "../common/mod.rs"]
mod common;
mod output;

mod files;
mod host_setup;
mod languages;
mod locked_down;
mod shell;
