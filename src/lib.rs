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
//!
//! A [`Sandbox`] says what commands may do, and a [`Command`] is one of them. A [`Session`] runs
//! many in one sandbox, a [`Pool`] builds sandboxes ahead, and a [`Stage`] holds writes for review.
//!
//! The `cli` feature, which is on by default, builds the `stockade` command. A library needs only
//! `default-features = false`.
//!
//! The library changes none of the calling process's limits or signal handlers, unless
//! [`Command::forward_signals`] is used. A running command takes up to 24 of the caller's descriptors,
//! and each of its connections two more, so raise `RLIMIT_NOFILE` if you expect hundreds.

#![warn(missing_docs, missing_debug_implementations)]
// Some of what the modules offer is used only on Linux, or only by the command line.
#![cfg_attr(not(all(target_os = "linux", feature = "cli")), allow(dead_code, unused_imports))]

// A module imports only from those above it.
mod disk_usage;
mod job;
mod record_file;
mod report;
mod sample;
mod scrub;
mod sparse;
mod sys;
mod tree;

mod caller;
mod home;
#[cfg_attr(not(target_os = "linux"), path = "inspection/unsupported.rs")]
mod inspection;

#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "linux")]
use linux as platform;
#[cfg(target_os = "macos")]
mod macos;
#[cfg(target_os = "macos")]
use macos as platform;

mod project;

mod leftovers;

mod supervise;

mod audit;
mod pool;
mod stage;

mod options;

mod launch;

mod command;
mod policy;

mod session;

mod sandbox;

#[cfg(feature = "cli")]
mod suite;

#[cfg(feature = "cli")]
mod doctor;
#[cfg(feature = "cli")]
mod init;
#[cfg(feature = "cli")]
mod learn;
#[cfg(feature = "cli")]
mod serve;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[cfg(any(all(test, feature = "cli"), feature = "fuzz"))]
#[doc(hidden)]
pub mod fuzz;
#[cfg(test)]
mod schema;

/// Profiles as people write them.
pub mod profile {
    pub use stockade_policy::profile::{
        Count, Digest, Env, Exec, Filesystem, Git, GitAccess, Guarantee, HomeName, Host, HostRule,
        Limit, Limits, Network, OptionalGrants, Origin, Profile, Range, RefPattern, Reference,
        RequestRule, Secret, Size, Span, Syscalls, built_in_profiles, user_profiles,
    };
}

pub use command::{Child, Command};
pub use policy::Policy;
pub use pool::Pool;
pub use profile::{Guarantee, Limit, Profile};
pub use report::{Isolation, LimitRecord, Output, ProgramRecord, Report, Status, Usage};
pub use sandbox::Sandbox;
pub use session::Session;
pub use stage::{Applied, Change, ChangeKind, Stage};
pub use stockade_gateway::Connection;
pub use stockade_policy::error::{Error, ErrorKind, Result};
pub use stockade_policy::plan::Enforcer;
pub use stockade_policy::{Denial, HttpRequest, Line, Operation, Verdict, text};
pub use supervise::Stdio;
