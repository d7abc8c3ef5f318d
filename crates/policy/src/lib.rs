//! From stockade's profiles to a [`Policy`] for this host, and from that to a sandbox's spec.
//!
//! This crate reads the host and changes nothing on it. A module imports only from those above it.
#![forbid(unsafe_code)]

pub mod accounts;
pub mod text;
mod verdict;

pub mod error;
pub mod journal;

pub mod profile;

mod policy;

pub mod plan;

#[cfg(test)]
mod testing;

pub use policy::*;
pub use verdict::{Denial, Flag, Operation, Suggestion, Verdict};
