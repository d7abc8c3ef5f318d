//! The inspector: a process that holds one run's secrets and the key of its CA, and reads the
//! requests that the run makes to hosts with a secret or a request rule.
//!
//! It can open no file and no connection. The supervisor judges and makes each connection, and
//! hands over both ends. Start with `process`, and then `connection` and `exchange`.
#![cfg(target_os = "linux")]

mod authority;
mod body;
mod confine;
mod connection;
mod exchange;
mod grpc;
mod head;
mod inject;
mod leaks;
mod log;
mod masked;
mod process;
pub mod protocol;
mod push;
mod range;
mod redact;
mod reply;
mod socket;
mod sys;
mod upstream;
mod values;
mod verifier;
mod websocket;

#[doc(hidden)]
pub mod fuzz;

pub use process::main;

type Error = Box<dyn std::error::Error + Send + Sync>;
