//! One step in building a sandbox's root.

use super::CPath;
use super::rights::Rights;
use crate::policy::GENERATED_FILES;
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::ffi::CStr;

/// Where the new root is mounted while it is built: a place that no grant can need.
pub const BUILD_SITE: &CStr = c"/proc";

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
    Mount {
        source: Source<'a>,
        target: CPath<'a>,
        mode: Mode,
        rights: Rights,
    },
    /// A mount in one call rather than ten, for paths that no run can tamper with. It starts with
    /// the mode of its source, which is absolute or relative to the store. Its target is absolute.
    Bind {
        source: CPath<'a>,
        target: CPath<'a>,
        is_optional: bool,
    },
    /// Gives this mode to every mount so far, but for the root itself.
    Seal(Mode),
    SealRoot,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
pub enum Source<'a> {
    Host(CPath<'a>),
    /// Relative to the store.
    Store(CPath<'a>),
    /// The paths of the lower, upper and work directories.
    Overlay([CPath<'a>; 3]),
    Terminals,
    Processes,
}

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
            Self::Bind { target, .. } => &target[BUILD_SITE.count_bytes()..],
            Self::Seal(_) | Self::SealRoot => c"",
        }
    }

    /// Whether the step only covers a file that this host may not have.
    pub fn is_optional(&self) -> bool {
        match self {
            Self::Mount { target, .. } => {
                GENERATED_FILES.iter().any(|it| it.as_bytes()[1..] == *target.to_bytes())
            }
            Self::Bind { is_optional, .. } => *is_optional,
            _ => false,
        }
    }
}
