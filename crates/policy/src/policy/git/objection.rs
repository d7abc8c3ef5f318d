//! Saying why a file that a run wrote may not replace one of git's.

use crate::text::quoted;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

/// Why a file may not be put in place, as the rest of a sentence about it.
pub(crate) type Objection = String;

pub(super) fn unchecked(cause: impl std::fmt::Display) -> Objection {
    format!("cannot be checked: {cause}")
}

pub(super) fn shown(name: &[u8]) -> String {
    quoted(OsStr::from_bytes(name)).to_string()
}
