//! `stockade serve`, spoken to as a client would.
#![cfg(target_os = "linux")]

mod client;
#[path = "../common/mod.rs"]
mod common;
mod processes;

mod approval;
mod audit;
mod ceiling;
mod lifetime;
mod load;
mod protocol;
mod sessions;
mod socket;
mod warm;
