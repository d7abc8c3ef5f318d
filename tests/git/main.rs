//! git works inside a run, and a run cannot turn the host's git against the user.
#![cfg(target_os = "linux")]

#[path = "../common/mod.rs"]
mod common;
mod repository;

mod commands;
mod configuration;
mod differential;
mod files;
mod history;
mod planting;
mod signing;
mod staged;
mod state;
mod steering;
