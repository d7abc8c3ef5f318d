//! From stockade's profiles to a [`Policy`] for this host, and from that to a sandbox's spec.
//!
//! This crate reads the host and changes nothing on it. A module imports only from those above it.
#![forbid(unsafe_code)]

pub mod accounts;
#[warn(missing_docs)]
mod http_request;
pub mod secret_names;
#[warn(missing_docs)]
pub mod text;
#[warn(missing_docs)]
mod verdict;

#[warn(missing_docs)]
pub mod error;
pub mod journal;

#[warn(missing_docs)]
pub mod profile;

mod policy;

pub mod plan;

#[cfg(test)]
mod testing;

pub use http_request::HttpRequest;
pub use policy::*;
pub use verdict::{Denial, Flag, Operation, Suggestion, Verdict};
