//! git works inside a run, and a run cannot turn the host's git against the user.
#![cfg(target_os = "linux")]

#[path = "../common/mod.rs"]
mod common;
mod repository;

mod commands;
mod files;
mod planting;
mod steering;
