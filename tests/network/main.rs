//! What a run can reach on the network, and what it cannot. Each test has a network of its own.
#![cfg(target_os = "linux")]

#[path = "../common/mod.rs"]
mod common;
mod lab;

mod abuse;
mod clients;
mod destinations;
mod forgery;
mod forwarding;
mod host;
mod streams;
mod upstream;
