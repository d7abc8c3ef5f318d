//! A policy as a Seatbelt profile.

use crate::error::{ErrorKind, Result};
use crate::policy::Policy;

/// The profile as `check --emit seatbelt` prints it.
pub fn emit(_: &Policy) -> Result<String> {
    Err(ErrorKind::Unsupported.because("Seatbelt profiles cannot be generated"))
}
