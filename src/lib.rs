//! Run a command that you do not trust behind walls that the kernel enforces.
//!
//! ```
//! use stockade::{Sandbox, Status};
//!
//! let mut sandbox = Sandbox::new();
//! sandbox.profile("strict").memory(256 << 20);
//! let output = sandbox.command("sh").args(["-c", "echo no > file"]).output();
//! assert_eq!(output.report.status, Status::Exited);
//! assert!(!output.report.success());
//! ```
//!
//! Either every guarantee that the policy needs holds, or nothing runs and the [`Report`] says why.

// Much of what the portable modules offer is used only by the Linux ones.
#![cfg_attr(not(target_os = "linux"), allow(dead_code, unused_imports))]

// A module imports only from those above it.
mod accounts;
mod error;
mod sync;
pub mod text;

pub mod profile;

mod policy;

mod report;

mod plan;

mod sys;

mod disk_usage;
mod journal;
mod record_file;
mod sample;
mod scrub;

#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "linux")]
use linux as platform;
#[cfg(target_os = "macos")]
mod macos;
#[cfg(target_os = "macos")]
use macos as platform;

mod net;

#[cfg(target_os = "linux")]
mod mediate;

mod supervise;

mod audit;
mod pool;
mod stage;

mod command;
mod launch;
mod sandbox;
mod session;

mod doctor;
#[cfg(any(test, feature = "fuzz"))]
#[doc(hidden)]
pub mod fuzz;
mod learn;
#[cfg(test)]
mod schema;
mod serve;
mod suite;

#[doc(hidden)]
pub mod cli;

pub use command::{Child, Command, Output};
pub use error::{Error, ErrorKind, Result};
pub use policy::{Line, Operation, Policy, Verdict};
pub use pool::Pool;
pub use profile::{Guarantee, Limit, Profile};
pub use report::*;
pub use sandbox::Sandbox;
pub use session::Session;
pub use stage::{Applied, Change, ChangeKind, Stage};
pub use supervise::Stdio;
