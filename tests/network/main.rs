//! What a run can reach on the network, and what it cannot. Each test has a network of its own.
#![cfg(target_os = "linux")]

#[path = "../common/mod.rs"]
mod common;
mod lab;
#[allow(dead_code)]
#[path = "../serve/client.rs"]
mod serve_client;

mod abuse;
mod clients;
mod destinations;
mod forgery;
mod forwarding;
mod host;
mod inspected;
mod streams;
mod upstream;
