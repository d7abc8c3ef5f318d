//! stockade's walls on Linux: a plain-data `Spec` goes in, and a confined process comes out.
//!
//! This crate decides nothing. It reads no profile, knows nothing of git and starts no thread.
//! `ARCHITECTURE.md` gives the order in which to read it.
//!
//! Init, the reaper and the zygote are forked from a caller that may have threads, so they hold
//! copies of locks that will never be released. They never allocate, lock or print.
//!
//! On other systems only the messages about a running command are built.

pub mod channel;
mod event;
pub mod sys;

pub use event::{Event, Others, Reach, Stream};

/// A pinned script's descriptor. It is high, so that no redirection of the script's has it.
pub const PINNED_DESCRIPTOR: i32 = 187;
/// Where a private network has its name server.
pub const GATEWAY: std::net::Ipv4Addr = std::net::Ipv4Addr::new(127, 77, 0, 1);

#[cfg(target_os = "linux")]
mod cover;
#[cfg(target_os = "linux")]
mod error;
#[cfg(target_os = "linux")]
mod fork_config;
#[cfg(target_os = "linux")]
mod inbox;
#[cfg(target_os = "linux")]
mod init;
#[cfg(target_os = "linux")]
mod init_process;
#[cfg(target_os = "linux")]
mod jail;
#[cfg(target_os = "linux")]
mod landlock;
#[cfg(target_os = "linux")]
mod pause;
#[cfg(target_os = "linux")]
mod prefork;
#[cfg(target_os = "linux")]
pub mod procfs;
#[cfg(target_os = "linux")]
mod protocol;
#[cfg(target_os = "linux")]
mod reaper;
#[cfg(target_os = "linux")]
mod remove_tree;
#[cfg(target_os = "linux")]
pub mod seccomp;
#[cfg(target_os = "linux")]
pub mod spec;
#[cfg(target_os = "linux")]
pub mod unix_diag;
#[cfg(target_os = "linux")]
mod zygote;

#[cfg(target_os = "linux")]
pub use {
    cover::Shown,
    error::{Failure, Phase},
    fork_config::unique_name,
    jail::{Command, ExecBy, Jail, JailFds},
    prefork::Prefork,
    protocol::FileIdentity,
    spec::Spec,
};
