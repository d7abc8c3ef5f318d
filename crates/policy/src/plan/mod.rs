//! From a policy to what the kernel will be told.

pub mod home;
#[cfg(target_os = "linux")]
pub mod linux;
pub mod seatbelt;
#[warn(missing_docs)]
mod setup;

pub use setup::{BUNDLE, Enforcer, Overlay, PROXY_PORT, Setup, cannot_keep, rlimits};
