//! `verify`, `test` and `doctor`.
#![cfg(target_os = "linux")]

#[path = "../common/mod.rs"]
mod common;

mod cases;
mod doctor;
mod fidelity;
mod mutation;
mod verify;
