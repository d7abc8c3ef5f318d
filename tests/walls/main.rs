//! Each guarantee, watched denying through the real binary, with a control. The tests need no other
//! program, so they also run in the kernel matrix.
#![cfg(target_os = "linux")]

#[path = "../common/mod.rs"]
mod common;
mod hosts;

mod deny;
mod files;
mod guarantees;
mod input;
mod next_run;
mod privilege;
mod processes;
mod protect;
mod scratch;
mod sockets;
