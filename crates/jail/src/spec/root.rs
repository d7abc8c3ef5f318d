//! One step in building a sandbox's root.
//!
//! The new root's `proc` directory is the staging directory (no relation of `--stage`): whatever must cover a path of the
//! host's is made there, and then mounted into place.

use super::{CPath, Rights};
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::ffi::CStr;

/// Where the new root is mounted while it is built: a place that no grant can need.
pub const NEW_ROOT: &CStr = c"/proc";

/// Paths are relative to the new root.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
pub enum Step<'a> {
    Directory {
        path: CPath<'a>,
        mode: u32,
    },
    File {
        path: CPath<'a>,
        mode: u32,
        #[serde(borrow)]
        contents: Cow<'a, [u8]>,
    },
    Link {
        path: CPath<'a>,
        target: CPath<'a>,
    },
    /// Follows no link in either path, and gives Landlock a rule with `rights` for the mount.
    Mount {
        source: Source<'a>,
        target: CPath<'a>,
        mode: Mode,
        rights: Rights,
        /// It is skipped if a path does not exist.
        is_optional: bool,
    },
    /// A mount in one call rather than ten, for paths that no run can tamper with. It keeps the mode
    /// of its source, which is absolute or in the staging directory. Its target is absolute.
    Bind {
        source: CPath<'a>,
        target: CPath<'a>,
        is_optional: bool,
    },
    /// Adds this mode's restrictions to every mount so far, except the root itself. It lifts none.
    Seal(Mode),
    /// Makes the root itself read-only.
    SealRoot,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
pub enum Source<'a> {
    Host(CPath<'a>),
    /// Relative to the staging directory.
    Staging(CPath<'a>),
    /// The paths of the lower, upper and work directories.
    Overlay([CPath<'a>; 3]),
    Devpts,
    Proc,
}

/// Every mount is also `nosuid`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    Writable,
    ReadOnly,
    /// Read-only, with device nodes that work.
    Devices,
}

impl Step<'_> {
    /// The path in the sandbox that this step is about.
    pub fn path(&self) -> &CStr {
        match self {
            Self::Directory { path, .. } | Self::File { path, .. } | Self::Link { path, .. } => {
                path
            }
            Self::Mount { source: Source::Host(path), .. } => path,
            Self::Mount { target, .. } => target,
            Self::Bind { target, .. } => &target[NEW_ROOT.count_bytes()..],
            Self::Seal(_) | Self::SealRoot => c"",
        }
    }

    pub fn is_optional(&self) -> bool {
        matches!(self, Self::Mount { is_optional: true, .. } | Self::Bind { is_optional: true, .. })
    }
}
